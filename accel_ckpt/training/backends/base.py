"""The `Backend`, which knows how a live model's state is spread over the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.export.hf.save_rules import has_adapters, index_of, live_state
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.formats.dcp.reader import DcpReader
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.formats.zero.optimizer_file import loss_scale_in
from accel_ckpt.training.backends.dtensors import span_of_dtensor
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.cluster.ranks import own_rank
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import steps
from accel_ckpt.training.state.digests import Sharing, Span, is_plain
from accel_ckpt.training.state.pickles import load_for
from accel_ckpt.view import ModelView, clean_names


class Weight(NamedTuple):
    """What this rank holds of a parameter or a buffer."""

    span: Span | None
    """None if it cannot be read where it lies."""
    is_buffer: bool = False
    gathered: Span | None = None
    """A whole copy that is kept beside the shards."""


class SlotLayout(ABC):
    """For optimizer slots that are not simply tensors like the one that is stepped."""

    @abstractmethod
    def new(self, slot: str) -> torch.Tensor:
        """What the optimizer's state holds for a slot of zeros."""

    @abstractmethod
    def spans(self, members: dict[str, Span], tensor: torch.Tensor, every_copy: bool) -> dict[str, Span]:
        """Where each parameter's values lie. With `every_copy`, also those that another rank vouches for."""


class LocalShard(NamedTuple):
    """A tensor that this rank's optimizer steps, and which part of which parameter it holds."""

    flat: torch.Tensor
    """A rank's partition of a group under ZeRO; a parameter, or its master, elsewhere."""
    members: dict[str, Span]
    is_master: bool = False
    slot_layout: SlotLayout | None = None


class Masters(NamedTuple):
    """What an optimizer steps in place of the weights that the model runs with."""

    tensors: list[torch.Tensor]
    views: list[torch.Tensor]
    """The views of those tensors and of their slots that the library keeps."""


