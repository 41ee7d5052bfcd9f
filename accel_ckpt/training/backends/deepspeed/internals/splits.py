"""How tensor, expert and pipeline parallelism have divided a model, in terms of the model as it was before."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.export.hf.save_rules import index_of
from accel_ckpt.formats.zero import affine
from accel_ckpt.formats.zero.parallel import ParallelLayout
from accel_ckpt.tiles import Placement
from accel_ckpt.view import Shape, clean_names

T = TypeVar("T")
_EXPERT = re.compile(r"((?:.*\.)?deepspeed_moe\.experts\.deepspeed_experts\.)(\d+)(\..*)")
_gathered: WeakKeyDictionary[Any, dict[str, list[Any]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Split:
    """Its keys are the clean names in this rank's state dict. A tensor that it does not list is whole."""

    placements: dict[str, Placement] = field(default_factory=dict)
    peers: dict[str, list[str]] = field(default_factory=dict)
    """For an expert that is a module of its own: the names of those that the ranks hold in its place."""
    repeats_whole_tensors: bool = False
    """Whether another rank is the first to hold each tensor that is whole here."""

    def whole_name(self, name: str) -> str:
        return (name in self.placements and self.placements[name].name) or name

    def whole_names(self, name: str) -> list[str]:
        return self.peers.get(name) or [self.whole_name(name)]


def differs_by_rank(engine: Any) -> bool:
    """Whether ranks hold different parameters under one name, as with expert, tensor or pipeline parallelism."""
    return bool(engine.has_moe_layers or engine.mp_world_size > 1 or engine.pipeline_parallelism)


def split_of(engine: Any) -> Split | None:
    """None for a model that is not split, or in a way that we do not know, such as two of these at once."""
    if not differs_by_rank(engine):
        return None
    if engine.pipeline_parallelism:
        is_alone = not engine.has_moe_layers and engine.grid.get_slice_parallel_world_size() == 1
        return Split() if is_alone else None
    if engine.has_moe_layers and engine.mp_world_size > 1:
        return None
    shapes = index_of(engine.module).shapes
    try:
        return _by_experts(engine.module, shapes) if engine.has_moe_layers else _by_tensors(engine, shapes)
    except UnsupportedError:  # DeepSpeed alone saves and loads it.
        return None


def _by_tensors(engine: Any, shapes: dict[str, Shape]) -> Split | None:
    rank, info = engine.mpu.get_model_parallel_rank(), getattr(engine.module, "universal_checkpoint_info", {})
    if "affine_map" in info:
        entries = affine.autotp_entries(info)
        found = {clean: affine.placement_of(entries[name], rank) for name, clean in clean_names(entries).items()}
    elif not (found := _by_layer_class(engine.module, shapes, rank, engine.mp_world_size)):
        return None
    found |= {alias: found[owner] for alias, owner in index_of(engine.module).ties.items() if owner in found}
    if any(shapes.get(name) != placement.part for name, placement in found.items()):  # Changed since it was split.
        return None
    cut = {name: placement for name, placement in found.items() if placement.part != placement.whole}
    return Split(cut, repeats_whole_tensors=rank > 0)


def _by_layer_class(module: Any, shapes: dict[str, Shape], rank: int, world: int) -> dict[str, Placement]:
    """DeepSpeed 0.16 records nothing. Its two plain layers cut evenly, and its others have ways of their own."""
    found = {}
    for path, layer in module.named_modules():
        if type(layer).__module__ != "deepspeed.module_inject.layers":
            continue
        if (axis := {"LinearLayer": 0, "LinearAllreduce": 1}.get(type(layer).__name__)) is None:
            return {}
        for name in shapes.keys() & clean_names([f"{path}.weight", *[f"{path}.bias"] * (axis == 0)]).values():
            part = shapes[name]
            whole = tuple(size * world if at == axis else size for at, size in enumerate(part))
            corner = tuple(size * rank * (at == axis) for at, size in enumerate(part))
            found[name] = Placement.one_box(whole, part, corner)
    return found


def _by_experts(module: Any, shapes: dict[str, Shape]) -> Split:
    named = dict(module.named_modules())
    modules = {clean: named[path] for path, clean in clean_names(named).items()}
    layers = {path: layer for path, layer in modules.items() if getattr(layer, "_is_autoep_layer", False)}
    split = Split()
    for name, shape in shapes.items():
        in_place = Placement.one_box(shape, shape, (0,) * len(shape))
        if match := _EXPERT.fullmatch(name):
            layer = modules[match[1].rpartition("deepspeed_moe")[0].removesuffix(".")]
            numbers = range(int(match[2]), layer.num_experts, layer.num_local_experts)
            split.peers[name] = [f"{match[1]}{number}{match[3]}" for number in numbers]
            own = split.peers[name][dist.get_rank(layer.deepspeed_moe.ep_group)]
            split.placements[name] = replace(in_place, name=own)
        elif (before := affine.name_before_autoep(name, layers, shapes)) != name:
            path, _, matrix = name.rpartition(".experts.")
            if path in layers:
                entry = layers[path].expert_affine_maps()[matrix].to_dict()
                split.placements[name] = affine.autoep_placement(name, entry, layers[path].ep_rank)
            else:
                split.placements[name] = replace(in_place, name=before)
    return split


def of_each_stage(engine: Any, topic: str, own: T) -> list[T]:
    """In a pipeline, a collective the first time, for something that does not change. Elsewhere `own` alone."""
    if not engine.pipeline_parallelism:
        return [own]
    known = _gathered.setdefault(engine, {})
    if topic not in known:
        known[topic] = [None] * engine.num_stages
        dist.all_gather_object(known[topic], own, group=engine.grid.get_pipe_parallel_group())
    return known[topic]


def stage_boundaries(engine: Any) -> list[int] | None:
    return list(map(int, engine.module.parts)) if engine.pipeline_parallelism else None


def layout_of(engine: Any) -> ParallelLayout:
    """As its files would show it."""
    stages = engine.num_stages if engine.pipeline_parallelism else None
    layers = engine.module.modules() if engine.has_moe_layers else ()
    degrees = {layer.ep_size for layer in layers if hasattr(layer, "ep_size")}
    is_data_first = bool(degrees and engine.config.get("use_data_before_expert_parallelism"))
    return ParallelLayout(engine.mp_world_size // (stages or 1), stages, tuple(sorted(degrees)), is_data_first)
