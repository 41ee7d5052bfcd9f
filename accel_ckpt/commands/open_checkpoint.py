"""`open_checkpoint`: single tensors, without converting the rest."""

from collections.abc import Mapping

from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.find import find_checkpoint
from accel_ckpt.dtypes import Array
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.formats.records import checking
from accel_ckpt.store.locks import ReadLease
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.view import LazyTensor, ModelView, StridedView


class _Leased(StridedView):
    __slots__ = ("_lease",)

    def __init__(self, tensor: LazyTensor, lease: ReadLease | None) -> None:
        super().__init__(tensor, 0, tensor.shape)
        self._lease = lease


class Checkpoint:
    """Needs no closing. Retention spares the checkpoint for as long as this or one of its tensors lives."""

    def __init__(self, source: Address, tag: str | None = None) -> None:
        self._saved = find_checkpoint(source, tag)
        self._views: dict[str, ModelView] = {}

    @property
    def path(self) -> str:
        return str(self._saved.path)

    @property
    def models(self) -> list[str]:
        return list(self._saved.models)

    def tensors(self, model: str | None = None, role: str = "weights") -> Mapping[str, LazyTensor]:
        """Lazy tensors by name, whose reads are not checksummed. `role` is "weights" or a slot such as "exp_avg"."""
        saved = self._saved.model(model)
        if saved.name not in self._views:
            self._views[saved.name] = checks.sound_view(self._saved, saved, with_optimizer=True)
        view = self._views[saved.name]
        if role == "weights":
            return self._leased(view.weights)
        slots = view.optimizer.slots if view.optimizer else {}
        if not (found := {name: named[role] for name, named in slots.items() if role in named}):
            roles = dict.fromkeys(["weights", *(slot for named in slots.values() for slot in named)])
            raise UsageError(f"{escape(self.path)} has no role '{escape(role)}'. It has {first_few(roles, 20)}.")
        return self._leased(found)

    def _leased(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        leased = {id(tensor): _Leased(tensor, self._saved.lease) for tensor in tensors.values()}  # Ties stay tied.
        return {name: leased[id(tensor)] for name, tensor in tensors.items()}

    def read(self, name: str, *, model: str | None = None, role: str = "weights", check: bool = True) -> Array:
        """One tensor as a numpy array. `check` proves it by CRC, which under ZeRO reads its whole parameter group."""
        tensors = self.tensors(model, role)
        if name not in tensors:
            raise UsageError(f"{escape(self.path)} has no tensor '{escape(name)}'. It has {first_few(tensors)}.")
        with checking([tensors[name]] if check else []):
            return tensors[name].numpy()


def open_checkpoint(path: Address, *, tag: str | None = None) -> Checkpoint:
    return Checkpoint(path, tag)