class Backend(ABC):
    """One kind of sharding, for one model. The defaults suit a model of which every rank has the whole.

    Every rank calls the methods that save and load, so those may use collectives.
    """

    holds_optimizer: ClassVar[bool] = False
    """Whether the optimizer, and any schedule that was prepared with it, are saved in the model's own files."""
    is_replicated: ClassVar[bool] = False
    """Whether its weights are one plain state dict, which Accelerate's hooks and Trainer handle themselves."""
    library = ""
    """For messages: the library that shards the model."""
    layout = "a plain model"
    """For messages: how the model is sharded."""
    needs_all_ranks = False
    """Whether a save or a load takes every rank, because each holds a part of the state."""
    is_rank_specific = False
    """Whether only a job of the same shape can make sense of its files."""
    is_split = False
    """Whether a rank's modules are a part of the model that `index` describes, as with experts or a pipeline."""
    is_partitioned = False
    """Whether its parameters look empty outside `gathered`."""
    exports_from_shards = False
    """Whether the weights for `from_pretrained` are streamed from its files, where Trainer would gather them."""
    global_batch: int | None = None
    """Samples in one optimizer step, if the backend was told."""

    def __init__(self, model: LiveModel) -> None:
        self.model = model
        self.module: torch.nn.Module = model.held

    @classmethod
    @abstractmethod
    def claims(cls, held: Any, is_prepared: bool, runtime: Runtime) -> bool:
        """Whether the model is of this kind. The first backend in the registry that says so gets it."""

    @classmethod
    def parameters_of(cls, held: Any) -> list[torch.Tensor]:
        """The parameters that an optimizer may have been given."""
        return list(held.parameters())

    @classmethod
    def find_training(cls, held: Any, optimizers: Sequence[Any]) -> tuple[bool, tuple[Any, ...]]:
        """Whether an optimizer steps the model, and those of the job's `optimizers` that do."""
        parameters = cls.parameters_of(held)
        own = {id(innermost(optimizer)): optimizer for optimizer in optimizers if serves(optimizer, parameters)}
        return bool(own), tuple(own.values())

    @abstractmethod
    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        """Returns the name of its file or folder. `options` are those of the library's own save."""

    @abstractmethod
    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        """Whether the library's own loader can take these files. If not, they are read by parameter name."""

    @abstractmethod
    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        """`options` are those of the library's own load."""

    def layout_obstacle(self, saved: SavedModel, is_readable: bool) -> str | None:
        """Why the files can be loaded neither by the library nor by name. `is_readable`: whether we can read them."""
        return None

    def view(self, saved: SavedModel, with_optimizer: bool) -> ModelView:
        """Its files, under the names that this model has. Raises UnsupportedError if they have no such view."""
        return saved.view(with_optimizer, groups=self.model.group_names())

    def require_savable(self) -> None:
        """Before training: raises UnsupportedError if every save would fail."""
        return

    def save_weights(self, writer: Writer) -> str:
        """Saves the model without its optimizer."""
        return self.save(writer)

    def save_optimizer(self, writer: Writer, optimizer: Any, position: int, name: str) -> str:
        """Returns the name of its file or folder. `name` is the frontend's for one plain file."""
        writer.save_once(name, optimizer)
        return name

    def save_for_trainer(self, writer: Writer, optimizer: Any, without_frozen: bool) -> tuple[str, str]:
        """What a Trainer saves in its optimizer's step. Returns the model's path and the optimizer's, or ''."""
        path = self.save(writer, without_frozen, adapter_only=has_adapters(self.model.bare))
        return path, self.save_optimizer(writer, optimizer, 0, "optimizer.pt")

    def load_optimizer(self, optimizer: Any, path: Path, **options: Any) -> None:
        load_optimizer_file(optimizer, path, **options)

    def load_extra_state(self, module: torch.nn.Module, saved: Any) -> None:
        """`saved` is on the device where the library's own loader would put it."""
        module.set_extra_state(saved)

    @property
    def torch_optimizer(self) -> Any:
        """The optimizer inside Accelerate's and DeepSpeed's wrappers."""
        return innermost(self.model.optimizer)

    @property
    def torch_optimizers(self) -> list[Any]:
        return list(self.model.optimizers)

    @property
    def is_accumulating(self) -> bool:
        """Whether it counts the batches of a step itself, and is in the middle of one."""
        return False

    @property
    def stepper(self) -> object:
        """What `optimizer_steps` counts the steps of. Models may share it."""
        return self.torch_optimizer

    @property
    def scheduler(self) -> Any:
        """The learning-rate scheduler that is saved in the model's own files, if there is one."""
        return None

    def stepped_parameters(self) -> list[torch.Tensor]:
        """The parameters that have optimizer state. They learn, even if their gradient is switched off for now."""
        states = [getattr(optimizer, "state", {}) for optimizer in self.model.optimizers]
        return [parameter for state in states for parameter, slots in state.items() if slots]

    def counters(self) -> dict[str, Any]:
        """Numbers that it keeps outside the optimizer, and restores with it."""
        return {}

    def index(self) -> ParameterIndex:
        return index_of(self.module)

    def state_names(self) -> dict[str, str]:
        """See `LiveModel.state_names`. A tensor that the state dict casts does not count as being in it."""
        state, tensors = live_state(self.module), self.model.tensors
        in_state = {clean: state[name] for name, clean in clean_names(state).items()}
        names = self.model.names_in(state)
        return {name: saved for name, saved in names.items() if in_state[saved].dtype == tensors[name].dtype}

    def overlapping_names(self) -> set[str]:
        """Tensors that share memory with others, of which a file may hold only one."""
        return set()

    def is_served_by(self, optimizer: Any) -> bool:
        return serves(optimizer, self.parameters_of(self.model.held))

    def groups(self) -> list[list[torch.nn.Parameter]]:
        """The model's own parameters by optimizer group."""
        return [list(group["params"]) for group in self.model.optimizer.param_groups] if self.model.optimizer else []

    def groups_by_position(self) -> list[list[str]]:
        """The optimizer's groups that the library's loader fills by position, and so could fill wrongly unnoticed."""
        return self.model.group_names()

    def trained_names(self) -> list[list[str]]:
        """By optimizer group: the parameters that learn, on any rank."""
        names = self.model.names_by_id
        return [[names[id(p)] for p in group if p.requires_grad and id(p) in names] for group in self.groups()]

    def optimizer_steps(self, recount: bool = False) -> int:
        """With `recount`, also looks at the optimizer's own state, which may wait for the device."""
        return steps_of(self.stepper, recount)

    def local_shards(self) -> list[LocalShard]:
        stepped = set(map(id, parameters_in(self.torch_optimizers)))
        shards = []
        for name, parameter in self.model.tensors.items():
            if id(parameter) in stepped and (span := self.span_of(parameter)):
                shards.append(LocalShard(parameter, {name: span}))
        return shards

    def shards_saved_in_place(self) -> list[LocalShard]:
        """The local shards that a save hands to the writer as they are, and not as gathered or cut copies."""
        return self.local_shards()

    def flat_masters(self) -> list[torch.Tensor]:
        """What the optimizer steps in place of the parameters, even if that shares their memory."""
        return []

    def masters(self) -> Masters | None:
        """The master weights. None if they, or the optimizer's slots, may move or change between two steps."""
        return Masters([], [])

    def weights(self) -> dict[str, Weight]:
        """This rank's part of each of the model's `tensors`. It must not gather any."""
        tensors = self.model.tensors.items()
        return {name: Weight(self.span_of(t), not isinstance(t, torch.nn.Parameter)) for name, t in tensors}

    def span_of(self, tensor: Any) -> Span | None:
        if isinstance(tensor, DTensor):
            return span_of_dtensor(tensor)
        sharing = Sharing.OWN if self.is_rank_specific else Sharing.REPLICA
        return Span.whole(tensor, sharing) if is_plain(tensor) else None

    def span_in_view(self, span: Span) -> Span | None:
        """The part of a span that can be compared with our readers' view of the files, after the library's load."""
        return span

    def whole_state(self) -> dict[str, Any] | None:
        """The whole model's state dict, with no collective. None if its ranks would have to gather that."""
        return self.module.state_dict()

    def gathered(self) -> AbstractContextManager[None]:
        """For a block that reads the whole parameters, on every rank."""
        return nullcontext()

    def rewriting_weights(self) -> AbstractContextManager[None]:
        """For a block that writes into local shards and pieces."""
        return nullcontext()

    def load_optimizer_state(self, states: dict[int, Any], groups: Iterable[dict[str, Any]]) -> None:
        """`groups` must be read lazily: some backends first have to fill the optimizer's own."""
        self.torch_optimizer.load_state_dict({"state": states, "param_groups": list(groups)})

    def read_counters(self, files: ZeroFiles) -> tuple[dict[str, Any], dict[str, Any]]:
        """For `restore_counters`. Through our own reader, since DeepSpeed may not even be installed."""
        if self.model.runtime.scaler is None:
            return {}, {}
        state = files.model_state.get("optimizer") or {}
        if files.has_optimizer_shards:
            state = read_torch_file(files.optimizer_file(0)).value["optimizer_state_dict"]
        return {}, loss_scale_in(state)

    def restore_counters(self, state: dict[str, Any], optimizer_state: dict[str, Any], with_scheduler: bool) -> None:
        """After a load by name: what the backend keeps beside tensors, from dicts that have DeepSpeed's keys."""
        return

    def forget_progress(self) -> None:
        """Drops accumulated gradients, and sets the counts that it keeps outside the optimizer to zero."""
        self.model.held.zero_grad()

    def least_bytes(self) -> int:
        """A lower bound on what this rank writes, so that no save which would fit is refused."""
        if own_rank() != 0:
            return 0
        weights = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        return sum(tensor.numel() * tensor.element_size() for tensor in (*weights, *self._slots()))

    def _slots(self) -> list[torch.Tensor]:
        states = getattr(self.torch_optimizer, "state", {}).values()
        return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]


