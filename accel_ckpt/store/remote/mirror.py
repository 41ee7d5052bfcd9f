"""A second place for a run's checkpoints. Ranks need no meeting: whichever finishes last writes the manifest."""

from functools import partial
from typing import NamedTuple

from accel_ckpt.errors import CheckpointError, unless_damaged
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.folder import MANIFEST, Form, form_of, read_manifest
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, is_url, local_path, locate
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.store.run_folder import base_name

_CLAIM = ".accel_ckpt.uploading."
_BEGUN, _RECEIPT = ".accel_ckpt.begun.", ".accel_ckpt.uploaded."


class Share(NamedTuple):
    """One rank's part of an upload: the files that it wrote."""

    rank: int
    world: int
    job: str
    """The same on all ranks. What an earlier job left half-uploaded counts for nothing, and may be written over."""


class Mirror:
    def __init__(self, address: Address) -> None:
        self._address = address if is_url(address) else local_path(address).absolute()

    def __str__(self) -> str:
        return without_secrets(self._address)

    def location(self) -> Location:
        """A new one each time, because a remote location remembers what it has seen."""
        return locate(self._address)

    def record(self, name: str, content: bytes) -> None:
        if not (file := self.location() / name).is_file():
            transfer.put(file, lambda: [content])

    def upload(self, folder: Location, share: Share, advance: ProgressCallback) -> bool:
        """A rank's files, if the mirror lacks the checkpoint. True if it still lacks another rank's."""
        if isinstance(place := self.location(), LocalPath):
            disk.make_folder(place.path)
            abilities_of(place.path)
        handle = ReadHandle(folder)  # `accel-ckpt prune` does not know of the upload.
        manifest = read_manifest(folder := handle.location)
        # One that was cut down while it waited counts as pruned: other ranks may have sent parts of the whole.
        if manifest.weights_only:
            return False
        if not (name := self._claim_name(base_name(folder.name, manifest.id), manifest, share.job)):
            return False
        files = {n: r for n, r in transfer.files_of(folder).items() if (r.rank if r else 0) % share.world == share.rank}
        transfer.upload(folder, files, target := self.location() / name, advance)
        receipt = f"{_RECEIPT}{manifest.id}.{share.job}.{share.world}."
        transfer.put(target / f"{receipt}{share.rank}", lambda: [b""])
        if {f"{receipt}{rank}" for rank in range(share.world)} - set(target.names()):
            return True
        transfer.put_shared(target / MANIFEST, manifest.to_bytes())
        return False

    def add(self, folder: Location, name: str) -> None:
        """A file that a checkpoint got after its commit, if that checkpoint is on the mirror or on its way."""
        if not (folder / name).is_file():  # It has been pruned.
            return
        save = read_manifest(folder).id
        base = base_name(folder.name, save)
        for choice in (base, f"{base}.{save[:8]}"):
            target = self.location() / choice
            if any(each.startswith(_BEGUN) and each.endswith(save) for each in target.names()):
                transfer.put(target / name, (folder / name).blocks)

    def _claim_name(self, name: str, manifest: Manifest, job: str) -> str | None:
        """None if it is there already. Nothing is ever replaced, so a name that is taken gets a suffix."""
        claim = _CLAIM + (f"{manifest.lineage.run}.{manifest.lineage.place}" if manifest.lineage else "")
        begun = f"{_BEGUN}{job}.{manifest.id}"

        def is_taken(folder: Location) -> bool:
            """By another run, or by another save of this job, which a slower rank may yet complete."""
            rivals = (other for other in folder.names() if other.startswith((_CLAIM, f"{_BEGUN}{job}.")))
            return begun not in folder.names() and any(other != claim for other in rivals)

        for choice in (name, longer := f"{name}.{manifest.id[:8]}"):
            folder = self.location() / choice
            if form_of(folder) not in (None, Form.INCOMPLETE):
                found = unless_damaged(partial(read_manifest, folder))  # If it is beyond reading, the name is taken.
                if found and found.id == manifest.id:
                    return None
            elif choice == longer or not is_taken(folder):
                if begun in folder.names():
                    return choice
                transfer.begin_upload(folder)
                transfer.put_shared(folder / claim, b"")
                if choice == longer or not is_taken(folder):  # Two runs may have come at the same instant.
                    transfer.put_shared(folder / begun, b"")
                    return choice
        raise CheckpointError(f"{self}/{longer} holds another checkpoint, or a damaged manifest. Move it away.")
