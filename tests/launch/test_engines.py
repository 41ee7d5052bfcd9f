"""`engine.save_checkpoint` and `load_checkpoint` under `install`, held against DeepSpeed by itself."""

import os
import runpy
import shutil
import signal
import threading
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.save.unsharded import UnshardedExporter
from tests.support import files, jobs
from tests.support.command import command
from tests.support.engines import die_at_a_write_into, new_engine, train, weights
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import new_trainer

wider = pytest.mark.wider


def run(scenario, options, *arguments, world=2):
    """Rank 0's result and log. `options` are those of `install`, or None for stock."""
    return run_ranks(_run, world, scenario, options, *arguments, deadline=60)[0]


def _run(scenario, options, *arguments):
    if options is not None:
        accel_ckpt.install(**options)
    result = scenario(*arguments)
    threading._shutdown()  # As at a script's end, which waits for a background save and the mirror.
    return result, logged


def states(folder):
    return {entry.name: entry.state for entry in accel_ckpt.ls(folder)}


def proofs(log):
    return sum("Proved" in line for line in log)


def warnings(log):
    return [line for line in log if not line.startswith("INFO")]


def script(folder, stage=2, kind="net", until=6, die_at=None):
    """Goes on from `latest`, and saves after every second step."""
    engine = new_engine(stage, kind=kind)
    path, state = engine.load_checkpoint(folder)
    start = state["step"] if path else 0
    for step in range(start + 1, until + 1):
        train(engine, 1)
        if step == die_at and engine.global_rank == 1:
            die_at_a_write_into(f"global_step{step}")
        if step % 2 == 0:
            assert engine.save_checkpoint(folder, client_state={"step": step}) is True
    return start, weights(engine)


@pytest.mark.parametrize(
    ("stage", "kind"),
    [(3, "net"), (1, "pipeline"), *(pytest.param(stage, "net", marks=wider) for stage in (0, 1, 2))],
)
def test_stock_and_we_go_on_from_each_others_tags(tmp_path, stage, kind):
    (_, unbroken), _ = run(script, None, tmp_path / "stock", stage, kind)
    assert run(script, {}, tmp_path / "run", stage, kind, 2)[0][0] == 0
    assert run(script, None, tmp_path / "run", stage, kind, 4)[0][0] == 2
    result, log = run(script, {}, tmp_path / "run", stage, kind)
    assert (result, proofs(log), warnings(log)) == ((4, unbroken), 1, [])
    assert states(tmp_path / "run") == {"global_step2": "complete", "global_step4": "stock", "global_step6": "complete"}
    assert files.tree(tmp_path / "run").keys() >= files.tree(tmp_path / "stock").keys()
    assert files.names(tmp_path / "run") == files.names(tmp_path / "stock")


@pytest.mark.parametrize("background", [True, pytest.param(False, marks=wider)])
def test_a_kill_in_mid_save_and_then_the_loss_of_the_disk(tmp_path, background):
    (_, unbroken), _ = run(script, None, tmp_path / "stock", 2, "net", 8)
    folder, options = tmp_path / "run", {"background": background, "keep_last": 2, "mirror": tmp_path / "mirror"}
    with pytest.raises(RanksFailed) as end:
        run(script, options, folder, 2, "net", 6, 4)
    assert end.value.exit_codes[1] == -signal.SIGKILL
    assert (folder / "latest").read_text() == "global_step2"
    assert run(script, options, folder, 2, "net", 6)[0][0] == 2
    assert states(folder) == {"global_step4": "complete", "global_step6": "complete"}
    shutil.rmtree(folder)
    assert run(script, options, folder, 2, "net", 8)[0] == (6, unbroken)
    assert list(states(tmp_path / "mirror"))[-3:] == ["global_step4", "global_step6", "global_step8"]


def dies_in_the_unsharded_copy(folder):
    script(folder, until=2)
    UnshardedExporter.convert = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    script(folder)


def test_latest_does_not_wait_for_the_unsharded_copy(tmp_path):
    with pytest.raises(RanksFailed) as end:
        run(dies_in_the_unsharded_copy, {}, tmp_path, world=1)
    assert end.value.exit_codes == [-signal.SIGKILL]
    assert run(script, None, tmp_path, world=1)[0][0] == 4


def loads_with_options(folder, stage):
    saver = new_engine(stage, seed=1)
    train(saver, 2)
    state = {"epoch": 3, "average": torch.arange(3.0), "rank": saver.global_rank, "kind": Path("of a class")}
    saver.save_checkpoint(folder, "whole", state)
    saver.save_checkpoint(save_dir=folder, tag=7, exclude_frozen_parameters=True, save_latest=False)
    seen = []
    for options in (
        {},
        {"load_module_only": True},
        {"load_optimizer_states": False},
        {"load_lr_scheduler_states": False},
        {"tag": 7, "load_module_strict": False},
    ):
        engine = new_engine(stage)
        path, state = engine.load_checkpoint(os.path.relpath(folder), **options)
        own = {key: repr(state[key]) for key in state.keys() & {"epoch", "average", "rank", "kind", "lr_scheduler"}}
        seen += [os.path.relpath(path, folder), os.path.isabs(path), sorted(state), own, torch.rand(1).item()]
        seen += [engine.global_steps, engine.get_lr(), train(engine, 2), weights(engine)]
    return seen, engine.load_checkpoint(folder / "nothing"), (folder / "nothing").exists()


