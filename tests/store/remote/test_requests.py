"""How many requests remote reads and uploads take, and that they run side by side."""

import io
import os
import random
import shutil
import threading
from collections import Counter

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.catalog.listing import entries_in
from accel_ckpt.location import Span, expecting
from accel_ckpt.store.remote import base, spool
from accel_ckpt.store.remote import location as remote
from accel_ckpt.store.remote.addresses import locate
from accel_ckpt.store.remote.mirror import Mirror
from accel_ckpt.threads import in_threads
from tests.support.files import tree
from tests.support.jobs import Job
from tests.support.marks import needs_dcp_options
from tests.support.ranks import logged, run_ranks
from tests.support.servers import hub_server, web_server
from tests.training.cluster.test_nodes import move_in

PIECE, RANKS = 1 << 18, 12
WEIGHTS = {f"w{n}": torch.arange(RANKS * 2000.0).view(RANKS, -1) + n for n in range(50)}
SIZE = sum(weight.nbytes for weight in WEIGHTS.values())


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(remote, "_STREAM_BLOCK", PIECE)
    monkeypatch.setattr(spool, "_IN_MEMORY", 1 << 18)


def write_zero3(folder):
    shapes = {name: weight.shape for name, weight in WEIGHTS.items()}
    model = {"module": dict.fromkeys(shapes, torch.empty(0)), "param_shapes": [shapes], "dp_world_size": RANKS}
    for rank in range(RANKS):
        flat = torch.cat([weight[rank] for weight in WEIGHTS.values()])
        state = {"step": torch.tensor(1.0), "exp_avg": flat + 1, "exp_avg_sq": flat + 2}
        inner = {"state": {0: state}, "param_groups": [{"params": [0]}]}
        saved = {"zero_stage": 3, "partition_count": RANKS, "optimizer_state_dict": inner, "fp32_flat_groups": [flat]}
        torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": saved}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


WRITERS = {
    "zero3": write_zero3,
    "dcp": lambda folder: dcp.save(WEIGHTS, storage_writer=dcp.FileSystemWriter(folder, thread_count=3), no_dist=True),
    "safetensors": lambda folder: safetensors.torch.save_file(WEIGHTS, folder / "model.safetensors"),
    "torch": lambda folder: torch.save(WEIGHTS, folder / "pytorch_model.bin"),
}


def meeting_of(count, is_meant):
    """A server's fault: these requests are answered only once `count` of them are open."""
    arrived, enough = [], threading.Event()

    def fault(name, span):
        if is_meant(name, span):
            arrived.append(name)
            enough.set() if len(arrived) >= count else None
            return None if enough.wait(5) else 400
        return None

    return fault


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["zero3", pytest.param("dcp", marks=needs_dcp_options), "safetensors", "torch"])
def test_requests_grow_with_files_and_bytes_and_run_side_by_side(tmp_path, kind):
    (source := tmp_path / "source").mkdir()
    WRITERS[kind](source)
    count, whole = len(tree(source)), sum(map(len, tree(source).values()))
    with web_server(source) as server:
        server.fault = meeting_of(4, lambda name, span: span and span[1] - span[0] == PIECE)
        accel_ckpt.convert(server.url, tmp_path / "out")
        converted = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
        torch.testing.assert_close(converted, WEIGHTS, rtol=0, atol=0)
        assert len(server.requests) <= 2 + 3 * count + SIZE // PIECE  # Two are for the folder.
        assert server.sent < 1.15 * SIZE
        for check, size in ((lambda url: accel_ckpt.diff(url, source).equal, whole), (accel_ckpt.verify, whole + SIZE)):
            server.requests.clear()
            assert getattr(outcome := check(server.url), "ok", outcome)
            assert len(server.requests) <= 2 + 4 * count + size // PIECE
        if kind != "safetensors":
            largest = max(source.iterdir(), key=lambda file: file.stat().st_size)
            content = bytearray(largest.read_bytes())
            content[-20_000] ^= 1
            largest.write_bytes(content)
            with pytest.raises(accel_ckpt.CheckpointError, match=f"{largest.name} fails its checksum"):
                accel_ckpt.convert(server.url, tmp_path / "bad")


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_the_headers_of_the_ranks_files_are_read_side_by_side(tmp_path, command):
    write_zero3(tmp_path)
    with web_server(tmp_path) as server:
        server.fault = meeting_of(RANKS, lambda name, span: name.endswith("optim_states.pt"))
        assert not getattr(accel_ckpt, command)(server.url).problems


def test_the_hub_is_asked_once_for_a_listing_and_sends_no_byte_twice(tmp_path):
    (source := tmp_path / "source").mkdir()
    WRITERS["safetensors"](source)
    with hub_server(source) as hub:
        accel_ckpt.convert("hf://o/m/model.safetensors", tmp_path / "out")
    assert accel_ckpt.diff(tmp_path / "out", source).equal
    assert len(hub.api_requests) <= 3
    assert len(hub.requests) <= 3 + SIZE // PIECE
    assert hub.sent < 1.01 * SIZE


