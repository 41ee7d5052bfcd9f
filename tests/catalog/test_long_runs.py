"""A save does not read its whole run, and yet removes nothing on the strength of what it only remembers."""

import json
import os
import shutil
import sys
import threading
from collections import Counter
from unittest import mock

import pytest

from accel_ckpt import Best, CheckpointManager
from accel_ckpt.catalog import memory as run_memory
from accel_ckpt.catalog.memory import RunMemory
from accel_ckpt.catalog.order import in_order
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.staging.writer import Writer
from tests.support.jobs import Job
from tests.support.long_runs import add_earlier_checkpoints
from tests.support.ranks import run_ranks

LAST = 10_000


def long_run(job, root, count, ranks=1):
    with CheckpointManager(job.accelerator, root) as manager:
        manager.save_state(step=LAST, metrics={"loss": 5.0})
    add_earlier_checkpoints(root / f"checkpoint-{LAST}", range(0, 10 * count, 10), ranks)
    return root


def steps_after(root):
    steps = (int(path.name.partition("-")[2]) for path in root.glob("checkpoint-*"))
    return sorted(step - LAST for step in steps if step > LAST)


def damage(manifest):
    """In its list of files, and in place."""
    manifest.write_bytes(manifest.read_bytes().replace(b'"size": ', b'"size":1', 1))


def count_calls(work):
    job, calls, stat, found = Job("ddp"), Counter(), os.stat, []
    job.train(1)
    run_memory._TICK_NS = 0  # As if the run had been there for a while.

    def note(path):
        if str(path).startswith(str(work)) and threading.current_thread().name != "accel_ckpt journal":
            calls["training" if threading.current_thread() is threading.main_thread() else "writer"] += 1

    sys.addaudithook(lambda event, arguments: event in ("open", "os.listdir", "os.scandir") and note(arguments[0]))
    for count in (80, 240):
        root = long_run(job, work / str(count), count)
        with CheckpointManager(job.accelerator, root, background=True, keep_last=1, keep_every=10) as manager:
            manager.resume()
            with mock.patch("os.stat", lambda path, **options: note(path) or stat(path, **options)):
                for step in (1, 2, 3):
                    calls.clear()
                    manager.save_state(step=LAST + step)
                    manager.wait()
                    found.append(dict(calls))
        assert steps_after(root) == [3]
        assert len(list(root.glob("checkpoint-*"))) == count + 2
    return found[:3], found[3:]


def test_a_save_touches_no_more_files_in_a_longer_run(tmp_path):
    [(short, long)] = run_ranks(count_calls, 1, tmp_path, deadline=40)
    assert [calls["training"] for calls in long] == [calls["training"] for calls in short]
    # Each folder that has its turn takes two calls, and which of them have changed is a matter of chance.
    assert all(calls["writer"] <= short[-1]["writer"] + 40 for calls in long[1:]), (short, long)


def test_a_rank_does_not_look_at_the_files_of_the_others(tmp_path):
    (tmp_path / "optimizer_0").mkdir()
    for rank in range(200):
        for name in (f"rng_state_{rank}.pth", f"optimizer_0/__{rank}_0.distcp"):
            (tmp_path / name).write_text("state")
    with mock.patch("os.stat", side_effect=os.stat) as stat:
        recorded = Writer(tmp_path, Cluster(5)).finish()
    assert set(recorded) == {"rng_state_0.pth", "optimizer_0/__0_0.distcp"} and stat.call_count < 20


