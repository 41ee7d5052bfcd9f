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
"""The modules whose optimizers change their state only in `step`."""


def changed_only_by_steps(models: list[LiveModel]) -> LateCopies:
    """Master weights and optimizer slots. Not the weights that the model runs with, which scripts change freely."""
    tensors, views = list[torch.Tensor](), list[torch.Tensor]()
    for model in models:
        optimizers = model.backend.torch_optimizers if model.has_optimizer else []
        if not (optimizers and all(map(_is_plain_optimizer, optimizers))):
            continue
        if masters := model.backend.masters():
            tensors += masters.tensors
            views += masters.views
            for slots in slots_by_tensor(optimizers).values():
                tensors += _slot_tensors(slots)
    tensors = [tensor for tensor in tensors if is_plain(local_tensor(tensor))]
    local = list(map(local_tensor, tensors))
    return LateCopies({identity_of(tensor.untyped_storage()) for tensor in local}, [*tensors, *local, *views])


def _is_plain_optimizer(optimizer: Any) -> bool:
    """A step that is replayed from a CUDA graph cannot be made to wait."""
    inner = innermost(optimizer)
    is_known = type(inner).__module__.startswith(_PLAIN_OPTIMIZERS)
    return is_known and not any(group.get("capturable") for group in inner.param_groups)


def _slot_tensors(slots: dict[str, Any]) -> list[torch.Tensor]:
    return [value for slot, value in slots.items() if slot != "step" and torch.is_tensor(value)]


def expect_digests(models: list[LiveModel], ledger: Ledger) -> None:
    """Before a blocking save, tells the ledger where the parameters lie in the flat tensors that DeepSpeed saves."""
    inventory = Inventory()
    for model in models:
        if model.backend.holds_optimizer:
            inventory.add_model(model)
    for _, span in inventory.spans:
        digests.expect(span, digests.source_of(span), ledger)


def first_snapshot(models: list[LiveModel]) -> tuple[list[int], set[torch.device]]:
    """The sizes and devices of what this rank saves of the trained state, also before the optimizer has its slots."""
    tensors, future_slots = list[torch.Tensor](), list[int]()
    for model in models:
        try:
            shards = model.backend.shards_saved_in_place() if model.has_optimizer else []
        except UnsupportedError:  # Only the save itself will tell.
            continue
        if not shards:
            continue
        slots = slots_by_tensor(model.backend.torch_optimizers)
        has_two_moments = any("betas" in group for group in model.backend.torch_optimizer.param_groups)
        for shard in filter(_is_saved_here, shards):
            flat, own_slots = local_tensor(shard.flat), _slot_tensors(slots.get(id(shard.flat), {}))
            tensors += [flat, *map(local_tensor, own_slots)]
            if has_two_moments and not own_slots:
                future_slots += [flat.nbytes, flat.nbytes]
        if own_rank() == 0:
            tensors += _replicated_weights(model)
    storages = {tensor.untyped_storage() for tensor in tensors if is_plain(tensor)}
    devices = {storage.device for storage in storages if not device.is_host(storage.device)}
    return future_slots + [storage.nbytes() for storage in storages], devices


def _replicated_weights(model: LiveModel) -> list[torch.Tensor]:
    frozen = model.frozen_names()
    spans = [weight.span for name, weight in model.backend.weights().items() if name not in frozen]
    return [span.holder for span in spans if span and span.sharing is Sharing.REPLICA]


def _is_saved_here(shard: LocalShard) -> bool:
    is_own = any(span.sharing is not Sharing.REPLICA for span in shard.members.values())
    return shard.slot_layout is None and (is_own or own_rank() == 0)
