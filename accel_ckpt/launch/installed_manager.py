"""What the managers behind an unedited script's own saves and loads have in common."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar

from accel_ckpt.errors import DifferentFoldersError
from accel_ckpt.launch.adoption import warn
from accel_ckpt.training.frontends.loop.frontend import LoopFrontend
from accel_ckpt.training.frontends.manager import CheckpointManager

Place = TypeVar("Place")


class InstalledManager(CheckpointManager, ABC, Generic[Place]):
    """A `Place` is what the script gives its library to save to."""

    def __init__(self, frontend: LoopFrontend) -> None:
        self._set_up(frontend)
        self._core.require_savable()
        self._core.saver.opener.needs_one_path = True

    def wait_for_writing(self) -> None:
        self._core.saver.wait_for_writing()

    def save_anywhere(self, place: Place, /, *rest: Any, **named: Any) -> Path:
        try:
            return self._save_to(place, *rest, **named)
        except DifferentFoldersError as error:
            folder = Path(error.folders[0])
        warn("The ranks save to different folders or tags, so each checkpoint goes, whole, into rank 0's.")
        return self._save_to(self._join_rank_0(place, folder), *rest, **named)

    @abstractmethod
    def _save_to(self, place: Place, /, *rest: Any, **named: Any) -> Path: ...

    @abstractmethod
    def _join_rank_0(self, own: Place, folder: Path, /) -> Place:
        """Returns the place of rank 0's `folder`. It still makes its `own`, for the script's other files."""
