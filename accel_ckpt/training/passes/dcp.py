"""A rank's file in a DCP folder: a zip for each item, end to end, as torch's FileSystemWriter has them."""

from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from accel_ckpt.formats.names import DCP_SUFFIX
from accel_ckpt.store import disk
from accel_ckpt.training.passes import files
from accel_ckpt.training.passes.sources import Source
from accel_ckpt.training.passes.torch_files import pickled, records_of_values


class Items(NamedTuple):
    """What one rank could write. If several ranks have an item, rank 0 assigns it to one of them."""

    plan: SavePlan
    archives: list[list[Source]]
    """The records of each of the plan's items."""


def items_in(state: dict[str, Any], rank: int) -> Items:
    planner = dcp.DefaultSavePlanner()  # type: ignore[attr-defined]
    planner.set_up_planner(state, None, rank == 0)
    plan, archives = planner.create_local_plan(), []
    for item in plan.items:
        value = planner.lookup_object(item.index)
        archives.append(pickled(value).records if item.type is WriteItemType.BYTE_IO else records_of_values(value))
    return Items(plan, archives)


class Coordinator:
    """Rank 0's part of `dcp.save`: it makes the global plan, and writes the metadata."""

    def __init__(self, path: Path) -> None:
        storage: Any = dcp.FileSystemWriter(path)  # type: ignore[attr-defined]
        storage.fs.rename = lambda source, target: disk.move(Path(source), Path(target))  # A mount may lack it.
        self._storage = storage

    def assign(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._storage.set_up_storage_writer(True)
        plans, self._metadata = dcp.DefaultSavePlanner().create_global_plan(plans)  # type: ignore[attr-defined]
        assigned: list[SavePlan] = self._storage.prepare_global_plan(plans)
        return assigned

    def finish(self, results: list[list[WriteResult]]) -> None:
        self._storage.finish(self._metadata, results)


def file_for(assigned: SavePlan, own: Items) -> tuple[str, files.Planned, list[WriteResult]]:
    """The name and the plan of this rank's file, and where the items will lie in it."""
    name = f"{assigned.storage_data.prefix}0{DCP_SUFFIX}"
    archives = {item.index: records for item, records in zip(own.plan.items, own.archives, strict=True)}
    planned, edges = files.of_archives([archives[item.index] for item in assigned.items])
    results = []
    for item, start, stop in zip(assigned.items, edges, edges[1:], strict=False):
        results.append(WriteResult(item.index, stop - start, _StorageInfo(name, start, stop - start)))
    return name, planned, results
