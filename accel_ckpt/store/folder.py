"""The names that we use inside a checkpoint's folder, and how they tell whether it is complete, incomplete or stock."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from accel_ckpt.errors import DamageError, Kind, StrEnum, damaged, unless_damaged
from accel_ckpt.formats.names import LATEST, STOCK_FILE, STOCK_FOLDER, STOCK_STATE
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.formats.registry import is_part
from accel_ckpt.formats.text import read_json
from accel_ckpt.formats.zero.files import is_tag_folder
from accel_ckpt.location import LocalPath, Location, stays_inside

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Manifest

MANIFEST = "accel_ckpt.json"
COPY_MANIFEST = "accel_ckpt.unsharded.json"
RECOVERY_REPORT = "accel_ckpt.recovery.json"
SCORES = "accel_ckpt.scores.json"
MARK = ".accel_ckpt.incomplete"
"""Marks a folder as incomplete. Under "delete", it lists the files to delete if it stays so."""
PLAIN_MARK = b'{"delete": []}'
"""The content of an upload's mark, which lists no file to delete."""
REMOVED = ".accel_ckpt.removed"
"""Lists the user's files that a removal has left, if their names alone would make the folder a checkpoint."""
CLAIM, BEGUN, RECEIPT = UPLOAD_NOTES = ".accel_ckpt.uploading.", ".accel_ckpt.begun.", ".accel_ckpt.uploaded."
"""The prefixes of the empty files through which ranks coordinate an upload to a mirror."""
REMOVING, CUTTING = ".accel_ckpt.removing", ".accel_ckpt.cutting"
"""In a bucket, they list the files that `prune` is deleting."""
STAGING = ".accel_ckpt.staging"
PREPARED = f".{MANIFEST}.partial"
"""A staged manifest before its commit."""
EVERYTHING = ["*"]
"""As a mark's list: the folder was created for this save, so all of its files belong to the save."""
MADE_FROM = ".accel_ckpt.checkpoint"
"""In a model that `watch` converted for a command, this file holds the checkpoint's path."""
MODEL_INFO = "model_info"
UNSHARDED = "unsharded"
RUN_STATE = "run_state"
ITSELF = "."
"""The path of a model whose DeepSpeed tag folder is the checkpoint's own folder."""

TRAINERS_MARK = "checkpoint-is-incomplete.txt"
"""Trainer writes this file while it saves after SIGTERM."""
OF_A_SAVE = re.compile(
    rf"{STOCK_STATE.pattern}|{STOCK_FOLDER.pattern}|{re.escape(MANIFEST)}|{MODEL_INFO}|{RUN_STATE}|latest"
    r"|(adapter_|pytorch_)?model(_fsdp)?(_\d+|-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|sampler(_\d+)?\.bin|training_args\.bin|zero_to_\w+\.py"
)
"""The top-level names that a save writes, ours or stock."""

_ReadInto = Callable[[str, int, memoryview], None]


class Form(StrEnum):
    """What a folder is, judging by the names in it."""

    COMPLETE = "complete"
    INCOMPLETE = "incomplete"
    STOCK = "stock"


def form_of(folder: Location) -> Form | None:
    """None for a folder that is no checkpoint at all."""
    return form_by_names(folder, folder.names())


def form_by_names(folder: Location, names: list[str]) -> Form | None:
    is_torn = MARK in names and MANIFEST in names and _has_half_a_manifest(folder)
    if (MANIFEST in names and not is_torn) or (STAGING in names and is_moving(folder)):
        return Form.COMPLETE
    if MARK in names or TRAINERS_MARK in names or names == [STAGING]:
        return Form.INCOMPLETE
    if any(name.startswith((CLAIM, REMOVING)) for name in names):
        return Form.INCOMPLETE
    if REMOVED in names:
        left = names_listed_in(folder / REMOVED, "left")
        names = [name for name in names if name not in left]
    return Form.STOCK if looks_like_stock(folder, names) else None


def looks_like_stock(folder: Location, names: list[str]) -> bool:
    if any(map(is_sign_of_stock, names)):
        return True
    has_tags = LATEST in names and any(is_tag_folder(folder / name) for name in names)
    return has_tags or bool(roles_in(folder, names))


def is_sign_of_stock(name: str) -> bool:
    """Whether an entry of this name makes a folder without a manifest a checkpoint."""
    return bool(STOCK_FILE.fullmatch(name) or STOCK_FOLDER.fullmatch(name) or is_part(name))