def change_beside_a_job(work):
    job, left = Job("ddp"), {}
    job.train(1)
    run_memory._LOOKS = 0  # As in a run so long that no folder's turn comes.

    def rewrite(manifest, **changes):
        manifest.write_bytes(Manifest.read(LocalPath(manifest)).model_copy(update=changes).to_bytes())

    changes = {
        "nothing": lambda best, doomed, newest: None,
        "best damaged": lambda best, doomed, newest: damage(best),
        "best deleted": lambda best, doomed, newest: shutil.rmtree(best.parent),
        "newest damaged": lambda best, doomed, newest: damage(newest),
        "doomed damaged": lambda best, doomed, newest: damage(doomed),
        "doomed now best": lambda best, doomed, newest: rewrite(doomed, metrics={"loss": 0.0}),
    }
    for name, change in changes.items():
        with CheckpointManager(job.accelerator, root := work / name, keep_last=2, keep_best=Best("loss")) as manager:
            for step in (1, 2, 3):
                manager.save_state(step=LAST + step, metrics={"loss": step})
            change(*(root / f"checkpoint-{LAST + step}/accel_ckpt.json" for step in (1, 2, 3)))
            manager.save_state(step=LAST + 4, metrics={"loss": 4})
        left[name] = steps_after(root)

    with CheckpointManager(
        job.accelerator, root := work / "saved over", keep_last=1, keep_best=Best("loss")
    ) as manager:
        for step, loss in ((1, 1), (2, 2)):
            manager.save_state(step=LAST + step, metrics={"loss": loss})
        damage(root / f"checkpoint-{LAST + 1}/accel_ckpt.json")
        job.train(1)
        manager.save_state(step=LAST + 2, metrics={"loss": 3})
    return left, [json.loads(file.read_text())["metrics"] for file in root.glob("kept-*/accel_ckpt.json")]


def test_nothing_is_removed_for_the_sake_of_a_checkpoint_that_has_changed(tmp_path):
    [(left, kept)] = run_ranks(change_beside_a_job, 1, tmp_path, deadline=40)
    assert left == {
        "nothing": [1, 3, 4],
        "best damaged": [1, 2, 3, 4],
        "best deleted": [2, 3, 4],
        "newest damaged": [1, 2, 3, 4],
        "doomed damaged": [1, 2, 3, 4],
        "doomed now best": [2, 3, 4],
    }
    assert kept == [{"loss": 2}]


@pytest.fixture
def root(tmp_path):
    """Four checkpoints that hold only a long manifest."""
    record = {"size": 1, "xxh3": "0" * 32, "tail": "0" * 16}
    fields = {"id": "a", "created": "2026-01-01T00:00:00Z", "optimizer_steps": 1, "world_size": 1, "models": []}
    (newest := tmp_path / "checkpoint-0").mkdir()
    (newest / "accel_ckpt.json").write_bytes(Manifest(step=0, files={"a": record}, **fields).to_bytes())
    add_earlier_checkpoints(newest, range(1, 5), ranks=200)
    shutil.rmtree(newest)
    return tmp_path


def test_of_long_manifests_only_those_at_the_end_of_the_run_are_parsed_and_only_once(root):
    memory = RunMemory(root)
    with mock.patch.object(Manifest, "from_text", wraps=Manifest.from_text) as parse:
        assert [entry.step for entry in in_order(memory.entries())] == [1, 2, 3, 4]
        assert memory.confirm(["checkpoint-3", "checkpoint-4"])
        assert [entry.is_skimmed for entry in in_order(memory.entries())] == [True, True, False, False]
        assert parse.call_count == 2
    damage(root / "checkpoint-1/accel_ckpt.json")
    assert memory.confirm(["checkpoint-2"])
    assert not memory.confirm(["checkpoint-1"])


@pytest.mark.parametrize(("step", "sequence"), [(1, 9), (4, 0)])
def test_a_damaged_head_does_not_move_the_end_of_the_run(root, step, sequence):
    file = root / f"checkpoint-{step}/accel_ckpt.json"
    file.write_text(file.read_text().replace(f'"sequence": {step + 1}', f'"sequence": {sequence}'))
    entries = in_order(RunMemory(root).entries())
    assert [(entry.number, bool(entry.error)) for entry in entries] == [(n, n == step) for n in (1, 2, 3, 4)]


def test_a_changed_folder_is_read_again_at_its_turn_and_no_other_is(root, monkeypatch):
    monkeypatch.setattr(run_memory, "_TICK_NS", 0)
    monkeypatch.setattr(run_memory, "_LOOKS", 2)
    for folder in root.iterdir():
        os.utime(folder, (0, 0))  # So that a change shows, however coarse the clock.
    (memory := RunMemory(root)).entries()
    disk.write_atomically(root / "checkpoint-3/metrics.json", [b"{}"])
    shutil.copytree(root / "checkpoint-4", root / "copied")
    shutil.rmtree(root / "checkpoint-1")
    with mock.patch.object(run_memory, "read_entry", wraps=run_memory.read_entry) as read:
        for _ in range(2):
            assert [entry.number for entry in in_order(memory.entries(quickly=True))] == [2, 3, 4, -1]
    assert {call.args[0].name for call in read.call_args_list} == {"checkpoint-3", "copied"}