def steps_of(stepper: Any, recount: bool) -> int:
    """The steps that a backend's `stepper` has taken. Only a DeepSpeed engine keeps that number itself."""
    return int(stepper.global_steps) if is_engine(stepper) else steps.taken_by(stepper, recount)


def is_of_fsdp(saved: SavedModel) -> bool:
    return "fsdp" in saved.location.name or isinstance(saved.reader, DcpReader)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def placed_like(live: Any, saved: Any) -> Any:
    """The saved value with each tensor on the device of the live one in its place, as after a load in place."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        return saved.to(live.device)
    if type(live) is type(saved) is dict:
        return {key: placed_like(live.get(key), value) for key, value in saved.items()}
    if type(live) is type(saved) and type(saved) in (list, tuple) and len(live) == len(saved):
        return type(saved)(map(placed_like, live, saved))
    return saved


def innermost(optimizer: Any) -> Any:
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def parameters_in(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors in all their parameter groups, in order."""
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def serves(optimizer: Any, parameters: Iterable[torch.Tensor]) -> bool:
    """Whether the optimizer steps any of these."""
    own = set(map(id, parameters))
    return any(id(parameter) in own for parameter in parameters_in([optimizer]))


def load_optimizer_file(optimizer: Any, path: Path, classes: Collection[str] = (), **options: Any) -> None:
    optimizer.load_state_dict(load_for(optimizer, path, classes, **options))
