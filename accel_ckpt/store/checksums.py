"""Recording a file's size and checksum, and saying how it has changed since."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import xxhash

from accel_ckpt.errors import (
    COPY_AGAIN,
    DamageError,
    Kind,
    Problem,
    UnsupportedError,
    as_damage,
    damaged,
    share_text,
    size_text,
)
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.names import SETTINGS_FILE, TRAINING_ARGUMENTS, WEIGHTS_FILE
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.text import read_text
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.file_hash import TAIL, FileHash, hash_of, is_unchanged, joined_hash
from accel_ckpt.store.folder import MANIFEST
from accel_ckpt.store.manifest import FileRecord
from accel_ckpt.store.resaved import Resaved, find_resaved, unsharded_name

_NOT_STATE = frozenset({"latest", "zero_to_fp32.py", "zero_to_torch.py", "README.md"})
"""These are saved with a checkpoint, but we never load them, and people edit or delete them."""
_PARITY = "run_state/parity/"
"""Release 0.2 kept parity files here. Nothing reads them."""
_TEXT_SUFFIXES = tuple(".json .jsonl .txt .md .jinja .yaml .yml .toml .ini .cfg .csv .tsv .log .py".split())
_OUR_RECORDS = re.compile(r"run_state/.*|model_info/[^/]+/(parameters|fingerprint|export_plan)\.json")
"""Our own JSON files. A load is checked against them, so they must not be edited."""


def is_needed(name: str) -> bool:
    return name.rpartition("/")[2] not in _NOT_STATE and not name.startswith(_PARITY)


def may_be_removed(name: str) -> bool:
    """Whether a resume works without this file, as it does without accel_ckpt."""
    is_setting = bool(SETTINGS_FILE.fullmatch(name)) and name != "adapter_config.json"
    return is_setting or name == TRAINING_ARGUMENTS or not is_needed(name)


class Part(NamedTuple):
    """A range of a file, hashed by the thread or the rank that wrote it."""

    start: int
    size: int
    xxh3: str
    tail: bytes


class RecordingHash(FileHash):
    """A `FileHash` that also keeps the last bytes, which the file's record needs."""

    _tail = b""

    def update(self, data: bytes | memoryview) -> None:
        super().update(data)
        self._tail = (self._tail + bytes(data[-TAIL:]))[-TAIL:]

    def part(self, start: int) -> Part:
        return Part(start, self.size, self.xxh3, self._tail)

    def record(self, rank: int = 0) -> FileRecord:
        return FileRecord(size=self.size, xxh3=self.xxh3, tail=xxhash.xxh3_64_hexdigest(self._tail), rank=rank)


def record_file(file: Location, rank: int = 0) -> FileRecord:
    digest = RecordingHash()
    for block in file.blocks():
        digest.update(block)
    return digest.record(rank)


def flush_and_record(path: Path, rank: int) -> FileRecord:
    """Flushes a file that other code wrote, and reads it back for its record."""
    disk.flush(path)
    return record_file(LocalPath(path), rank)


def record_of_parts(parts: Iterable[Part]) -> FileRecord:
    ordered = sorted(parts)
    sizes = [part.size for part in ordered]
    last_bytes = b"".join(part.tail for part in ordered)[-TAIL:]
    return FileRecord(
        size=sum(sizes),
        xxh3=joined_hash([part.xxh3 for part in ordered]),
        tail=xxhash.xxh3_64_hexdigest(last_bytes),
        parts=sizes if len(sizes) > 1 else None,
    )


def record_of_shares(file: Location, parts: list[Part]) -> FileRecord:
    """The record of a file that several ranks wrote. Raises unless their parts cover all of it."""
    ordered = sorted(parts)
    starts, sizes = [part.start for part in ordered], [part.size for part in ordered]
    if [*starts, file.size()] != list(accumulate(sizes, initial=0)):
        advice = "Check that all ranks see the same folder."
        raise damaged(file, f"is not the {size_text(sum(sizes))} that the ranks wrote", advice)
    return record_of_parts(parts)


