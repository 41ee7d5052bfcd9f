"""Every use of FSDP's private names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard

from accel_ckpt.errors import UnsupportedError, first_few
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.state.digests import Span

_OF_A_FLAT_PARAMETER = ("_param_infos", "_shared_param_infos", "_shapes", "_shard_param_infos", "_params")


class Member(NamedTuple):
    """One of the user's parameters inside an FSDP1 flat parameter."""

    stand_in: torch.nn.Parameter
    """It has the parameter's full shape, and no data."""
    flat: Any
    original: torch.nn.Parameter | None
    """What the optimizer steps under `use_orig_params`. Without that, it steps `flat`."""
    offset: int
    count: int  # type: ignore[assignment]
    start: int
    rank: int
    """Among those that share `flat`."""

    @property
    def stepped(self) -> torch.Tensor:
        return self.flat if self.original is None else self.original

    def in_shard(self) -> Span:
        shard = getattr(self.flat, "_local_shard", self.flat.data)  # The first forward pass or state dict sets it.
        gathered = getattr(self.flat, "_full_param_padded", None)
        if gathered is not None and gathered.dtype == shard.dtype and gathered.untyped_storage().size():
            # The forward pass and the state dict use this copy, even if code has changed the shard since.
            shard = gathered.narrow(0, self.rank * len(shard), len(shard))
        return Span(shard, self.offset, self.count, self.start, self.stand_in.numel())

    def in_stepped(self) -> Span:
        return self.in_shard()._replace(holder=self.stepped, offset=self.offset if self.original is None else 0)


def without_flattening(model: torch.nn.Module) -> tuple[torch.nn.Module, list[Member]]:
    """A shallow copy of an FSDP1 model as it was before wrapping. Its buffers and extra state are the live ones."""
    members: list[Member] = []
    places: dict[int, dict[str, torch.nn.Parameter]] = {}
    for flat, rank in _flat_parameters(model):
        for index, (place, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            original = flat._params[index] if flat._params else None
            empty = torch.empty(flat._shapes[index], dtype=flat.dtype, device="meta")
            stand_in = torch.nn.Parameter(empty, (flat if original is None else original).requires_grad)
            if original is not None:
                vars(stand_in).update(vars(original))  # Such as a quantizer's state.
            places.setdefault(id(place.module), {})[place.param_name] = stand_in
            where = (shard.offset_in_shard, shard.numel_in_shard, shard.intra_param_start_idx)
            offset, count, start = where if shard.in_shard else (0, 0, 0)
            members.append(Member(stand_in, flat, original, offset, count, start, rank))
        for tie in flat._shared_param_infos:
            owner = places[id(tie.prim_module)][tie.prim_param_name]
            places.setdefault(id(tie.module), {})[tie.param_name] = owner
    return _copy(model, places), members


def _flat_parameters(model: torch.nn.Module) -> Iterator[tuple[Any, int]]:
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        _require(unit, ("_flat_param",))
        if (flat := unit._flat_param) is not None:
            _require(flat, _OF_A_FLAT_PARAMETER)
            yield flat, unit.rank


def drop_gathered(model: torch.nn.Module) -> None:
    """A forward pass without a backward pass leaves the root's gathered copy, which the next one would use."""
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        handle = unit._handle
        has_run = handle and hasattr(handle.flat_param, "_local_shard")
        if handle and has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)


def _require(owner: object, names: tuple[str, ...]) -> None:
    if lacking := [name for name in names if name not in dir(owner) and name not in vars(owner)]:
        raise UnsupportedError(
            f"FSDP1 in torch {torch.__version__} has no {first_few(lacking)}, which accel_ckpt needs to find "
            "each rank's shards. Upgrade accel_ckpt, or use a version of torch that it lists as tested."
        )


def _copy(wrapped: torch.nn.Module, places: dict[int, dict[str, torch.nn.Parameter]]) -> torch.nn.Module:
    module = unwrap(wrapped)
    own, copy = places.get(id(module), {}), object.__new__(type(module))
    vars(copy).update(
        {name: value for name, value in vars(module).items() if name not in own},
        _parameters={name: p for name, p in module._parameters.items() if name != "_flat_param"} | own,
        _modules={name: None if child is None else _copy(child, places) for name, child in module._modules.items()},
        get_extra_state=module.get_extra_state,
        set_extra_state=module.set_extra_state,
    )
    return copy


def as_dtensor(value: Any) -> Any:
    """FSDP1's ShardedTensor as a DTensor on the same memory, which a snapshot can copy. Anything else as it is."""
    if not isinstance(value, ShardedTensor):
        return value
    shards, described = value.local_shards(), value.metadata()
    whole = torch.empty(described.size, dtype=described.tensor_properties.dtype, device="meta")
    local = shards[0].tensor if shards else torch.empty(0, *whole.shape[1:], dtype=whole.dtype, device="cpu")
    mesh = DeviceMesh.from_group(value._process_group, local.device.type)
    return DTensor.from_local(local.detach(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def load_alone(state: dict[str, Any], folder: Path) -> None:
    """`dcp.load` without collectives, for which it has no option in torch 2.6."""
    _load_state_dict(state, FileSystemReader(folder), no_dist=True)


def nested(flat: dict[str, Any], nesting: dict[str, Any]) -> dict[str, Any]:
    """The dicts and lists that DCP has flattened."""
    return unflatten_state_dict(flat, nesting)
