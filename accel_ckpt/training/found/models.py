"""The models on a Trainer that training changes, such as a synced reference or an average of the weights."""

import re
from dataclasses import replace
from typing import Any

import torch

from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.registry import find_models
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.found.values import mark_of
from accel_ckpt.training.found.walk import Owner, is_a
from accel_ckpt.training.runtime import Runtime

Report = dict[str, tuple[bool, int | None]]
"""One rank's, by model: whether it has changed, and its mark if each rank has the whole of it."""


def models_of(owners: list[Owner], runtime: Runtime, taken: list[LiveModel]) -> dict[str, LiveModel]:
    """By the name of their place. Of an engine and the module inside it, the engine is taken."""
    places: dict[int, tuple[str, Any]] = {}
    for owner in owners:
        for path, leaf in owner.leaves.items():
            if is_a(leaf, torch.nn.Module) and (id(unwrap(leaf)) not in places or unwrap(leaf) is not leaf):
                places[id(unwrap(leaf))] = owner.name_of(path), leaf
    found, names = {}, {model.name for model in taken}
    for place, module in places.values():
        name = re.sub(r"[^\w.]", "_", place, flags=re.ASCII)
        while name in names:
            name += "_"
        names.add(name)
        found[place] = replace(find_models(runtime, [], [], {name: module})[0], is_found=True)
    return found


def mark_of_model(model: LiveModel) -> list[int]:
    """Of this rank's part."""
    return mark_of(weight.span.elements() for weight in model.backend.weights().values() if weight.span)


def is_whole_on_each_rank(model: LiveModel) -> bool:
    backend = model.backend
    return not (backend.needs_all_ranks or backend.is_partitioned or backend.is_rank_specific)


def choose(reports: list[Report]) -> tuple[list[str], list[str]]:
    """Those that have changed, and those of them that are one model for the whole job. The others are a rank's own."""
    changed = sorted({name for report in reports for name, (has_changed, _) in report.items() if has_changed})
    everywhere = [name for name in changed if all(name in report for report in reports)]
    return changed, [name for name in everywhere if all(report[name][1] == reports[0][name][1] for report in reports)]


def numbered_after(taken: list[LiveModel], found: list[LiveModel]) -> list[LiveModel]:
    return [replace(model, position=position) for position, model in enumerate(found, len(taken))]
