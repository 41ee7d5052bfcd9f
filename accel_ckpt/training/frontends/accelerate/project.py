"""The folders of Accelerate's automatic naming."""

from pathlib import Path
from typing import Any

from accel_ckpt.errors import UsageError
from accel_ckpt.formats.names import AUTOMATIC_FOLDER
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import Form, form_of
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.frontends.loop.folders import Folders, Home


def names_automatically(root: Address | None, project: Any) -> bool:
    return root is None and bool(project.automatic_checkpoint_naming)


def refuse_if_taken(folder: Path) -> None:
    if form_of(LocalPath(folder)) in (Form.COMPLETE, Form.STOCK):
        raise UsageError(
            f"Checkpoint directory {folder} already exists. Call load_state() or resume() to go on from it."
        )


class ProjectFolders(Folders):
    """The project's settings are read at each use, as with stock: scripts change them between saves."""

    needed = "a `root`, or a project with automatic checkpoint naming"

    def __init__(self, core: Checkpointer, root: Address | None, project: Any) -> None:
        super().__init__(core, root)
        self._root, self._project = root, project
        self._automatic: dict[Path, Home] = {}
        self._home()

    @property
    def is_automatic(self) -> bool:
        return names_automatically(self._root, self._project)

    @property
    def iteration(self) -> int:
        return int(self._project.iteration)

    @iteration.setter
    def iteration(self, number: int) -> None:
        self._project.iteration = number

    def _home(self) -> Home | None:
        if not self.is_automatic:
            return super()._home()
        if self._project.project_dir is None:
            raise UsageError("Automatic checkpoint naming needs a `project_dir`.")
        given = local_path(self._project.project_dir)
        if given not in self._automatic:
            self._automatic[given] = self._home_at(given / AUTOMATIC_FOLDER, bookkeeping=given.absolute())
        return self._automatic[given]
