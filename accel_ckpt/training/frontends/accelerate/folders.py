"""Where a manager's checkpoints go: into `root`, by Accelerate's automatic naming, or wherever the script says."""

from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.errors import UsageError
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import Form, form_of
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.run import Run


def names_automatically(root: Address | None, project: Any) -> bool:
    return root is None and bool(project.automatic_checkpoint_naming)


class _Place(NamedTuple):
    run: Run
    start: Path | None
    """The working directory that the run's folder was given relative to."""


class Folders:
    """All paths are absolute inside, so that a later `chdir` changes nothing.

    The project's settings are read at each use, as with stock: scripts change them between saves.
    """

    def __init__(self, core: Checkpointer, root: Address | None, project: Any) -> None:
        self._core, self._root, self._project = core, root, project
        self._given = None if root is None else self._place_at(local_path(root))
        self._automatic: dict[Path, _Place] = {}
        self._place()

    @property
    def is_automatic(self) -> bool:
        return names_automatically(self._root, self._project)

    @property
    def run(self) -> Run | None:
        return place.run if (place := self._place()) else None

    def _place(self) -> _Place | None:
        if not self.is_automatic:
            return self._given
        if self._project.project_dir is None:
            raise UsageError("Automatic checkpoint naming needs a `project_dir`.")
        if (given := local_path(self._project.project_dir)) not in self._automatic:
            self._automatic[given] = self._place_at(given / "checkpoints", bookkeeping=given.absolute())
        return self._automatic[given]

    def _place_at(self, folder: Path, bookkeeping: Path | None = None) -> _Place:
        return _Place(self._core.run_in(folder.absolute(), bookkeeping), None if folder.is_absolute() else Path.cwd())

    def take_as_run(self, folder: Path) -> None:
        self._given = self._place_at(folder.absolute())

    def require_run(self, what: str) -> Run:
        if (run := self.run) is None:
            raise UsageError(f"{what}: the manager needs a `root`, or a project with automatic checkpoint naming.")
        return run

    def named_by_script(self, output_dir: Address | None) -> Path | None:
        """Automatic naming ignores it, as with stock."""
        return None if output_dir is None or self.is_automatic else local_path(output_dir)

    def target(self, output_dir: Address | None, step: int) -> Path:
        if named := self.named_by_script(output_dir):
            return named.absolute()
        name = f"checkpoint_{self._project.iteration}" if self.is_automatic else f"checkpoint-{step}"
        return self.require_run("save_state without a folder").folder / name

    def run_holding(self, folder: Path) -> Run | None:
        return run if (run := self.run) and folder.parent.resolve() == run.folder.resolve() else None

    def as_given(self, folder: Path, output_dir: Address | None = None) -> Path:
        """For the script: relative if what it gave was, and that still leads there."""
        is_relative = (place := self._place()) and place.start and place.start == Path.cwd()
        is_relative = is_relative and folder.is_relative_to(Path.cwd())  # An autosave lies elsewhere.
        return self.named_by_script(output_dir) or (folder.relative_to(Path.cwd()) if is_relative else folder)

    def refuse_if_taken(self, folder: Path) -> None:
        if form_of(LocalPath(folder)) in (Form.COMPLETE, Form.STOCK):
            raise UsageError(
                f"Checkpoint directory {folder} already exists. Call load_state() or resume() to go on from it."
            )
