"""`diff`: whether two checkpoints hold the same values, whatever their formats."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.configs import find_configs
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.dtypes import is_castable, name_of
from accel_ckpt.errors import NOT_INSTALLED, UnsupportedError, escape, first_few
from accel_ckpt.export.hf.choose import choose_plan
from accel_ckpt.formats.records import checking
from accel_ckpt.progress import progress
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.threads import in_threads
from accel_ckpt.view import LazyTensor, ModelView, cast

Pairs = dict[str, tuple[LazyTensor | None, LazyTensor | None]]


@dataclass(frozen=True)
class Difference:
    """One tensor in which two checkpoints differ.

    Attributes:
        name: Such as `head.weight`, or `head.weight (exp_avg)` for optimizer state. When several models are
            compared, the model comes first: `ema: head.weight`.
        detail: How many values differ and by how much, the two shapes or types, or the only side that has it.
    """

    name: str
    detail: str


@dataclass(frozen=True)
class Comparison:
    """What `diff` found.

    Attributes:
        compared: The number of tensors that were looked at, weights and optimizer state together.
        differences: One for each tensor that differs, or that only one side has.
        notes: Which checkpoints were chosen, and what was left out or compared in a lower precision.
    """

    compared: int
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]

    @property
    def equal(self) -> bool:
        """Whether no tensor differs."""
        return not self.differences


def diff(first: Address, second: Address, *, model: str | None = None) -> Comparison:
    """Compares the values in two checkpoints, whatever their formats and numbers of ranks.

    Weights are always compared, and optimizer state if both sides have it. Two precisions are compared in the lower
    one, so a checkpoint equals its own bfloat16 export. NaN equals NaN.

    Args:
        first: A checkpoint, a run's folder (for its newest complete checkpoint), a model's folder, a weights file,
            or the URL of one of these.
        second: The same, for the other side.
        model: The name of the one model to compare. By default all are compared, if both sides have the same ones.
            That includes what save hooks wrote, such as "unet_ema".

    Returns:
        A `Comparison`. Checkpoints that differ are no error: look at `equal` and `differences`.

    Raises:
        UsageError: A path holds no checkpoint, or `model` is needed or names no model.
        DamageError: A file is missing, cut short or fails its checksum.
        CheckpointError: A format is not supported, or a file cannot be read. The errors above derive from it.

    Example:
        >>> comparison = accel_ckpt.diff("run/checkpoint-500", "exported")
        >>> for difference in comparison.differences:
        ...     print(difference.name, difference.detail)
    """
    sides = find_checkpoint(first), find_checkpoint(second)
    notes = [note for side in sides for note in side.notes]
    pairs: Pairs = {}
    if model is None and len(sides[0].main_models) > 1 and sides[0].main_models.keys() == sides[1].main_models.keys():
        for name in sides[0].main_models:
            pairs |= _pair_up_named(sides, name, notes)
    else:
        pairs = _pair_up(sides, [_meant(sides[0], sides[1], model), _meant(sides[1], sides[0], model)], notes)
    if model is None:
        pairs |= _pair_up_hooks_models(sides, notes)
    if lowered := sum(a.dtype != b.dtype and _comparable(a, b) for a, b in pairs.values() if a and b):
        notes.append(f"{lowered} tensors have two precisions, and were compared in the lower.")
    details: dict[str, str | None] = {}

    def compare(name: str) -> None:
        details[name] = difference(*pairs[name])
        advance(sum(tensor.nbytes for tensor in pairs[name] if tensor))

    tensors = [tensor for pair in pairs.values() for tensor in pair if tensor]
    with checking(tensors), progress("Comparing", sum(tensor.nbytes for tensor in tensors)) as advance:
        in_threads(compare, pairs)
    differences = tuple(Difference(name, detail) for name in pairs if (detail := details[name]))
    return Comparison(len(pairs), differences, tuple(notes))


def _meant(side: SavedCheckpoint, other: SavedCheckpoint, name: str | None) -> SavedModel:
    """A side with only one model need not have the name that chooses among the other's."""
    is_alone = len(side.main_models if name in other.models else side.all_models) == 1
    return side.model(None if is_alone and name in other.all_models and name not in side.all_models else name)


