"""Autosaves on real ranks. Rank 0 wants one at every step here, so with the vote's delay one comes at every second."""

import errno
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointManager
from accel_ckpt.catalog.rules import Retention
from accel_ckpt.launch.options import as_variables
from accel_ckpt.store.manifest import Manifest, now
from accel_ckpt.training.autosave.folder import AutosaveFolder
from accel_ckpt.training.autosave.pace import Pace
from accel_ckpt.training.config import Config
from accel_ckpt.training.frontends.attachment import attached_to
from accel_ckpt.training.run import Run
from tests.support import ranks
from tests.support.data import job_with_loader
from tests.support.jobs import assert_same_tensors, full_weights
from tests.support.marks import needs_trainer_on_cpu_ranks, wider_cases
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.trainers import On, RecordingTrainer, new_trainer

STEPS = 12


def always_due(mount):
    mock.patch.object(Pace, "is_due", lambda *_: True).start()
    mock.patch("accel_ckpt.training.autosave.folder.kind_of_mount", lambda _: mount).start()
    mock.patch("accel_ckpt.training.autosave.folder._LEFT_TO_OTHERS", 0).start()  # The real disk may be nearly full.


def die():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def on_node(fast):
    return fast and Path(str(fast).format(node=os.environ["RANK"]))


def by_manager(backend, root, fast, kill_at=None, mount="tmpfs", prepare=None, **options):
    always_due(mount)
    job, loader = job_with_loader(backend, "shuffled")
    assert job.world == 2
    if prepare:
        prepare()
    losses, root = [], on_node(root)
    with CheckpointManager(job.accelerator, root, autosave=on_node(fast), **{"every_steps": 5} | options) as manager:
        progress = manager.resume()
        step = start = progress.step if progress else 0
        for batch in manager.batches(loader, epochs=2):
            losses.append(job.step(batch))
            step += 1
            saved = manager.save_if_due()
            assert saved is None or saved.parent == root
            torch.rand(1)  # As an evaluation would.
            manager.wait()
            if step - 1 == kill_at:
                die()
            if step == STEPS:
                break
        has_snapshot = bool(manager._core.saver._snapshots.buffers.held())
    return {"start": start, "losses": losses, "weights": job.weights(), "log": ranks.logged, "snapshot": has_snapshot}


def by_trainer(backend, root, fast, kill_at=None, mount="tmpfs", prepare=None, **arguments):
    always_due(mount)
    callback, saves = CheckpointCallback(autosave=on_node(fast)), []

    def before_a_step(state, _):
        callback.wait()
        if state.global_step - 1 == kill_at:
            die()

    events = On(on_step_begin=before_a_step, on_save=lambda state, _: saves.append(state.global_step))
    trainer = new_trainer(backend, root, callback=None, others=[events, callback], **{"save_steps": 5} | arguments)
    assert trainer.args.world_size == 2
    if prepare:
        prepare()
    trainer.train(resume_from_checkpoint=True)
    start, weights = STEPS - len(trainer.losses), full_weights(trainer.model)
    return {"start": start, "losses": trainer.losses, "weights": weights, "log": ranks.logged, "on_save": saves}


def run(job, *arguments, **options):
    return run_ranks(job, 2, *arguments, deadline=60, **options)[0]


def kill(job, *arguments, **options):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(job, 2, *arguments, deadline=60, grace=5, **options)
    assert failure.value.exit_codes == [-signal.SIGKILL] * 2, failure.value


def autosaves_in(fast):
    return sorted(folder.name for folder in fast.glob("*/*") if folder.is_dir())


def names_in(root):
    return [(entry.name, entry.state) for entry in accel_ckpt.ls(root)]


def assert_goes_on_as(unbroken, resumed, start):
    assert resumed["start"] == start, resumed["log"]
    assert resumed["losses"] == unbroken["losses"][start:]
    assert_same_tensors(resumed["weights"], unbroken["weights"])


