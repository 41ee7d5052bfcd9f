"""Where a manager's checkpoints go: into `root`, or wherever the script says."""

from pathlib import Path
from typing import NamedTuple

from accel_ckpt.errors import UsageError
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.run import Run


class Home(NamedTuple):
    run: Run
    start: Path | None
    """The working directory that the run's folder was given relative to."""


class Folders:
    """All paths are absolute inside, so that a later `chdir` changes nothing."""

    needed = "a `root`"
    iteration = 0
    """The number of the next save, which automatic naming goes by."""

    def __init__(self, core: Checkpointer, root: Address | None) -> None:
        self._core = core
        self._given = None if root is None else self._home_at(local_path(root))

    @property
    def is_automatic(self) -> bool:
        """Whether the library names the folders, whatever the script says."""
        return False

    @property
    def run(self) -> Run | None:
        home = self._home()
        return home.run if home else None

    def _home(self) -> Home | None:
        return self._given

    def _home_at(self, folder: Path, bookkeeping: Path | None = None) -> Home:
        return Home(self._core.run_in(folder.absolute(), bookkeeping), None if folder.is_absolute() else Path.cwd())

    def take_as_run(self, folder: Path) -> None:
        self._given = self._home_at(folder.absolute())

    def require_run(self, what: str) -> Run:
        if (run := self.run) is None:
            raise UsageError(f"{what}: the manager needs {self.needed}.")
        return run

    def named_by_script(self, output_dir: Address | None) -> Path | None:
        return None if output_dir is None or self.is_automatic else local_path(output_dir)

    def target(self, output_dir: Address | None, step: int) -> Path:
        if named := self.named_by_script(output_dir):
            return named.absolute()
        name = f"checkpoint_{self.iteration}" if self.is_automatic else f"checkpoint-{step}"
        return self.require_run("save_state without a folder").folder / name

    def run_holding(self, folder: Path) -> Run | None:
        run = self.run
        return run if run and folder.parent.resolve() == run.folder.resolve() else None

    def as_given(self, folder: Path, output_dir: Address | None = None) -> Path:
        """For the script: relative if what it gave was, and that still leads there."""
        if named := self.named_by_script(output_dir):
            return named
        home = self._home()
        if home and home.start and home.start == Path.cwd() and folder.is_relative_to(home.start):
            return folder.relative_to(home.start)
        return folder