def is_bookkeeping(name: str) -> bool:
    """Whether this path is, or lies in, one of our marks, locks and staging folders."""
    return name.startswith(".") and name.lstrip(".").startswith("accel_ckpt.")


def later_draws_file(save: str, rank: int | str) -> str:
    """The file with a rank's random states at its first batch after the save with this id. No manifest lists it."""
    return f"{RUN_STATE}/rank_{rank}.after_{save[:8]}.bin"


def later_draws_in(folder: Location, save: str) -> list[str]:
    names = (f"{RUN_STATE}/{name}" for name in (folder / RUN_STATE).names())
    return fnmatch.filter(names, later_draws_file(save, "*"))


def names_listed_in(note: Location, key: str) -> list[str]:
    """The relative paths under this key of one of our JSON notes. Empty if the note is missing or half-written."""
    names = unless_damaged(lambda: read_json(note).get(key)) or []
    return [name for name in names if isinstance(name, str) and stays_inside(name)]


def is_moving(folder: Location) -> bool:
    """Whether a save was committed, but its entries have not all moved up from the staging folder."""
    # Without rename, the commit copies the prepared manifest, and counts once the original is gone.
    return (folder / STAGING / MANIFEST).is_file() and not (folder / STAGING / PREPARED).is_file()


def marked_for_deletion(folder: Location) -> list[str]:
    """The files that the mark lists. A mark that a crash left half-written lists none: nothing was deleted yet."""
    return names_listed_in(folder / MARK, "delete")


def _has_half_a_manifest(folder: Location) -> bool:
    """Whether a crash cut the manifest short. Only a save that writes straight into its folder can leave that."""
    is_direct = isinstance(folder, LocalPath) and marked_for_deletion(folder) == EVERYTHING
    return is_direct and unless_damaged(lambda: read_json(folder / MANIFEST)) is None


def read_manifest(folder: Location) -> "Manifest":
    from accel_ckpt.store.manifest import Manifest  # A stock checkpoint need not pay pydantic's 0.1 s of import.

    try:
        return Manifest.read(manifest_in(folder))
    except DamageError:
        if not isinstance(folder, LocalPath):
            raise
        return Manifest.read(manifest_in(folder))  # It may have moved up this instant.


def manifest_in(folder: Location) -> Location:
    return folder / STAGING / MANIFEST if is_moving(folder) else folder / MANIFEST


def committed_files(folder: Location, manifest: "Manifest") -> Location:
    """A view of the folder as it will be once all staged files have moved up."""
    if not is_moving(folder):
        return folder

    def current(name: str) -> Location:
        staged = folder / STAGING / name
        return staged if staged.is_file() else folder / name

    def read_into(name: str, offset: int, buffer: memoryview) -> None:
        try:
            current(name).read_into(offset, buffer)
        except DamageError:  # It may have moved up this instant.
            current(name).read_into(offset, buffer)

    sizes = {}
    for name in (*manifest.files, MANIFEST):
        for file in (folder / STAGING / name, folder / name):  # In the direction in which it moves.
            if (size := unless_damaged(file.size)) is not None:
                sizes[name] = size
                break
    return ListedFolder(folder, sizes, read_into)


class ListedFolder(Location):
    """A virtual folder under the name of `folder`, for files that are still staged or lie on another machine."""

    def __init__(self, folder: Location, sizes: Mapping[str, int], read_into: _ReadInto, at: str = "") -> None:
        self._folder, self._sizes, self._read_into, self._at = folder, sizes, read_into, at

    def __str__(self) -> str:
        return str(self._folder / self._at if self._at else self._folder)

    @property
    def name(self) -> str:
        return self._at.rpartition("/")[2] or self._folder.name

    @property
    def parent(self) -> Location:
        if not self._at:
            return self._folder.parent
        return ListedFolder(self._folder, self._sizes, self._read_into, self._at.rpartition("/")[0])

    def __truediv__(self, relative: str) -> Location:
        return ListedFolder(self._folder, self._sizes, self._read_into, f"{self._at}/{relative}".lstrip("/"))

    def is_file(self) -> bool:
        return self._at in self._sizes

    def is_dir(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        prefix = f"{self._at}/".lstrip("/")
        return sorted({name.removeprefix(prefix).partition("/")[0] for name in self._sizes if name.startswith(prefix)})

    def size(self) -> int:
        if self._at not in self._sizes:
            raise damaged(self, "is missing", kind=Kind.MISSING)
        return self._sizes[self._at]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.size()
        self._read_into(self._at, offset, buffer)
