"""Uploading checkpoints to a mirror. Ranks do not wait for each other: the last to finish writes the manifest.

Each object has one writer, since GCS allows only one write a second to a name. So a rank's marker files end in its
rank.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from accel_ckpt.errors import CheckpointError, unless_damaged
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.checksums import may_be_removed
from accel_ckpt.store.folder import (
    BEGUN,
    CLAIM,
    MANIFEST,
    MARK,
    PLAIN_MARK,
    RECEIPT,
    REMOVING,
    STAGING,
    Form,
    form_of,
    later_draws_file,
    read_manifest,
)
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, locate, mirror_address
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.store.remote.reuse import Reusable
from accel_ckpt.store.run_folder import base_name


class Share(NamedTuple):
    """One rank's part of an upload: the files that it wrote."""

    rank: int
    world: int
    job: str
    """The job's id, the same on all ranks. An earlier job's unfinished upload is ignored and overwritten."""


class Mirror:
    def __init__(self, address: Address) -> None:
        self._address = mirror_address(address)
        self._reusable = Reusable()

    def __str__(self) -> str:
        return without_secrets(self._address)

    def location(self) -> Location:
        """A new object each time, because a remote location caches what it has seen."""
        return locate(self._address)

    def record(self, name: str, content: bytes) -> None:
        """Writes a small file at the mirror's top, unless it is there already."""
        if not (file := self.location() / name).is_file():
            transfer.put_bytes(file, content)

    def upload(self, folder: Location, share: Share, advance: ProgressCallback, is_last: Callable[[], bool]) -> bool:
        """Uploads this rank's files, unless the mirror has the checkpoint. The last rank also writes the manifest.

        `is_last` counts this rank as done, and is true on only one rank. Returns True if that rank does not find the
        other ranks' files, which means that they do not share the mirror.
        """
        mirror = self.location()
        if isinstance(mirror, LocalPath):
            disk.make_folder(mirror.path)
            abilities_of(mirror.path)
        handle = ReadHandle(folder)  # Keeps `accel-ckpt prune` away, which does not know of the upload.
        folder = handle.location
        manifest = read_manifest(folder)
        # One that was cut down while it waited counts as pruned: other ranks may have sent parts of the whole.
        if manifest.weights_only:
            return False
        name, is_there = self._claim_name(mirror, base_name(folder.name, manifest.id), manifest, share)
        files = transfer.files_of(folder)
        own = _share_of(files, manifest, share)
        if is_there:
            self._reusable.note(mirror.fresh() / name, own, is_committed=True)
            return False

        reused = self._reusable.reuse(mirror.fresh() / name, own, advance)
        target = mirror.fresh() / name
        transfer.upload(folder, {file: own[file] for file in own if file not in reused}, target, advance)
        self._reusable.note(target, own)
        receipt = f"{RECEIPT}{manifest.id}.{share.job}.{share.world}."
        transfer.put_bytes(target / f"{receipt}{share.rank}", b"")
        if not is_last():
            return False

        present = set(target.files())
        has_all_shares = present.issuperset(f"{receipt}{rank}" for rank in range(share.world))
        if not has_all_shares and REMOVING not in present:
            return True
        missing = (files.keys() & manifest.files.keys()) - present
        if REMOVING in present or not all(map(may_be_removed, missing)):
            raise CheckpointError(f"{target} was removed from the mirror during its upload.")
        transfer.put_bytes(target / MANIFEST, manifest.to_bytes())
        return False

    def add(self, folder: Location, name: str) -> None:
        """Uploads a file that a checkpoint got after its commit, if that checkpoint's upload has begun."""
        if not (folder / name).is_file():  # It has been pruned.
            return
        save, place = read_manifest(folder).id, self.location()
        base = base_name(folder.name, save)
        for choice in (base, f"{base}.{save[:8]}"):
            target = place.fresh() / choice
            is_begun = any(each.startswith(BEGUN) and save in each for each in target.names())
            if is_begun and not (target / name).is_file():
                transfer.put(target / name, (folder / name).blocks)

    def _claim_name(self, place: Location, name: str, manifest: Manifest, share: Share) -> tuple[str, bool]:
        """Returns the folder's name, and whether the checkpoint is there already. A taken name gets a suffix."""
        claim, begun = claim_of(manifest), f"{BEGUN}{share.job}.{manifest.id}."

        def has_begun(folder: Location) -> bool:
            return any(other.startswith(begun) for other in folder.names())

        def is_taken(folder: Location) -> bool:
            """Taken by `prune`, by another run, or by another save of this job that a slower rank may yet complete."""
            if REMOVING in folder.names() or STAGING in folder.names():
                return True
            rivals = (other for other in folder.names() if other.startswith((CLAIM, f"{BEGUN}{share.job}.")))
            return not has_begun(folder) and any(not other.startswith(claim) for other in rivals)

        longer = f"{name}.{manifest.id[:8]}"
        # The shorter name may have been pruned since this save took the longer one.
        choices = [longer] if form_of(place.fresh() / longer) else [name, longer]
        for choice in choices:
            folder = place.fresh() / choice
            if form_of(folder) not in (None, Form.INCOMPLETE):
                found = unless_damaged(partial(read_manifest, folder))  # If it is damaged, the name is taken.
                if found and found.id == manifest.id:
                    return choice, True
            elif choice == longer or not is_taken(folder):
                if not has_begun(folder):
                    transfer.put_bytes(folder / f"{claim}.{share.job}.{share.rank}", b"")
                    if choice != longer and is_taken(folder):  # Two runs may have come at the same instant.
                        continue
                    transfer.put_bytes(folder / f"{begun}{share.rank}", b"")
                if share.rank == 0 and MARK not in folder.names():
                    transfer.put_bytes(folder / MARK, PLAIN_MARK)
                return choice, False
        raise CheckpointError(f"{self}/{longer} holds another checkpoint, or a damaged manifest. Move it away.")


def claim_of(manifest: Manifest) -> str:
    """The prefix of the marker files with which this checkpoint's run claims a folder on the mirror."""
    return CLAIM + (f"{manifest.lineage.run}.{manifest.lineage.place}" if manifest.lineage else "none")


def _share_of(files: transfer.Files, manifest: Manifest, share: Share) -> transfer.Files:
    writers = {later_draws_file(manifest.id, rank): rank for rank in range(manifest.world_size)}
    writers |= {name: record.rank for name, record in files.items() if record}
    return {name: record for name, record in files.items() if writers.get(name, 0) % share.world == share.rank}
