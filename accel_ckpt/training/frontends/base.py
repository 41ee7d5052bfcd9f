"""What a `Checkpointer` needs from the library whose checkpoints it writes and reads."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from accel_ckpt.catalog.retention import StockLimit
from accel_ckpt.training.backends.inventory import REGISTERED, SCALER, SCHEDULE, Inventory, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.script_settings import ScriptSettings
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.save.unsharded import Export, UnshardedExporter
from accel_ckpt.training.state.digests import is_plain


class Root(NamedTuple):
    """An object whose attributes are searched for state."""

    name: str
    holder: object
    ignored: frozenset[str] = frozenset()


class Frontend(ABC):
    """The live models, the library's file names, the user's hooks, and the library's limit on checkpoints.

    The function that writes its files comes with each `SaveRequest`.
    """

    saves_found_state = True
    """Whether a save also takes what no library saves, such as the other optimizers of this process."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.cluster = Cluster.of_job(config.timeout, config.storage)
        self.exporter = UnshardedExporter(config)

    @property
    @abstractmethod
    def runtime(self) -> Runtime: ...

    @abstractmethod
    def models(self) -> list[LiveModel]: ...

    @abstractmethod
    def global_batch(self, models: list[LiveModel]) -> int | None:
        """Samples in one optimizer step."""

    def stock_limit(self) -> StockLimit | None:
        return None

    def optimizers(self) -> list[Any]:
        """Those with a file of their own."""
        return []

    def schedulers(self, models: list[LiveModel]) -> list[tuple[str, Any]]:
        """Those that the frontend's library holds, each with the name of its model, or with ''."""
        return []

    def track(self, figures: dict[str, float], step: int) -> None:
        """On rank 0: hands them to the job's trackers."""
        return

    def saves_on_each_node(self) -> bool:
        return False

    def registered(self) -> list[Any]:
        return []

    def roots(self) -> list[Root]:
        return []

    def modules_as_built(self) -> list[Any]:
        """The job's own models, before the library has wrapped them."""
        return []

    def batching(self, arguments: Iterable[str]) -> list[object]:
        """The values of these arguments of the library, and the number of ranks."""
        return [self.cluster.world]

    def registered_states(self) -> dict[int, Any]:
        """Asking a data loader for its state would start an iteration."""
        objects = enumerate(self.registered())
        return {i: o.state_dict() for i, o in objects if isinstance(o, torch.nn.Module) or not isinstance(o, Iterable)}

    def script_settings(self, models: list[LiveModel]) -> ScriptSettings:
        registered = [each for each in self.registered() if hasattr(each, "get_last_lr")]
        return ScriptSettings(models, self.optimizers(), [*registered, *(each for _, each in self.schedulers(models))])

    def lone_parameters(self, models: list[LiveModel]) -> dict[str, torch.Tensor]:
        """Those that an optimizer steps though no model has them, such as a loss's temperature."""
        owners = [model.held for model in models] + [o for o in self.registered() if isinstance(o, torch.nn.Module)]
        owned = {id(parameter) for owner in owners for parameter in owner.parameters()} if self.optimizers() else set()
        return {
            f"parameter {index} in group {number} of optimizer {position}": parameter
            for position, optimizer in enumerate(self.optimizers())
            for number, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
            if id(parameter) not in owned and parameter.requires_grad and is_plain(parameter)
        }

    def take_stock(self, models: list[LiveModel], registered: dict[int, Any], is_after_load: bool = False) -> Inventory:
        inventory, counts = Inventory(is_after_load), Counter[str]()
        for model in models:
            inventory.add_model(model)
        inventory.add_lone_parameters(self.lone_parameters(models), self.optimizers())
        for owner, scheduler in self.schedulers(models):
            inventory.add_progress(Key(owner, SCHEDULE, f"{counts[owner]}: "), scheduler)
            counts[owner] += 1
        inventory.add_progress(Key("", SCALER, ""), self.runtime.scaler)
        inventory.objects |= {Key("", REGISTERED, str(index)): state for index, state in registered.items()}
        return inventory

    def try_side_files(self) -> None:
        self.exporter.try_side_files(self.models())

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