def test_reads_in_any_order_get_the_files_bytes_whatever_was_announced(tmp_path):
    chance = random.Random(0)
    (tmp_path / "file").write_bytes(content := chance.randbytes(3 << 20))
    with web_server(tmp_path) as server:
        file = locate(f"{server.url}/file")
        starts = [chance.randrange(len(content)) for _ in range(8)]
        with expecting(Span(file, start, start + 400_000, 400_000, 0, 1) for start in starts):
            for _ in range(60):
                count = chance.choice([1, 5000, 700_000])
                start, buffer = chance.randrange(len(content) - count), bytearray(count)
                file.read_into(start, memoryview(buffer))
                assert buffer == file.read(start, count) == content[start : start + count]


def test_a_streamed_file_takes_little_room(tmp_path):
    (tmp_path / "file").write_bytes(content := os.urandom(64 * PIECE))
    with web_server(tmp_path) as server:
        file, copy, room = locate(f"{server.url}/file"), io.BytesIO(), 0
        for block in file.blocks():
            copy.write(block)
            room = max(room, file.planner.prefetches[0]._spool._end)
    assert copy.getvalue() == content
    assert room <= 24 * PIECE


def test_work_side_by_side_stops_at_a_failure_and_needs_no_thread(monkeypatch):
    done = []
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda n: done.append(1 / n), range(-2, 1000), 1)
    assert done == [-0.5, -1]

    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    in_threads(done.append, [None, 3], 2)
    assert done[2:] == [None, 3]


def mirror_with_a_slow_rank(top):
    """Rank 1 uploads nothing until the last save is over, and one name is saved twice."""
    job, upload, may_go, order = Job("zero3"), Mirror.upload, threading.Event(), []

    def held_up(mirror, folder, *rest):
        order.append(folder.name)
        assert job.rank == 0 or may_go.wait(20)
        upload(mirror, folder, *rest)

    Mirror.upload = held_up
    with CheckpointManager(job.accelerator, top / "run", mirror=top / "mirror", keep_last=1) as manager:
        for count in (1, 1, 1, 1, 1, 0):
            job.train(count)
            manager.save_state()
        kept = [entry.step for entry in accel_ckpt.ls(top / "run")]
        complete = [entry.name for entry in accel_ckpt.ls(top / "mirror") if entry.state == "complete"]
        job.accelerator.wait_for_everyone()
        may_go.set()
    return job.accelerator.num_processes, kept, complete, order


def test_ranks_share_an_upload_and_a_mirror_is_listed_side_by_side(tmp_path):
    world, kept, complete, order = run_ranks(mirror_with_a_slow_rank, 2, tmp_path, deadline=40)[1]
    assert (world, complete, order[:2]) == (2, [], ["checkpoint-1", "checkpoint-5"])
    assert {1, 4, 5} <= set(kept)
    whole = [entry for entry in accel_ckpt.ls(tmp_path / "mirror") if entry.state == "complete"]
    assert {1, 4, 5} <= {entry.step for entry in whole}
    assert all(accel_ckpt.verify(entry.path).ok for entry in whole)
    assert accel_ckpt.diff(tmp_path / "mirror", tmp_path / "run").equal

    for number in range(20):
        (folder := tmp_path / f"long/checkpoint-{number}").mkdir(parents=True)
        shutil.copy(tmp_path / "run/checkpoint-5/accel_ckpt.json", folder)
    with web_server(tmp_path / "long") as server:
        seen = set()
        server.fault = meeting_of(
            10, lambda name, span: name[:11] == "checkpoint-" and not seen.add(name) and len(seen) > 1
        )
        assert len(entries_in(locate(server.url))) == 20
        assert max(Counter(request.target for request in server.requests if "-" in request.target).values()) == 1


def mirror_on_each_ranks_own_disk(top, is_split=True):
    move_in([top / "a", top / "b"] if is_split else [top])
    job = Job("zero2")
    manager = CheckpointManager(job.accelerator, "run", mirror=top / f"disk {job.rank}")
    for _ in range(2):
        job.train(1)
        manager.save_state()
        manager.wait()
    if job.rank == 0 and is_split:
        with pytest.raises(accel_ckpt.CheckpointError, match="checkpoint-2 is saved, but is incomplete on the mirror"):
            manager.close()
    return job.accelerator.num_processes, logged


def test_a_mirror_that_the_ranks_do_not_share_is_reported(tmp_path):
    world, lines = run_ranks(mirror_on_each_ranks_own_disk, 2, tmp_path, deadline=40)[0]
    assert world == 2
    assert any("checkpoint-1 is saved, but is incomplete on the mirror" in line for line in lines)


def test_rank_0_alone_fills_a_mirror_folder_that_the_others_may_not_see(tmp_path):
    run_ranks(mirror_on_each_ranks_own_disk, 2, tmp_path, is_split=False, deadline=40)
    assert accel_ckpt.verify(tmp_path / "disk 0/checkpoint-2").ok
    assert not (tmp_path / "disk 1").exists()
