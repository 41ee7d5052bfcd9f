"""Trainers that share a folder each resume their own, whichever of them a restarted script runs."""

from contextlib import suppress

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import accel_ckpt
from accel_ckpt.launch.folds import setup_of
from tests.support.tagged import alone
from tests.support.trainers import On, new_trainer


def steps_trained(root, folds, crash=None):
    """Each fold has other data. `crash` is a fold and a step."""
    accel_ckpt.install(resume=True)
    counts = []
    for fold in folds:

        def fail(state, _, fold=fold):
            if (fold, state.global_step) == crash:
                raise InterruptedError

        options = {"callback": None, "count": 24 + fold, "max_steps": 6, "save_steps": 2}
        trainer = new_trainer("single", root, others=[On(on_step_begin=fail)], **options)
        with suppress(InterruptedError):
            trainer.train()
        counts.append(len(trainer.losses))
    return counts


@pytest.mark.parametrize(
    ("crash", "then", "steps"),
    [
        ((2, 5), [2, 3], [2, 6]),
        pytest.param((2, 1), [2, 3], [6, 6], marks=pytest.mark.wider),
        pytest.param((2, 3), [1, 2], [0, 4], marks=pytest.mark.wider),
    ],
)
def test_a_restarted_script_may_skip_the_folds_that_have_finished(tmp_path, crash, then, steps):
    assert alone(steps_trained, tmp_path, [1, 2], crash) == [6, crash[1]]
    assert alone(steps_trained, tmp_path, then) == steps


def test_a_retry_in_the_same_process_is_the_same_trainer(tmp_path):
    assert alone(steps_trained, tmp_path, [1, 1], (1, 5)) == [5, 1]


class Untouchable(torch.utils.data.Dataset):
    def __init__(self, rows, path):
        self.rows, self.path = rows, path

    def __getitem__(self, index):
        raise AssertionError("It was read.")


def test_a_setup_tells_splits_apart_without_reading_the_dataset():
    def of(dataset):
        arguments = type("Arguments", (), {"seed": 1, "learning_rate": 0.1})
        return setup_of(type("Trainer", (), {"train_dataset": dataset, "args": arguments}))

    rows = Untouchable(["a", "b", "c"], "/scratch/1")
    kinds = [Subset(rows, [0, 1]), Subset(rows, [0, 2]), rows, Untouchable(["a", "b", "d"], "")]
    kinds += [TensorDataset(torch.zeros(4, 2)), TensorDataset(torch.ones(4, 2)), None]
    assert len(set(map(of, kinds))) == len(kinds)
    assert of(rows) == of(Untouchable(["a", "b", "c"], "/scratch/2"))
