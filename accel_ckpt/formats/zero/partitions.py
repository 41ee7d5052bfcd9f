"""The ZeRO checkpoint of one model-parallel rank as a view: stages 0 to 3, with or without an optimizer."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from accel_ckpt.dtypes import Array, DType
from accel_ckpt.errors import Kind, as_damage, damaged
from accel_ckpt.formats import limits
from accel_ckpt.formats.optimizers import is_scalar, name_optimizer, options_of
from accel_ckpt.formats.zero.files import FRAGMENT_KEYS, MODEL_STATES, ZeroFiles
from accel_ckpt.formats.zero.layout import FlatPlacement, KeptWhole, keep_whole, place_apart, place_together
from accel_ckpt.location import Location
from accel_ckpt.view import Groups, LazyTensor, ModelView, OptimizerView, ParameterGroup, Shape, StridedView

_FlatOf = Callable[[int], LazyTensor]
"""Gives a rank's flat tensor."""
_FileOf = Callable[[int], Location]
"""Gives a rank's file, for an error."""


class Holder(NamedTuple):
    """One data-parallel rank, within the files of one model-parallel rank."""

    files: ZeroFiles
    rank: int


class Partitioned(LazyTensor):
    """A parameter, or one of its optimizer slots, spread over the ranks' flat tensors."""

    __slots__ = ("_file_of", "_flat_of", "_placement")

    def __init__(
        self, shape: Shape, dtype: DType, placement: FlatPlacement | KeptWhole, flat_of: _FlatOf, file_of: _FileOf
    ) -> None:
        super().__init__(shape, dtype)
        self._placement, self._flat_of, self._file_of = placement, flat_of, file_of

    def fill(self, start: int, out: Array) -> None:
        for rank, offset, first, count in self._placement.pieces(start, start + out.size):
            self._flat(rank, offset + count).fill(offset, out[first - start : first - start + count])

    def sources(self) -> Iterable[LazyTensor]:
        return (self._flat(rank, offset + count) for rank, offset, _, count in self._placement.pieces(0, self.numel))

    def _flat(self, rank: int, needed: int) -> LazyTensor:
        try:
            flat = self._flat_of(rank)
        except LookupError:
            flat = None
        if not isinstance(flat, LazyTensor) or flat.dtype != self.dtype or flat.numel < needed:
            cause = "does not fit the other ranks' files: it is from another run"
            raise damaged(self._file_of(rank), cause, kind=Kind.MIXED_UP)
        return flat