def _pair_up_named(sides: tuple[SavedCheckpoint, SavedCheckpoint], name: str, notes: list[str]) -> Pairs:
    pairs = _pair_up(sides, [side.all_models[name] for side in sides], notes)
    return {f"{name}: {key}": pair for key, pair in pairs.items()}


def _pair_up_hooks_models(sides: tuple[SavedCheckpoint, SavedCheckpoint], notes: list[str]) -> Pairs:
    """Those beside the models that were compared already."""
    first, second = (side.all_models.keys() - side.main_models.keys() for side in sides)
    pairs: Pairs = {}
    for name in sorted(first & second):
        try:
            pairs |= _pair_up_named(sides, name, notes)
        except UnsupportedError as error:
            notes.append(f"'{escape(name)}' was not compared. {error}")
    if first ^ second:
        notes.append(f"A save hook wrote {first_few(sorted(first ^ second))}, which only --model compares.")
    return pairs


def _pair_up(sides: tuple[SavedCheckpoint, SavedCheckpoint], models: list[SavedModel], notes: list[str]) -> Pairs:
    views = [checks.sound_view(side, model, with_optimizer=True) for side, model in zip(sides, models, strict=True)]
    pairs = _by_name(*(view.weights for view in views))
    if not all(a and b for a, b in pairs.values()):  # One may have the names on disk and the other those in memory.
        configs = [find_configs(side, model, None) for side, model in zip(sides, models, strict=True)]
        described = configs[0] if models[0].info else configs[1]
        config = next((found for found in configs if found.model or found.adapters), described)
        said: list[str] = []
        chosen = [choose_plan(ModelView(view.format, view.weights), config, None, said) for view in views]
        exported = _by_name(*(plan.apply(view).get("", {}) for plan, view in chosen))
        if exported and all(a and b for a, b in exported.values()):
            pairs = exported
            notes.append("The tensors were compared as save_pretrained names them.")
        else:
            notes += [note for note in said if NOT_INSTALLED in note][:1]
    slots = [view.optimizer.slots if view.optimizer else {} for view in views]
    if all(slots):
        pairs |= _by_name(*({f"{n} ({s})": t for n, named in side.items() for s, t in named.items()} for side in slots))
    elif any(slots):
        notes.append("Only one has optimizer state, which was not compared.")
    return pairs


def _by_name(first: Mapping[str, LazyTensor], second: Mapping[str, LazyTensor]) -> Pairs:
    """A tied name that only one side lists is no difference, if the other has that tensor under another name."""
    shared = {id(side[name]) for name in first.keys() & second.keys() for side in (first, second)}
    pairs: Pairs = {name: (first.get(name), second.get(name)) for name in {**first, **second}}
    return {name: (a, b) for name, (a, b) in pairs.items() if (a and b) or id(a or b) not in shared}


def _comparable(first: LazyTensor, second: LazyTensor) -> bool:
    return first.dtype == second.dtype or (is_castable(first.dtype) and is_castable(second.dtype))


def difference(first: LazyTensor | None, second: LazyTensor | None) -> str | None:
    if first is None or second is None:
        return f"only in the {'first' if first else 'second'}"
    if first.shape != second.shape:
        return f"shapes {list(first.shape)} and {list(second.shape)}"
    if not _comparable(first, second):
        return f"types {name_of(first.dtype)} and {name_of(second.dtype)}"
    lower = min(first.dtype, second.dtype, key=lambda dtype: (dtype.itemsize, dtype.name))
    unequal, largest = 0, 0.0
    for span in first.ranges():
        a, b = cast(first, lower).read(*span), cast(second, lower).read(*span)
        if not np.array_equal(a.view(np.uint8), b.view(np.uint8)):
            with np.errstate(all="ignore"):
                differs = (a != b) & ((a == a) | (b == b))  # NaN equals NaN here.
                wide = np.complex128 if lower.kind == "c" else np.float64
                gaps = np.abs(a[differs].astype(wide) - b[differs].astype(wide))
            unequal, largest = unequal + len(gaps), float(gaps.max(initial=largest))
    return f"{unequal:,} of {first.numel:,} values differ, by up to {largest:.3g}" if unequal else None
