"""`open_checkpoint`: single tensors, without converting the rest."""

from collections.abc import Mapping

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.dtypes import Array
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.formats.records import checking
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.view import LazyTensor, ModelView, StridedView


class _TensorWithHandle(StridedView):
    """A tensor that keeps the checkpoint's `ReadHandle` alive."""

    __slots__ = ("_handle",)

    def __init__(self, tensor: LazyTensor, handle: ReadHandle | None) -> None:
        super().__init__(tensor, 0, tensor.shape)
        self._handle = handle


class Checkpoint:
    """What `open_checkpoint` returns.

    It needs no closing. Retention spares the checkpoint for as long as this or one of its tensors lives.
    """

    def __init__(self, source: Address, tag: str | None = None) -> None:
        self._saved = find_checkpoint(source, tag)
        self._views: dict[str, ModelView] = {}

    @property
    def path(self) -> str:
        """The checkpoint that was chosen."""
        return str(self._saved.path)

    @property
    def models(self) -> list[str]:
        """The names of its models, which `model` takes."""
        return list(self._saved.models)

    def tensors(self, model: str | None = None, role: str = "weights") -> Mapping[str, LazyTensor]:
        """A model's tensors by name, none of them read yet. Reads through them are not checksummed.

        Args:
            model: Which model, if there are several.
            role: "weights", in the best precision saved, or a slot of the optimizer, such as "exp_avg".

        Returns:
            Lazy tensors, each with `shape`, `dtype`, `numpy()`, and `read(start, stop)` for a range of its flat
            elements. Tied names share one.

        Raises:
            CheckpointError: There is no such model or role, or the model's files are damaged.
        """
        saved = self._saved.model(model)
        if saved.name not in self._views:
            self._views[saved.name] = checks.sound_view(self._saved, saved, with_optimizer=True)
        view = self._views[saved.name]
        if role == "weights":
            return self._with_handle(view.weights)
        slots = view.optimizer.slots if view.optimizer else {}
        if not (found := {name: named[role] for name, named in slots.items() if role in named}):
            roles = dict.fromkeys(["weights", *(slot for named in slots.values() for slot in named)])
            raise UsageError(f"{escape(self.path)} has no role '{escape(role)}'. It has {first_few(roles, 20)}.")
        return self._with_handle(found)

    def _with_handle(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        # One wrapper for each tensor, so that tied names still share one.
        wrapped = {id(tensor): _TensorWithHandle(tensor, self._saved.handle) for tensor in tensors.values()}
        return {name: wrapped[id(tensor)] for name, tensor in tensors.items()}

    def read(self, name: str, *, model: str | None = None, role: str = "weights", check: bool = True) -> Array:
        """Reads one tensor.

        Args:
            name: A key of `tensors()`.
            model: Which model, if there are several.
            role: "weights", in the best precision saved, or a slot of the optimizer, such as "exp_avg".
            check: Proves it by CRC where the format has one. Under ZeRO that reads its whole parameter group.

        Returns:
            A numpy array in the tensor's shape.

        Raises:
            CheckpointError: There is no such tensor, or it is damaged.
        """
        tensors = self.tensors(model, role)
        if name not in tensors:
            raise UsageError(f"{escape(self.path)} has no tensor '{escape(name)}'. It has {first_few(tensors)}.")
        with checking([tensors[name]] if check else []):
            return tensors[name].numpy()


def open_checkpoint(path: Address, *, tag: str | None = None) -> Checkpoint:
    """Opens a checkpoint in any format, to read single tensors without converting the rest.

    Args:
        path: A checkpoint's folder, a run's folder (its newest checkpoint is taken) or a weights file, as a path
            or a URL.
        tag: The DeepSpeed tag to take, in a folder that has several. By default the newest.

    Returns:
        A `Checkpoint`, with `path`, `models`, `tensors()` and `read()`.

    Raises:
        CheckpointError: There is no checkpoint at `path`.

    Example:
        >>> checkpoint = accel_ckpt.open_checkpoint("run/checkpoint-200")
        >>> checkpoint.read("lm_head.weight", role="exp_avg").shape
        (32000, 4096)
    """
    return Checkpoint(path, tag)