class Fragmented(Partitioned):
    """A frozen parameter under ZeRO-3. It has a record of its own in each rank's file."""

    __slots__ = ()

    def count_fragments(self) -> int:
        return -(-self.numel // max(self._placement.run, 1)) if isinstance(self._placement, FlatPlacement) else 0


def read_part(files: ZeroFiles, groups: Groups | None = None, without: Container[str] = ()) -> ModelView:
    """The view of one model-parallel rank. `without` names experts to leave out, along with their flat tensors."""
    state = files.model_state
    with as_damage(MODEL_STATES, files.model_file(0)):
        stage = 3 if files.is_partitioned else 0
        if files.has_optimizer_shards:
            stage = files.optimizer(0).stage
        held = {_name(name): value for name, value in (state["module"] or {}).items() if isinstance(value, LazyTensor)}
        view = ModelView(f"ZeRO-{stage}", dict(held), ranks=files.world, step=files.model(0).step)
        view.dtypes = {name: tensor.dtype for name, tensor in held.items()}
        view.trained = files.has_optimizer_shards or bool(state.get("optimizer"))
        _add_frozen(view, files)
        view.weights = {name: tensor for name, tensor in view.weights.items() if name not in without}
        held = {name: tensor for name, tensor in held.items() if name not in without}
        if files.has_optimizer_shards:
            trained = _add_partitions(view, files, without)
        else:
            trained = _add_replicated_optimizer(view, state.get("optimizer"), groups)
        ties = {_name(alias): _name(owner) for alias, owner in (state.get("shared_params") or {}).items()}
        _apply_ties(view, ties or _ties_of_placeholders(view, held), held, trained)
        buffers = view.buffers = set(state.get("buffer_names") or ())
        if files.is_partitioned:  # There, `module` holds an empty placeholder for each parameter.
            view.missing = [n for n, t in held.items() if view.weights[n] is t and t.shape == (0,) and n not in buffers]
            for name in view.missing:
                del view.weights[name]
        if trained or view.optimizer:
            learning = {id(view.weights[name]) for name in trained}
            view.frozen = {name for name, t in view.weights.items() if id(t) not in learning and name not in buffers}
    return view


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError("a parameter's name is not text")
    return name


def _add_frozen(view: ModelView, files: ZeroFiles) -> None:
    def fragment_of(name: str, rank: int) -> LazyTensor:
        return files.model(rank).fragments[name]

    shapes = {name: shape for _, key in FRAGMENT_KEYS for name, shape in (files.model_state.get(key) or {}).items()}
    for name, fragment in files.model(0).fragments.items():
        shape = limits.checked_shape(files.model_file(0), shapes[name])
        if not files.is_partitioned:
            view.weights[_name(name)] = StridedView(fragment, 0, shape)
            continue
        (placement,) = place_apart([math.prod(shape)], files.world)
        if fragment.numel == placement.run:  # Else quantized, or cut over fewer ranks: it is reported as missing.
            flat_of = partial(fragment_of, name)
            view.weights[_name(name)] = Fragmented(shape, fragment.dtype, placement, flat_of, files.model_file)


def empty_optimizer(files: ZeroFiles) -> OptimizerView:
    first = files.optimizer(0)
    options = [options_of(group) for group in first.param_groups] or [{} for _ in first.masters]
    return OptimizerView([ParameterGroup([], each) for each in options])


def _add_partitions(view: ModelView, files: ZeroFiles, without: Container[str]) -> list[str]:
    """Adds the master weights and the optimizer's state. Returns the names of the parameters that train."""
    shape_groups = files.param_shapes
    if len(shape_groups) != len(files.optimizer(0).masters):
        cause = "has other parameter groups than the model file lists"
        raise damaged(files.optimizer_file(0), cause, kind=Kind.MIXED_UP)
    view.optimizer = empty_optimizer(files)
    holders = [Holder(files, rank) for rank in range(files.world)]
    for index, shapes in enumerate(shape_groups):
        if not any(name in without for name in shapes):
            add_flat(view, files, index, holders)
    return [name for group in view.optimizer.groups for name in group.names]


def add_flat(view: ModelView, files: ZeroFiles, index: int, holders: Sequence[Holder]) -> None:
    """Adds the masters and the state of the parameters in one flat tensor, which is cut among `holders`."""
    first, optimizer = files.optimizer(0), view.optimizer
    assert optimizer

    def master_of(rank: int) -> LazyTensor:
        shard = holders[rank].files.optimizer(holders[rank].rank)
        is_sibling = holders[rank].files is files  # Other tensor-parallel ranks' dense groups may differ in length.
        if shard.counts != first.counts or shard.runs[index] != run or (is_sibling and shard.runs != first.runs):
            raise LookupError
        return shard.masters[index]

    def slot_of(slot: str, rank: int) -> Any:
        return holders[rank].files.optimizer(holders[rank].rank).states[index][slot]

    def file_of(rank: int) -> Location:
        return holders[rank].files.optimizer_file(holders[rank].rank)

    saved_shapes, run = files.param_shapes[index], first.runs[index]
    shapes = {_name(name): limits.checked_shape(files.model_file(0), shape) for name, shape in saved_shapes.items()}
    optimizer.groups = [
        ParameterGroup([*group.names, *shapes], group.options) if position == first.group_indices[index] else group
        for position, group in enumerate(optimizer.groups)
    ]
    placements = _place(files, index, shapes.values(), len(holders))
    copies = dict(zip(shapes, keep_whole(placements), strict=True)) if files.keeps_momentum_whole(index) else {}
    for (name, shape), placement in zip(shapes.items(), placements, strict=True):
        has_newer_weights = files.is_of_zenflow and first.stage < 3 and name in view.weights
        if not has_newer_weights:
            view.weights[name] = Partitioned(shape, first.masters[index].dtype, placement, master_of, file_of)
        for slot, value in first.states[index].items():
            is_whole = bool(copies) and slot == "momentum_buffer"
            # Whether ZenFlow's matrices lie transposed in it depends on DeepSpeed's release.
            is_flat = isinstance(value, LazyTensor) and len(value.shape) == 1 and not files.is_of_zenflow
            if is_scalar(value):
                optimizer.scalars.setdefault(name, {})[slot] = value
            elif is_flat and (is_whole or value.numel in (run, first.masters[index].numel)):
                layout = copies[name] if is_whole else placement
                spread = Partitioned(shape, value.dtype, layout, partial(slot_of, slot), file_of)
                optimizer.slots.setdefault(name, {})[slot] = spread
            else:
                optimizer.opaque.add(slot)


def _place(files: ZeroFiles, index: int, shapes: Iterable[Shape], world: int) -> list[FlatPlacement]:
    first = files.optimizer(0)
    numels, run = [math.prod(shape) for shape in shapes], first.runs[index]
    if first.stage == 3:
        placements = place_apart(numels, world)
        fits = sum(placement.run for placement in placements) == run
    else:
        saved_gaps = first.gaps[index] if first.gaps else []
        gaps = [limits.checked_size(files.optimizer_file(0), gap) for gap in saved_gaps]
        placements = place_together(numels, run, gaps)
        padding = run * world - sum(numels) - sum(gaps)
        fits = 0 <= padding < 128 * world  # A run is rounded up to 2 elements, or to a wider alignment.
    if not fits:
        raise damaged(files.optimizer_file(0), "does not fit the shapes that the model file lists", kind=Kind.MIXED_UP)
    return placements


def _add_replicated_optimizer(view: ModelView, saved: Any, groups: Groups | None) -> list[str]:
    """Adds the optimizer that stage 0 keeps in the model file. Returns the names of the parameters that train.

    In 16-bit training it has master weights too, either one for each parameter or one flat tensor for each group.
    """
    if not saved or groups is None or any(name not in view.weights for names in groups for name in names):
        return []
    base = saved.get("optimizer_state_dict", saved)
    if "fp32_groups_flat" in saved:
        weights = [[view.weights[name] for name in names] for names in groups]
        base, masters = _split_groups(base, saved["fp32_groups_flat"], weights)
    else:
        masters = saved.get("fp32_groups")
    if "param_groups" not in base or (optimizer := name_optimizer(base, groups, view.weights)) is None:
        return []
    paired = zip(groups, masters or (), strict=False)
    named = {name: master for names, group in paired for name, master in zip(names, group, strict=True)}
    if any(master.shape != view.weights[name].shape for name, master in named.items()):
        return []
    view.optimizer = optimizer
    view.weights |= named
    return [name for names in groups for name in names]


def _split_groups(
    base: dict[str, Any], flats: Sequence[LazyTensor], groups: Sequence[Sequence[LazyTensor]]
) -> tuple[dict[str, Any], list[list[StridedView]]]:
    """Cuts an optimizer's state dict and masters from one flat tensor for each group into one for each parameter."""
    states: dict[int, dict[str, Any]] = {}
    param_groups = []
    masters: list[list[StridedView]] = []
    for flat, group, weights in zip(flats, base["param_groups"], groups, strict=True):
        state = base["state"].get(group["params"][0], {})
        keys = range(len(states), len(states) + len(weights))
        param_groups.append({**group, "params": list(keys)})
        masters.append([])
        offset = 0
        for key, weight in zip(keys, weights, strict=True):
            masters[-1].append(StridedView(flat, offset, weight.shape))
            states[key] = {
                slot: value if is_scalar(value) else StridedView(value, offset, weight.shape)
                for slot, value in state.items()
            }
            offset += weight.numel
    return {"state": states, "param_groups": param_groups}, masters


def _apply_ties(view: ModelView, ties: dict[str, str], held: dict[str, LazyTensor], trained: Sequence[str]) -> None:
    """Gives tied names one tensor. ZeRO lists its ties, but at stage 0 they show only as views of the same bytes."""
    owners = {identity: name for name in reversed([*trained, *held]) if (identity := _identity(held.get(name)))}
    for name, tensor in held.items():
        if identity := _identity(tensor):
            ties.setdefault(name, owners[identity])
    for alias, owner in ties.items():
        # Below stage 3, DeepSpeed finds ties by address, and so takes all empty parameters for one.
        if owner in view.weights and (view.weights[owner].numel or alias not in view.weights):
            view.weights[alias] = view.weights[owner]
            view.dtypes[alias] = view.dtypes.get(owner, view.weights[owner].dtype)


def _identity(tensor: LazyTensor | None) -> object:
    return tensor.identity() if isinstance(tensor, StridedView) and tensor.numel else None


def _ties_of_placeholders(view: ModelView, held: dict[str, LazyTensor]) -> dict[str, str]:
    """Only rank 0's file lists ties, but in every rank's the names of one parameter share one empty storage."""
    families: dict[object, list[str]] = {}
    for name, tensor in held.items():
        if isinstance(tensor, StridedView) and not tensor.numel:
            families.setdefault(tensor.identity(), []).append(name)
    ties: dict[str, str] = {}
    for names in families.values():
        with_values = [name for name in names if view.weights[name] is not held[name]]
        if len(with_values) == 1:
            ties |= {alias: with_values[0] for alias in names if alias != with_values[0]}
    return ties
