"""Where a manager's checkpoints go: into `root`, by Accelerate's automatic naming, or wherever the script says."""

from pathlib import Path
from typing import Any

from accel_ckpt.errors import UsageError
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import State, state_of
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.run import Run


def names_automatically(root: Address | None, project: Any) -> bool:
    return root is None and bool(project.automatic_checkpoint_naming)


class Folders:
    """All paths are absolute inside, so that a later `chdir` changes nothing."""

    def __init__(self, core: Checkpointer, root: Address | None, project: Any) -> None:
        self._core, self._project, self.is_automatic = core, project, names_automatically(root, project)
        if self.is_automatic and project.project_dir is None:
            raise UsageError("Automatic checkpoint naming needs a `project_dir`.")
        self.run: Run | None = None
        self._start: Path | None = None
        """The working directory that the run's folder was given relative to."""
        if (given := project.project_dir if self.is_automatic else root) is not None:
            top = local_path(given).absolute()
            self._start = None if local_path(given).is_absolute() else Path.cwd()
            self.run = core.run_in(top / "checkpoints", bookkeeping=top) if self.is_automatic else core.run_in(top)

    def take_as_run(self, folder: Path) -> None:
        self.run = self._core.run_in(folder.absolute())

    def require_run(self, what: str) -> Run:
        if self.run is None:
            raise UsageError(f"{what}: the manager needs a `root`, or a project with automatic checkpoint naming.")
        return self.run

    def named_by_script(self, output_dir: Address | None) -> Path | None:
        """Automatic naming ignores it, as with stock."""
        return None if output_dir is None or self.is_automatic else local_path(output_dir)

    def target(self, output_dir: Address | None, step: int) -> Path:
        if named := self.named_by_script(output_dir):
            return named.absolute()
        name = f"checkpoint_{self._project.iteration}" if self.is_automatic else f"checkpoint-{step}"
        return self.require_run("save_state without a folder").folder / name

    def run_holding(self, folder: Path) -> Run | None:
        return self.run if self.run and folder.parent.resolve() == self.run.folder.resolve() else None

    def as_given(self, folder: Path, output_dir: Address | None = None) -> Path:
        """For the script: relative if what it gave was, and that still leads there."""
        is_relative = self._start and self._start == Path.cwd()
        return self.named_by_script(output_dir) or (folder.relative_to(Path.cwd()) if is_relative else folder)

    def refuse_if_taken(self, folder: Path) -> None:
        if self.is_automatic and state_of(LocalPath(folder)) in (State.COMPLETE, State.STOCK):
            raise UsageError(
                f"Checkpoint directory {folder} already exists. Call load_state() or resume() to go on from it."
            )
