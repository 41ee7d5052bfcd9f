"""Lets the FSDP2 of torch 2.6 train on CPU ranks, by adding what later releases have."""

import functools

import torch
import torch.distributed as dist


def allow_fsdp2_on_cpu():
    torch.cpu.Stream.record_event = lambda self: None
    torch.cpu.Stream.wait_event = lambda self, event: None
    dist.all_reduce = _averaging(dist.all_reduce)
    dist.reduce_scatter_tensor = _averaging(dist.reduce_scatter_tensor)


def _averaging(collective):
    """Its gloo has no `ReduceOp.AVG`."""

    @functools.wraps(collective)
    def call(*arguments, **named):
        if named.get("op") != dist.ReduceOp.AVG:
            return collective(*arguments, **named)
        collective(*arguments, **named | {"op": dist.ReduceOp.SUM})
        (arguments[0] if arguments else named["output"]).div_(dist.get_world_size(named.get("group")))
        return None

    return call