@pytest.mark.parametrize(
    ("stage", "proved"), [(2, 4), pytest.param(0, 3, marks=wider), pytest.param(3, 5, marks=wider)]
)
def test_a_loads_options_and_results_are_stocks(tmp_path, stage, proved):
    stock = run_ranks(_run, 2, loads_with_options, None, tmp_path / "stock", stage)
    ours = run_ranks(_run, 2, loads_with_options, {}, tmp_path / "ours", stage)
    assert [result for result, _ in ours] == [result for result, _ in stock]
    assert (ours[0][0][1:], proofs(ours[0][1])) == (((None, None), False), proved)


def saves_under_one_tag(folder, steps):
    engine = new_engine(2)
    engine.load_checkpoint(folder)
    for _ in range(steps):
        train(engine, 1)
        engine.save_checkpoint(folder, "last")
        if engine.global_rank == 0:
            (folder / "last" / "metric.json").write_text(str(engine.global_steps))
    return engine.global_steps, (folder / "latest").read_text()


def test_one_tag_is_saved_again_by_us_and_by_stock(tmp_path):
    result, log = run(saves_under_one_tag, {"background": True, "keep_last": 1}, tmp_path, 2)
    assert (result, states(tmp_path)) == ((2, "last"), {"last": "complete"})
    assert ["count only names such as" in line for line in warnings(log)] == [True]
    assert (tmp_path / "last" / "metric.json").read_text() == "2"
    run(saves_under_one_tag, None, tmp_path, 1)
    assert states(tmp_path) == {"last": "stock"}
    assert run(saves_under_one_tag, {}, tmp_path, 1)[0] == (4, "last")
    assert (states(tmp_path), command("verify", tmp_path / "last").status) == ({"last": "complete"}, 0)


def a_folder_for_each(folder, name, tag, die_at=None):
    """As Lightning does with its tag "checkpoint", and many scripts with the default one."""
    engine = new_engine(2)
    if saved := sorted(folder.glob(name.format("*"))):
        engine.load_checkpoint(saved[-1])
    start = engine.global_steps
    for step in range(start + 1, 5):
        train(engine, 1)
        if step == die_at:
            die_at_a_write_into(name.format(step))
        engine.save_checkpoint(folder / name.format(step), tag)
    return start, weights(engine)


@pytest.mark.parametrize(
    ("name", "tag"), [("epoch=0-step={}.ckpt", "checkpoint"), pytest.param("step-{}", None, marks=wider)]
)
def test_a_folder_for_each_checkpoint_is_whole_or_absent(tmp_path, name, tag):
    (_, unbroken), _ = run(a_folder_for_each, None, tmp_path / "stock", name, tag)
    with pytest.raises(RanksFailed):
        run(a_folder_for_each, {}, tmp_path / "run", name, tag, 3)
    assert run(a_folder_for_each, {"keep_last": 2}, tmp_path / "run", name, tag)[0] == (2, unbroken)
    assert states(tmp_path / "run") == {name.format(3): "complete", name.format(4): "complete"}
    last = name.format(4)
    assert files.tree(tmp_path / "run" / last).keys() >= files.tree(tmp_path / "stock" / last).keys()


def loads(folder, stage=2, tag=None):
    engine = new_engine(stage, seed=5)
    try:
        return engine.load_checkpoint(folder, tag)[1]["step"], weights(engine)
    except CheckpointError as error:
        return str(error)


def test_a_damaged_or_abandoned_latest_gives_way_and_a_named_tag_does_not(tmp_path):
    run(script, {}, tmp_path)
    files.flip_bit(files.shard(tmp_path / "global_step6", 1))
    assert "global_step6" in run(loads, {}, tmp_path, 2, "global_step6")[0]
    (step, _), log = run(loads, {}, tmp_path)
    assert (step, (tmp_path / "latest").read_text()) == (4, "global_step4")
    assert any("PASSING OVER" in line for line in log)
    assert (tmp_path / "damaged" / "global_step6").is_dir()
    assert command("rollback", tmp_path, "--to", 2).status == 0
    assert run(loads, {}, tmp_path)[0][0] == 2


def saves_and_gives_masters(folder):
    script(folder, 3, until=4)
    engine = new_engine(3)
    train(engine, 6)
    engine.save_checkpoint(folder, client_state={"step": 6})
    return weights(engine), jobs.masters(engine)


