"""accel_ckpt.json: what a checkpoint holds. docs/format.md specifies it."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal, Self, get_args

import xxhash
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, PositiveInt, ValidationError

from accel_ckpt.errors import UnsupportedError, as_damage, damaged, escape, unless_damaged
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location, stays_inside

FORMAT_VERSION = 1
Health = Literal["finite", "inf", "nan"]
"""Of the trained weights and the optimizer's state, from best to worst."""


def severity(health: str | None) -> int:
    """What nobody has looked at passes for finite."""
    return get_args(Health).index(health or "finite")


def worst(found: Iterable[Health]) -> Health:
    return max(found, key=severity, default="finite")


def _inside(name: str) -> str:
    if not stays_inside(name):
        raise ValueError("it names a file outside its folder")
    return name


RelativePath = Annotated[str, AfterValidator(_inside)]


class Entry(BaseModel):
    # Unknown keys are passed on, so that a later release can add some without a new format version.
    model_config = ConfigDict(frozen=True, extra="allow", ser_json_inf_nan="strings", defer_build=True)


class FileRecord(Entry):
    size: int
    xxh3: str
    tail: str
    """Of the last bytes alone. A torch archive ends in its records' CRCs, so this tells cheaply which file it is."""
    canonical: str | None = None
    """Of a config's value, which stays the same when an editor saves it again."""
    samples: dict[str, str] | None = None
    """Of a few values from each tensor of a weights file, by the 16-bit type that they were cast to."""
    rank: int = 0
    parts: list[PositiveInt] | None = None
    """The sizes of the ranges that several ranks wrote. `xxh3` is then that of the ranges' own hashes."""


class ModelRecord(Entry):
    name: RelativePath
    trained: bool
    path: RelativePath | None
    """Its file or tag folder. None if `frozen="skip"` or a save hook left it out."""
    skipped: bool = False
    """Whether its frozen weights, which for a frozen model are all, were left out."""


class PartRecord(Entry):
    """An optimizer or scheduler that has a file of its own, and the model that it serves."""

    path: RelativePath
    model: str | None
    ticks: int | None = None
    """How often a scheduler was stepped for each optimizer step."""
    points: list[tuple[int, float]] = []
    """Of a scheduler's curve, where that is a function and so not part of its state."""


class Lineage(Entry):
    """Where a save stands in its run's history. store/lineage.py explains it."""

    run: str
    folder: str
    """The name of the run's folder."""
    place: str
    """A digest of that folder's path."""
    parent: str | None = None
    stretch: str
    ancestors: dict[str, int] = {}
    """For each earlier stretch on the line, the last `sequence` that is on it."""
    left_behind: list[str] = []
    """Abandoned checkpoints that have no `sequence` to go by."""
    skips: dict[str, int] = {}
    """For the target of each rollback, the steps whose data a resume from it passes over."""


class Document(Entry):
    """A JSON file with a format version, and a checksum of its own value."""

    @classmethod
    def read(cls, file: Location) -> Self:
        value = read_json(file)
        version = value.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UnsupportedError(
                f"{escape(file)} has format version {version}, and this release of accel_ckpt reads up to "
                f"{FORMAT_VERSION}. Upgrade accel_ckpt."
            )
        advice = "Copy it again. Or delete it, and the folder is checked by its structure as a stock checkpoint is."
        checksum = value.pop("checksum", None)
        try:
            document = cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:200]
            raise damaged(file, f"is not a valid manifest ({where}: {first['msg']})", advice) from error
        with as_damage("a valid manifest", file):
            if checksum != value_digest(value):
                raise damaged(file, "was changed after it was written: its own checksum fails", advice)
        return document

    def to_bytes(self) -> bytes:
        was_read = "format_version" in (self.model_extra or {})  # Then a copy gains no keys that it lacked.
        value = {"format_version": FORMAT_VERSION, **json.loads(self.model_dump_json(exclude_unset=was_read))}
        return json.dumps({**value, "checksum": value_digest(value)}, indent=1).encode() + b"\n"


class Manifest(Document):
    id: str
    created: AwareDatetime
    sequence: int = 0
    """Rises with each save into one run's folder, whatever the clock does."""
    follows: list[str] = []
    """Stock checkpoints that were there before this one, though their numbers are no lower."""
    lineage: Lineage | None = None
    health: Health | None = None
    layout: Literal["accelerate", "trainer"] = "accelerate"
    step: int
    optimizer_steps: int
    world_size: PositiveInt
    nodes: list[list[int]] | None = None
    """The ranks of each node, if they did not share the folder."""
    accumulation: int | None = None
    global_batch: int | None = None
    epoch: int | None = None
    samples: int | None = None
    models: list[ModelRecord]
    optimizers: list[PartRecord] = []
    schedulers: list[PartRecord] = []
    metrics: dict[str, float] = {}
    versions: dict[str, str] = {}
    files: dict[RelativePath, FileRecord]


class LineRecord(Document):
    """The end of a run's current line, apart from any checkpoint."""

    sequence: int
    lineage: Lineage


class SidecarManifest(Document):
    """The commit and the checksums of the files that were derived from a checkpoint."""

    checkpoint: str
    files: dict[RelativePath, FileRecord]


def listed_files(file: Location, kind: type[Manifest | SidecarManifest]) -> list[str]:
    """If the manifest is absent or unreadable, no file is known to be ours, so none is deleted."""
    return unless_damaged(lambda: list(kind.read(file).files)) or []


def now() -> datetime:
    return datetime.now().astimezone()


def value_digest(value: Any) -> str:
    """The same whatever the key order, the indentation, or the spelling of 1.0."""
    canonical = json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(canonical.encode())
