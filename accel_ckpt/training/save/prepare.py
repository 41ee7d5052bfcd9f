"""From the state that a frontend has handed over to a manifest that is ready to be committed."""

import os
from functools import cache
from importlib import metadata

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.lineage import recorded_line
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.catalog.retention import why_it_must_stay
from accel_ckpt.catalog.rules import Retention
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.checksums import check_file, flush_and_record
from accel_ckpt.store.folder import Form, is_bookkeeping, read_manifest
from accel_ckpt.store.manifest import FileRecord, Health, Manifest, now
from accel_ckpt.store.own_files import require_written
from accel_ckpt.store.run_folder import keep_a_copy
from accel_ckpt.training.log import logger
from accel_ckpt.training.save.ancestry import RunPosition
from accel_ckpt.training.save.coverage import Coverage, Report
from accel_ckpt.training.save.parts import SavedParts
from accel_ckpt.training.save.request import SaveRequest, StagedSave
from accel_ckpt.training.staging.writer import Writer

_LIBRARIES = ("accel-ckpt", "torch", "accelerate", "deepspeed", "transformers", "peft")
_Written = tuple[dict[str, FileRecord], Report]


def prepare_commit(
    staged: StagedSave, position: RunPosition, writer: Writer, parts: SavedParts, coverage: Coverage
) -> Manifest:
    """Returns the manifest to the leaders."""
    request, nodes, staging, rank = staged.request, staged.nodes, writer.staging, staged.nodes.cluster.rank
    own: dict[str, FileRecord] = {}

    def write() -> _Written:
        coverage.expect_copies()
        own.update(writer.finish(nodes.cluster))
        return dict(own), coverage.measure()

    def merge(first: _Written, later: _Written) -> _Written:
        return first[0] | later[0], first[1].merge(later[1])

    def collect(written: _Written) -> tuple[dict[str, FileRecord], Health]:
        return written[0], coverage.record(written[1], request.folder)

    def seal_the_rest() -> tuple[dict[str, FileRecord], dict[str, str]]:
        names = [name for name in disk.files_below(staging) if name not in files and not is_bookkeeping(name)]
        links = {name: os.readlink(staging / name) for name in names if (staging / name).is_symlink()}
        rest = {n: flush_and_record(staging / n, rank) for n in names if n not in links and (staging / n).is_file()}
        own.update(rest)
        return rest, links

    def describe(found: list[tuple[dict[str, FileRecord], dict[str, str]]]) -> Manifest:
        rests = [rest for rest, _ in found]
        return Manifest(
            id=position.id,
            created=now(),
            name=request.folder.name,
            sequence=position.sequence,
            follows=position.follows,
            lineage=position.lineage,
            health=health,
            nodes=nodes.groups if nodes.is_split else None,
            models=parts.models,
            optimizers=parts.optimizers,
            schedulers=parts.schedulers,
            best_by=str(rule) if (rule := request.run and request.run.retention.keep_best) else None,
            versions=_versions(),
            links=found[0][1],
            files=dict(sorted((files | {name: r for rest in rests[::-1] for name, r in rest.items()}).items())),
            **request.info,
        )

    def prepare() -> None:
        require_written(staging, own)
        if not nodes.is_leader:
            return
        for name in own.keys() & manifest.files.keys() if nodes.is_split else ():
            # A file that every node wrote for itself must be the same on all, or only the first node's counts.
            if manifest.files[name].rank not in nodes.own and check_file(LocalPath(staging), name, manifest.files):
                (staging / name).unlink()
        nodes.require_visible(staging / name for name in manifest.files)
        if request.run:
            request.run.require_lock()
        _keep_replaced_if_needed(request, manifest)
        staged.transaction.prepare(manifest)
        if request.run:
            request.run.note_change(request.folder.name)

    files, health = nodes.cluster.reduce("save_state", write, merge, collect, told=nodes.leaders) or ({}, "finite")
    manifest = nodes.each("save_state", seal_the_rest, describe, tell_all=False)
    coverage.health = nodes.cluster.agree("save_state", prepare, lambda _: health)
    return manifest


def _keep_replaced_if_needed(request: SaveRequest, manifest: Manifest) -> None:
    """A checkpoint that is still needed outlives a save under its name."""
    folder, run = LocalPath(request.folder), request.run
    old, new = read_entry(folder), Entry(folder, Form.COMPLETE, manifest=manifest)
    if old is None or old.form is Form.INCOMPLETE or old.error:
        return
    if run:
        reason = run.why_it_must_stay(new)
    else:
        catalog = Catalog(folder.parent, [old, new], [recorded_line(old)], looks=False)
        reason = why_it_must_stay(catalog, old, new, Retention())
    if reason:
        whole = read_manifest(folder) if old.manifest or old.cut_from_stock else None
        kept = keep_a_copy(folder.path, whole, run.bookkeeping if run else folder.path.parent)
        logger.warning(f"{folder} held {reason}, which is now kept as {kept.name}.")


@cache
def _versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: found.version for name, found in installed.items() if found}
