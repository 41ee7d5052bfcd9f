"""Plain DeepSpeed scripts with untidy habits, which must get what DeepSpeed by itself gives them."""

import os
import shutil
import threading

import pytest
import torch
import torch.distributed as dist

import accel_ckpt
from accel_ckpt import CheckpointError
from accel_ckpt.launch.engines import left_alone
from accel_ckpt.training.frontends.attachment import attached_to
from tests.support import files
from tests.support.engines import new_engine, train, weights
from tests.support.ranks import run_ranks


def on_rank_0(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def saved(folder, steps=2, stage=2, **options):
    engine = new_engine(stage, seed=1)
    for _ in range(steps):
        train(engine, 1)
        engine.save_checkpoint(folder, **options)
    return engine


def goes_on(engine):
    return engine.global_steps, weights(engine), train(engine, 2), weights(engine)


def optimizer_files_deleted(folder):
    saved(folder)
    on_rank_0(lambda: [file.unlink() for file in folder.glob("global_step2/*optim_states.pt")])
    engine = new_engine(2)
    engine.load_checkpoint(folder, load_module_only=True)
    return goes_on(engine), (folder / "latest").read_text()


def weights_at_other_stages(folder):
    saved(folder, 1)
    results = []
    for engine, options in (
        (new_engine(1), {"load_module_only": True}),
        (new_engine(0), {"load_optimizer_states": False}),
        (new_engine(0, is_frozen=True), {"load_optimizer_states": False}),
    ):
        engine.load_checkpoint(folder, **options)
        results.append(goes_on(engine) if engine.lr_scheduler else (engine.global_steps, weights(engine)))
    return results


def resumed_in_float32(folder):
    saved(folder, 1)
    engine = new_engine(2, bf16=False)
    engine.load_checkpoint(folder)
    return goes_on(engine)


def each_rank_its_own_tag(folder):
    engine = saved(folder, stage=0)
    engine.load_checkpoint(folder, f"global_step{dist.get_rank() + 1}")
    return engine.global_steps


def best_weights_on_rank_0(folder):
    engine = saved(folder)
    on_rank_0(lambda: engine.load_checkpoint(folder, "global_step1", load_module_only=True))
    return weights(engine)


def over_stocks_tag_and_own_files(folder):
    with left_alone():
        engine = saved(folder, 1)
    engine.save_checkpoint(folder)
    own = folder / "others" / "step-1"
    on_rank_0(lambda: (own.mkdir(parents=True), torch.save({}, own / "rng_state_0.pth")))
    engine.save_checkpoint(own)
    return files.names(folder), files.names(own.parent)


def odd_names(folder):
    engine = saved(folder, 1, tag="latest", save_latest=False, client_state={"ds_config": "config.json"})
    results = [engine.load_checkpoint(folder), engine.load_checkpoint(folder, "latest")[1]["ds_config"]]
    engine.save_checkpoint(folder / "last.ckpt", "checkpoint")
    engine.save_checkpoint(folder / "last.ckpt", "checkpoint", {"step": 2}, save_latest=False)
    return results, engine.load_checkpoint(folder / "last.ckpt")[1]["step"]


def stocks_and_ours(scenario, folder):
    accel_ckpt.install(timeout=5 if scenario is best_weights_on_rank_0 else 60)  # It bounds the wait for the others.
    with left_alone():
        stock = scenario(folder / "stock")
    return stock, scenario(folder / "ours")


@pytest.mark.parametrize(
    "scenario",
    [
        optimizer_files_deleted,
        weights_at_other_stages,
        pytest.param(resumed_in_float32, marks=pytest.mark.needs("deepspeed", "0.20", "it cannot load that itself")),
        each_rank_its_own_tag,
        pytest.param(best_weights_on_rank_0, marks=pytest.mark.wider),
        over_stocks_tag_and_own_files,
        odd_names,
    ],
)
def test_the_result_is_stocks(tmp_path, scenario):
    for stock, ours in run_ranks(stocks_and_ours, 2, scenario, tmp_path, deadline=40):
        assert ours == stock


def loads_damaged_weights(folder):
    accel_ckpt.install()
    engine = saved(folder)
    on_rank_0(lambda: files.flip_bit(folder / "global_step2" / "mp_rank_00_model_states.pt"))
    with pytest.raises(CheckpointError, match="global_step2/mp_rank_00_model_states"):
        engine.load_checkpoint(folder, load_module_only=True)


def test_damaged_weights_are_refused_and_not_exchanged(tmp_path):
    run_ranks(loads_damaged_weights, 2, tmp_path, deadline=40)
    assert (tmp_path / "latest").read_text() == "global_step2"
    assert not (tmp_path / "damaged").exists()


def folds(folder):
    accel_ckpt.install(mirror=folder / "mirror")
    engine = saved(folder / "fold0" / "tags", 3)
    train(engine, 1)
    engine.save_checkpoint(folder / "fold0" / "tags", "best", save_latest=False)
    saved(folder / "unmarked", 1, tag="only", save_latest=False)
    attached_to(engine).wait()
    return new_engine(2).load_checkpoint(folder / "fold1" / "tags")


def after_the_disk_is_lost(folder):
    accel_ckpt.install(mirror=folder / "mirror")
    engine = new_engine(2)
    path, _ = engine.load_checkpoint(folder / "fold0" / "tags")
    return os.path.basename(os.path.dirname(path)), engine.load_checkpoint(folder / "unmarked")


def to_the_end(scenario, folder):
    result = scenario(folder)
    threading._shutdown()  # As at a script's end, which waits for the mirror.
    return result


def test_the_mirror_gives_only_what_this_folders_latest_had_named(tmp_path):
    assert run_ranks(to_the_end, 2, folds, tmp_path, deadline=40) == [(None, None)] * 2
    shutil.rmtree(tmp_path / "fold0")
    shutil.rmtree(tmp_path / "unmarked")
    assert run_ranks(after_the_disk_is_lost, 2, tmp_path, deadline=40) == [("global_step3", (None, None))] * 2
