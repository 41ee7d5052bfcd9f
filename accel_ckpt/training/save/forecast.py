"""What can be told about a save from the live state, before it is taken. A wrong forecast only costs time."""

from typing import Any

import torch

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.training.backends.base import LocalShard, innermost, local_tensor
from accel_ckpt.training.backends.inventory import Inventory, slots_by_tensor
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.passes import device
from accel_ckpt.training.passes.sources import identity_of
from accel_ckpt.training.passes.tallies import Ledger
from accel_ckpt.training.staging.snapshot import LateCopies
from accel_ckpt.training.state import digests
from accel_ckpt.training.state.digests import Sharing, is_plain

_PLAIN_OPTIMIZERS = ("torch.optim.", "deepspeed.ops.", "transformers.optimization")
"""Where those are defined that change their state in `step` alone."""


def changed_only_by_steps(models: list[LiveModel]) -> LateCopies:
    """Master weights and optimizer slots. Not the weights that the model runs with, which scripts change freely."""
    tensors, views = list[torch.Tensor](), list[torch.Tensor]()
    for model in models:
        optimizers = model.backend.torch_optimizers if model.has_optimizer else []
        if optimizers and all(map(_is_plain_optimizer, optimizers)) and (masters := model.backend.masters()):
            tensors += masters.tensors + [t for slots in slots_by_tensor(optimizers).values() for t in _large(slots)]
            views += masters.views
    tensors = [tensor for tensor in tensors if is_plain(local_tensor(tensor))]
    local = list(map(local_tensor, tensors))
    return LateCopies({identity_of(tensor.untyped_storage()) for tensor in local}, [*tensors, *local, *views])


def _is_plain_optimizer(optimizer: Any) -> bool:
    """A step that is replayed from a CUDA graph cannot be made to wait."""
    inner = innermost(optimizer)
    is_known = type(inner).__module__.startswith(_PLAIN_OPTIMIZERS)
    return is_known and not any(group.get("capturable") for group in inner.param_groups)


def _large(slots: dict[str, Any]) -> list[torch.Tensor]:
    return [value for slot, value in slots.items() if slot != "step" and torch.is_tensor(value)]


def expect_digests(models: list[LiveModel], ledger: Ledger) -> None:
    """Before a blocking save. DeepSpeed saves flat tensors, and the digests are of the parameters in them."""
    inventory = Inventory()
    for model in models:
        if model.backend.holds_optimizer:
            inventory.add_model(model)
    for _, span in inventory.spans:
        digests.expect(span, digests.source_of(span), ledger)


def first_snapshot(models: list[LiveModel]) -> tuple[list[int], set[torch.device]]:
    """The sizes and devices of what this rank saves of the trained state, also before the optimizer has its slots."""
    held, sizes = list[torch.Tensor](), list[int]()
    for model in (model for model in models if model.has_optimizer):
        try:
            shards = model.backend.shards_saved_in_place()
        except UnsupportedError:  # Only the save itself will tell.
            continue
        if not shards:
            continue
        slots, frozen = slots_by_tensor(model.backend.torch_optimizers), model.frozen_names()
        has_two_moments = any("betas" in group for group in model.backend.torch_optimizer.param_groups)
        for shard in filter(_is_saved_here, shards):
            flat, own = local_tensor(shard.flat), _large(slots.get(id(shard.flat), {}))
            held += [flat, *map(local_tensor, own)]
            sizes += [flat.nbytes] * (2 if has_two_moments and not own else 0)
        for name, (span, *_) in model.backend.weights().items() if own_rank() == 0 else ():
            held += [span.holder] if span and span.sharing is Sharing.REPLICA and name not in frozen else []
    storages = {tensor.untyped_storage() for tensor in held if is_plain(tensor)}
    devices = {storage.device for storage in storages if not device.is_host(storage.device)}
    return sizes + [storage.nbytes() for storage in storages], devices


def _is_saved_here(shard: LocalShard) -> bool:
    is_own = any(span.sharing is not Sharing.REPLICA for span in shard.members.values())
    return shard.slot_layout is None and (is_own or own_rank() == 0)
