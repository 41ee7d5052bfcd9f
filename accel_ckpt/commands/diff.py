"""`diff`: whether two checkpoints hold the same values and where they differ most, whatever their formats."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.configs import find_configs
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.commands.changes import Change, change_between, summed
from accel_ckpt.dtypes import is_castable, name_of
from accel_ckpt.errors import NOT_INSTALLED, UnsupportedError, as_damage, escape, first_few
from accel_ckpt.export.hf.choose import choose_plan
from accel_ckpt.formats.records import checking
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.location import Location
from accel_ckpt.progress import progress
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.threads import in_threads
from accel_ckpt.view import LazyTensor, ModelView

WEIGHT = "weight"
_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


class _Key(NamedTuple):
    tensor: str
    role: str = WEIGHT
    model: str = ""
    """Empty unless several models are compared."""

    def __str__(self) -> str:
        name = self.tensor if self.role == WEIGHT else f"{self.tensor} ({self.role})"
        return f"{self.model}: {name}" if self.model else name


Pairs = dict[_Key, tuple[LazyTensor | None, LazyTensor | None]]


@dataclass(frozen=True)
class Difference:
    """One tensor in which two checkpoints differ.

    Attributes:
        name: Such as `head.weight`, or `head.weight (exp_avg)` for optimizer state. When several models are
            compared, the model comes first: `ema: head.weight`.
        detail: How many values differ and by how much, the two shapes or types, or the only side that has it.
        role: "weight", or the name of the optimizer's state, such as "exp_avg".
        layer: The numbered block that it lies in, such as `model.layers.7`, or else its module.
        change: The numbers. None if the shapes or types differ, or only one side has it.
    """

    name: str
    detail: str
    role: str
    layer: str
    change: Change | None


@dataclass(frozen=True)
class LayerDifference:
    """One layer in which two checkpoints differ.

    Attributes:
        name: As `Difference.layer`.
        role: As `Difference.role`. A layer has one entry for its weights, and one for each kind of optimizer state.
        change: Over all its tensors, equal ones too, but for 64-bit integers, which are counts or indices.
    """

    name: str
    role: str
    change: Change


@dataclass(frozen=True)
class Comparison:
    """What `diff` found.

    Attributes:
        compared: The number of tensors that were looked at, weights and optimizer state together.
        differences: One for each tensor that differs, or that only one side has. Weights come first, and then each
            kind of optimizer state. Within each, NaN or Inf leads, and the rest go by falling relative change.
        notes: Which checkpoints were chosen, and what was left out or compared in a lower precision.
        layers: The differences summed up by layer, in the same order.
    """

    compared: int
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]
    layers: tuple[LayerDifference, ...]

    @property
    def equal(self) -> bool:
        """Whether no tensor differs."""
        return not self.differences


def diff(first: Address, second: Address, *, model: str | None = None, optimizer: bool = True) -> Comparison:
    """Compares the values in two checkpoints, whatever their formats and numbers of ranks.

    Weights are always compared, and optimizer state if both sides have it. Two precisions are compared in the lower
    one, so a checkpoint equals its own bfloat16 export. NaN equals NaN.

    Args:
        first: A checkpoint, a run's folder (for its newest complete checkpoint), a model's folder, a weights file,
            or the URL of one of these.
        second: The same, for the other side.
        model: The name of the one model to compare. By default all are compared, if both sides have the same ones.
            That includes what save hooks wrote, such as "unet_ema".
        optimizer: Whether to compare optimizer state. Without it, only the weights are read.

    Returns:
        A `Comparison`. Checkpoints that differ are no error: look at `equal`, `layers` and `differences`.

    Raises:
        UsageError: A path holds no checkpoint, or `model` is needed or names no model.
        DamageError: A file is missing, cut short or fails its checksum.
        CheckpointError: A format is not supported, or a file cannot be read. The errors above derive from it.

    Example:
        >>> comparison = accel_ckpt.diff("run/checkpoint-400", "run/checkpoint-500", optimizer=False)
        >>> for layer in comparison.layers[:3]:
        ...     print(layer.name, layer.change.relative)
    """
    sides = find_checkpoint(first), find_checkpoint(second)
    notes = [note for side in sides for note in side.notes]
    pairs: Pairs = {}
    if model is None and len(sides[0].main_models) > 1 and sides[0].main_models.keys() == sides[1].main_models.keys():
        for name in sides[0].main_models:
            pairs |= _pair_up_named(sides, name, optimizer, notes)
    else:
        models = [_model_to_compare(sides[0], sides[1], model), _model_to_compare(sides[1], sides[0], model)]
        pairs = _pair_up(sides, models, optimizer, notes)
    if model is None:
        pairs |= _pair_up_hooks_models(sides, optimizer, notes)
    if lowered := sum(a.dtype != b.dtype and _comparable(a, b) for a, b in pairs.values() if a and b):
        notes.append(f"{lowered} tensors have two precisions, and were compared in the lower.")
    changes: dict[_Key, Change] = {}

    def compare(key: _Key) -> None:
        a, b = pairs[key]
        if a and b and not _mismatch(a, b):
            changes[key] = change_between(a, b)
        advance(sum(tensor.nbytes for tensor in pairs[key] if tensor))

    tensors = [tensor for pair in pairs.values() for tensor in pair if tensor]
    with checking(tensors), progress("Comparing", sum(tensor.nbytes for tensor in tensors)) as advance:
        in_threads(compare, pairs)
    return _summed_up(pairs, changes, notes)


def _summed_up(pairs: Pairs, changes: dict[_Key, Change], notes: list[str]) -> Comparison:
    differences, by_layer = list[Difference](), dict[tuple[str, str], list[Change]]()
    layer_of = _layers_of({key._replace(role=WEIGHT) for key in pairs})
    for key, pair in pairs.items():
        layer = layer_of[key._replace(role=WEIGHT)]
        if key not in changes:
            differences.append(Difference(str(key), _mismatch(*pair), key.role, layer, None))
            continue
        change = changes[key]
        if not _is_a_count(pair[0]):
            by_layer.setdefault((layer, key.role), []).append(change)
        if change.differing:
            differences.append(Difference(str(key), _detail(change), key.role, layer, change))
    totals = {layer: summed(parts) for layer, parts in by_layer.items()}
    layers = [LayerDifference(name, role, total) for (name, role), total in totals.items() if total.differing]
    return Comparison(
        len(pairs), tuple(sorted(differences, key=_sort_key)), tuple(notes), tuple(sorted(layers, key=_sort_key))
    )


def _layers_of(keys: Collection[_Key]) -> dict[_Key, str]:
    """Each tensor's layer: its outermost numbered module, unless that holds most of the model and further ones."""
    numbered = {
        key: [key._replace(tensor=key.tensor[: number.end()]) for number in _NUMBER.finditer(key.tensor)]
        for key in keys
    }
    in_model = Counter(key.model for key in keys)
    in_module = Counter(module for modules in numbered.values() for module in modules)
    outer = {module for modules in numbered.values() for module in modules[:-1]}
    containers = {module for module in outer if 2 * in_module[module] > in_model[module.model]}
    layers = {}
    for key, modules in numbered.items():
        own = key._replace(tensor=key.tensor.rpartition(".")[0] or key.tensor)
        layers[key] = str(next((module for module in modules if module not in containers), own))
    return layers


