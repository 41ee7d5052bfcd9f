"""How a Trainer's run or epoch ends: the best model, the closing deletion, and signals at awkward moments."""

import os
import shutil
import signal
import time

import pytest
import transformers

import accel_ckpt
from tests.support import files
from tests.support.jobs import assert_same_tensors, full_weights
from tests.support.marks import needs_data_position
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.runs import by_trainer
from tests.support.trainers import On, new_trainer

BEST = {"callback": {}, "load_best_model_at_end": True}


def steps_in(run):
    return [entry.step for entry in accel_ckpt.ls(run)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Its best is step 2 of 4."""
    run = tmp_path_factory.mktemp("finished") / "run"
    return run, run_ranks(by_trainer, 1, run, "single", **BEST)[0]


@pytest.mark.parametrize("how", ["fork", "copy"])
def test_the_closing_deletion_stays_out_of_the_run_that_the_best_came_from(finished, tmp_path, how):
    (source, weights), before = finished, files.tree(finished[0])
    resume = str(source / "checkpoint-3") if how == "fork" else bool(shutil.copytree(source, tmp_path / "new"))
    [ended] = run_ranks(by_trainer, 1, tmp_path / "new", "single", resume=resume, save_total_limit=1, **BEST)
    assert files.tree(source) == before and steps_in(tmp_path / "new")
    assert_same_tensors(ended["end"], weights[2])


def test_a_finished_run_that_was_renamed_still_ends_on_its_best(tmp_path):
    [weights] = run_ranks(by_trainer, 1, tmp_path / "old", "single", **BEST)
    [again] = run_ranks(by_trainer, 1, (tmp_path / "old").rename(tmp_path / "new"), "single", resume=True, **BEST)
    assert_same_tensors(again["end"], weights[2])


def stopping_early(root, resume=None):
    """The best is step 2, and the patience ends two steps later."""
    steps = []
    others = [transformers.EarlyStoppingCallback(2), On(on_step_end=lambda state, _: steps.append(state.global_step))]
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "val"}
    trainer = new_trainer("single", root, others=others, **options, **BEST)
    trainer.compute_metrics = lambda _: {"val": -abs(trainer.state.global_step - 2)}
    trainer.train(resume_from_checkpoint=resume)
    return steps


def test_early_stopping_keeps_its_count_across_a_resume(tmp_path):
    assert run_ranks(stopping_early, 1, tmp_path / "run") == [[1, 2, 3, 4]]
    assert run_ranks(stopping_early, 1, tmp_path / "resumed", f"{tmp_path}/run@3") == [[4]]


def without_the_file_of_the_best(root, name):
    slim = On(on_save=lambda state, _: state.global_step == 3 and os.remove(root / "checkpoint-2" / name))
    return by_trainer(root, "single", "mixtral", others=[slim], **BEST)


def test_the_best_needs_only_its_weights(tmp_path):
    [weights] = run_ranks(without_the_file_of_the_best, 1, tmp_path / "slim", "optimizer.pt")
    assert_same_tensors(weights["end"], weights[2])
    with pytest.raises(RanksFailed, match=r"model\.safetensors"):
        run_ranks(without_the_file_of_the_best, 1, tmp_path / "lost", "model.safetensors")


def without_the_best(root):
    remove = On(on_save=lambda state, _: state.global_step == 4 and shutil.rmtree(root / "checkpoint-2"))
    return by_trainer(root, "single", others=[remove], **BEST), logged


def test_a_best_that_is_gone_does_not_cost_the_finished_run(tmp_path):
    [(weights, log)] = run_ranks(without_the_best, 1, tmp_path)
    assert_same_tensors(weights["end"], weights[4])
    assert "keeps the last step's weights" in "".join(log)


def signalled(root, number, step, resume=None, **arguments):
    send = On(on_step_begin=lambda state, _: state.global_step + 1 == step and os.kill(os.getpid(), number))
    return by_trainer(root, "single", others=[send], resume=resume, **BEST, **arguments)


def test_saving_only_the_best_does_not_cancel_a_save_that_a_signal_asks_for(tmp_path):
    run_ranks(signalled, 1, tmp_path, signal.SIGUSR1, 3, save_strategy="best")
    assert steps_in(tmp_path)[:3] == [1, 2, 3]


def test_after_sigterm_in_the_last_step_the_closing_evaluation_counts(tmp_path):
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 2, "save_total_limit": 1}
    with pytest.raises(RanksFailed) as caught:
        run_ranks(signalled, 1, tmp_path, signal.SIGTERM, 2, **by_epoch)
    assert caught.value.exit_codes == [143]
    assert [(entry.step, entry.metrics["eval_val"]) for entry in accel_ckpt.ls(tmp_path)] == [(2, 1.0)]


def with_evaluation_workers(root):
    def stop(state, _):
        if state.global_step == 2:
            for worker in trainer.get_eval_dataloader().base_dataloader._iterator._workers:
                os.system(f"kill {worker.pid:d}")  # As a scheduler does, and not from their own rank.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)

    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = new_trainer(
        "single", root, others=[On(on_step_begin=stop)], eval_strategy="steps", eval_steps=1, **workers
    )
    trainer.train()


def test_sigterm_to_the_workers_of_an_evaluation_too(tmp_path):
    with pytest.raises(RanksFailed) as caught:
        run_ranks(with_evaluation_workers, 1, tmp_path)
    assert caught.value.exit_codes == [143] and steps_in(tmp_path) == [3]


def with_short_epochs(root, callback, resume=None):
    def shorten(state, control):
        control.should_epoch_stop |= state.global_step % 3 == 0

    options = {"num_train_epochs": 3, "save_steps": 1, "count": 48}
    trainer = new_trainer("single", root, callback=callback, others=[On(on_step_end=shorten)], **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state.global_step, full_weights(trainer.model)


@needs_data_position
def test_epochs_that_a_callback_ends_early_resume_exactly(tmp_path):
    [(steps, unbroken)] = run_ranks(with_short_epochs, 1, tmp_path / "stock", None)
    run_ranks(with_short_epochs, 1, tmp_path / "ours", {})
    for step in (3, 4, 6):
        [(ended, weights)] = run_ranks(with_short_epochs, 1, tmp_path / str(step), {}, f"{tmp_path}/ours@{step}")
        assert ended == steps == 9
        assert_same_tensors(weights, unbroken)
