"""Opens damaged torch files, keeping the records whose CRCs hold. A lost pickle is taken from another rank's file."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from accel_ckpt.commands.recover.standing import INFERRED, LOST, PROVED, Standing
from accel_ckpt.errors import DamageError, damaged, unless_damaged
from accel_ckpt.formats.records import Record, records_of
from accel_ckpt.formats.torch_archive.read import TorchFile, read_records, read_torch_file
from accel_ckpt.formats.torch_archive.salvage import Lost, proved_records
from accel_ckpt.formats.torch_archive.write import write_archive
from accel_ckpt.location import Location
from accel_ckpt.store.destination import Destination, create
from accel_ckpt.view import LazyTensor


class Salvaged(NamedTuple):
    loaded: TorchFile
    records: dict[str, Record]
    """Empty if the file is sound as it is."""
    is_whole: bool = True
    doubt: str = ""
    """Why its tensors are only inferred. Empty if they are proved."""


class Archives:
    def __init__(self, is_foreign: Callable[[Location], bool], has_checksum: bool) -> None:
        """`is_foreign` detects an intact file from another save. `has_checksum` says that there is a manifest."""
        self.is_foreign, self.has_checksum = is_foreign, has_checksum
        self.opened: dict[str, Salvaged] = {}
        self.distrusted: set[str] = set()

    def open(self, file: Location, peers: Iterable[Location] = ()) -> Salvaged:
        if str(file) not in self.opened:
            self.opened[str(file)] = self._open(file, peers)
        return self.opened[str(file)]

    def _open(self, file: Location, peers: Iterable[Location]) -> Salvaged:
        is_usable = file.is_file() and str(file) not in self.distrusted
        if is_usable and (loaded := _if_sound(file)):
            if not self.is_foreign(file):
                is_proved = self.has_checksum or all(record.crc is not None for record in loaded.records)
                return Salvaged(loaded, {}, doubt="" if is_proved else f"{file.name} looks whole, but has no checksums")
            is_usable = False
        records = proved_records(file) if is_usable else {}
        doubt = ""
        if "data.pkl" not in records:
            sound = (peer for peer in peers if peer.is_file() and not self.is_foreign(peer) and _if_sound(peer))
            if (peer := next(sound, None)) is None:
                cause = "has lost the pickle that names its tensors" if file.is_file() else "is missing"
                raise damaged(file, f"{cause}, and no other rank's file can stand in")
            records["data.pkl"] = read_torch_file(peer).records[0]
            doubt = f"the layout of {file.name} is taken from {peer.name}"
        lost: list[Record] = []

        def stand_in(name: str, size: int) -> Record:
            lost.append(Lost(file, name, 0, size))
            return lost[-1]

        loaded = TorchFile(read_records(file, records, stand_in), list(records.values()))
        is_whole = not doubt and not any(record.size for record in lost)
        return Salvaged(loaded, records, is_whole, doubt)

    def is_sound(self, tensor: LazyTensor) -> bool:
        return self.standing_of(tensor).standing != LOST

    def standing_of(self, tensor: LazyTensor) -> Standing:
        try:
            records = records_of([tensor])
        except DamageError as error:
            return Standing(LOST, error.summary)
        if lost := [record for record in records if isinstance(record, Lost) and record.size]:
            return Standing(LOST, f"its part in {lost[0].file.name} is missing or fails its checksum")
        doubts = [found.doubt for record in records if (found := self.opened.get(str(record.file))) and found.doubt]
        return Standing(INFERRED, doubts[0]) if doubts else Standing(PROVED)


def _if_sound(file: Location) -> TorchFile | None:
    """None if it is damaged. The cause is not needed, since the caller then scans it for intact records."""
    return unless_damaged(lambda: read_torch_file(file).check())


def rewrite(salvaged: Salvaged, target: Destination) -> None:
    """Writes the salvaged records as a valid archive."""
    records = salvaged.records or {record.name.partition("/")[2]: record for record in salvaged.loaded.records}
    storages = [name for name in records if name.startswith("data/")]
    last = max((int(name.removeprefix("data/")) for name in storages), default=-1)
    found = {name: (r.size, r.file.blocks(r.offset, r.offset + r.size)) for name, r in records.items()}
    content = [found.get(name, (0, ())) for name in ("data.pkl", *(f"data/{key}" for key in range(last + 1)))]
    with create(target, sum(record.size for record in records.values())) as stream:
        write_archive(stream, content)