class Checker:
    """Compares a folder's files with their records. Tensors and pickles must match; text files may be edited."""

    def __init__(self, folder: Location, files: Mapping[str, FileRecord]) -> None:
        self._folder, self._files = folder, files
        self.changed: list[str] = []
        """The files that were accepted although the user has edited, replaced or removed them."""
        self.resaved: dict[str, Resaved | None] = {}
        """What was found in place of the changed weights files. The shards of one model share an entry."""

    def problem_of(self, name: str, thorough: bool = True) -> Problem | None:
        """None if the file is acceptable. Without `thorough`, only its size and last bytes are compared."""
        if not is_needed(name):
            return None
        try:
            self._check(name, thorough)
        except DamageError as error:
            return error.problems[0]
        return None

    def _check(self, name: str, thorough: bool) -> None:
        file, record = self._folder / name, self._files[name]
        try:
            if is_unchanged(file, record, thorough):
                return
            is_accepted = is_users_to_edit(name) and _parses(file)
        except DamageError:  # It is missing.
            is_accepted = may_be_removed(name)
        if not (is_accepted or self._is_resaved(name)):
            raise _diagnose(file, record, self._files)
        self.changed.append(name)

    def _is_resaved(self, name: str) -> bool:
        if not WEIGHTS_FILE.fullmatch(name):
            return False
        model = unsharded_name(name)
        if model not in self.resaved:
            self.resaved[model] = find_resaved(self._folder, self._files, name)
        return self.resaved[model] is not None


def check_file(folder: Location, name: str, files: Mapping[str, FileRecord], thorough: bool = True) -> Problem | None:
    return Checker(folder, files).problem_of(name, thorough)


def is_users_to_edit(name: str) -> bool:
    """True for text files, and for Trainer's arguments, which hold no state and which `save_model` rewrites."""
    return name == TRAINING_ARGUMENTS or (name.endswith(_TEXT_SUFFIXES) and not _OUR_RECORDS.fullmatch(name))


def _parses(file: Location) -> bool:
    try:
        refuse_placeholder(file)
        if file.name == TRAINING_ARGUMENTS:
            return check_structure(file)
        text = read_text(file)
        if file.name.endswith(".json"):
            with as_damage("valid JSON", file):
                json.loads(text)
    except (DamageError, UnsupportedError):  # The caller goes on to name the damage.
        return False
    return "\0" not in text


def _diagnose(file: Location, record: FileRecord, files: Mapping[str, FileRecord]) -> DamageError:
    """Finds the most specific cause for a file that does not match its record."""
    size = file.size()
    if record.size:
        refuse_placeholder(file)
    try:
        is_intact = check_structure(file)
        if size != record.size and WEIGHTS_FILE.fullmatch(file.name):
            cause = "was replaced after the save, by other weights or by rounded ones"
            advice = f"Put the saved file back. To go on from this one, as stock would, delete {MANIFEST} beside it."
            return damaged(file, cause, advice, Kind.MIXED_UP)
    except DamageError as error:
        if size >= record.size or error.problems[0].kind is not Kind.CUT_SHORT:
            return error
        is_intact = False
    except UnsupportedError:  # Such as a flipped bit that makes a header claim gigabytes.
        is_intact = False
    if (is_intact or size == record.size) and (twin := _twin_of(file, files)):
        cause = f"holds what was saved as {twin}: files were swapped"
        return damaged(file, cause, "Give each back its name.", Kind.MIXED_UP)
    if is_intact:
        cause = "is whole, but not the file that was saved: it is from another step or run"
        advice = "Copy all the files again from one checkpoint, or use another checkpoint."
        return damaged(file, cause, advice, Kind.MIXED_UP)
    if size < record.size:
        advice = f"Rank {record.rank}'s file was whole when saved, so a later copy did not finish. {COPY_AGAIN}"
        return damaged(file, f"is cut short: {share_text(size, record.size)}", advice, Kind.CUT_SHORT)
    if size > record.size:
        return damaged(file, f"has {size_text(size - record.size)} added, or was replaced after the save")
    return damaged(file, "fails its checksum: bits were flipped or zeroed, or it was overwritten after the save")


def _twin_of(file: Location, files: Mapping[str, FileRecord]) -> str | None:
    """The name under which this file's bytes were saved, if they match another record."""
    size, hash_in = file.size(), cache(partial(hash_of, file))
    alike = ((name, record) for name, record in files.items() if record.size == size)
    return next((name for name, record in alike if hash_in(tuple(record.parts or ())) == record.xxh3), None)
