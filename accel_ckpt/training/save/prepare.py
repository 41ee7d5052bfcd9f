"""Takes a save from the state that a frontend has handed over to a manifest that is ready to be committed."""

import os
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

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
from accel_ckpt.training.save.coverage import Coverage, CoverageReport
from accel_ckpt.training.save.parts import SavedParts
from accel_ckpt.training.save.request import SaveRequest, StagedSave
from accel_ckpt.training.staging.writer import Writer

_LIBRARIES = ("accel-ckpt", "torch", "accelerate", "deepspeed", "transformers", "peft")
_Files = dict[str, FileRecord]


class CapturedSave(NamedTuple):
    """A save whose state is written or copied. Its further steps read nothing that training changes."""

    staged: StagedSave
    writer: Writer
    parts: SavedParts
    coverage: Coverage


class _Written(NamedTuple):
    """By the writer of one rank, or of a range of ranks."""

    files: _Files
    report: CoverageReport

    def merge(self, later: "_Written") -> "_Written":
        return _Written(self.files | later.files, self.report.merge(later.report))


class _Others(NamedTuple):
    """What lies in one node's staging folder and has not come through a writer, such as a hook's files."""

    files: _Files
    links: dict[str, str]


def prepare_commit(save: CapturedSave, position: RunPosition) -> Manifest:
    """Three meetings: write the files, make the manifest, and stage it. Only the leaders are returned the manifest."""
    staged, writer, _, coverage = save
    nodes, cluster = staged.nodes, staged.nodes.cluster
    own: _Files = {}

    def write() -> _Written:
        coverage.expect_copies()
        own.update(writer.finish(cluster))
        return _Written(dict(own), coverage.measure())

    def check_coverage(written: _Written) -> tuple[_Files, Health]:
        return written.files, coverage.record(written.report, staged.request.folder)

    checked = cluster.reduce("save_state", write, _Written.merge, check_coverage, told=nodes.leaders)
    files, health = checked or ({}, "finite")

    def record_others() -> _Others:
        others = _others_in(writer.staging, files, cluster.rank)
        own.update(others.files)
        return others

    describe = partial(_manifest_of, save, position, files, health)
    manifest = nodes.each("save_state", record_others, describe, tell_all=False)
    coverage.health = cluster.agree("save_state", partial(_stage_manifest, staged, manifest, own), lambda _: health)
    return manifest


def _others_in(staging: Path, known: _Files, rank: int) -> _Others:
    others = _Others({}, {})
    for name in disk.files_below(staging):
        if name in known or is_bookkeeping(name):
            continue
        path = staging / name
        if path.is_symlink():
            others.links[name] = os.readlink(path)
        elif path.is_file():
            others.files[name] = flush_and_record(path, rank)
    return others


def _manifest_of(
    save: CapturedSave, position: RunPosition, written: _Files, health: Health, by_node: list[_Others]
) -> Manifest:
    request, nodes = save.staged.request, save.staged.nodes
    files = dict(written)
    for others in reversed(by_node):  # If several nodes have a file, the first one's counts.
        files |= others.files
    keep_best = request.run.retention.keep_best if request.run else None
    return Manifest(
        id=position.id,
        created=now(),
        name=request.folder.name,
        sequence=position.sequence,
        follows=position.follows,
        lineage=position.lineage,
        health=health,
        nodes=nodes.groups if nodes.is_split else None,
        models=save.parts.models,
        optimizers=save.parts.optimizers,
        schedulers=save.parts.schedulers,
        best_by=str(keep_best) if keep_best else None,
        versions=_versions(),
        links=by_node[0].links,
        files=dict(sorted(files.items())),
        **request.info,
    )


def _stage_manifest(staged: StagedSave, manifest: Manifest, own: _Files) -> None:
    """Every rank checks that its files are still as it wrote them. The leaders then prepare their transactions."""
    request, nodes, staging = staged.request, staged.nodes, staged.transaction.staging
    require_written(staging, own)
    if not nodes.is_leader:
        return
    if nodes.is_split:
        # Every node may have written a file of the same name. A copy that differs from the manifest's must go.
        for name in own.keys() & manifest.files.keys():
            if manifest.files[name].rank not in nodes.own and check_file(LocalPath(staging), name, manifest.files):
                (staging / name).unlink()
    nodes.require_visible(staging / name for name in manifest.files)
    if request.run:
        request.run.require_lock()
    _keep_replaced_if_needed(request, manifest)
    staged.transaction.prepare(manifest)
    if request.run:
        request.run.note_change(request.folder.name)


def _keep_replaced_if_needed(request: SaveRequest, manifest: Manifest) -> None:
    """If the save replaces a checkpoint that is still needed, that one is kept under another name."""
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