@pytest.mark.parametrize(
    ("job", "backend", "mount"),
    [
        (by_manager, "ddp", "tmpfs"),
        pytest.param(by_manager, "ddp", "ext4", marks=pytest.mark.wider),
        pytest.param(by_manager, "zero3", "tmpfs", marks=pytest.mark.wider),
        pytest.param(by_manager, "zero3", "ext4", marks=pytest.mark.wider),
        pytest.param(by_manager, "fsdp", "tmpfs", marks=pytest.mark.wider),
        pytest.param(by_manager, "fsdp", "ext4", marks=pytest.mark.wider),
        pytest.param(by_trainer, "ddp", "tmpfs", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param(by_trainer, "ddp", "ext4", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        (by_trainer, "zero3", "tmpfs"),
        pytest.param(by_trainer, "zero3", "ext4", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param(by_trainer, "fsdp", "tmpfs", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param(by_trainer, "fsdp", "ext4", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_a_killed_job_goes_on_from_its_autosave_to_the_unbroken_runs_weights(job, backend, mount, tmp_path):
    root, fast = tmp_path / "run", tmp_path / "fast"
    unbroken = run(job, backend, tmp_path / "unbroken", None)
    kill(job, backend, root, fast, kill_at=7, mount=mount)
    assert autosaves_in(fast) == ["checkpoint-7"]
    assert names_in(root) == [("checkpoint-5", "complete")]
    if backend != "ddp" or job is by_manager:
        copies = {*fast.glob("*/*/unsharded"), *(fast.glob("*/*/*.safetensors") if backend != "ddp" else ())}
        assert not copies
    resumed = run(job, backend, root, fast, mount=mount)
    assert_goes_on_as(unbroken, resumed, 7)
    assert not [line for line in resumed["log"] if not line.startswith("INFO")]
    assert names_in(root) == names_in(tmp_path / "unbroken")
    assert not list(fast.iterdir())
    assert not list(root.glob("accel_ckpt.autosave*"))
    if job is by_manager:
        assert resumed["snapshot"] == (mount != "tmpfs")
    else:
        assert resumed["on_save"] == [10, 12]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(by_manager, "ddp", tmp_path_factory.mktemp("unbroken"), None)


@pytest.mark.parametrize("lost", [*wider_cases([None, 0]), 1])
@pytest.mark.parametrize(
    ("job", "backend"),
    [
        (by_manager, "ddp"),
        pytest.param(by_trainer, "zero3", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param(by_trainer, "fsdp", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_two_nodes_take_an_autosave_only_if_both_have_it(job, backend, lost, tmp_path):
    root, fast = tmp_path / "run", tmp_path / "node-{node}"
    unbroken = run(job, backend, tmp_path / "unbroken", None)
    kill(job, backend, root, fast, kill_at=7)
    assert autosaves_in(tmp_path / "node-0") == autosaves_in(tmp_path / "node-1") == ["checkpoint-7"]
    if lost is not None:
        shutil.rmtree(tmp_path / f"node-{lost}")
    resumed = run(job, backend, root, fast)
    assert_goes_on_as(unbroken, resumed, 7 if lost is None else 5)
    assert any("on every node" in line for line in resumed["log"]) == (lost is not None)
    assert not list(tmp_path.glob("node-*/*"))


@pytest.mark.wider
def test_storage_speaks_of_the_runs_folder_alone(unbroken, tmp_path):
    arguments = by_manager, "ddp", tmp_path / "run", tmp_path / "node-{node}"
    kill(*arguments, kill_at=7, storage="shared", background="overlap")
    assert_goes_on_as(unbroken, run(*arguments, storage="shared", background="overlap"), 7)


@pytest.mark.wider
def test_a_run_on_the_nodes_own_disks_goes_on_from_its_autosave_and_uploads_what_was_left(unbroken, tmp_path):
    arguments, mirror = (by_manager, "ddp", tmp_path / "disk-{node}/run", tmp_path / "node-{node}"), tmp_path / "mirror"
    kill(*arguments, kill_at=7)
    assert_goes_on_as(unbroken, run(*arguments, mirror=mirror), 7)
    assert names_in(mirror) == [(f"checkpoint-{step}", "complete, on 2 nodes") for step in (5, 10)]
    assert not [*tmp_path.glob("node-*/*"), *tmp_path.glob("disk-*/run/accel_ckpt.autosave")]


def by_install(root, fast, kill_at=None):
    always_due("tmpfs")
    accel_ckpt.install(autosave=fast, resume=True)

    def before_a_step(state, _):
        attached_to(trainer).wait()
        if state.global_step == kill_at:
            die()

    trainer = new_trainer("ddp", root, callback=None, others=[On(on_step_begin=before_a_step)], save_strategy="no")
    trainer.train()
    return {"start": STEPS - len(trainer.losses), "losses": trainer.losses, "weights": full_weights(trainer.model)}


@needs_trainer_on_cpu_ranks
def test_an_unedited_trainer_that_never_saves_goes_on_from_its_autosave(tmp_path):
    unbroken = run(by_install, tmp_path / "unbroken", None)
    kill(by_install, tmp_path / "run", tmp_path / "fast", kill_at=8)
    assert_goes_on_as(unbroken, run(by_install, tmp_path / "run", tmp_path / "fast") | {"log": []}, 8)


@pytest.mark.parametrize(
    "job", [by_manager, pytest.param(by_trainer, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks])]
)
def test_a_rollback_outdates_an_autosave_and_a_later_one_keeps_its_skipped_data(job, tmp_path):
    root, fast = tmp_path / "run", tmp_path / "fast"
    kill(job, "ddp", root, fast, kill_at=7)
    accel_ckpt.rollback(root, to=5, skip_steps=1)
    rolled_back = run(job, "ddp", shutil.copytree(root, tmp_path / "copy"), None)
    kill(job, "ddp", root, fast, kill_at=7)
    resumed = run(job, "ddp", root, fast)
    assert (rolled_back["start"], resumed["start"]) == (5, 7)
    assert_same_tensors(resumed["weights"], rolled_back["weights"])


def test_a_run_takes_and_removes_only_its_own_autosaves(unbroken, tmp_path):
    root, fast = tmp_path / "run", tmp_path / "fast"
    kill(by_manager, "ddp", root, fast, kill_at=2)
    assert not accel_ckpt.ls(root)
    assert run(by_manager, "ddp", shutil.copytree(root, tmp_path / "other/run"), fast)["start"] == 0
    assert autosaves_in(fast) == ["checkpoint-2"]
    root.rename(tmp_path / "first")
    kept = shutil.copytree(fast, tmp_path / "kept")
    assert run(by_manager, "ddp", root, fast)["start"] == 0
    shutil.rmtree(root)
    assert_goes_on_as(unbroken, run(by_manager, "ddp", (tmp_path / "first").rename(root), kept), 2)


def with_little_room():
    usage = shutil.disk_usage
    mock.patch(
        "shutil.disk_usage", lambda at: usage(at)._replace(free=999) if "/fast" in str(at) else usage(at)
    ).start()


def with_little_memory():
    mock.patch("accel_ckpt.training.autosave.folder.available_memory", lambda: 999).start()


def filling_up_on_one_rank():
    pwrite = os.pwrite

    def write(descriptor, *rest):
        if dist.get_rank() == 1 and "/fast/" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, *rest)

    mock.patch("os.pwrite", write).start()


@pytest.mark.parametrize(
    ("job", "backend", "mount", "prepare"),
    [
        pytest.param(by_manager, "ddp", "tmpfs", with_little_room, marks=pytest.mark.wider),
        pytest.param(by_manager, "ddp", "tmpfs", with_little_memory, marks=pytest.mark.wider),
        pytest.param(by_manager, "fsdp", "ext4", filling_up_on_one_rank, marks=pytest.mark.wider),
        pytest.param(
            by_trainer, "fsdp", "tmpfs", filling_up_on_one_rank, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]
        ),
        pytest.param(by_trainer, "zero3", "tmpfs", filling_up_on_one_rank, marks=needs_trainer_on_cpu_ranks),
        pytest.param(
            by_trainer, "ddp", "ext4", filling_up_on_one_rank, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]
        ),
    ],
)
def test_a_folder_that_is_too_small_costs_only_the_autosaves(job, backend, mount, prepare, tmp_path):
    unbroken, fast = run(job, backend, tmp_path / "unbroken", None), tmp_path / "fast"
    fast.mkdir()
    result = run(job, backend, tmp_path / "run", fast, mount=mount, prepare=prepare)
    assert_goes_on_as(unbroken, result, 0)
    assert len([line for line in result["log"] if "An autosave to" in line]) == 1
    assert not [line for line in result["log"] if "Autosaved" in line]
    assert names_in(tmp_path / "run") == names_in(tmp_path / "unbroken")


def test_a_folder_that_cannot_be_used_costs_only_the_autosaves(unbroken, tmp_path):
    (tmp_path / "fast").touch()
    result = run(by_manager, "ddp", tmp_path / "run", tmp_path / "fast")
    assert_goes_on_as(unbroken, result, 0)
    assert [line for line in result["log"] if "An autosave to" in line and "is a file" in line]


@pytest.mark.wider
def test_a_link_in_place_of_the_runs_own_folder_is_neither_loaded_nor_emptied(tmp_path):
    root, fast = tmp_path / "run", tmp_path / "fast"
    kill(by_manager, "ddp", root, fast, kill_at=2)
    [own] = fast.iterdir()
    own.symlink_to(own.rename(tmp_path / "elsewhere"))
    assert run(by_manager, "ddp", root, fast)["start"] == 0
    assert (tmp_path / "elsewhere/checkpoint-2/accel_ckpt.json").exists()


@pytest.mark.wider
def test_what_the_user_keeps_of_an_autosave_stays(unbroken, tmp_path):
    root, fast = tmp_path / "run", tmp_path / "fast"
    kill(by_manager, "ddp", root, fast, kill_at=2)
    [autosave] = fast.glob("*/checkpoint-2")
    copy, notes = shutil.copytree(autosave, autosave.with_name("a copy")), autosave.with_name("notes.txt")
    notes.write_text("Before the crash.")
    autosave.symlink_to(autosave.rename(tmp_path / "kept"))
    assert_goes_on_as(unbroken, run(by_manager, "ddp", root, fast), 2)
    assert sorted(autosave.parent.iterdir()) == [copy, notes]
    assert (copy / "accel_ckpt.json").exists() and (tmp_path / "kept/accel_ckpt.json").exists()


def test_only_autosaves_are_removed_and_a_removal_that_broke_off_is_finished(tmp_path):
    folder = AutosaveFolder(tmp_path / "fast", Run(tmp_path / "run", Retention()))
    folder.lock()
    for name in ("plots", "checkpoint-1", "checkpoint-2", "checkpoint-3", ".checkpoint-4.accel_ckpt.new"):
        (folder.path / name).mkdir()
        (folder.path / name / "optimizer.bin").write_text(name)
    (folder.path / "newest").symlink_to("checkpoint-1")
    manifest = Manifest(
        id="a", created=now(), name="checkpoint-3", step=3, optimizer_steps=3, world_size=1, models=[], files={}
    )
    (folder.path / "checkpoint-3/accel_ckpt.json").write_bytes(manifest.to_bytes())
    with mock.patch("accel_ckpt.store.disk.empty", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        folder.remove_all(but=".checkpoint-4.accel_ckpt.new")
    assert not (folder.path / "checkpoint-3/accel_ckpt.json").exists()
    (folder.path / "checkpoint-2/.accel_ckpt.staging").mkdir()
    folder.remove_all()
    folder.release()
    assert sorted(os.listdir(folder.path)) == ["checkpoint-1", "newest", "plots"]


@pytest.mark.wider
@needs_trainer_on_cpu_ranks
def test_an_autosave_is_whole_where_trainer_saves_only_the_model_and_evaluates(tmp_path):
    arguments = {"save_only_model": True, "eval_strategy": "epoch", "save_steps": 100}
    unbroken = run(by_trainer, "ddp", tmp_path / "unbroken", None, **arguments)
    kill(by_trainer, "ddp", tmp_path / "run", tmp_path / "fast", kill_at=6, **arguments)
    assert_goes_on_as(unbroken, run(by_trainer, "ddp", tmp_path / "run", tmp_path / "fast", **arguments), 6)


def by_a_subclass(root, loads_itself):
    always_due("tmpfs")
    calls = []

    def save(self, *given):
        calls.append(self.state.global_step)
        super(RecordingTrainer, self)._save_checkpoint(*given)

    RecordingTrainer._save_checkpoint = save
    if loads_itself:
        RecordingTrainer._load_from_checkpoint = transformers.Trainer._load_from_checkpoint
    new_trainer("single", root / "run", callback={"autosave": root / "fast"}, max_steps=4).train()
    return calls, "\n".join(ranks.logged)


@pytest.mark.parametrize("loads_itself", [False, True])
def test_a_subclasses_save_is_not_called_for_an_autosave(loads_itself, tmp_path):
    [(calls, log)] = run_ranks(by_a_subclass, 1, tmp_path, loads_itself, deadline=60)
    assert calls == [4]
    assert ("Autosaved step" in log, "gets no autosaves" in log) == (not loads_itself, loads_itself)


def test_the_pause_is_a_hundred_times_the_cost_and_doubles_after_a_failure():
    with mock.patch("time.monotonic", return_value=0.0) as clock:

        def is_due_first_at(seconds, last_save=0.0):
            clock.return_value = seconds - 1
            is_early = pace.is_due(last_save)
            clock.return_value = seconds + 1e-6
            return pace.is_due(last_save) and not is_early

        pace = Pace(lambda: 970_000_000)
        assert is_due_first_at(100)
        pace.note_success(50.0)
        assert is_due_first_at(200)
        pace.note_success(3.0)
        assert is_due_first_at(550, last_save=250)
        pace.note_failure()
        assert is_due_first_at(1150)


def test_the_option_takes_only_a_folder():
    for wrong in (True, "", "s3://bucket/fast"):
        with pytest.raises(ValueError, match="`autosave` is a folder"):
            Config(autosave=wrong)
    assert as_variables({"autosave": "fast"}, {}) == {"ACCEL_CKPT_AUTOSAVE": str(Path.cwd() / "fast")}
