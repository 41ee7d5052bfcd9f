"""Host memory for background saves."""

import mmap
import os
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from accel_ckpt import CheckpointManager
from accel_ckpt.training.staging import memory
from accel_ckpt.training.staging.memory import Need, share_out
from tests.support.jobs import Job
from tests.support.ranks import logged, run_ranks


def test_the_ranks_of_a_machine_share_its_memory():
    assert share_out([Need("a", 300, 0, 800)] * 8) is None
    assert share_out([Need("a", 300, 0, 800), Need("b", 800, 0, 800)]) is None
    assert share_out([Need("a", 700, 0, 1000), Need("a", 0, 0, 1000), Need("b", 950, 950, 0)]) == [800, 100, 0]


def with_memory_running_out(root):
    job = Job("ddp")
    manager = CheckpointManager(job.accelerator, root, background=True)
    manager._core.saver._snapshots.free()  # Of the warmed buffers.
    allocated = mock.patch("accel_ckpt.training.staging.buffers.new_block", side_effect=memory.new_block).start()
    job.train(1)
    counts = []
    for available in (100, 10**9, 10**9):
        with mock.patch.object(memory, "available_memory", return_value=available):
            allocated.side_effect = OSError("no memory") if len(counts) == 2 else memory.new_block
            job.module.register_buffer(f"more_{len(counts)}", torch.zeros(1000 ** len(counts) * 3))
            manager.save_state()
            manager.wait()
        counts.append((bool(allocated.call_count), bool(manager._core.saver._snapshots.need(0).held)))
    return counts, [line for line in logged if line.startswith("WARNING")]


def test_a_snapshot_is_sized_first_and_its_buffers_are_freed_when_it_does_not_fit(tmp_path):
    counts, (warning,) = run_ranks(with_memory_running_out, 2, tmp_path, deadline=40)[0]
    assert counts == [(False, False), (True, True), (True, False)]
    assert "Host memory cannot hold a copy" in warning


def test_a_python_built_without_huge_pages_makes_buffers(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    assert len(memory.new_block(1 << 20)) == 1 << 20


def seen_by_a_fork():
    (buffer := memory.new_block(1 << 20)).fill(1)
    if not (worker := os.fork()):
        os._exit(int(buffer[mmap.PAGESIZE]))
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), int(buffer[mmap.PAGESIZE])


def test_a_forked_worker_gets_none_of_a_buffers_pages():
    assert run_ranks(seen_by_a_fork, 1, deadline=40) == [(0, 1)]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job", {"job/memory.max": "900", "job/memory.stat": "anon 100\nfile 700"}, 800),
        ("0::/job/step", {"job/memory.max": "900", "job/memory.current": "300", "job/step/memory.max": "max"}, 600),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "900", "memory/job/memory.usage_in_bytes": "50"}, 850),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": str(2**63 - 1)}, 5000),
        ("nonsense", {}, 5000),
    ],
)
def test_a_containers_limit_is_read_from_whatever_files_it_has(tmp_path, membership, files, expected):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with (
        mock.patch.object(memory, "Path", lambda first, *rest: Path(f"{tmp_path}{first}", *rest)),
        mock.patch.object(psutil, "virtual_memory", return_value=mock.Mock(available=5000)),
    ):
        assert memory.available_memory() == expected