def test_other_ranks_the_commands_and_zero_to_fp32_read_the_tags(tmp_path):
    folder = tmp_path / "run"
    (saved, masters), _ = run(saves_and_gives_masters, {}, folder)
    assert run(loads, {}, folder, 1, world=1)[0] == (6, saved)
    consolidated = runpy.run_path(str(folder / "zero_to_fp32.py"))["get_fp32_state_dict_from_zero_checkpoint"](folder)
    assert command("convert", folder, tmp_path / "out", "--dtype", "float32").status == 0
    for found in (consolidated, load_file(tmp_path / "out" / "model.safetensors")):
        jobs.assert_same_tensors({name: found[name] for name in masters}, masters)
    copy = load_file(folder / "global_step6" / "unsharded" / "model" / "model.safetensors")
    assert {name: tensor.tolist() for name, tensor in copy.items()} == {name: saved[name] for name in copy} != {}
    assert accel_ckpt.inspect(folder).step == accel_ckpt.status(folder).step == 6
    assert command("copy", folder / "global_step6", tmp_path / "copy").status == 0
    assert command("prune", folder, "--keep-last", 2, "--keep-resumable", 1, "--yes").status == 0
    assert states(folder) == {"global_step4": "weights only", "global_step6": "complete"}
    for sound in (folder, folder / "global_step4", tmp_path / "copy"):
        assert command("verify", sound).status == 0
    files.flip_bit(files.shard(folder / "global_step6", 0))
    assert command("verify", folder / "global_step6").status == 1


def experts(folder, steps):
    engine = new_engine(2, kind="moe")
    engine.load_checkpoint(folder)
    for _ in range(steps):
        train(engine, 1)
        engine.save_checkpoint(folder)
    return weights(engine)


@wider
def test_a_mixture_of_experts_goes_from_us_to_stock_and_back(tmp_path):
    unbroken, _ = run(experts, None, tmp_path / "stock", 4)
    for options in ({}, {}, None, {}):
        result, _ = run(experts, options, tmp_path / "run", 1)
    assert result == unbroken


def three_engines(folder, seed):
    engines = {"actor": new_engine(3, seed), "critic": new_engine(2, seed + 1)}
    engines["reference"] = new_engine(3, seed + 2, is_frozen=True)
    for name, engine in engines.items():
        path, state = engine.load_checkpoint(folder / name)
        assert path is None or state["role"] == name
    before = list(map(weights, engines.values()))
    train(engines["actor"], 1), train(engines["critic"], 2)
    for name, engine in engines.items():
        engine.save_checkpoint(folder / name, client_state={"role": name})
    return before, list(map(weights, engines.values()))


def test_each_of_several_engines_saves_only_itself_and_may_be_frozen(tmp_path):
    (_, saved), _ = run(three_engines, {}, tmp_path, 0)
    (loaded, _), log = run(three_engines, {}, tmp_path, 10)
    assert (loaded, proofs(log), warnings(log)) == (saved, 3, [])
    assert not list(tmp_path.rglob("rest.pt"))


def through_other_frontends(folder):
    job = jobs.Job("zero2")
    job.train(1)
    job.accelerator.save_state(folder / "accelerate")
    job.accelerator.load_state(folder / "accelerate")
    manager = CheckpointManager(job.model)
    manager.load_state(manager.save_state(folder / "manager"))
    job.model.save_checkpoint(folder / "direct", "tag")


def through_trainer(folder):
    trainer = new_trainer("zero3", folder, callback=None)
    trainer.train()
    new_trainer("zero3", folder, callback=None).train(resume_from_checkpoint=True)


def manifests(folder):
    return sorted(str(file.parent.relative_to(folder)) for file in folder.rglob("accel_ckpt.json"))


def test_an_engine_that_accelerate_or_a_manager_saves_is_handled_once(tmp_path):
    _, log = run(through_other_frontends, {}, tmp_path)
    assert (manifests(tmp_path), proofs(log)) == (["accelerate", "direct/tag", "manager"], 2)


@wider
def test_an_engine_that_trainer_saves_is_handled_once(tmp_path):
    _, log = run(through_trainer, {}, tmp_path)
    assert (manifests(tmp_path), proofs(log)) == (sorted(states(tmp_path)), 1)


def unusual_calls(folder):
    class Counting(deepspeed.DeepSpeedEngine):
        calls = 0

        def save_checkpoint(self, *given, **named):
            self.calls += 1
            return super().save_checkpoint(*given, **named)

    engine = new_engine(1)
    engine.__class__ = Counting
    train(engine, 1)
    engine.save_checkpoint(folder, f"loss-{dist.get_rank()}")
    engine.save_checkpoint(folder, "counted", {"global_steps": 40})
    engine.load_checkpoint(folder)
    return engine.calls, engine.global_steps


@wider
def test_a_subclass_tags_that_differ_by_rank_and_a_counter_in_the_client_state(tmp_path):
    result, _ = run(unusual_calls, {}, tmp_path)
    assert (result, states(tmp_path)) == ((2, 40), {"loss-0": "complete", "counted": "stock"})
