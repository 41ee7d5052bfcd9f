"""ZenFlow, with DeepSpeed's compiled CPU Adam. It updates some columns at each batch, and the rest at intervals."""

from functools import partial

import pytest
import torch
from accelerate.utils import DummyOptim
from safetensors.torch import load_file
from torch import nn

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import jobs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.wider  # These tests compile DeepSpeed's CPU Adam.

ZENFLOW = {"topk_ratio": 0.25, "update_interval": 3, "select_strategy": "step", "select_interval": 6}
SAVES, LAST = (1, 2, 3, 5, 7), 10


def fill_in_first(plugin, **options):
    del plugin.deepspeed_config_process
    plugin.deepspeed_config_process(**options)
    plugin.deepspeed_config["zero_optimization"]["zenflow"]["update_interval"] = "auto"


def new_engine(backend, zenflow, seed):
    if is_automatic := zenflow == "auto":
        zenflow = {}
    zero = {"offload_optimizer": {"device": "cpu"}} | ({} if zenflow is None else {"zenflow": ZENFLOW | zenflow})
    zero |= {"overlap_comm": True} if zenflow and zenflow.get("offload") else {}
    accelerator = jobs.new_accelerator(backend, {"zero": zero, "optimizer": {"type": "AdamW", "params": {"lr": 0.02}}})
    jobs.seed_everything(seed)
    if is_automatic:  # Accelerate would take the word for one of its own placeholders.
        accelerator.state.deepspeed_plugin.deepspeed_config_process = partial(
            fill_in_first, accelerator.state.deepspeed_plugin
        )
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))
    engine, _ = accelerator.prepare(model, DummyOptim(model.parameters()))
    if is_automatic:  # DeepSpeed would divide the loss by 0.
        engine._config.gradient_accumulation_steps = 1
    return accelerator, engine


def train(accelerator, engine, loop, batch):
    """Accelerate makes each batch the end of an interval. The engine by itself keeps to `update_interval`."""
    generator = torch.Generator().manual_seed(10 * batch + accelerator.process_index)
    loss = (engine(torch.randn(4, 8, generator=generator).bfloat16()).float() - 1).square().mean()
    if loop == "accelerate":
        accelerator.backward(loss)
    else:
        engine.backward(loss)
        engine.step()
    return loss.item()


def masters_of(engine):
    """They show a last bit that the losses, in bfloat16, may hide."""
    return [master.tolist() for master in engine.optimizer.optimizer.state]


def unbroken(backend, zenflow, loop, root):
    accelerator, engine = new_engine(backend, zenflow, 0)
    manager, losses, weights = CheckpointManager(accelerator), [], {}
    for batch in range(LAST):
        losses.append(train(accelerator, engine, loop, batch))
        if batch + 1 in SAVES:
            manager.save_state(root / str(batch + 1))
            weights[batch + 1] = jobs.full_weights(engine.module)
    return [*losses, masters_of(engine)], weights


def resumed(backend, zenflow, loop, root):
    """The first load is into a new job, and each further one into a job that has trained."""
    accelerator, engine = new_engine(backend, zenflow, 1)
    manager, found = CheckpointManager(accelerator), {}
    for first in (5, *SAVES):
        manager.load_state(root / str(first))
        losses = [train(accelerator, engine, loop, batch) for batch in range(first, LAST)]
        found.setdefault(first, []).append([*losses, masters_of(engine)])
    return found


@pytest.mark.parametrize(
    ("backend", "zenflow", "loop"),
    [
        ("zero2", {}, "engine"),
        ("zero2", {}, "accelerate"),
        ("zero1", {"full_warm_up_rounds": 3}, "engine"),
        ("zero2", "auto", "engine"),
        ("zero2", {"offload": True}, "engine"),
        ("zero3", {}, "engine"),
        ("zero2", None, "accelerate"),
    ],
)
def test_zenflow_resumes_exactly_at_any_batch_of_its_interval(tmp_path, backend, zenflow, loop):
    world = 1 if backend == "zero3" else 2  # There DeepSpeed itself fails if a rank's share of the columns changes.
    expected = run_ranks(unbroken, world, backend, zenflow, loop, tmp_path, deadline=900)  # The first run compiles.
    for (losses, _), found in zip(expected, run_ranks(resumed, world, backend, zenflow, loop, tmp_path), strict=True):
        assert found == {first: [losses[first:]] * len(runs) for first, runs in found.items()}
    for batch, weights in expected[0][1].items():
        jobs.assert_same_tensors(load_file(tmp_path / f"{batch}/unsharded/model/model.safetensors"), weights)


def first_step(zenflow, folder):
    accelerator, engine = new_engine("zero2", zenflow, 0)
    train(accelerator, engine, "accelerate", 0)
    CheckpointManager(accelerator).save_state(folder)
    return jobs.full_weights(engine.module)


def refuse_and_take_the_weights(folder):
    accelerator, engine = new_engine("zero2", None, 1)
    manager = CheckpointManager(accelerator)
    with pytest.raises(CheckpointError, match='only="weights"'):
        manager.load_state(folder)
    manager.load_state(folder, only="weights")
    return jobs.full_weights(engine.module)


def test_only_the_weights_move_out_of_zenflow(tmp_path):
    weights = run_ranks(first_step, 2, {}, tmp_path, deadline=900)[0]
    jobs.assert_same_tensors(run_ranks(refuse_and_take_the_weights, 2, tmp_path)[0], weights)


def refuse_plain_offload(folder):
    with pytest.raises(CheckpointError, match="Resume with the ZeRO settings"):
        CheckpointManager(new_engine("zero2", {}, 1)[0]).load_state(folder)


def test_zenflow_refuses_what_was_saved_without_it(tmp_path):
    run_ranks(first_step, 2, None, tmp_path, deadline=900)
    run_ranks(refuse_plain_offload, 2, tmp_path)
