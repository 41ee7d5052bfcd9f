"""accel_ckpt.json: what a checkpoint holds. docs/format.md specifies it."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Annotated, Any, Literal, get_args

import xxhash
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, PositiveInt, ValidationError
from typing_extensions import Self

from accel_ckpt.errors import DamageError, UnsupportedError, as_damage, damaged, escape
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.text import read_text
from accel_ckpt.location import Location, stays_inside

FORMAT_VERSION = 1
_HEAD_BYTES = 1 << 16
Health = Literal["finite", "inf", "nan"]
"""Of the trained weights and the optimizer's state, from best to worst."""
_BEST_TO_WORST = get_args(Health)


def severity(health: str | None) -> int:
    """0 for finite weights, and for those that were not checked."""
    return _BEST_TO_WORST.index(health or "finite")


def worst(found: Iterable[Health]) -> Health:
    return max(found, key=severity, default="finite")


_PLAIN_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
"""A fast path. Nearly all names match, and a manifest may hold thousands."""


def _inside(name: str) -> str:
    if not (_PLAIN_NAME.fullmatch(name) or stays_inside(name)):
        raise ValueError("it names a file outside its folder")
    return name


RelativePath = Annotated[str, AfterValidator(_inside)]


class JsonRecord(BaseModel):
    # Unknown keys are passed on, so that a later release can add some without a new format version.
    model_config = ConfigDict(frozen=True, extra="allow", ser_json_inf_nan="strings", defer_build=True)


class FileRecord(JsonRecord):
    size: int
    xxh3: str
    tail: str
    """The hash of the last bytes. A torch archive ends in its records' CRCs, so this identifies it cheaply."""
    rank: int = 0
    parts: list[PositiveInt] | None = None
    """The sizes of the ranges that several threads or ranks wrote. `xxh3` is then that of the ranges' own hashes."""


class ModelRecord(JsonRecord):
    name: RelativePath
    trained: bool
    path: RelativePath | Literal["."] | None
    """Its file or tag folder; "." for the checkpoint itself. None if `frozen="skip"` or a save hook left it out."""
    skipped: bool = False
    """Whether its frozen weights, which for a frozen model are all, were left out."""
    found: bool = False
    """Whether nobody named it: it was found on the Trainer, and saved because its weights had changed."""

    @property
    def is_frozen(self) -> bool:
        return not (self.trained or self.found)


class PartRecord(JsonRecord):
    """An optimizer or scheduler that has a file of its own, and the model that it serves."""

    path: RelativePath
    model: str | None
    ticks: int | None = None
    """How often a scheduler was stepped for each optimizer step."""
    points: list[tuple[int, float]] = []
    """Samples of a scheduler's curve, where that is a function and so not part of its state dict."""


class Lineage(JsonRecord):
    """Where a save stands in its run's history. catalog/lineage.py explains it."""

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
    """The ids or names of abandoned checkpoints that have no `sequence`."""
    skips: dict[str, int] = {}
    """For each checkpoint that was rolled back to, the number of steps whose batches a resume from it skips."""
    witnesses: dict[str, tuple[str, str, float]] = {}
    """For each abandoned stock checkpoint: one file's name, `tail` and time, to notice a later save over it."""
    rolled_back: list[str] = []
    """The checkpoints that `rollback` abandoned. No save replaces them."""
    superseded: list[str] = []
    """The checkpoints that their own job abandoned by loading an earlier one. Retention still counts them."""
    trainer: int = 0
    """Which of the script's Trainers that share the folder began this line, from 0."""
    setup: str = ""
    """A digest of that Trainer's data, seed and learning rate."""


class Document(JsonRecord):
    """A JSON file with a format version, and a checksum of its own value."""

    @classmethod
    def read(cls, file: Location) -> Self:
        return cls.from_text(text_of(file), file)

    @classmethod
    def from_text(cls, text: str, file: Location) -> Self:
        with _as_json(file):
            value, with_floats = json.loads(text), json.loads(text, parse_int=float)
        if not isinstance(value, dict):
            raise damaged(file, "is not a JSON object")
        version = value.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UnsupportedError(
                f"{escape(file)} has format version {version}, and this release of accel_ckpt reads up to "
                f"{FORMAT_VERSION}. Upgrade accel_ckpt."
            )
        advice = "Copy it again. Or delete it, and the folder is checked by its structure as a stock checkpoint is."
        checksum = value.pop("checksum", None)
        with_floats.pop("checksum", None)
        try:
            document = cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:200]
            raise damaged(file, f"is not a valid manifest ({where}: {first['msg']})", advice) from error
        with as_damage("a valid manifest", file):
            if checksum != _digest(with_floats):
                raise damaged(file, "was changed after it was written: its own checksum fails", advice)
        return document

    def to_bytes(self) -> bytes:
        # One that was read from a file is written back without the defaults of keys that the file lacked.
        was_read = "format_version" in (self.model_extra or {})
        value = {"format_version": FORMAT_VERSION, **json.loads(self.model_dump_json(exclude_unset=was_read))}
        return json.dumps({**value, "checksum": value_digest(value)}, indent=1).encode() + b"\n"


