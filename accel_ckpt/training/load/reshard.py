"""Loading by parameter name into whatever layout the live job has. Each rank reads only the ranges that it owns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from accel_ckpt.errors import CheckpointError, escape, first_few
from accel_ckpt.export.hf.torch_tensors import to_torch
from accel_ckpt.training.backends.base import LocalShard, local_tensor, placed_like
from accel_ckpt.training.backends.filling import fill
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.state.digests import Sharing, Span
from accel_ckpt.view import LazyTensor, ModelView, OptimizerView, ParameterGroup

_HOW_IT_RUNS = frozenset({"foreach", "fused", "capturable", "differentiable", "name"})
"""Options that belong to the live job's device and code, not to the training."""


def obstacle(model: LiveModel, view: ModelView) -> str | None:
    """Why the saved optimizer cannot become this model's."""
    live = model.backend.trained_names()
    if not any(live):
        return None
    if view.optimizer is None or not view.optimizer.groups:
        return "its optimizer has other parameter groups, or was not saved"
    if view.optimizer.opaque:
        return f"its optimizer's {first_few(sorted(view.optimizer.opaque))} cannot be cut for other ranks"
    saved = _groups_by_members(view.optimizer, {name for names in live for name in names})
    for index, names in enumerate(live):
        if names and frozenset(names) not in saved:
            nearest = max(saved, key=lambda members: len(members & set(names)), default=frozenset())
            difference = first_few(sorted(nearest ^ set(names)))
            return f"its parameter groups differ from this job's group {index} by {difference}"
    if extra := set(saved) - set(map(frozenset, live)) - {frozenset()}:
        return f"it trains {first_few(sorted(frozenset.union(*extra)))}, which this job does not"
    if list(filter(None, saved)) != [frozenset(names) for names in live if names]:  # Schedulers go by position.
        return "its parameter groups are in another order"
    return other_kind(model, betas_by_group(view.optimizer))


def betas_by_group(saved: OptimizerView) -> set[bool]:
    """For each group, whether it has the option `betas`, which tells Adam and its kin from other optimizers."""
    return {"betas" in group.options for group in saved.groups if group.options}


def other_kind(model: LiveModel, was: set[bool]) -> str | None:
    """Implementations of Adam may stand in for each other, so classes cannot be compared."""
    now = {"betas" in group for group in model.backend.torch_optimizer.param_groups}
    return "it was saved by another kind of optimizer" if was and was != now else None


def _groups_by_members(saved: OptimizerView, trained: set[str]) -> dict[frozenset[str], ParameterGroup]:
    """A plain optimizer may list frozen parameters, which ZeRO's drops."""
    counts = trained | saved.slots.keys() | saved.scalars.keys()
    return {frozenset(name for name in group.names if name in counts): group for group in saved.groups}


def restore(model: LiveModel, view: ModelView, with_optimizer: bool) -> None:
    """A collective. Weights that the view lacks keep their values."""
    with model.backend.rewriting_weights():
        read_weights(model, view, spans_to_fill(model))
    if with_optimizer and model.trained and view.optimizer and (shards := model.backend.local_shards()):
        _restore_optimizer(model, _with_counts_of_groups(view.optimizer), shards)


def spans_to_fill(model: LiveModel) -> dict[str, Span | None]:
    """This rank's part of each weight: of its master, if it has one."""
    masters = [shard for shard in model.backend.local_shards() if shard.is_master] if model.trained else []
    spans = {name: weight.span for name, weight in model.backend.weights().items()}
    return spans | {name: span for shard in masters for name, span in shard.members.items()}


def cannot_fill(model: LiveModel, view: ModelView) -> list[str]:
    """The weights that the view has, and that cannot be written where they lie."""
    unfit = []
    for name, span in spans_to_fill(model).items():
        held = model.find(view, span.whole_name(name) if span else name)
        if held and (span is None or span.sharing is Sharing.OWN or span.whole_numel != view.weights[held].numel):
            unfit.append(name)
    return unfit


def read_weights(model: LiveModel, view: ModelView, spans: Mapping[str, Span | None]) -> None:
    for name, span in spans.items():
        if held := model.find(view, span.whole_name(name) if span else name):
            if span is None or span.whole_numel != view.weights[held].numel:
                raise CheckpointError(
                    f"{escape(name)} of '{model.name}' has another shape or is quantized, and so cannot be resharded. "
                    "Resume with the model, the sharding and the number of ranks of the job that saved it."
                )
            fill(span, view.weights[held])


def _with_counts_of_groups(saved: OptimizerView) -> OptimizerView:
    """FusedAdam has one count for a group. Apex's keeps it in the group, and DeepSpeed's in the last parameter."""
    scalars = dict(saved.scalars)
    for group in saved.groups:
        if "step" not in group.options:
            continue
        counts = [group.options["step"], *(scalars.get(name, {}).get("step", 0) for name in group.names)]
        count = max(counts, key=_value)
        for name in group.names:
            if name in saved.slots:
                scalars[name] = scalars.get(name, {}) | {"step": count}
    return replace(saved, scalars=scalars)


def _restore_optimizer(model: LiveModel, saved: OptimizerView, shards: list[LocalShard]) -> None:
    optimizer, live = model.backend.torch_optimizer, model.backend.trained_names()
    by_members = _groups_by_members(saved, {name for group in live for name in group})
    optimizer.state.clear()  # First, so that old and new moments are never held together.
    keys = {id(shard.flat): key for key, shard in enumerate(shards)}
    stepped = [(key, shard) for key, shard in enumerate(shards) if shard.flat.numel() or shard.slot_layout]
    states = {key: state for key, shard in stepped if (state := _state_of(shard, saved))}

    def restored(group: dict[str, Any], members: list[str]) -> dict[str, Any]:
        options = by_members[frozenset(members)].options if members else {}
        kept = {key: _value(value) for key, value in options.items() if key not in _HOW_IT_RUNS}
        params = [keys.get(id(p), -1 - id(p)) for p in group["params"]]  # One without a shard gets an unused key.
        return {**group, **placed_like(group, kept), "params": params}

    model.backend.load_optimizer_state(states, map(restored, optimizer.param_groups, live))


def _state_of(shard: LocalShard, saved: OptimizerView) -> dict[str, Any]:
    """The optimizer's state for one stepped tensor, put together from that of the parameters in it."""
    names, layout = [span.whole_name(name) for name, span in shard.members.items()], shard.slot_layout
    scalars = {slot: value for name in reversed(names) for slot, value in saved.scalars.get(name, {}).items()}
    if "step" in scalars:  # A parameter that has not always had a gradient is behind the others.
        counts = [saved.scalars[name]["step"] for name in names if "step" in saved.scalars.get(name, {})]
        scalars["step"] = max(counts, key=lambda count: _value(count) or 0)
    state = {slot: _value(value) for slot, value in scalars.items()}
    for slot in dict.fromkeys(slot for name in names for slot in saved.slots.get(name, ())):
        if layout:
            state[slot] = layout.new(slot)
            spans = layout.spans(shard.members, state[slot], every_copy=True)
        else:
            state[slot] = torch.zeros_like(shard.flat, memory_format=torch.contiguous_format, requires_grad=False)
            spans = {name: span._replace(holder=local_tensor(state[slot])) for name, span in shard.members.items()}
        for name, span in spans.items():
            if source := saved.slots.get(span.whole_name(name), {}).get(slot):
                fill(span, source)
    return state


def _value(saved: Any) -> Any:
    return to_torch(saved.numpy()) if isinstance(saved, LazyTensor) else saved