def _is_a_count(tensor: LazyTensor | None) -> bool:
    """Such as BatchNorm's `num_batches_tracked`, which would outweigh its layer. Quantized weights have fewer bits."""
    return tensor is not None and tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 8


def _detail(change: Change) -> str:
    if not change.differing:
        return ""
    detail = f"{change.differing:,} of {change.values:,} values differ"
    if change.not_finite < change.differing:
        detail += f", by up to {change.largest:.3g}"
    if change.not_finite:
        detail += f"; NaN or Inf in {change.not_finite:,}"
    return detail


def _sort_key(entry: Difference | LayerDifference) -> tuple[object, ...]:
    """The sort key. Moments change far more than weights do, so each role is ranked by itself."""
    role = entry.role != WEIGHT, entry.role
    if entry.change is None:
        return role, True, 1.0
    return role, not entry.change.not_finite, -entry.change.relative


def _model_to_compare(side: SavedCheckpoint, other: SavedCheckpoint, name: str | None) -> SavedModel:
    """The model of `side` to compare. If it has only one, `name` may be that of a model of the `other` side."""
    is_alone = len(side.main_models if name in other.models else side.all_models) == 1
    if is_alone and name in other.all_models and name not in side.all_models:
        return side.model(None)
    return side.model(name)


def _pair_up_named(
    sides: tuple[SavedCheckpoint, SavedCheckpoint], name: str, optimizer: bool, notes: list[str]
) -> Pairs:
    pairs = _pair_up(sides, [side.all_models[name] for side in sides], optimizer, notes)
    return {key._replace(model=name): pair for key, pair in pairs.items()}


