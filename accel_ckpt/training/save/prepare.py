"""From the state that a frontend has handed over to a manifest that is ready to be committed."""

from functools import cache
from importlib import metadata

from accel_ckpt.location import LocalPath
from accel_ckpt.store.checksums import check_file
from accel_ckpt.store.draft import BOOKKEEPING, keep_a_copy, require_written
from accel_ckpt.store.folder import State, read_manifest
from accel_ckpt.store.manifest import FileRecord, Health, Manifest, now
from accel_ckpt.store.run_folder import entry_of
from accel_ckpt.store.sinks import flush_and_hash
from accel_ckpt.training.log import logger
from accel_ckpt.training.save.ancestry import Place
from accel_ckpt.training.save.coverage import Coverage, Report
from accel_ckpt.training.save.parts import SavedParts
from accel_ckpt.training.save.request import SaveRequest, StagedSave
from accel_ckpt.training.staging.writer import Writer

_LIBRARIES = ("accel-ckpt", "torch", "accelerate", "deepspeed", "transformers", "peft")


def prepare_commit(staged: StagedSave, place: Place, writer: Writer, parts: SavedParts, coverage: Coverage) -> Manifest:
    """Returns the manifest to the leaders."""
    request, nodes, staging, rank = staged.request, staged.nodes, writer.staging, staged.nodes.cluster.rank
    own: dict[str, FileRecord] = {}

    def write() -> tuple[dict[str, FileRecord], Report]:
        with coverage.digesting_copies():
            own.update(writer.finish(nodes.cluster))
        return own, coverage.measure()

    def collect(reports: list[tuple[dict[str, FileRecord], Report]]) -> tuple[dict[str, FileRecord], Health]:
        health = coverage.record([measured for _, measured in reports], request.folder)
        return {name: record for written, _ in reports for name, record in written.items()}, health

    def seal_the_rest() -> dict[str, FileRecord]:
        names = (name for name in LocalPath(staging).files(depth=32) if name not in files and name not in BOOKKEEPING)
        own.update(rest := {name: flush_and_hash(staging / name, rank) for name in names})
        return rest

    def describe(rests: list[dict[str, FileRecord]]) -> Manifest:
        return Manifest(
            id=place.id,
            created=now(),
            sequence=place.sequence,
            follows=place.follows,
            lineage=place.lineage,
            health=health,
            nodes=nodes.groups if nodes.is_split else None,
            models=parts.models,
            optimizers=parts.optimizers,
            schedulers=parts.schedulers,
            best_by=str(rule) if (rule := request.run and request.run.retention.keep_best) else None,
            versions=_versions(),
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
        _spare_the_old(request, manifest)
        staged.draft.prepare(manifest)
        if request.run:
            request.run.note_change(request.folder.name)

    files, health = nodes.cluster.agree("save_state", write, collect, told=nodes.leaders) or ({}, "finite")
    manifest = nodes.each("save_state", seal_the_rest, describe, tell_all=False)
    nodes.cluster.agree("save_state", prepare)
    return manifest


def _spare_the_old(request: SaveRequest, new: Manifest) -> None:
    """The best checkpoint, and the last from before a divergence, outlive a save under their name."""
    entry = entry_of(LocalPath(request.folder))
    if entry is None or entry.state is State.INCOMPLETE or entry.error:
        return
    is_healthier = entry.is_healthier_than(new)
    if request.run.must_keep(entry, new) if request.run else is_healthier:
        kept = keep_a_copy(request.folder, entry.manifest and read_manifest(entry.folder))
        what = "a checkpoint from before the run diverged" if is_healthier else "one of the best checkpoints"
        logger.warning(f"{request.folder} held {what}, which is now kept as {kept.name}.")


@cache
def _versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: found.version for name, found in installed.items() if found}
