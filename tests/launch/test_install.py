"""`install`, under scripts that do not know of it."""

import os
import pickle
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointManager
from accel_ckpt.training.cluster import roll_call
from tests.launch import script
from tests.support import files
from tests.support.jobs import Job, assert_same_tensors, full_weights
from tests.support.marks import needs_trainer_on_cpu_ranks
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On, RecordingTrainer, new_trainer
from tests.training.cluster.test_nodes import move_in


def names_in(run):
    return [each.name for each in accel_ckpt.ls(run) if each.state == "complete"]


def installed(function, *arguments, **options):
    accel_ckpt.install(**options)
    accel_ckpt.install()
    return function(*arguments), list(logged)


def test_a_script_that_is_killed_in_mid_save_goes_on_at_its_next_start(tmp_path):
    world, _, weights = run_ranks(script.train, 2, tmp_path / "stock")[0]
    with pytest.raises(RanksFailed):
        run_ranks(installed, 2, script.train, tmp_path / "run", 4, background=True)
    assert (tmp_path / "run/checkpoint-4").is_dir()
    result, log = run_ranks(installed, 2, script.train, tmp_path / "run", background=True, every_minutes=5)[0]
    assert result == (2, 2, weights) == (world, 2, weights)
    assert names_in(tmp_path / "run") == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    assert sum("Active: " in line for line in log) == sum("`every_minutes` had no effect" in line for line in log) == 1


def epochs_of_a_shuffled_loader(root, first):
    job, orders = Job("ddp"), []
    loader = job.accelerator.prepare(DataLoader(range(16), batch_size=2, shuffle=True))
    if first:
        job.accelerator.load_state(root / f"epoch_{first - 1}")
    for epoch in range(first, 3):
        orders.append([batch.tolist() for batch in loader])
        job.accelerator.save_state(root / f"epoch_{epoch}")
    return orders


def test_a_save_between_epochs_keeps_the_order_of_the_next(tmp_path):
    unbroken = run_ranks(epochs_of_a_shuffled_loader, 2, tmp_path / "stock", 0)
    run_ranks(installed, 2, epochs_of_a_shuffled_loader, tmp_path / "run", 0)
    resumed = run_ranks(installed, 2, epochs_of_a_shuffled_loader, tmp_path / "run", 1)
    assert [orders for orders, _ in resumed] == [orders[1:] for orders in unbroken]
    assert unbroken[0][0] != unbroken[0][1]


def save_or_load(backend, root, seed):
    """Each rank has a folder of its own, as when the name has a time in it."""
    job = Job(backend, seed=seed)
    folder = root / f"at-{job.rank}"
    if seed:
        job.accelerator.load_state(input_dir=folder)
    else:
        job.train(2)
        assert job.accelerator.save_state(output_dir=folder) == root / "at-0"
        (folder / "notes.txt").write_text("mine")
    return job.train(2)


@pytest.mark.parametrize("backend", [pytest.param("ddp", marks=pytest.mark.wider), "zero3"])
def test_another_folder_on_each_rank(tmp_path, backend):
    first, second = (run_ranks(installed, 2, save_or_load, backend, tmp_path, seed) for seed in (0, 1))
    assert [losses for losses, _ in first] == [losses for losses, _ in second]
    assert "goes, whole, into rank 0's" in "".join(first[0][1])


def with_a_time_in_the_path(root):
    rank = os.environ["RANK"]
    job = Job("ddp", project_config=(project := ProjectConfiguration(str(root / f"automatic-{rank}"))))
    job.accelerator.save_state(named := root / f"named-{rank}/checkpoint-1")
    job.accelerator.load_state(named)
    project.automatic_checkpoint_naming, project.iteration = True, 0
    job.accelerator.save_state()


def with_a_time_in_the_output_dir(root):
    new_trainer("ddp", root / f"trainer-{os.environ['RANK']}", callback=None, max_steps=4).train()


def test_a_time_higher_up_in_the_path(tmp_path):
    for job in (with_a_time_in_the_path, with_a_time_in_the_output_dir):
        run_ranks(installed, 2, job, tmp_path, keep_last=2)
    for name in ("named-0/checkpoint-1", "automatic-0/checkpoints/checkpoint_0", "trainer-0/checkpoint-4"):
        assert accel_ckpt.verify(tmp_path / name).ok
    assert not list(tmp_path.glob("*-1/**/*.p*"))


