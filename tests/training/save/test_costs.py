"""The figures of each save reach the job's trackers."""

import threading

import pytest
from accelerate.tracking import MLflowTracker, TensorBoardTracker, WandBTracker
from transformers.integrations import TensorBoardCallback

import accel_ckpt
from accel_ckpt import CheckpointManager
from tests.support.jobs import Job
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer

NAMES = {"checkpoint/stall_seconds", "checkpoint/write_seconds", "checkpoint/bytes"}


def recording(kind):
    """The services' own clients are not installed."""
    tracker = kind.__new__(kind)
    tracker.rows, tracker.start, tracker.finish = [], list, list

    def log(values, step=None, **options):
        assert threading.current_thread() is threading.main_thread()
        if kind is MLflowTracker:
            raise ConnectionError("no route")
        tracker.rows.append((step, values, options))

    tracker.log = log
    return tracker


class Columns(TensorBoardTracker):
    """A table takes its columns from the first row."""


def with_trackers(root, background):
    trackers = list(map(recording, (TensorBoardTracker, WandBTracker, Columns, MLflowTracker)))
    job = Job("ddp", log_with=trackers)
    job.accelerator.init_trackers("project")
    with CheckpointManager(job.accelerator, root, every_steps=2, background=background) as manager:
        for _ in range(4):
            job.train(1)
            manager.save_if_due()
    assert not trackers[2].rows
    return trackers[0].rows, trackers[1].rows, [line for line in logged if line.startswith("WARNING")]


@pytest.mark.parametrize("background", [False, "overlap"])
def test_the_manager_reports_to_accelerates_trackers(tmp_path, background):
    (own, wandb, (warning,)), others = run_ranks(with_trackers, 2, tmp_path, background)
    assert others == ([], [], [])
    assert [(step, set(values)) for step, values, _ in own] == [(2, NAMES), (4, NAMES)]
    assert all(value > 0 for _, values, _ in own for value in values.values())
    written = [file for file in (tmp_path / "checkpoint-4").rglob("*") if "unsharded" not in str(file)]
    size = sum(file.stat().st_size for file in written if file.is_file() and file.name != "accel_ckpt.json")
    assert own[1][1]["checkpoint/bytes"] == size
    assert [(step, options) for step, _, options in wandb] == [(None, {"commit": False})] * 2
    assert "ConnectionError: no route" in warning


class Writer:
    def __init__(self):
        self.rows = []

    def add_scalar(self, name, *_):
        self.rows += [name] * name.endswith("checkpoint/bytes")

    def close(self):
        self.rows.append("closed")

    def flush(self):
        pass


def with_a_board(root):
    board = TensorBoardCallback.__new__(TensorBoardCallback)
    board.tb_writer = writer = Writer()
    board.on_train_begin = lambda *_, **__: None
    trainer = new_trainer("ddp", root, callback={"background": True}, others=[board], max_steps=8)
    trainer.train()
    assert not [row for row in trainer.state.log_history if NAMES & row.keys()]
    return writer.rows


def test_the_callback_reports_each_save_before_the_trackers_close(tmp_path):
    *rows, end = run_ranks(with_a_board, 2, tmp_path)[0]
    assert (len(rows), end) == (len(accel_ckpt.ls(tmp_path)), "closed") == (2, "closed")
