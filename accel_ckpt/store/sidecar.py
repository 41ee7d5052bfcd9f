"""Files derived from a checkpoint after its commit. They have a manifest of their own, and a resume needs none."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from accel_ckpt.errors import DamageError, Problem
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.checksums import check_file, record_file
from accel_ckpt.store.folder import CONVERTING, COPY_MANIFEST
from accel_ckpt.store.manifest import FileRecord, Manifest, SidecarManifest, listed_files


@dataclass(frozen=True)
class Sidecar:
    """One kind of derived files. Each method takes the checkpoint's folder."""

    manifest: str
    staging: str
    advice: str
    """What to do about a damaged file of it."""

    def stage(self, folder: Path) -> Path:
        """Returns an empty folder for the files, laid out as they will lie in the checkpoint."""
        self.discard_staged(folder)
        (folder / self.staging).mkdir()
        return folder / self.staging

    def discard_staged(self, folder: Path) -> None:
        disk.remove_tree(folder / self.staging)
        disk.remove_tree(disk.partial_name(folder / self.manifest))

    def commit(self, folder: Path, checkpoint: Manifest, known: Mapping[str, FileRecord] | None = None) -> None:
        """Its manifest goes first, so that whatever a crash leaves is known to be ours. `known` files are not read."""
        staging, known = LocalPath(folder / self.staging), known or {}
        names = [name for name in sorted({*staging.files(), *known}) if name not in checkpoint.files]
        if files := {name: known.get(name) or record_file(staging / name) for name in names}:
            disk.remove_files(staging.path, [name for name in staging.files() if name not in files])
            disk.flush_folders(staging.path)
            disk.remove_files(folder, self.names(folder))
            manifest = SidecarManifest(checkpoint=checkpoint.id, files=files)
            disk.write_atomically(folder / self.manifest, [manifest.to_bytes()])
            disk.publish(staging.path, folder, names=[name for name in known if name in files])
        self.discard_staged(folder)

    def names(self, folder: Path) -> list[str]:
        return listed_files(LocalPath(folder / self.manifest), SidecarManifest)

    def is_whole(self, folder: Path) -> bool:
        return bool(names := self.names(folder)) and all((folder / name).is_file() for name in names)

    def records(self, folder: Location, checkpoint: Manifest | None = None) -> dict[str, FileRecord]:
        """Its files. With a `checkpoint`, none unless they were derived from that very one."""
        if not (folder / self.manifest).is_file():
            return {}
        found = SidecarManifest.read(folder / self.manifest)
        return found.files if checkpoint is None or found.checkpoint == checkpoint.id else {}

    def problems(self, folder: Location) -> list[Problem]:
        """Reads every byte."""
        try:
            files = self.records(folder)
            problems = [problem for name in files if (problem := check_file(folder, name, files))]
        except DamageError as error:
            problems = list(error.problems)
        return [replace(problem, advice=self.advice) for problem in problems]


UNSHARDED_COPY = Sidecar(
    COPY_MANIFEST,
    CONVERTING,
    "It belongs to the unsharded copy, which a resume does not need. `accel-ckpt convert` makes a new one.",
)
SIDECARS = [UNSHARDED_COPY]
"""Each is verified, copied, mirrored and deleted with its checkpoint."""