def load_apart(root):
    job, weights = Job("ddp"), []
    for step in (0, 1):
        job.train(1)
        job.accelerator.save_state(root / f"step{step}")
        weights.append(job.weights())
    job.accelerator.load_state(root / f"step{job.rank}")
    assert_same_tensors(job.weights(), weights[job.rank])
    job.accelerator.load_state(root / "step1")
    assert job.rank or "Proved" in logged[-1]
    with mock.patch.dict(roll_call.PATIENCE, {True: 0.5, None: 0.5}):
        job.accelerator.load_state(root / "step0") if job.rank == 0 else None
    job.accelerator.wait_for_everyone()
    assert_same_tensors(job.weights(), weights[job.rank])


def test_ranks_that_load_different_checkpoints_or_alone_get_what_they_name(tmp_path):
    _, log = run_ranks(installed, 2, load_apart, tmp_path)[0]
    assert "do not all load one checkpoint" in "".join(log)


def load_in_turn(root):
    job = Job("ddp")
    job.train(2)
    job.accelerator.save_state(root / "first")
    saved, job = job.weights(), Job("ddp", seed=1)
    with mock.patch.dict(roll_call.PATIENCE, {True: 0.5, None: 0.5}):
        with job.accelerator.main_process_first():
            job.accelerator.load_state(root / "first")
        assert_same_tensors(job.weights(), saved)
        job.train(1)
        job.accelerator.save_state(root / "best") if job.rank == 0 else None
        saved, _ = job.weights(), job.train(1)
        with job.accelerator.main_process_first():
            job.accelerator.load_state(root / "best")
    assert_same_tensors(job.weights(), saved)


@pytest.mark.wider
def test_ranks_may_load_one_after_the_other(tmp_path):
    run_ranks(installed, 2, load_in_turn, tmp_path, deadline=40)


def change_the_project(root):
    project = ProjectConfiguration(str(root / "first"), automatic_checkpoint_naming=True, total_limit=1)
    job = Job("single", project_config=project)
    for stage in ("first", "second"):
        project.set_directories(str(root / stage))
        job.accelerator.save_state(), job.accelerator.save_state()
        project.automatic_checkpoint_naming = False
        job.accelerator.save_state(root / f"best-{stage}")
        project.automatic_checkpoint_naming = True
    job.accelerator.end_training()
    job.accelerator.free_memory()
    assert pickle.loads(pickle.dumps(job.accelerator)).project_dir == str(root / "second")
    return sorted(str(file.parent.relative_to(root)) for file in root.rglob("optimizer.bin"))


def test_a_project_that_changes_between_saves_leaves_the_folders_that_stock_does(tmp_path):
    [stock] = run_ranks(change_the_project, 1, tmp_path / "stock")
    [(ours, _)] = run_ranks(installed, 1, change_the_project, tmp_path / "ours", background=True)
    assert ours == stock and len(stock) == 4


def folds(root, names):
    trainers = (new_trainer("single", root / name, callback=None, max_steps=4) for name in names)
    return [len(trainer.losses) for trainer in trainers if trainer.train()]


@pytest.mark.parametrize("names", ["aa", "ab"])
def test_a_later_trainer_of_the_script_does_not_resume_an_earlier_one(tmp_path, names):
    [(steps, _)] = run_ranks(installed, 1, folds, tmp_path, names, resume=True, mirror=tmp_path / "mirror")
    assert steps[0] == steps[1] > 0
    if names == "ab":
        shutil.rmtree(tmp_path / "b")
        [(steps, _)] = run_ranks(installed, 1, folds, tmp_path, names, resume=True, mirror=tmp_path / "mirror")
        assert steps == [0, 0]


def beside_a_manager(root):
    job = Job("zero2")
    with CheckpointManager(job.accelerator, root) as manager:
        for step in (1, 2, 3):
            job.train(1)
            job.accelerator.save_state(root / f"checkpoint-{step}") if step != 2 else manager.save_state()
        job.accelerator.save_state(root / "final")


def test_beside_a_manager(tmp_path):
    _, log = run_ranks(installed, 2, beside_a_manager, tmp_path, keep_last=2)[0]
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-3", "final"]
    assert "count only folders named checkpoint-N" in "".join(log)


