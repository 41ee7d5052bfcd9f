"""What a `Checkpointer` needs from the library whose checkpoints it writes and reads."""

from abc import ABC, abstractmethod
from typing import Any

from accel_ckpt.training.backends.base import LiveModel
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.run import StockLimit
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter


class Frontend(ABC):
    """The live models, the library's file names, the user's hooks, and the library's limit on checkpoints.

    The function that writes its files comes with each `SaveRequest`.
    """

    def __init__(self, config: Config, accelerator: Any) -> None:
        self.config, self.accelerator = config, accelerator
        self.cluster = Cluster(config.timeout, accelerator)
        self.exporter = UnshardedExporter(config)

    @abstractmethod
    def models(self) -> list[LiveModel]: ...

    @abstractmethod
    def global_batch(self, models: list[LiveModel]) -> int | None:
        """Samples in one optimizer step."""

    @abstractmethod
    def stock_limit(self) -> StockLimit | None: ...

    def exports(self, models: list[LiveModel]) -> list[Export]:
        """The unsharded copies to make after a commit. A collective, whose result counts on rank 0."""
        return self.exporter.exports(models)

    @abstractmethod
    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        """`arguments` are the user's, for this load."""

    def require_files(self, plan: LoadPlan) -> None:
        """On rank 0: raises if a file that `read` opens, besides the models', is not there."""
        return

    @abstractmethod
    def read(self, plan: LoadPlan) -> None:
        """On every rank: changes the live state."""
