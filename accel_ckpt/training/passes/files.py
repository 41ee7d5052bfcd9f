"""The plans of the files that a save writes. They are cached, since the next save's tensors have the same sizes."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch

from accel_ckpt.export.hf.torch_tensors import LiveTensor
from accel_ckpt.formats.file_plan import FilePlan, PlanBuilder
from accel_ckpt.formats.safetensors import plan_of
from accel_ckpt.formats.torch_archive.write import add_archive
from accel_ckpt.training.passes import sources
from accel_ckpt.training.passes.sources import Source

_CACHED_PLANS = 16
_LEAST_SLOTS_TO_CACHE = 32
"""A smaller plan takes no time to make, and would push a larger one out of the cache."""


class Planned(NamedTuple):
    plan: FilePlan
    sources: list[Source]
    """One for each slot of the plan."""


def of_archives(archives: list[list[Source]]) -> tuple[Planned, list[int]]:
    """torch's zip files, end to end, from their records. Also returns where each starts, and where the last ends."""
    sizes = tuple(tuple(record.size for record in records) for records in archives)
    make = _cached_archives if sum(map(len, sizes)) >= _LEAST_SLOTS_TO_CACHE else _archives
    plan, edges = make(sizes)
    return Planned(plan, [record for records in archives for record in records]), edges


def _archives(sizes: tuple[tuple[int, ...], ...]) -> tuple[FilePlan, list[int]]:
    builder, edges = PlanBuilder(), [0]
    for of_records in sizes:
        add_archive(builder, of_records)
        edges.append(builder.size)
    return builder.plan(), edges


_cached_archives = lru_cache(_CACHED_PLANS)(_archives)


def of_safetensors(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Planned:
    structure = tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    plan, order = _safetensors(structure, json.dumps(metadata))
    return Planned(plan, [sources.of_tensor(tensors[name]) for name in order])


@lru_cache(_CACHED_PLANS)
def _safetensors(
    structure: tuple[tuple[str, torch.dtype, torch.Size], ...], metadata: str
) -> tuple[FilePlan, list[str]]:
    tensors = {name: LiveTensor(torch.empty(shape, dtype=dtype, device="meta")) for name, dtype, shape in structure}
    return plan_of(tensors, json.loads(metadata))