class Manifest(Document):
    id: str
    created: AwareDatetime
    name: str | None = None
    """The name of the folder that it was saved to."""
    sequence: int = 0
    """Rises with each save into one run's folder, whatever the clock does."""
    follows: list[str] = []
    """Stock checkpoints that were there before this one, though their numbers are no lower."""
    lineage: Lineage | None = None
    health: Health | None = None
    layout: Literal["accelerate", "trainer", "deepspeed"] = "accelerate"
    save_latest: bool = True
    """False for a DeepSpeed tag that the script did not want the file `latest` to name."""
    step: int
    optimizer_steps: int
    counted_optimizer: int = 0
    world_size: PositiveInt
    nodes: list[list[int]] | None = None
    """The ranks of each node, if they did not share the folder."""
    accumulation: int | None = None
    mid_accumulation: bool = False
    """Whether it was saved between two batches of one optimizer step."""
    global_batch: int | None = None
    epoch: int | None = None
    samples: int | None = None
    models: list[ModelRecord]
    optimizers: list[PartRecord] = []
    schedulers: list[PartRecord] = []
    metrics: dict[str, float] = {}
    best_by: str | None = None
    """The job's `keep_best`, as "min:METRIC" or "max:METRIC"."""
    versions: dict[str, str] = {}
    weights_only: bool = False
    """Whether it has been cut down to its weights."""
    was_stock: bool = False
    """Whether it had no manifest before it was cut down. It then keeps a stock checkpoint's place in its run."""
    replaces: list[RelativePath] = []
    """The stock files that its commit deletes."""
    spared: list[RelativePath] = []
    """Those of its files that were written after the stock save. They may be the user's, so a removal leaves them."""
    links: dict[RelativePath, str] = {}
    """The symbolic links that a save hook made, with their targets. The targets are not part of the checkpoint."""
    files: dict[RelativePath, FileRecord]

    @property
    def save_id(self) -> str:
        return self.id

    @classmethod
    def skim(cls, file: Location) -> Self | None:
        """Reads a long manifest without its list of files. The result is NOT verified: the checksum covers the whole.

        Returns None if the manifest is short, or does not begin as we write it.
        """
        with suppress(DamageError), as_damage("a valid manifest", file):  # A full read will report the cause.
            if file.size() <= _HEAD_BYTES:
                return None
            head, found, _ = file.read(0, _HEAD_BYTES).partition(b'\n "files": {')
            if not found:
                return None
            value = json.loads(head + b'"files": {}}')
            if value.get("format_version") == FORMAT_VERSION:
                return cls.model_validate(value)
        return None


class LineRecord(Document):
    """The end of a run's current line, stored in a file of its own so that it outlasts the checkpoints."""

    sequence: int
    lineage: Lineage


class SidecarManifest(Document):
    """The manifest of the unsharded copy. `checkpoint` is the id of the save that the copy was made from."""

    checkpoint: str
    links: dict[RelativePath, str] = {}
    files: dict[RelativePath, FileRecord]

    @property
    def save_id(self) -> str:
        return self.checkpoint


FileList = Manifest | SidecarManifest


def text_of(file: Location) -> str:
    with _as_json(file):
        return read_text(file)


@contextmanager
def _as_json(file: Location) -> Iterator[None]:
    try:
        with as_damage("valid JSON", file):
            yield
    except DamageError:
        refuse_placeholder(file)  # That names the cause better.
        raise


def now() -> datetime:
    return datetime.now().astimezone()


def value_digest(value: Any) -> str:
    """A hash of a JSON value that does not depend on key order, indentation, or whether 1 is written as 1.0."""
    return _digest(json.loads(json.dumps(value), parse_int=float))


def _digest(with_floats: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(with_floats, sort_keys=True, separators=(",", ":")).encode())
