"""A second place for a run's checkpoints. Nodes need no meeting: whichever finishes last writes the manifest."""

import json
from collections.abc import Collection
from functools import partial

from accel_ckpt.errors import unless_damaged
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.store.folder import MANIFEST, State, read_manifest, state_of
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.store.run_folder import RunEntry, list_run


class Mirror:
    def __init__(self, address: Address) -> None:
        self._address = address

    def location(self) -> Location:
        """A new one each time, because a remote location remembers what it has seen."""
        return locate(self._address)

    def entries(self) -> list[RunEntry]:
        return [entry for entry in list_run(self.location()) if entry.state is not State.INCOMPLETE]

    def upload(self, folder: Location, ranks: Collection[int], world: int) -> None:
        """The files of these ranks, if the mirror lacks them."""
        manifest = read_manifest(folder)
        name = self._name_for(folder.name.removesuffix(".mirror"), manifest)
        if name is None:
            return
        receipt = f".accel_ckpt.uploaded.{manifest.id}.{min(ranks)}"
        files = {n: r for n, r in transfer.files_of(folder).items() if (r.rank if r else 0) % world in ranks}
        transfer.begin_upload(target := self.location() / name)
        transfer.upload(folder, files, target, lambda _: None)
        transfer.put(target / receipt, lambda: [json.dumps(dict.fromkeys(files)).encode()])
        target = self.location() / name
        receipts = [other for other in target.names() if other.startswith(receipt.rpartition(".")[0])]
        if manifest.files.keys() <= {file for other in receipts for file in read_json(target / other)}:
            transfer.put(target / MANIFEST, lambda: [manifest.to_bytes()])

    def _name_for(self, name: str, manifest: Manifest) -> str | None:
        """Nothing there is ever replaced, so another save under a name that is taken gets a longer one."""
        for choice in (name, f"{name}.{manifest.id[:8]}"):
            folder = self.location() / choice
            if state_of(folder) in (None, State.INCOMPLETE):
                return choice
            found = unless_damaged(partial(read_manifest, folder))  # If it is beyond reading, the name is taken too.
            if found and found.id == manifest.id:
                return None
        return None
