"""What a checkpoint holds and knows of a model, beyond the model's own files."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import as_damage, first_few, unless_damaged
from accel_ckpt.export.plan import ADAPTER_STEM
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.store.model_info import REST
from accel_ckpt.view import LazyTensor, ModelView, Shape, clean_names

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
        with as_damage("the rest of a run's state", file := self.checkpoint.folder / REST):
            entries = read_torch_file(file).value.items()
            return [(model, name, value) for (model, role, name), value in entries if role in _OF_THE_MODEL]

    @property
    def rest(self) -> dict[str, LazyTensor]:
        """The model's tensors among it, by their names as attributes."""
        return {
            n: value for model, n, value in self._rest if model == self.model.name and isinstance(value, LazyTensor)
        }

    def notes(self) -> list[str]:
        own = [n for model, n, value in self._rest if model == self.model.name and not isinstance(value, LazyTensor)]
        kinds = {"is no tensor": own, "belongs to no model": [name for model, name, _ in self._rest if not model]}
        return [f"Left in {REST}, as it {why}: {first_few(names)}." for why, names in kinds.items() if names]

    def with_rest(self, view: ModelView) -> ModelView:
        """Where both have a tensor, the library's file has not kept it exactly. An adapter's has other names."""
        rest = {} if self.is_adapter_file else self.rest
        newer = {id(view.weights[name]): tensor for name, tensor in rest.items() if name in view.weights}
        weights = {name: newer.get(id(tensor), tensor) for name, tensor in view.weights.items()} | rest
        return replace(view, weights=weights, missing=[name for name in view.missing if name not in rest])

    def trained(self, view: ModelView) -> set[str] | None:
        """The parameters that learned, or None where the files do not name them."""
        if view.format.startswith("ZeRO") and view.frozen:
            return view.weights.keys() - view.frozen - view.buffers
        with_optimizer = unless_damaged(lambda: self.model.view(with_optimizer=True))
        if optimizer := with_optimizer.optimizer if with_optimizer else None:
            stepped = optimizer.slots.keys() | optimizer.scalars.keys()  # A group may list frozen ones too.
            return stepped or {name for group in optimizer.groups for name in group.names}
        return set(clean_names(filter(None, (n for group in self.model.listed[1] for n in group))).values()) or None

    def stepped_shapes(self) -> Counter[Shape]:
        """How many parameters of each shape have state, in an optimizer's file that knows them only by position."""
        if not ((file := self.model.optimizer) and file.is_file()):
            return Counter()

        def count() -> Counter[Shape]:
            with as_damage("an optimizer's state", file):
                states = read_torch_file(file).value["state"].values()
                slots = ([slot for slot in state.values() if isinstance(slot, LazyTensor)] for state in states)
                return Counter(
                    max(held, key=lambda slot: (slot.numel, len(slot.shape))).shape for held in slots if held
                )

        return unless_damaged(count) or Counter()
