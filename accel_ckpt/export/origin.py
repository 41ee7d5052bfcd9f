"""What a checkpoint holds and knows of a model, beyond the model's own files."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import as_damage, first_few, unless_damaged
from accel_ckpt.export.plan import ADAPTER_STEM
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.location import Location
from accel_ckpt.store.model_info import REST
from accel_ckpt.view import LazyTensor, ModelView, Shape, clean_names, with_replaced

_OF_THE_MODEL = ("weight", "buffer", "extra state")


@dataclass
class Origin:
    checkpoint: SavedCheckpoint
    model: SavedModel

    @property
    def is_adapter_file(self) -> bool:
        return self.model.location.name.startswith(ADAPTER_STEM)

    @cached_property
    def _rest(self) -> list[tuple[str, str, object]]:
        """The model, name and value of what the library's files left out."""
        if not (self.checkpoint.manifest and REST in self.checkpoint.manifest.files):
            return []
        file = self.checkpoint.folder / REST
        with as_damage("the rest of a run's state", file):
            entries = read_torch_file(file).value.items()
            return [(model, name, value) for (model, role, name), value in entries if role in _OF_THE_MODEL]

    @property
    def rest(self) -> dict[str, LazyTensor]:
        """This model's tensors that the library's files left out, by their names as attributes."""
        return {name: value for name, value in self._own_rest if isinstance(value, LazyTensor)}

    @property
    def _own_rest(self) -> list[tuple[str, object]]:
        return [(name, value) for model, name, value in self._rest if model == self.model.name]

    def notes(self) -> list[str]:
        """Messages on the saved state that no export can hold."""
        left = {
            "is not a tensor": [name for name, value in self._own_rest if not isinstance(value, LazyTensor)],
            "belongs to no model": [name for model, name, _ in self._rest if not model],
        }
        return [f"Left in {REST}, as it {why}: {first_few(names)}." for why, names in left.items() if names]

    def with_rest(self, view: ModelView) -> ModelView:
        """The view with the tensors of `rest`. Where both have one, the library's file has not kept it exactly."""
        rest = {} if self.is_adapter_file else self.rest  # An adapter's file has other names.
        missing = [name for name in view.missing if name not in rest]
        return replace(view, weights=with_replaced(view.weights, rest), missing=missing)

    def trained(self, view: ModelView) -> set[str] | None:
        """The parameters that learned, or None where the files do not name them."""
        if view.is_zero and view.frozen:
            return view.weights.keys() - view.frozen - view.buffers
        with_optimizer = unless_damaged(lambda: self.model.view(with_optimizer=True))
        if with_optimizer and (optimizer := with_optimizer.optimizer):
            stepped = optimizer.slots.keys() | optimizer.scalars.keys()  # A group may list frozen ones too.
            return stepped or {name for group in optimizer.groups for name in group.names}
        _, groups = self.model.listed
        listed = [name for group in groups for name in group if name]
        return set(clean_names(listed).values()) or None

    def stepped_shapes(self) -> Counter[Shape]:
        """How many parameters of each shape have state, in an optimizer's file that knows them only by position."""
        file = self.model.optimizer
        if file is None or not file.is_file():
            return Counter()
        return unless_damaged(lambda: _shapes_with_state(file)) or Counter()


def _shapes_with_state(file: Location) -> Counter[Shape]:
    """A parameter's shape is taken to be that of its largest slot."""
    shapes = Counter[Shape]()
    with as_damage("an optimizer's state", file):
        for state in read_torch_file(file).value["state"].values():
            slots = [slot for slot in state.values() if isinstance(slot, LazyTensor)]
            if slots:
                shapes[max(slots, key=lambda slot: (slot.numel, len(slot.shape))).shape] += 1
    return shapes
