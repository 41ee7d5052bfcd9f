"""A second place for a run's checkpoints. Nodes need no meeting: whichever finishes last writes the manifest."""

import json
from collections.abc import Collection
from functools import partial

from accel_ckpt.errors import CheckpointError, unless_damaged
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.folder import MANIFEST, State, read_manifest, state_of
from accel_ckpt.store.lineage import Line, read_records, record_of
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.pinned import pinned
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, is_url, local_path, locate
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.store.run_folder import RunEntry, base_name, list_run

_CLAIM = ".accel_ckpt.uploading."


class Mirror:
    def __init__(self, address: Address) -> None:
        self._address = address if is_url(address) else local_path(address).absolute()

    def __str__(self) -> str:
        return without_secrets(self._address)

    def location(self) -> Location:
        """A new one each time, because a remote location remembers what it has seen."""
        return locate(self._address)

    def survey(self) -> tuple[list[RunEntry], list[Line]]:
        """Its checkpoints and its records of lines, of whichever runs share it."""
        location = self.location()
        return [entry for entry in list_run(location) if entry.state is not State.INCOMPLETE], read_records(location)

    def record(self, line: Line) -> None:
        name, content = record_of(line)
        if not (file := self.location() / name).is_file():
            transfer.put(file, lambda: [content])

    def upload(self, folder: Location, ranks: Collection[int], world: int, advance: ProgressCallback) -> None:
        """The files of these ranks, if the mirror lacks them."""
        if isinstance(place := self.location(), LocalPath):
            disk.make_folder(place.path)
            abilities_of(place.path)
        folder = pinned(folder)
        manifest = read_manifest(folder)
        name = self._claim_name(base_name(folder.name), manifest)
        if name is None:
            return
        receipt = f".accel_ckpt.uploaded.{manifest.id}.{min(ranks)}"
        files = {n: r for n, r in transfer.files_of(folder).items() if (r.rank if r else 0) % world in ranks}
        transfer.upload(folder, files, target := self.location() / name, advance)
        transfer.put(target / receipt, lambda: [json.dumps(dict.fromkeys(files)).encode()])
        target = self.location() / name
        receipts = [other for other in target.names() if other.startswith(receipt.rpartition(".")[0])]
        if manifest.files.keys() <= {file for other in receipts for file in read_json(target / other)}:
            transfer.put(target / MANIFEST, lambda: [manifest.to_bytes()])

    def _claim_name(self, name: str, manifest: Manifest) -> str | None:
        """None if it is there already. Nothing is ever replaced, so a name that is taken gets a suffix."""
        claim = _CLAIM + (f"{manifest.lineage.run}.{manifest.lineage.place}" if manifest.lineage else "")

        def is_another_runs(choice: str) -> bool:
            return any(other.startswith(_CLAIM) and other != claim for other in (self.location() / choice).names())

        for choice in (name, longer := f"{name}.{manifest.id[:8]}"):
            folder = self.location() / choice
            if state_of(folder) not in (None, State.INCOMPLETE):
                found = unless_damaged(partial(read_manifest, folder))  # If it is beyond reading, the name is taken.
                if found and found.id == manifest.id:
                    return None
            elif choice == longer or not is_another_runs(choice):
                transfer.begin_upload(folder)
                transfer.put(folder / claim, lambda: [b""])
                if choice == longer or not is_another_runs(choice):  # Two runs may have come at the same instant.
                    return choice
        raise CheckpointError(f"{self}/{longer} holds another checkpoint, or a damaged manifest. Move it away.")
