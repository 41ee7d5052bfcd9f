"""Trainer's data and random numbers after a resume, against a plain Trainer's unbroken run."""

import multiprocessing
import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers

import accel_ckpt
from accel_ckpt import CheckpointCallback
from tests.support import data, files
from tests.support.jobs import VOCABULARY, assert_same_tensors, full_weights
from tests.support.marks import wider_cases
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On, new_trainer

CAN_PLACE = hasattr(transformers.Trainer, "_init_training_state")


def row(index):
    return {"input_ids": data.sample(index), "labels": data.sample(index)}


class Passes(torch.utils.data.IterableDataset):
    """Has no length, and another order in each pass."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(row, random.Random(self.epoch).sample(range(12), 12))


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.own = np.random.default_rng(3)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        tokens = data.sample(index)
        tokens[-3:] = torch.tensor([random.randrange(9), torch.randint(9, ()), self.own.integers(9)])
        return {"input_ids": tokens, "labels": tokens}


class Vocabulary(transformers.ByT5Tokenizer):
    def __len__(self):
        return VOCABULARY


def draw(*_):
    torch.rand(1), random.random()


def build(root, stream=False, augmented=False, masking=None, events=(), **options):
    multiprocessing.current_process().name = "MainProcess"  # By that name, a seeded collator knows it is no worker.
    backend = "single" if os.environ["WORLD_SIZE"] == "1" else "ddp"
    trainer = new_trainer(backend, root, count=12, others=[On(**dict.fromkeys(events, draw))], **options)
    trainer.args._setup_devices = torch.device("cpu")  # transformers 4.57 cannot load onto "cpu:0".
    if stream or augmented:
        trainer.train_dataset = Passes() if stream else Augmented()
    if masking is not None:
        tokenizer = Vocabulary(extra_ids=0)
        tokenizer.mask_token = tokenizer.unk_token
        trainer.data_collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.6, **masking)
    return trainer


def outcome(trainer, resume):
    trainer.train(resume_from_checkpoint=resume)
    evaluations = [(entry["step"], entry["eval_loss"]) for entry in trainer.state.log_history if "eval_loss" in entry]
    return trainer.losses, evaluations, full_weights(trainer.model)


def unbroken_and_resumed(root, stops, options):
    """A plain Trainer, ours, and then a chain of resumes, each from a checkpoint that the one before it wrote.

    Before them come the batches that the plain Trainer had taken at each step.
    """
    options = {"max_steps": 8, "save_steps": 1} | options
    local_rank, batches = os.environ["LOCAL_RANK"], {0: 0}

    def run(name, resume=None, **changes):
        os.environ["LOCAL_RANK"] = local_rank
        trainer = build(root / name, **options | changes)
        trainer.add_callback(
            On(on_step_end=lambda state, _: batches.setdefault(state.global_step, len(trainer.losses)))
        )
        return outcome(trainer, resume and str(root / resume))

    saving = {} if "on_save" in options.get("events", ()) else {"save_strategy": "no"}
    runs = [run("plain", callback=None, **saving), run("0")]
    runs += [
        run(str(stop), f"{last}/checkpoint-{stop}", seed=1) for last, stop in zip([0, *stops], stops, strict=False)
    ]
    assert not [line for line in logged if line.startswith("WARNING")]
    return batches, *runs


EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
PERSISTENT = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
CASES = {
    "a masked stream, accumulating": (1, [1, 2, 3], {"stream": True, "masking": {}, "gradient_accumulation_steps": 4}),
    "masking": (1, [1, 6], {"masking": {}}),
    "augmentation": (2, [1, 2, 5], {"augmented": True, "gradient_accumulation_steps": 2, "max_steps": 6}),
    "callbacks that draw": (1, [2, 6], {"events": ["on_save", "on_epoch_begin", "on_step_end"]}),
    "an epoch's end after the save": (1, [6], {"events": ["on_epoch_end"], "eval_strategy": "epoch"}),
}
WIDER_CASES = {
    "evaluations in persistent workers": (1, [1, 2, 3], {**PERSISTENT, **EVALUATING}),
    "a stream": (1, [6, 7], {"stream": True}),
    "a dispatched stream": (2, [3, 4], {"stream": True, "masking": {"seed": 5}, "max_steps": 7}),
    "a sharded stream": (2, [3, 5], {"stream": True, "accelerator_config": {"dispatch_batches": False}}),
    "a stream with a worker": (1, [7], {"stream": True, "masking": {}, "dataloader_num_workers": 1}),
    "masking in workers": (1, [1, 6], {"masking": {}, "dataloader_num_workers": 2}),
    "seeded masking in persistent workers": (1, [3, 6, 7], {"masking": {"seed": 5}, **PERSISTENT}),
    "seeded masking": (1, [2, 6, 7], {"masking": {"seed": 5}, "remove_unused_columns": True, **EVALUATING}),
}


@pytest.mark.parametrize("case", [*CASES, *wider_cases(WIDER_CASES)])
def test_resumes_equal_a_plain_trainers_unbroken_run(tmp_path, case):
    world, stops, options = (CASES | WIDER_CASES)[case]
    if not CAN_PLACE and case in ("an epoch's end after the save", "a masked stream, accumulating"):
        pytest.skip("this Trainer cannot be placed at an epoch's end, nor step on a stream's last, short window")
    for batches, (losses, evaluations, weights), *ours in run_ranks(
        unbroken_and_resumed, world, tmp_path, stops, options
    ):
        for stop, (rest, evaluated, reached) in zip([0, *stops], ours, strict=True):
            assert (rest, evaluated) == (losses[batches[stop] :], evaluations)
            assert_same_tensors(reached, weights)


def shuffled_stream(root, options):
    """Compares a resumed Trainer with a plain one, and counts the samples that it reads."""
    import datasets

    local_rank, read = os.environ["LOCAL_RANK"], multiprocessing.Value("i")

    def tokenize(sample):
        read.value += 1
        return row(sample["index"])

    def run(resume=None, **changes):
        os.environ["LOCAL_RANK"], read.value = local_rank, 0
        trainer = build(
            root, masking={}, max_steps=31, save_steps=29, gradient_accumulation_steps=5, **options | changes
        )
        stream = datasets.Dataset.from_dict({"index": range(900)}).to_iterable_dataset(4).shuffle(1, buffer_size=20)
        trainer.train_dataset = stream.map(tokenize, remove_columns="index")
        trainer.train(resume_from_checkpoint=resume)
        return trainer.losses

    plain = run(callback=None, save_strategy="no")
    assert run() == plain
    whole = read.value
    assert run(str(root / "checkpoint-29"), seed=1) == plain[29 * 5 :]
    if local_rank == "0":  # It reads for all.
        assert read.value <= whole / 2


@pytest.mark.parametrize(
    ("world", "workers"), [(1, 0), pytest.param(2, 2, marks=pytest.mark.wider)], ids=["alone", "dispatched"]
)
def test_a_shuffled_stream_goes_on_from_its_state(tmp_path, world, workers):
    pytest.importorskip("datasets", "5.2")
    run_ranks(shuffled_stream, world, tmp_path, {"dataloader_num_workers": workers})


def skipping_in_a_stream(root, accumulation):
    def run(name, resume=None, **options):
        os.environ["LOCAL_RANK"] = "0"
        options = {"max_steps": 7, "save_steps": 2, "gradient_accumulation_steps": accumulation} | options
        (trainer := build(root / name, stream=True, **options)).train(resume_from_checkpoint=resume)
        return trainer.seen

    order, each = run("plain", callback=None, max_steps=17), 2 * accumulation
    for skip in (1, 6 // accumulation - 2, 9):
        run(str(skip), stop_at=2)
        accel_ckpt.rollback(root / str(skip), to=2, skip_steps=skip)
        assert run(str(skip), True, stop_at=4) + run(str(skip), True) == order[each * (2 + skip) :][: each * 5]


@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=pytest.mark.wider), 2])
def test_a_rollback_skips_in_a_stream_and_into_its_next_pass(tmp_path, accumulation):
    run_ranks(skipping_in_a_stream, 1, tmp_path, accumulation)


def skipping_with_its_own_loader(root):
    trainer = build(root, max_steps=4, save_steps=2)
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(trainer.train_dataset, 2)
    trainer.train()
    with pytest.raises(accel_ckpt.CheckpointError, match="has no data position"):
        accel_ckpt.rollback(root, to=2, skip_steps=1)
    assert [each.state for each in accel_ckpt.ls(root)] == ["complete"] * 2


def test_a_skip_that_cannot_be_made_is_refused_at_once(tmp_path):
    run_ranks(skipping_with_its_own_loader, 1, tmp_path)


def evaluating_in_on_save(root, killed_at=None, resume=None, **options):
    def evaluate(state, _):
        if state.global_step == killed_at and trainer.args.process_index == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        trainer.evaluate()

    trainer = build(root, masking={"seed": 5}, max_steps=8, save_steps=2, **options)
    trainer.add_callback(On(on_save=evaluate))
    return outcome(trainer, resume)[:2]


@pytest.mark.parametrize(("world", "killed_at"), [(1, 4), pytest.param(2, 6, marks=pytest.mark.wider)])
def test_a_kill_in_an_evaluation_after_the_save_resumes_exactly(tmp_path, world, killed_at):
    plain = run_ranks(evaluating_in_on_save, world, tmp_path / "plain", callback=None)
    with pytest.raises(RanksFailed, match="-9"):
        run_ranks(evaluating_in_on_save, world, tmp_path / "run", killed_at)
    resumed = run_ranks(evaluating_in_on_save, world, tmp_path / "run", resume=True)
    assert resumed == [(losses[killed_at:], evaluations) for losses, evaluations in plain]


def steps_of_three_starts(root, limit, raised, patience):
    def start(options, patience):
        os.environ["LOCAL_RANK"] = "0"
        stopping = [transformers.EarlyStoppingCallback(patience)] if patience else []
        trainer = new_trainer("single", root, count=12, others=stopping, save_total_limit=2, **options)
        trainer.train(resume_from_checkpoint=True)
        saved = [name for name in files.tree(root) if name.startswith("checkpoint-")]
        return len(trainer.losses), {name: (root / name).stat().st_mtime_ns for name in saved}

    (first, before), (second, after) = start(limit, patience), start(limit, patience)
    assert after == before != {}
    assert [line for line in logged if f"ended at step {first}, so no step is taken" in line]
    return first, second, start(raised, patience * 2)[0]


WORSENING = {"metric_for_best_model": "loss", "greater_is_better": True, "save_steps": 2, **EVALUATING}
WORSENING |= {"load_best_model_at_end": True, "restore_callback_states_from_checkpoint": True}


@pytest.mark.parametrize(
    ("limit", "raised", "patience", "steps"),
    [
        ({"max_steps": 3}, {"max_steps": 5}, 0, (3, 0, 2)),
        ({"num_train_epochs": 0.5}, {"num_train_epochs": 1}, 0, (3, 0, 3)),
        ({"num_train_epochs": 1}, {"num_train_epochs": 1.5}, 0, (6, 0, 3)),
        (WORSENING, WORSENING, 1, (4, 0, 2)),
    ],
)
def test_a_finished_run_takes_no_step_until_it_is_extended(tmp_path, limit, raised, patience, steps):
    assert run_ranks(steps_of_three_starts, 1, tmp_path, limit, raised, patience) == [steps]


def loads_of_a_subclass(root):
    trainer = build(root, callback=None, max_steps=4, save_steps=2)
    loads = []

    class Own(type(trainer)):
        def _load_rng_state(self, checkpoint):
            loads.append(checkpoint)
            super()._load_rng_state(checkpoint)

    trainer.__class__ = Own
    trainer.add_callback(CheckpointCallback(trainer))
    trainer.train()
    shutil.rmtree(root / "checkpoint-4")
    trainer.train(resume_from_checkpoint=True)
    return loads, trainer.losses


def test_a_subclass_loads_the_random_states_in_its_own_way(tmp_path):
    ((loads, losses),) = run_ranks(loads_of_a_subclass, 1, tmp_path)
    assert (loads, losses[4:]) == ([str(tmp_path / "checkpoint-2")], losses[2:4])
