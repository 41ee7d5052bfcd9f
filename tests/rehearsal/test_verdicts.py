"""What `rehearse` makes of sound scripts, of scripts that lose state, and of scripts that it cannot serve."""

import pytest

from accel_ckpt import CheckpointManager
from tests.rehearsal import scripts
from tests.support import data, jobs
from tests.support.ranks import run_ranks
from tests.support.rehearsals import rehearse
from tests.support.trainers import new_trainer


@pytest.mark.parametrize(
    ("script", "backend", "options"),
    [
        pytest.param(
            "unedited",
            "single",
            {"gradient_accumulation_steps": 3, "save_steps": 1, "save_total_limit": 1},
            marks=pytest.mark.wider,
        ),
        pytest.param("unedited", "zero3", {"callback": {"background": True, "keep_last": 1}}, marks=pytest.mark.wider),
        pytest.param("unedited", "ddp", {}, marks=pytest.mark.wider),
        pytest.param("unedited", "fsdp", {}, marks=pytest.mark.wider),
        pytest.param(
            "loop",
            "single",
            {"accumulate": 2, "every_steps": 2, "keep_last": 1, "background": "overlap"},
            marks=pytest.mark.wider,
        ),
        ("loop", "fsdp", {}),
        pytest.param("loop", "fsdp1", {}, marks=pytest.mark.wider),
        pytest.param("loop", "ddp", {}, marks=pytest.mark.wider),
        pytest.param("loop", "zero3", {}, marks=pytest.mark.wider),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_script_is_exact(tmp_path, script, backend, options):
    world = 1 if backend == "single" else 2
    found = rehearse(scripts.call, getattr(scripts, script), tmp_path, {"backend": backend, **options}, world=world)
    assert (found.result, found.ranks, found.saved_step, found.last_step) == ("exact", world, 7, 14), found.summary
    assert min(found.bytes, found.stall_seconds, found.load_seconds) > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "step", "thing", "cause"),
    [
        ("a_global", 8, "losses", "batches_seen"),
        pytest.param("a_closure", 8, "weights", "shrink.calls", marks=pytest.mark.wider),
        pytest.param("a_private_generator", 8, "batches", "generator", marks=pytest.mark.wider),
        pytest.param("a_scheduler_that_nobody_knows", 10, "learning rates", "decay", marks=pytest.mark.wider),
        pytest.param("an_order_without_a_seed", 8, "batches", "without a seed", marks=pytest.mark.wider),
        pytest.param("a_loss_without_a_seed", 8, "losses", "without a seed", marks=pytest.mark.wider),
        pytest.param("a_seed_after_the_resume", 8, "losses", "global generator of torch", marks=pytest.mark.wider),
    ],
)
def test_hidden_state_is_caught(tmp_path, script, step, thing, cause):
    found = rehearse(getattr(scripts, script), tmp_path)
    assert (found.result, found.ok) == ("different", False), found.summary
    assert (found.difference.step, found.difference.thing) == (step, thing)
    assert cause in found.difference.cause


@pytest.mark.wider
def test_the_rank_that_differs_is_named(tmp_path):
    found = rehearse(scripts.on_one_rank, tmp_path, world=2)
    assert (found.ranks, found.difference.rank, found.difference.thing) == (2, 1, "losses")


def test_lost_state_that_does_not_reach_the_training_is_named(tmp_path):
    found = rehearse(scripts.an_average_beside_the_model, tmp_path)
    assert (found.result, len(found.notes)) == ("exact", 1)
    assert "another value after a resume: after_step.average." in found.notes[0]


@pytest.mark.parametrize(
    ("options", "notes"),
    [
        ({"callback": {}}, []),
        pytest.param({}, ["under `accel-ckpt run --resume`"], marks=pytest.mark.wider),
        pytest.param(
            {"callback": {}, "learning_rate": 0},
            ["The weights did not change in steps 3 to 4"],
            marks=pytest.mark.wider,
        ),
    ],
)
def test_what_limits_a_result_is_noted(tmp_path, options, notes):
    found = rehearse(scripts.call, scripts.unedited, tmp_path, options, steps=2)
    assert found.result == "exact", found.summary
    assert all(words in note for words, note in zip(notes, found.notes, strict=True))


def test_noise_is_told_from_lost_state(tmp_path):
    found = rehearse(scripts.noisy, tmp_path)
    assert (found.result, found.ok) == ("within noise", True), found.summary
    found = rehearse(scripts.noisy, tmp_path, True)
    assert (found.result, found.difference.step, found.difference.thing) == ("different", 8, "losses")


def note_rates(root, folder):
    """Each start makes a new file, since a rehearsal changes none that exists."""
    notes = folder / f"start-{len(list(folder.glob('start-*')))}"
    trainer = new_trainer("single", root, callback=None, count=64, warmup_steps=3)

    def note(state, control):
        with open(notes, "a") as file:
            file.write(f"{state.global_step} {trainer.rates[-1]} {trainer.losses[-1]}\n")

    trainer.add_callback(scripts.On(on_optimizer_step=note))
    trainer.train()


