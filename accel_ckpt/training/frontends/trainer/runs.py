"""The folders that one Trainer saves to and loads from."""

from pathlib import Path

from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.training.checkpointer import Checkpointer
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.run import Run


class TrainerRuns:
    def __init__(self, core: Checkpointer) -> None:
        self._core = core
        self._runs: dict[Path, Run] = {}
        self.own: Run | None = None
        """The one that this call of `train` saves to."""

    def in_folder(self, folder: Address) -> Run:
        """A relative folder stays where it was at first, though the script may change its working directory."""
        given = local_path(folder)
        if given not in self._runs:
            self._runs[given] = self._core.run_in(given.absolute())
        return self._runs[given]

    def verify(self, folder: Path) -> VerifiedCheckpoint:
        checkpoint = self._core.restorer.verify(folder)
        checkpoint.require([TRAINER_STATE])  # A plain Trainer writes it last.
        return checkpoint
