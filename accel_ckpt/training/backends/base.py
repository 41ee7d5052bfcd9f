"""A model of the running job, and the `Backend` that knows how its state is spread over the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import utils as accelerate_utils

from accel_ckpt.checkpoint.saved import SavedModel, suffix
from accel_ckpt.export.hf.save_rules import config_files, index_of
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.formats.zero.layout import Piece
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import steps
from accel_ckpt.view import clean_names


@dataclass(frozen=True)
class LiveModel:
    name: str
    position: int
    """In the order of `prepare`. Models given only in `models=` come last."""
    held: Any
    """As Accelerate holds it, or as the user gave it."""
    is_prepared: bool
    trained: bool
    optimizer: Any
    """The first prepared optimizer that serves it, unless its backend holds the optimizer."""
    accelerator: Any
    backend_type: type["Backend"]

    @cached_property
    def backend(self) -> "Backend":
        return self.backend_type(self)

    @property
    def bare(self) -> Any:
        """The user's own module."""
        return unwrap(self.held)

    @property
    def module(self) -> torch.nn.Module:
        """The module whose state dict is saved."""
        return self.backend.module

    @property
    def tag(self) -> str:
        return f"pytorch_model{suffix(self.position)}"

    @property
    def has_optimizer(self) -> bool:
        return self.optimizer is not None or self.backend.holds_optimizer

    def frozen_names(self) -> set[str]:
        """Clean names of the parameters that do not learn, tied ones too."""
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        optimized = {id(p) for group in self.backend.groups() for p in group} if self.backend.holds_optimizer else ()
        names = clean_names(parameters).items()
        return {clean for n, clean in names if not parameters[n].requires_grad and id(parameters[n]) not in optimized}

    def without_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        frozen = self.frozen_names()
        return {name: state[name] for name, clean in clean_names(state).items() if clean not in frozen}

    def frozen_tensors(self) -> dict[str, torch.Tensor]:
        """What `frozen="skip"` leaves out, each tensor once."""
        frozen = self.frozen_names() if self.trained else None
        return {n: t for n, t in self.tensors().items() if (frozen is None or n in frozen) and n not in self.index.ties}

    def group_names(self) -> list[list[str]]:
        """Named as in the saved state dict. A parameter of another model, in a shared optimizer, has no name."""
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return [[names.get(id(parameter), "") for parameter in group] for group in self.backend.groups()]

    @cached_property
    def index(self) -> ParameterIndex:
        return index_of(self.module)

    @cached_property
    def config_files(self) -> dict[str, bytes]:
        return config_files(self.bare)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and persistent buffers, by clean name."""
        state = {n: t for n, t in self.module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
        return {clean: state[name] for name, clean in clean_names(state).items()}


@dataclass(frozen=True)
class LocalShard:
    """A tensor that this rank's optimizer steps, and which part of which parameter it holds."""

    flat: torch.Tensor
    """A rank's partition of a group under ZeRO; a parameter, or its master, elsewhere."""
    members: list[tuple[torch.Tensor, Piece | None]]

    def part(self, piece: Piece) -> torch.Tensor:
        flat = self.flat.detach()
        return flat if piece.count == flat.numel() else flat[piece.offset :][: piece.count]