def on_each_node(disks, backend):
    move_in(disks)
    job = Job(backend, project_config=ProjectConfiguration(save_on_each_node=True))
    job.train(1)
    job.accelerator.save_state("checkpoint")


def test_save_on_each_node_gives_each_disk_the_whole(tmp_path):
    run_ranks(installed, 2, on_each_node, disks := [tmp_path / "a", tmp_path / "b"], "ddp")
    assert [accel_ckpt.verify(disk / "checkpoint").ok for disk in disks] == [True, True]
    assert (disks[1] / "checkpoint/optimizer.bin").is_file()


def with_a_moved_name(folder):
    job = Job("ddp")
    with mock.patch("accel_ckpt.training.frontends.accelerate.internals._FIELDS", ["_gone"]):
        job.accelerator.save_state(folder)


def test_what_cannot_be_served_is_left_to_stock(tmp_path):
    _, log = run_ranks(installed, 2, with_a_moved_name, tmp_path)[0]
    assert "as it would without accel_ckpt" in log[-1]
    assert {"model.safetensors", "accel_ckpt.json"} & set(os.listdir(tmp_path)) == {"model.safetensors"}


def framework(backend, root, resumes, die_at=None):
    """It looks for the highest checkpoint itself, or never resumes."""

    def die(state, _):
        if state.global_step == die_at:
            script.die_at_a_write_into(f"checkpoint-{die_at}")

    trainer = new_trainer(backend, root, callback=None, others=[On(on_step_end=die)], max_steps=10)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(root) if resumes and Path(root).is_dir() else None)
    return len(trainer.losses), full_weights(trainer.model)


@pytest.mark.parametrize(
    ("backend", "resumes"),
    [("zero3", True), pytest.param("ddp", False, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks])],
)
def test_a_trainer_that_is_killed_in_mid_save_goes_on(tmp_path, backend, resumes):
    steps, weights = run_ranks(framework, 2, backend, tmp_path / "stock", False)[0]
    options = {"background": True, "resume": not resumes, "keep_last": 2}
    with pytest.raises(RanksFailed):
        run_ranks(installed, 2, framework, backend, tmp_path / "run", resumes, 8, **options)
    (left, resumed), log = run_ranks(installed, 2, framework, backend, tmp_path / "run", resumes, **options)[0]
    assert left == steps * 6 // 10
    assert_same_tensors(resumed, weights)
    assert names_in(tmp_path / "run") == ["checkpoint-8", "checkpoint-10"]
    assert "has waited for a background save" not in "".join(log)


@needs_trainer_on_cpu_ranks
def test_a_link_to_the_last_checkpoint_is_no_second_one(tmp_path):
    run_ranks(installed, 2, framework, "ddp", tmp_path, False)
    (tmp_path / "last-checkpoint").symlink_to("checkpoint-10")
    _, log = run_ranks(installed, 2, framework, "ddp", tmp_path, False, resume=True)[0]
    assert f"INFO: Resumed at step 10 from {tmp_path}/checkpoint-10" in log
    assert names_in(tmp_path) == ["checkpoint-4", "checkpoint-8", "checkpoint-10"]


