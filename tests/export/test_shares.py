"""convert_on="all", against the copy that rank 0 makes alone."""

import errno
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.export.hf.choose import as_it_is
from accel_ckpt.export.share import write_share
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.location import LocalPath
from accel_ckpt.store import abilities
from accel_ckpt.training.cluster import nodes
from accel_ckpt.training.save import unsharded
from tests.support import mounts
from tests.support.files import tree
from tests.support.jobs import Job
from tests.support.marks import needs_trainer_on_cpu_ranks
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer


@pytest.mark.parametrize("world", [1, 2, 7, 64])
@pytest.mark.parametrize("cuts_files", [True, False])
def test_the_shares_make_up_the_files(tmp_path, world, cuts_files):
    sizes = {"float64": 1001, "float32": 700_001, "float16": 333, "uint8": 77, "int32": 0}
    arrays = {name: np.random.default_rng(0).uniform(0, 99, size).astype(name) for name, size in sizes.items()}
    safetensors.numpy.save_file(arrays, tmp_path / "source.safetensors")
    view = read_state_dict(LocalPath(tmp_path / "source.safetensors"))
    plan = as_it_is(view, shard_bytes=8100)
    plan.write(view, tmp_path / "alone", lambda _: None, "")
    layout, written = plan.lay_out(view, ""), [[] for _ in range(world)]
    for rank in reversed(range(world)):
        share = write_share(layout.share(rank, world, cuts_files), tmp_path / "all", LocalPath(tmp_path), int, 2)
        written[rank] = [part.size for parts in share.parts.values() for part in parts]
    layout.write_others(tmp_path / "all")
    assert tree(tmp_path / "all") == tree(tmp_path / "alone")
    total = sum(path.stat().st_size for path in (tmp_path / "all").glob("*.safetensors"))
    assert sum(map(sum, written)) == total
    assert not cuts_files or max(map(sum, written)) <= 1.2 * total / world


def save_each_way(top):
    job, traffic, pwrite, preadv = Job("zero3", kind="mixtral"), Counter(), os.pwrite, os.preadv
    job.train(1)

    def note(verb, descriptor, count):
        if (path := os.readlink(f"/proc/self/fd/{descriptor}")).endswith("model.safetensors"):
            traffic[verb, Path(path).relative_to(top).parts[0]] += count
        return count

    def save(name, **options):
        manager = CheckpointManager(job.accelerator, **({"convert_on": "all"} | options))
        manager.save_state(name if name == "local" else top / name)
        manager.close()

    def full_disk(*arguments):
        if job.rank == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_share(*arguments)

    def after_a_flip(*arguments):
        if job.rank == 2:  # In what it alone reads.
            mock.patch.object(os, "preadv", flipping).start()
        return write_share(*arguments)

    def flipping(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        if isinstance(buffers[0].obj, np.ndarray):
            buffers[0][0] ^= 1
        return count

    save("rank0", convert_on="rank0")
    with mock.patch.object(os, "pwrite", lambda file, *rest: note("written", file, pwrite(file, *rest))):
        save("all")
        save("background", background=True)
    with mock.patch.object(unsharded, "write_share", full_disk):
        save("full")
    with mock.patch.object(unsharded, "write_share", after_a_flip):
        save("flipped")
    mock.patch.stopall()
    nodes.PATIENCE_SECONDS = 0.2
    (disk := top / f"node{job.rank // 2}").mkdir(exist_ok=True)
    os.chdir(disk)
    save("local", storage="local")
    abilities._known.clear()
    mounts.imitate("mountpoint-s3", lambda path: "bucket" in path)
    save("bucket/checkpoint")
    job.train(1)
    return traffic, [line for line in logged if "no unsharded copy" in line]


def test_all_ranks_write_the_bytes_that_rank_0_would(tmp_path):
    results = run_ranks(save_each_way, 3, tmp_path, deadline=40)
    expected = tree(tmp_path / "rank0/unsharded")
    for name in ("all", "background", "node0/local", "bucket/checkpoint"):
        assert tree(tmp_path / name / "unsharded") == expected, name
    for name in ("all", "background"):
        shares = [traffic["written", name] for traffic, _ in results]
        assert sum(shares) == len(expected["model/model.safetensors"])
        assert max(shares) <= 1.2 * sum(shares) / 3
    (full, flipped), *others = [warnings for _, warnings in results]
    assert ("Rank 1" in full, "No space left" in full, "fails its checksum" in flipped) == (True, True, True)
    assert others == [[], []]
    for name in ("full", "flipped"):
        assert not [path for path in (tmp_path / name).rglob("*") if "safetensors" in path.name]
    accel_ckpt.copy(tmp_path / "all", tmp_path / "copied")
    assert tree(tmp_path / "copied/unsharded") == expected
    for name in ("all", "copied", "full", "flipped", "bucket/checkpoint"):
        assert not accel_ckpt.verify(tmp_path / name).problems, name
    content = bytearray(expected["model/model.safetensors"])
    content[len(content) // 2] ^= 1
    (tmp_path / "all/unsharded/model/model.safetensors").write_bytes(content)
    assert "fails its checksum" in str(accel_ckpt.verify(tmp_path / "all").problems[0])


def train(root):
    new_trainer("fsdp", root, max_steps=1, save_steps=1, callback={"convert_on": "all"}).train()


@needs_trainer_on_cpu_ranks
def test_under_trainer_the_copy_lies_at_the_top(tmp_path):
    run_ranks(train, 2, tmp_path / "run", deadline=40)
    checkpoint = tmp_path / "run/checkpoint-1"
    assert '"parts": [' in (checkpoint / "accel_ckpt.unsharded.json").read_text()
    accel_ckpt.convert(checkpoint, tmp_path / "out")
    assert (checkpoint / "model.safetensors").read_bytes() == (tmp_path / "out/model.safetensors").read_bytes()
    assert accel_ckpt.verify(checkpoint).ok