class Backend(ABC):
    """One kind of sharding, for one model. The defaults suit a model of which every rank has the whole.

    Every rank calls the methods that save and load, so those may use collectives.
    """

    holds_optimizer: ClassVar[bool] = False
    """Whether the optimizer, and any schedule that was prepared with it, are saved in the model's own files."""
    is_replicated: ClassVar[bool] = False
    """Whether its weights are one plain state dict, which Accelerate's hooks and Trainer handle themselves."""
    has_fsdp_files: ClassVar[bool] = False
    can_skip_frozen: ClassVar[bool] = True
    layout = "a plain model"
    """For messages."""
    needs_all_ranks = False
    is_rank_specific = False
    """Whether only a job of the same shape can make sense of its files."""
    exports_from_shards = False
    """Whether the weights for `from_pretrained` are streamed from its files, where Trainer would gather them."""
    global_batch: int | None = None
    """Samples in one optimizer step, if the backend was told."""

    def __init__(self, model: LiveModel) -> None:
        self.model = model
        self.module: torch.nn.Module = model.held

    @classmethod
    @abstractmethod
    def claims(cls, held: Any, is_prepared: bool, accelerator: Any) -> bool:
        """Whether the model is of this kind. The first backend in the registry that says so gets it."""

    @abstractmethod
    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        """Returns the name of its file or folder. `options` are those of the library's own save."""

    @abstractmethod
    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        """Whether the library's own loader can take these files. If not, they are read by parameter name."""

    @abstractmethod
    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        """`options` are those of the library's own load."""

    def save_weights(self, writer: Writer) -> str:
        """Without the optimizer."""
        return self.save(writer)

    def save_optimizer(self, writer: Writer, optimizer: Any, position: int, name: str) -> str:
        """Returns the name of its file or folder. `name` is the frontend's for one plain file."""
        writer.save_once(name, optimizer)
        return name

    def load_optimizer(self, optimizer: Any, path: Path, **options: Any) -> None:
        load_optimizer_file(optimizer, path, **options)

    @property
    def torch_optimizer(self) -> Any:
        """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
        return innermost(self.model.optimizer)

    def is_served_by(self, optimizer: Any) -> bool:
        return serves(optimizer, self.module)

    def groups(self) -> list[list[torch.nn.Parameter]]:
        """The model's own parameters by optimizer group."""
        return [list(group["params"]) for group in self.model.optimizer.param_groups] if self.model.optimizer else []

    def optimizer_steps(self, recount: bool = False) -> int:
        """With `recount`, also looks at the optimizer's own state, which may wait for the device."""
        return steps.taken_by(self.torch_optimizer, recount)

    def local_shards(self) -> list[LocalShard]:
        trained = (parameter for group in self.groups() for parameter in group if parameter.requires_grad)
        return [LocalShard(p, [(p, Piece(0, 0, 0, p.numel()))]) for p in trained]

    def local_piece(self, tensor: Any) -> tuple[int, torch.Tensor]:
        """Where this rank's part of a weight begins, and the memory that holds it."""
        return 0, tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()

    def own_piece(self, tensor: Any) -> torch.Tensor | None:
        """This rank's run of a weight's elements. Rank 0 stands for all where each has the whole. A collective."""
        whole: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return None if own_rank() else whole.detach()

    def rewriting_weights(self) -> AbstractContextManager[None]:
        """For a block that writes into local shards and pieces."""
        return nullcontext()

    def load_optimizer_state(self, states: dict[int, Any], groups: Iterable[dict[str, Any]]) -> None:
        """`groups` must be read lazily: some backends first have to fill the optimizer's own."""
        self.torch_optimizer.load_state_dict({"state": states, "param_groups": list(groups)})

    def restore_counters(self, state: dict[str, Any], optimizer_state: dict[str, Any], with_scheduler: bool) -> None:
        """After a load by name: what the backend keeps beside tensors, from dicts that have DeepSpeed's keys."""
        return

    def least_bytes(self) -> int:
        """A lower bound on what this rank writes, so that no save which would fit is refused."""
        weights = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        return 0 if own_rank() else sum(t.numel() * t.element_size() for t in (*weights, *self._slots()))

    def _slots(self) -> list[torch.Tensor]:
        states = getattr(self.torch_optimizer, "state", {}).values()
        return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]


def innermost(optimizer: Any) -> Any:
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def serves(optimizer: Any, module: torch.nn.Module) -> bool:
    own = {id(parameter) for parameter in module.parameters()}
    return any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"])


def load_optimizer_file(optimizer: Any, path: Path, **options: Any) -> None:
    optimizer.load_state_dict(accelerate_utils.load(path, **options))