def with_a_callback_that_copies_the_weights(root):
    """Frameworks read them there, to split off a value head for one."""

    class Copy(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if args.should_save:
                folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
                save_file(load_file(folder / "model.safetensors"), folder / "copy.safetensors")

    trainer = new_trainer("zero3", root, callback=None, others=[Copy()], max_steps=8)
    with mock.patch("os.fsync", lambda _: time.sleep(0.01)):
        trainer.train()
    return full_weights(trainer.model)


def test_a_callback_that_reads_a_background_save_finds_it_whole(tmp_path):
    weights, log = run_ranks(installed, 2, with_a_callback_that_copies_the_weights, tmp_path, background=True)[0]
    assert_same_tensors(load_file(tmp_path / "checkpoint-8/copy.safetensors"), weights)
    assert sum("has waited for a background save" in line for line in log) == 1


def with_a_save_that_looks_above_its_folder(backend, root):
    def save(self, output_dir, state_dict=None):
        Trainer._save(self, output_dir, state_dict)
        shutil.copy(os.path.join(os.path.dirname(output_dir), "args.json"), output_dir)

    RecordingTrainer._save = save
    new_trainer(backend, root, callback=None, max_steps=4).train()


@pytest.mark.parametrize("backend", [pytest.param("ddp", marks=pytest.mark.wider), "zero3"])
def test_a_subclass_finds_the_runs_files_above_the_folder_that_it_saves_to(tmp_path, backend):
    (tmp_path / "args.json").write_text("the run's")
    (tmp_path / ".accel_ckpt.saving.0.checkpoint-2").symlink_to("left by a crash")
    run_ranks(installed, 2, with_a_save_that_looks_above_its_folder, backend, tmp_path, background=True, deadline=40)
    assert (tmp_path / "checkpoint-4/args.json").read_text() == "the run's"
    assert files.names(tmp_path) == ["args.json", "checkpoint-4"]
    assert accel_ckpt.verify(tmp_path).ok


def with_other_arguments(root, steps):
    class Subclass(RecordingTrainer):
        def train(self, *, stage):
            return stage, super().train(resume_from_checkpoint=get_last_checkpoint(root)).global_step

        def save_model(self, output_dir=None, _internal_call=False, note=None):
            super().save_model(output_dir, _internal_call)
            return note

    with mock.patch("tests.support.trainers.RecordingTrainer", Subclass):
        trainer = new_trainer("ddp", root, callback=None, max_steps=steps)
    results = trainer.train(stage="first"), trainer.save_model(root / "noted", note="mine"), len(trainer.losses)
    if trainer.is_world_process_zero():
        trainer.save_model(root / "alone")
    return results


@needs_trainer_on_cpu_ranks
def test_a_subclass_keeps_its_own_arguments_and_results(tmp_path):
    run_ranks(installed, 2, with_other_arguments, tmp_path, 4)
    results, log = run_ranks(installed, 2, with_other_arguments, tmp_path, 6, background=True)[0]
    assert results == (("first", 6), "mine", 2)
    assert "Resumed at step 4" in "".join(log)
    assert_same_tensors(*(load_file(tmp_path / name / "model.safetensors") for name in ("alone", "checkpoint-6")))


def with_housekeeping(root, act):
    """The save is slow, and the script takes it for written."""
    job, fsync = Job("ddp"), os.fsync
    job.train(1)
    job.accelerator.save_state(root / "checkpoint-1")
    with mock.patch("os.fsync", lambda descriptor: time.sleep(0.02) or fsync(descriptor)):
        job.accelerator.save_state(root / "checkpoint-2")
        if job.rank == 0:
            getattr(shutil, act[0])(*(root / name for name in act[1:]))
            names = [entry.name for entry in accel_ckpt.ls(root) if accel_ckpt.verify(entry.path).ok]
        job.accelerator.end_training()
    return job.rank == 0 and names


@pytest.mark.parametrize(
    ("act", "left"),
    [
        (("rmtree", "checkpoint-1"), set()),
        pytest.param(("copytree", "checkpoint-2", "best"), {"checkpoint-1", "best"}, marks=pytest.mark.wider),
    ],
)
def test_a_script_deletes_and_copies_only_once_the_background_save_is_whole(tmp_path, act, left):
    names, _ = run_ranks(installed, 2, with_housekeeping, tmp_path, act, background=True)[0]
    assert set(names) == {"checkpoint-2", *left}


def with_its_own_callback(root, is_added_later):
    trainer = new_trainer("ddp", root, callback=None if is_added_later else {"mirror": root / "own"}, max_steps=4)
    if is_added_later:
        trainer.add_callback(CheckpointCallback(trainer, mirror=root / "own"))
    trainer.train()


@pytest.mark.parametrize("is_added_later", [False, True])
def test_the_scripts_own_callback_wins(tmp_path, is_added_later):
    _, log = run_ranks(installed, 2, with_its_own_callback, tmp_path, is_added_later, mirror=tmp_path / "other")[0]
    assert (names_in(tmp_path / "own"), (tmp_path / "other").exists()) == (["checkpoint-4"], False)
    assert sum("Saved step" in line for line in log) == 1


@pytest.mark.parametrize("options", [{"keep_first": 1}, {"keep_last": 0}, {"background": "later"}])
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        accel_ckpt.install(**options)
