"""DeepSpeed engines as a script without an Accelerator makes and trains them."""

import os
import signal

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

from tests.support import jobs
from tests.support.splits import Mixture, new_pipeline


def start():
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    assert dist.get_world_size() == int(os.environ["WORLD_SIZE"])


def new_engine(stage, seed=0, kind="net", is_frozen=False, data=None, **settings):
    """A pipeline has two stages, and "moe" has its experts on two ranks. Frozen weights do not depend on `seed`."""
    start()
    jobs.seed_everything(0)
    module = {"net": jobs.Net, "pipeline": lambda: new_pipeline(2, "uniform"), "moe": lambda: Mixture(2)}[kind]()
    jobs.seed_everything(seed)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    config = jobs.deepspeed_config(stage, **settings) | {"steps_per_print": 1000}  # A pipeline of 0.16 needs it.
    if is_frozen:
        return deepspeed.initialize(model=module, config=config)[0]
    groups = [{**group, "name": str(index)} for index, group in enumerate(jobs.two_groups(module))]
    optimizer = torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(groups), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick / 10))
    parts = {"model": module, "optimizer": optimizer, "lr_scheduler": scheduler, "training_data": data}
    return deepspeed.initialize(**parts, config=config)[0]


def step(engine, tokens):
    if engine.pipeline_parallelism:
        return engine.train_batch(iter([(tokens, tokens)])).item()
    loss = engine(tokens, tokens).loss if engine.has_moe_layers else jobs.loss_of(engine, tokens)
    engine.backward(loss)
    engine.step()
    return loss.item()


def train(engine, steps):
    """A batch depends on the step and the rank alone, as in a script that can resume exactly."""
    losses = []
    for _ in range(steps):
        seed = 100 * engine.global_steps + (0 if engine.pipeline_parallelism else engine.global_rank)
        losses.append(step(engine, torch.randint(24, (2, 6), generator=torch.Generator().manual_seed(seed))))
    return losses


def weights(engine):
    """As plain lists, which compare with `==`. A collective."""
    return {name: tensor.tolist() for name, tensor in jobs.full_weights(engine.module).items()}


def die_at_a_write_into(name, pwrite=os.pwrite):
    def write(descriptor, *rest):
        if name in os.readlink(f"/proc/self/fd/{descriptor}"):
            os.kill(os.getpid(), signal.SIGKILL)
        return pwrite(descriptor, *rest)

    os.pwrite = write
