"""What a folder is: the one definition that listing, retention and resume share."""

import re
from enum import StrEnum
from typing import TYPE_CHECKING

from ..formats.dcp import is_dcp_folder
from ..formats.zero_files import is_tag_folder
from ..location import Location

if TYPE_CHECKING:
    from .manifest import Manifest

MANIFEST = "accel_ckpt.json"
COPY_MANIFEST = "accel_ckpt.unsharded.json"
MARK = ".accel_ckpt.incomplete"
STAGING = ".accel_ckpt.staging"
CONVERTING = ".accel_ckpt.converting"
MODEL_INFO = "model_info"
UNSHARDED = "unsharded"

_TRAINERS_MARK = "checkpoint-is-incomplete.txt"
"""Trainer sets it for the length of its SIGTERM save."""
_STOCK_FILE = re.compile(
    r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth|trainer_state\.json|(optimizer|scheduler)(_\d+)?\.(bin|pt)"
)
_STOCK_FOLDER = re.compile(r"pytorch_model(_fsdp)?(_\d+)?|global_step\d+|model_and_optim")


class State(StrEnum):
    COMPLETE = "complete"
    INCOMPLETE = "incomplete"
    STOCK = "stock"


def state_of(folder: Location) -> State | None:
    """None for a folder that is no checkpoint at all."""
    names = folder.names()
    if MANIFEST in names or (STAGING in names and is_moving(folder)):
        return State.COMPLETE
    if MARK in names or _TRAINERS_MARK in names:
        return State.INCOMPLETE
    written_by_stock = (
        any(_STOCK_FILE.fullmatch(name) or _STOCK_FOLDER.fullmatch(name) for name in names)
        or is_tag_folder(folder)
        or is_dcp_folder(folder)
        or ("latest" in names and any(is_tag_folder(folder / name) for name in names))
    )
    return State.STOCK if written_by_stock else None


def is_moving(folder: Location) -> bool:
    """Whether a save was committed, but its entries have not all moved up from the staging folder."""
    return (folder / STAGING / MANIFEST).is_file()


def read_manifest(folder: Location) -> "Manifest":
    from .manifest import Manifest  # pydantic takes 0.1 s to import, which a stock checkpoint need not pay.

    return Manifest.read(folder / STAGING / MANIFEST if is_moving(folder) else folder / MANIFEST)


def committed_files(folder: Location, manifest: "Manifest") -> Location:
    """The folder as it will be when its move has ended."""
    return _Moving(folder, [*manifest.files], "") if is_moving(folder) else folder


class _Moving(Location):
    def __init__(self, folder: Location, files: list[str], relative: str) -> None:
        self._folder, self._files, self._relative = folder, files, relative

    def __str__(self) -> str:
        return str(self._current())

    def _current(self) -> Location:
        if not self._relative:
            return self._folder
        staged = self._folder / STAGING / self._relative
        return staged if staged.is_file() else self._folder / self._relative

    @property
    def name(self) -> str:
        return self._current().name

    @property
    def parent(self) -> Location:
        if not self._relative:
            return self._folder.parent
        return _Moving(self._folder, self._files, self._relative.rpartition("/")[0])

    def __truediv__(self, relative: str) -> Location:
        return _Moving(self._folder, self._files, f"{self._relative}/{relative}".lstrip("/"))

    def is_file(self) -> bool:
        return self._relative in self._files and self._current().is_file()

    def is_dir(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        prefix = f"{self._relative}/".lstrip("/")
        return sorted({name.removeprefix(prefix).partition("/")[0] for name in self._files if name.startswith(prefix)})

    def size(self) -> int:
        return self._current().size()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._current().read_into(offset, buffer)
