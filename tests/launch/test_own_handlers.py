"""Scripts that handle SIGTERM themselves do under `install` what they do without it."""

import os
import signal
import sys
import threading
import time
from functools import partial
from unittest import mock

import pytest

from accel_ckpt import CheckpointManager
from tests.launch.test_install import installed, names_in
from tests.support.jobs import Job
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.trainers import On, new_trainer

ENDINGS = {
    "exit": (lambda: sys.exit(7), 7),
    "_exit": (lambda: os._exit(7), 7),
    "requeue": (lambda: os.system(f"kill -9 {os.getpid():d}"), -signal.SIGKILL),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGTERM), -signal.SIGTERM),
}


def save_in_a_handler(root, backend, number, is_in_a_save, ending, has_manager=False):
    def save_and_end(*_):
        if ending != "_exit":
            signal.signal(number, signal.SIG_DFL)
        saver.save_state(root / "preempted")
        job.accelerator.wait_for_everyone()  # Rank 0 hosts the key-value store.
        ENDINGS[ending][0]()

    def strike(*_):
        if not struck:
            struck.append(number)
            os.kill(os.getpid(), number)

    job, fsync, struck = Job(backend), os.fsync, []
    assert job.accelerator.num_processes == 2
    signal.signal(number, partial(save_and_end))
    saver = CheckpointManager(job.accelerator, root).__enter__() if has_manager else job.accelerator
    job.train(1)
    mock.patch("os.fsync", lambda descriptor: time.sleep(0.01) or fsync(descriptor)).start()
    if is_in_a_save:
        job.accelerator.register_save_state_pre_hook(strike)
    saver.save_state(root / "checkpoint-1")
    strike()


@pytest.mark.parametrize(
    ("case", "background"),
    [
        pytest.param(("ddp", signal.SIGTERM, True, "exit"), False, marks=pytest.mark.wider),
        (("zero2", signal.SIGUSR1, True, "_exit"), True),
        pytest.param(("ddp", signal.SIGTERM, False, "kill"), True, marks=pytest.mark.wider),
        pytest.param(("ddp", signal.SIGXCPU, False, "requeue"), True, marks=pytest.mark.wider),
        pytest.param(("ddp", signal.SIGUSR1, True, "exit", True), False, marks=pytest.mark.wider),
    ],
)
def test_a_handlers_save_and_the_one_that_it_interrupts_are_both_whole(tmp_path, case, background):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(installed, 2, save_in_a_handler, tmp_path, *case, background=background, deadline=60, grace=10)
    assert failure.value.exit_codes == [ENDINGS[case[3]][1]] * 2
    assert set(names_in(tmp_path)) == {"checkpoint-1", "preempted"}


def signal_before_one_rank_has_come(root):
    def save_and_end(*_):
        job.accelerator.save_state(root / "preempted")
        job.accelerator.wait_for_everyone()
        sys.exit(7)

    (job := Job("ddp")).train(1)
    job.accelerator.save_state(root / "checkpoint-1")
    signal.signal(signal.SIGTERM, save_and_end)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    time.sleep(60 * job.rank)
    job.accelerator.save_state(root / "checkpoint-2")


def test_a_handler_saves_while_rank_0_still_waits_for_the_others(tmp_path):
    with pytest.raises(RanksFailed) as failure:
        run_ranks(installed, 2, signal_before_one_rank_has_come, tmp_path, deadline=60, grace=10)
    assert (failure.value.exit_codes, set(names_in(tmp_path))) == ([7, 7], {"checkpoint-1", "preempted"})


def stop_by_a_flag(root):
    def strike(state, _):
        if state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    def stop(_, control):
        control.should_training_stop |= bool(signals)

    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    best = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "load_best_model_at_end": True,
        "save_total_limit": 1,
    }
    trainer = new_trainer("single", root, callback=None, others=[On(on_step_begin=strike, on_step_end=stop)], **best)
    trainer.train()
    return trainer.state.global_step


def test_a_trainer_script_that_stops_by_itself_gets_a_save_and_runs_its_closing_code(tmp_path):
    [(steps, _)] = run_ranks(installed, 1, stop_by_a_flag, tmp_path)
    assert (steps, names_in(tmp_path)) == (3, ["checkpoint-2", "checkpoint-3"])