def _pair_up_hooks_models(sides: tuple[SavedCheckpoint, SavedCheckpoint], optimizer: bool, notes: list[str]) -> Pairs:
    """Pairs the models that save hooks wrote, such as an EMA."""
    first, second = (side.all_models.keys() - side.main_models.keys() for side in sides)
    pairs: Pairs = {}
    for name in sorted(first & second):
        try:
            pairs |= _pair_up_named(sides, name, optimizer, notes)
        except UnsupportedError as error:
            notes.append(f"'{escape(name)}' was not compared. {error}")
    if first ^ second:
        notes.append(f"A save hook wrote {first_few(sorted(first ^ second))}, which only --model compares.")
    return pairs


def _pair_up(
    sides: tuple[SavedCheckpoint, SavedCheckpoint], models: list[SavedModel], optimizer: bool, notes: list[str]
) -> Pairs:
    views = [checks.sound_view(side, model, optimizer) for side, model in zip(sides, models, strict=True)]
    pairs = _weights_by_name(*(view.weights for view in views))
    if not all(a and b for a, b in pairs.values()):  # One may have the names on disk and the other those in memory.
        configs = [find_configs(side, model, None) for side, model in zip(sides, models, strict=True)]
        described = configs[0] if models[0].info else configs[1]
        config = next((found for found in configs if found.model or found.adapters), described)
        plan_notes: list[str] = []
        chosen = [choose_plan(ModelView(view.format, view.weights), config, None, plan_notes) for view in views]
        exported = _weights_by_name(*(plan.apply(view).get("", {}) for plan, view in chosen))
        if exported and all(a and b for a, b in exported.values()):
            pairs = exported
            notes.append("The tensors were compared as save_pretrained names them.")
        else:
            notes += [note for note in plan_notes if NOT_INSTALLED in note][:1]
    if optimizer:
        pairs |= _pair_up_optimizers(models, views, notes)
    return pairs


def _pair_up_optimizers(models: list[SavedModel], views: list[ModelView], notes: list[str]) -> Pairs:
    slots = [view.optimizer.slots if view.optimizer else {} for view in views]
    files = [model.optimizer for model in models if model.optimizer and model.optimizer.is_file()]
    if not any(slots) and len(files) == 2:
        slots = [_slots_by_position(file) for file in files]
        if all(slots):
            notes.append("The optimizer's files do not name their parameters, so its state was compared by position.")
    if not all(slots):
        if any(slots):
            notes.append("Only one has optimizer state, which was not compared.")
        return {}
    first, second = (
        {_Key(name, role): tensor for name, by_role in side.items() for role, tensor in by_role.items()}
        for side in slots
    )
    return _by_key(first, second)


def _slots_by_position(file: Location) -> dict[str, dict[str, LazyTensor]]:
    """Reads a plain Trainer's `optimizer.pt`, which numbers its parameters. Step counts are left out, as elsewhere."""
    slots = {}
    with as_damage("an optimizer's state", file):
        for position, state in read_torch_file(file).value["state"].items():
            named = state if isinstance(state, dict) else {}
            slots[f"optimizer.parameter_{position}"] = {
                str(role): tensor for role, tensor in named.items() if isinstance(tensor, LazyTensor) and tensor.shape
            }
    return slots


def _weights_by_name(first: Mapping[str, LazyTensor], second: Mapping[str, LazyTensor]) -> Pairs:
    return _by_key(*({_Key(name): tensor for name, tensor in side.items()} for side in (first, second)))


def _by_key(first: Mapping[_Key, LazyTensor], second: Mapping[_Key, LazyTensor]) -> Pairs:
    """A tied name that only one side lists is no difference, if the other has that tensor under another name."""
    shared = {id(side[key]) for key in first.keys() & second.keys() for side in (first, second)}
    pairs: Pairs = {key: (first.get(key), second.get(key)) for key in {**first, **second}}
    return {key: (a, b) for key, (a, b) in pairs.items() if (a and b) or id(a or b) not in shared}


def _comparable(first: LazyTensor, second: LazyTensor) -> bool:
    return first.dtype == second.dtype or (is_castable(first.dtype) and is_castable(second.dtype))


def difference(first: LazyTensor | None, second: LazyTensor | None) -> str:
    """How they differ, or ''."""
    if first and second and not _mismatch(first, second):
        return _detail(change_between(first, second))
    return _mismatch(first, second)


def _mismatch(first: LazyTensor | None, second: LazyTensor | None) -> str:
    """Why their values cannot be compared, or ''."""
    if first is None or second is None:
        return f"only in the {'first' if first else 'second'}"
    if first.shape != second.shape:
        return f"shapes {list(first.shape)} and {list(second.shape)}"
    if not _comparable(first, second):
        return f"types {name_of(first.dtype)} and {name_of(second.dtype)}"
    return ""
