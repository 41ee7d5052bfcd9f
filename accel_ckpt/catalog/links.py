"""The links that people make to the checkpoints that they want to keep, such as `best -> checkpoint-500`."""

import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.retention import Action, RetentionPlan, Verdict
from accel_ckpt.location import LocalPath

_DEPTH = 4


def spare_linked(plan: RetentionPlan, catalog: Catalog, searched: Iterable[Entry]) -> RetentionPlan:
    """Keeps the checkpoints that a link points at or into.

    Links are looked for in the run's folder, its other subfolders, and the `searched` checkpoints.
    """
    due = [entry for entry, verdict in plan.items() if verdict.action is not Action.KEEP]
    if not due:
        return plan
    links = _links_by_checkpoint(catalog, searched)
    linked = (entry for entry in due if entry.name in links)
    return plan | {entry: Verdict(Action.KEEP, f"the link `{links[entry.name]}` needs it") for entry in linked}


def _links_by_checkpoint(catalog: Catalog, searched: Iterable[Entry]) -> dict[str, str]:
    assert isinstance(catalog.folder, LocalPath)
    top = catalog.folder.path
    homes = {top, *(entry.path.parent for entry in catalog.entries)}
    checkpoints = {str(entry.path) for entry in catalog.entries}
    links = [link for home in homes for link in _links_in(str(home), 1, checkpoints)]
    links += [link for entry in searched if not entry.is_link for link in _links_in(str(entry.path), _DEPTH, ())]
    real_homes, linked = {home.resolve() for home in homes}, {}
    for link in map(Path, links):
        target = Path(os.path.realpath(link))
        containing = Path(os.path.realpath(link.parent), link.name).parents  # A link does not keep its own checkpoint.
        for folder in (target, *target.parents):
            if folder.parent in real_homes and folder not in containing:
                linked[folder.name] = os.path.relpath(link, top)
    return linked


def _links_in(folder: str, depth: int, passed_over: Container[str]) -> Iterator[str]:
    try:
        found = list(os.scandir(folder))
    except OSError:  # It is gone, or not ours to look into.
        return
    for each in found:
        if each.is_symlink():
            yield each.path
        elif depth and each.is_dir() and each.path not in passed_over:
            yield from _links_in(each.path, depth - 1, passed_over)