def test_what_is_rehearsed_is_the_real_runs_beginning(tmp_path):
    run_ranks(note_rates, 1, tmp_path / "a", tmp_path)
    assert rehearse(note_rates, tmp_path / "b", tmp_path, steps=3).ok
    stock, *starts = (file.read_text().splitlines() for file in sorted(tmp_path.glob("start-*")))
    assert starts == [stock[:6], stock[3:6], stock[3:6]] and len(stock) >= 6


@pytest.mark.parametrize(
    ("script", "options", "steps"),
    [pytest.param("loop", {"steps": 5}, (3, 5), marks=pytest.mark.wider), ("unedited", {"max_steps": 9}, (7, 9))],
)
def test_a_short_script_is_rehearsed_as_far_as_it_goes(tmp_path, script, options, steps):
    found = rehearse(scripts.call, getattr(scripts, script), tmp_path, options)
    assert (found.result, found.saved_step, found.last_step) == ("exact", *steps), found.summary
    assert f"ended by itself at step {steps[1]}" in found.notes[-1]


def three_steps_on_each_batch(root):
    job, loader = data.job_with_loader("single", "shuffled", count=80)
    checkpoints = CheckpointManager(job.accelerator, root)
    checkpoints.resume()
    for batch in checkpoints.batches(loader):
        for _ in range(3):
            job.accelerator.backward(jobs.loss_of(job.model, batch))
            job.optimizer.step()
            job.optimizer.zero_grad()
            checkpoints.save_if_due()


@pytest.mark.wider
def test_a_save_that_is_put_off_is_rehearsed_where_it_falls(tmp_path):
    found = rehearse(three_steps_on_each_batch, tmp_path)
    assert (found.result, found.saved_step, found.last_step) == ("exact", 9, 16), found.summary


def folds(root):
    new_trainer("single", root, callback=None).evaluate()
    for seed in range(2):
        new_trainer("single", root, seed=seed, callback=None).train()
        raise AssertionError("the script was not stopped")


@pytest.mark.wider
def test_of_several_trainers_the_first_that_trains_is_rehearsed(tmp_path):
    found = rehearse(folds, tmp_path)
    assert (found.result, found.subject) == ("exact", "RecordingTrainer"), found.summary


def saves_and_loads_by_name(root):
    job, loader = data.job_with_loader("single", "shuffled", count=80)
    checkpoints = CheckpointManager(job.accelerator, root)
    if saved := sorted(root.glob("checkpoint-*"), key=lambda path: int(path.name[11:])):
        checkpoints.load_state(saved[-1])
    for batch in checkpoints.batches(loader):
        job.accelerator.backward(jobs.loss_of(job.model, batch))
        job.optimizer.step()
        job.optimizer.zero_grad()
        checkpoints.save_if_due()
        checkpoints.save_state()


@pytest.mark.wider
def test_a_script_may_save_and_find_its_checkpoints_itself(tmp_path):
    found = rehearse(saves_and_loads_by_name, tmp_path, steps=3)
    assert found.result == "exact", found.summary


def never_trains(root):
    new_trainer("single", root, callback=None).evaluate()


def never_asks(root):
    job, loader = data.job_with_loader("single", "shuffled")
    while True:
        job.accelerator.backward(jobs.loss_of(job.model, next(iter(loader))))
        job.optimizer.step()


def fails(root):
    scripts.loop(root, weigh=lambda: 1 / 0)


def fails_after_a_resume(root):
    is_resumed = (root / "checkpoint-7").exists()
    scripts.loop(root, weigh=lambda: 1 / (1 - is_resumed))


def never_resumes(root):
    scripts.loop(root, resumes=False)


def takes_one_step(root):
    scripts.unedited(root, max_steps=1)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (never_trains, ["ended without a training step"]),
        pytest.param(never_asks, ["70 steps without a Trainer or a call of `save_if_due`"], marks=pytest.mark.wider),
        pytest.param(fails, ["failed with status 1", "ZeroDivisionError"], marks=pytest.mark.wider),
        (fails_after_a_resume, ["The save at step 7 was not resumed", "ZeroDivisionError"]),
        pytest.param(never_resumes, ["began at step 1", "must call `resume()`"], marks=pytest.mark.wider),
        pytest.param(takes_one_step, ["Training ended at step 1"], marks=pytest.mark.wider),
    ],
)
def test_what_cannot_be_rehearsed_is_said(tmp_path, script, words):
    found = rehearse(script, tmp_path)
    assert (found.result, found.ok) == ("failed", False)
    assert [word for word in words if word not in found.summary] == [], found.summary
