"""A run's folder: choosing what to resume, when to save, signals, retention and locks."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

import accel_ckpt
from accel_ckpt import Best, CheckpointError, CheckpointManager
from accel_ckpt.catalog.rules import Retention
from accel_ckpt.errors import DamageError
from accel_ckpt.location import LocalPath
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.reading import is_being_read
from accel_ckpt.store.transaction import ByMarker
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.resume import candidates
from accel_ckpt.training.run import Run
from tests.support import files
from tests.support.command import command
from tests.support.data import job_with_loader
from tests.support.files import tree
from tests.support.jobs import Job
from tests.support.marks import needs_zero2_accumulation
from tests.support.ranks import RanksFailed, logged, run_ranks


def names_in(root):
    return sorted(path.name for path in root.iterdir() if not path.name.startswith("."))


def train(root, steps, backend="zero2", **options):
    job = Job(backend)
    with CheckpointManager(job.accelerator, root, **{"every_steps": 1, **options}) as manager:
        progress = manager.resume()
        for step in range(progress.step if progress else 0, steps):
            job.train(1)
            manager.save_if_due(metrics={"loss": abs(step - 2)})
    return progress, logged


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    run_ranks(train, 2, root, 3)
    return root


@pytest.fixture
def root(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "run")


def test_resume_passes_over_damage_and_sets_it_aside(root):
    files.flip_bit(files.shard(root / "checkpoint-3", 1))
    (root / "checkpoint-2/accel_ckpt.json").write_text("{")
    shutil.rmtree(root / "checkpoint-1/unsharded")
    damaged = tree(root / "checkpoint-3")
    (progress, log), (other, _) = run_ranks(train, 2, root, 0)
    assert progress == other
    assert (progress.path, progress.step, progress.metrics) == (root / "checkpoint-1", 1, {"loss": 2})
    assert "PASSING OVER" in log[0]
    assert "rank_1_mp_rank_00_optim_states.pt fails its checksum" in log[0]
    assert (names_in(root), tree(root / "damaged/checkpoint-3")) == (["checkpoint-1", "damaged"], damaged)
    assert (root / "checkpoint-1/unsharded/model/model.safetensors").is_file()
    assert [entry.state for entry in accel_ckpt.ls(root)] == ["set aside", "set aside", "complete"]


def refuse(root, unreadable=None, named=None):
    job = Job("zero2")
    real = os.preadv

    def failing_read(descriptor, *arguments):
        if unreadable and os.readlink(f"/proc/self/fd/{descriptor}") == str(unreadable):
            raise OSError(errno.EIO, "Input/output error")
        return real(descriptor, *arguments)

    manager = CheckpointManager(job.accelerator, root)
    with mock.patch("os.preadv", failing_read), pytest.raises(CheckpointError) as caught:
        manager.load_state(named) if named else manager.resume()
    return str(caught.value)


@pytest.mark.parametrize("trouble", ["is intact", "Input/output error", "format version 2", "is cut short"])
def test_resume_raises_and_moves_nothing(root, trouble):
    options = {}
    if trouble == "Input/output error":
        options["unreadable"] = files.shard(root / "checkpoint-3", 1)
    elif trouble == "format version 2":
        (root / "checkpoint-3/accel_ckpt.json").write_text(json.dumps({"format_version": 2}))
    elif trouble == "is cut short":
        files.cut_short(files.shard(root / "checkpoint-3", 0))
        options["named"] = root / "checkpoint-3"
    else:
        for step in (1, 2, 3):
            files.cut_short(files.shard(root / f"checkpoint-{step}", 0))
    before = {name: content for name, content in tree(root).items() if "lock" not in name}
    assert all(trouble in message for message in run_ranks(refuse, 2, root, **options))
    assert {name: content for name, content in tree(root).items() if "lock" not in name} == before


def stock_run(project):
    job = Job("zero2", project_config=ProjectConfiguration(str(project), automatic_checkpoint_naming=True))
    for _ in range(3):
        job.train(1)
        job.accelerator.save_state()


def test_resume_continues_a_stock_run(tmp_path):
    run_ranks(stock_run, 2, tmp_path)
    files.shard(tmp_path / "checkpoints/checkpoint_2", 1).unlink()
    progress, log = run_ranks(train, 2, tmp_path, 4, keep_last=1)[0]
    assert (progress.step, progress.epoch) == (2, None)
    assert any("No data position was recorded" in line for line in log)
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_0", "checkpoint_1"]
    assert run_ranks(train, 2, tmp_path, 0)[0][0].path == tmp_path / "checkpoint-4"


def accumulate_and_ask(root):
    job = Job("zero2", accumulate=3)
    by_steps = CheckpointManager(job.accelerator, root / "steps", every_steps=2)
    # Only rank 0's clock counts, so ranks that disagree about the time still decide alike.
    by_time = CheckpointManager(job.accelerator, root / "time", every_minutes=1e-9 if job.rank == 0 else 1e9)
    saved = []
    for _ in range(13):
        job.train(1)
        saved.append((bool(by_steps.save_if_due()), bool(by_time.save_if_due())))
    by_steps.save_state()
    return [[batch + 1 for batch, did in enumerate(column) if did] for column in zip(*saved, strict=True)], logged


@needs_zero2_accumulation
def test_saves_come_at_accumulation_boundaries(tmp_path):
    (saved, log), (other, _) = run_ranks(accumulate_and_ask, 2, tmp_path)
    assert saved == other == [[6, 12], [6, 12]]  # What one rank wants is saved a step later.
    assert len([line for line in log if "Saving in mid-accumulation" in line]) == 1


def signalled(root, number, everyone=False):
    job, loader = job_with_loader("zero2", "workers")
    heard = []
    signal.signal(number or signal.SIGUSR1, lambda *_: heard.append("earlier"))
    earlier = signal.getsignal(number or signal.SIGUSR1)
    with CheckpointManager(job.accelerator, root) as manager:
        for step, batch in enumerate(manager.batches(loader), 1):
            job.step(batch)
            if step == 2 and everyone:
                os.killpg(0, number)  # This rank's own group: itself and its loader worker.
                time.sleep(0.2)
            elif step == 2 and number and job.rank == 1:
                os.kill(os.getpid(), number)
            elif step == 2 and not number and job.rank == 0:
                (root / "SAVE").touch()
            manager.save_if_due()
    assert signal.getsignal(number or signal.SIGUSR1) is earlier
    return step, heard


@pytest.mark.parametrize(("number", "everyone"), [(signal.SIGUSR1, False), (signal.SIGUSR1, True), (0, False)])
def test_sigusr1_or_a_save_file_saves_and_training_goes_on(tmp_path, number, everyone):
    assert run_ranks(signalled, 2, tmp_path, number, everyone)[1] == (7, ["earlier"] if number else [])
    assert names_in(tmp_path) == ["checkpoint-2" if everyone else "checkpoint-3"]


@pytest.mark.parametrize("everyone", [False, True])
def test_sigterm_saves_without_converting_and_exits_with_143(tmp_path, everyone):
    with pytest.raises(RanksFailed) as caught:
        run_ranks(signalled, 2, tmp_path, signal.SIGTERM, everyone, grace=20)
    assert caught.value.exit_codes == [143, 143]
    folder = tmp_path / ("checkpoint-2" if everyone else "checkpoint-3")
    assert accel_ckpt.verify(folder).ok
    assert not (folder / "unsharded").exists()


def terminated_while_converting(root):
    from accel_ckpt.training.save import unsharded

    job = Job("zero2")
    pids = [None, None]
    torch.distributed.all_gather_object(pids, os.getpid())

    def endless(share, target, source, advance, threads):
        os.kill(pids[1], signal.SIGTERM)
        while True:
            advance(0)

    with (
        mock.patch.object(unsharded, "write_share", endless),
        CheckpointManager(job.accelerator, root) as manager,
    ):
        manager.save_state()
        raise AssertionError("the job went on")


def test_sigterm_to_another_rank_cancels_a_conversion(tmp_path):
    with pytest.raises(RanksFailed, match=r"exit codes \[143, 143\]"):
        run_ranks(terminated_while_converting, 2, tmp_path, grace=20, deadline=30)
    assert accel_ckpt.verify(tmp_path).ok


def test_retention_keeps_the_union_and_whatever_is_not_ours_or_is_being_read(root):
    (root / "checkpoint-2/notes.txt").write_text("mine")
    shutil.copytree(files.DATA / "ds0.16.4-zero3-w8/checkpoint", root / "checkpoint-0")
    shutil.copytree(root / "checkpoint-1", root / "before-the-change")
    (root / "checkpoint-99/.accel_ckpt.staging").mkdir(parents=True)
    (root / "checkpoint-99/.accel_ckpt.incomplete").touch()
    os.utime(root / "checkpoint-2", (2**32, 2**32))
    reader = accel_ckpt.open_checkpoint(root / "checkpoint-1")
    run_ranks(train, 2, root, 8, keep_last=2, keep_every=5, keep_best=Best("loss"))
    assert names_in(root) == ["before-the-change", *(f"checkpoint-{step}" for step in (0, 1, 2, 3, 5, 7, 8))]
    assert list(tree(root / "checkpoint-2")) == ["notes.txt"]
    assert reader.read("scale").shape == (1,)


def is_read_after_a_refusal(checkpoint):
    manager = CheckpointManager(Job("zero2").accelerator)
    with pytest.raises(CheckpointError, match="fails its checksum") as refusal:
        manager.load_state(checkpoint)
    torch.distributed.barrier()
    is_read = torch.distributed.get_rank() == 0 and is_being_read(checkpoint)  # Two that ask would see each other.
    torch.distributed.barrier()
    return is_read, refusal.type  # Its traceback has lived until here.


def test_a_refused_load_does_not_keep_retention_away(root):
    files.flip_bit(files.shard(root / "checkpoint-1", 1))
    assert run_ranks(is_read_after_a_refusal, 2, root / "checkpoint-1") == [(False, DamageError)] * 2


HOLDER = """
import os, sys, time
from pathlib import Path
from accel_ckpt.store.locks import lock_run
lock = lock_run(Path(sys.argv[1]), Path(sys.argv[1]))
worker = os.fork()
print(worker, flush=True) if worker else None
time.sleep(60)
"""


def test_a_second_job_is_refused_and_a_killed_one_restarts_at_once(root):
    with subprocess.Popen([sys.executable, "-c", HOLDER, root], stdout=subprocess.PIPE) as holder:
        lingering_worker = int(holder.stdout.readline())
        try:
            assert all(f"Another job (process {holder.pid} on" in text for text in run_ranks(refuse, 2, root))
            holder.kill()
            holder.wait()
            assert run_ranks(train, 2, root, 0)[0][0].step == 3
        finally:
            holder.kill()
            os.kill(lingering_worker, signal.SIGKILL)


def without_locks_or_space(root):
    unsupported = OSError(errno.ENOLCK, "No locks available")
    with mock.patch("fcntl.lockf", side_effect=unsupported), mock.patch("fcntl.flock", side_effect=unsupported):
        job = Job("zero2")
        manager = CheckpointManager(job.accelerator, root, keep_last=1)
        manager.resume()
        job.train(1)
        manager.save_state()
    full = mock.patch("shutil.disk_usage", return_value=mock.Mock(total=10**9, free=5000))
    with full, pytest.raises(CheckpointError, match=r"only 5\.0 kB are free"):
        manager.save_state(step=5)


def test_no_locks_still_works_and_free_space_is_checked(root):
    run_ranks(without_locks_or_space, 2, root)
    assert names_in(root) == ["checkpoint-4"]


def test_choosing_among_a_thousand_reads_only_manifests(root):
    manifest = Manifest.read(LocalPath(root / "checkpoint-3/accel_ckpt.json"))
    for step in range(4, 1001):
        (root / f"checkpoint-{step}").mkdir()
        changed = manifest.model_copy(update={"step": step, "sequence": manifest.sequence + step, "files": {}})
        (root / f"checkpoint-{step}/accel_ckpt.json").write_bytes(changed.to_bytes())
    with mock.patch("os.open", side_effect=os.open) as opened:
        assert candidates("resume", Run(root, Retention()), Cluster(1))[0].name == "checkpoint-1000"
    assert {Path(call.args[0]).name for call in opened.call_args_list} == {"accel_ckpt.json"}
    lines = command("ls", root).out.splitlines()
    assert len(lines) == 1001
    assert lines[0].split() == ["CHECKPOINT", "STEP", "AGE", "SIZE", "STATE", "MODEL", "MARK", "METRICS"]
    assert lines[2].split()[:2] + lines[2].split()[-4:] == ["checkpoint-2", "2", "complete", "ready", "-", "loss=1"]


@pytest.mark.parametrize(
    "options",
    [{"keep_last": 3}, {"root": "r", "keep_last": 0}, {"root": "r", "keep_best": "loss"}, {"every_steps": 1.5}],
)
def test_bad_run_options_are_refused_by_name(options):
    with pytest.raises(CheckpointError, match=list(options)[-1]):
        CheckpointManager(Accelerator(cpu=True), **options)


def test_retention_leaves_a_linked_checkpoint_and_one_whose_tensors_are_held(tmp_path, three_steps):
    other, root = shutil.copytree(three_steps, tmp_path / "other"), tmp_path / "run"
    before = tree(other)
    shutil.copytree(other / "checkpoint-2", root / "checkpoint-2")
    (root / "checkpoint-3").symlink_to(other / "checkpoint-3")
    tensors = accel_ckpt.open_checkpoint(root / "checkpoint-2").tensors()
    assert run_ranks(train, 2, root, 5, keep_last=1)[0][0].step == 3
    assert (names_in(root), tree(other)) == (["checkpoint-2", "checkpoint-3", "checkpoint-5"], before)
    assert tensors["scale"].numpy().shape == (1,)


def test_a_date_in_a_backups_name_is_no_step(tmp_path, three_steps):
    root = shutil.copytree(three_steps, tmp_path / "run")
    (root / "checkpoint-1").rename(root / "backup-20250101")
    (root / "backup-20250101/accel_ckpt.json").unlink()
    assert [entry.name for entry in accel_ckpt.ls(root)] == ["backup-20250101", "checkpoint-2", "checkpoint-3"]


def go_back_to_a_stock_save(root):
    job = Job("single")
    manager = CheckpointManager(job.accelerator, root)
    job.train(3)
    job.accelerator.save_state(root / "old")
    job.train(2)
    manager.load_state(root / "old")
    return manager.save_state().name


def test_the_step_count_goes_back_with_a_load(tmp_path):
    assert run_ranks(go_back_to_a_stock_save, 1, tmp_path) == ["checkpoint-3"]


def test_a_second_manager_in_one_process_does_not_unlock_the_run(tmp_path):
    probe = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX | fcntl.LOCK_NB)"

    def is_locked():
        line = [sys.executable, "-c", probe, tmp_path]
        return b"BlockingIOError" in subprocess.run(line, capture_output=True).stderr

    first, second = Run(tmp_path, Retention()), Run(tmp_path, Retention())
    for run in (first, second):
        run.claim("resume", Cluster(1))
    second.release()
    assert is_locked()
    first.release()
    assert not is_locked()


def start_again_beside_stock_saves(project):
    config = ProjectConfiguration(str(project), automatic_checkpoint_naming=True, total_limit=2, iteration=5)
    job = Job("single", project_config=config)
    for _ in range(2):
        job.train(1)
        job.accelerator.save_state()
    config.iteration = 0
    manager = CheckpointManager(job.accelerator)
    return manager.save_state(), manager.resume().path


def test_a_new_save_is_newer_than_stock_ones_with_higher_numbers(tmp_path):
    assert run_ranks(start_again_beside_stock_saves, 1, tmp_path) == [(tmp_path / "checkpoints/checkpoint_0",) * 2]
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_0", "checkpoint_6"]


def with_saves_on_the_side(root):
    job = Job("ddp")
    with CheckpointManager(job.accelerator, root / "run", every_steps=2, timeout=10) as manager:
        for step in range(1, 5):
            job.train(1)
            if step == 2:
                manager.save_state(root / "elsewhere")
            elif step == 3 and job.rank == 0:
                manager.save_state(root / "run/best", alone=True)
            manager.save_if_due()


def test_a_save_elsewhere_or_by_one_rank_leaves_the_triggers_alone(tmp_path):
    run_ranks(with_saves_on_the_side, 2, tmp_path, deadline=40)
    assert names_in(tmp_path / "run") == ["best", "checkpoint-2", "checkpoint-4"]


def end_with_a_save(root, losses):
    job = Job("single")
    with CheckpointManager(job.accelerator, root, every_steps=1, keep_best=Best("loss")) as manager:
        manager.resume()
        for loss in losses:
            job.train(1)
            manager.save_if_due({"loss": loss})
        manager.save_state()


def test_saving_a_step_again_keeps_its_metrics(tmp_path):
    for losses in ([2, 1], [], [9]):
        run_ranks(end_with_a_save, 1, tmp_path, losses)
    assert [(entry.step, entry.metrics) for entry in accel_ckpt.ls(tmp_path)] == [(2, {"loss": 1}), (3, {"loss": 9})]


def on_a_volume(root):
    (closed := root / "lost+found").mkdir()
    listdir = os.listdir

    def as_a_user(path):
        if str(path) == str(closed):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return listdir(path)

    with mock.patch("os.listdir", as_a_user):
        with pytest.raises(CheckpointError, match="Permission denied"):
            LocalPath(closed).names()
        train(root, 2, "single", keep_last=1)


def test_a_volumes_closed_folder_is_no_obstacle(tmp_path):
    run_ranks(on_a_volume, 1, tmp_path)
    assert names_in(tmp_path) == ["checkpoint-2", "lost+found"]


def with_two_managers(root):
    job, prepare = Job("single"), ByMarker.prepare
    job.train(1)
    mock.patch.object(ByMarker, "prepare", lambda *arguments: time.sleep(0.3) or prepare(*arguments)).start()
    (first := CheckpointManager(job.accelerator, root, background=True)).save_state()
    CheckpointManager(job.accelerator, root).save_state(root / "best")
    first.close()


def test_a_second_manager_does_not_clear_away_a_save_in_flight(tmp_path):
    run_ranks(with_two_managers, 1, tmp_path)
    assert [accel_ckpt.verify(tmp_path / name).ok for name in ("checkpoint-1", "best")] == [True, True]
