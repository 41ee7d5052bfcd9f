"""The checks that cutting a checkpoint down loses no weights and rounds none."""

import math
import re
from collections.abc import Iterator

from accel_ckpt.checkpoint.configs import find_configs
from accel_ckpt.checkpoint.contents import LORA_NAMES, weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.commands.diff import difference
from accel_ckpt.dtypes import DType, is_castable
from accel_ckpt.errors import UnsupportedError, escape, first_few, unless_damaged
from accel_ckpt.export.hf.fit import same_values
from accel_ckpt.export.lora.adapter import of_the_base
from accel_ckpt.export.lora.base import weights_at_hand
from accel_ckpt.export.lora.settings import changes_the_base
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import OUTSIDE_ADAPTER, ExportPlan
from accel_ckpt.formats.dcp.folder import DcpFolder
from accel_ckpt.formats.dcp.reader import DcpReader
from accel_ckpt.formats.records import checking
from accel_ckpt.formats.torch_archive.pickles import UnknownObject
from accel_ckpt.formats.zero.files import FRAGMENT_KEYS, ZeroFiles
from accel_ckpt.location import Location
from accel_ckpt.threads import in_threads
from accel_ckpt.view import LazyTensor, ModelView

_ENGINES_TENSORS = ("module", "optimizer", "universal_checkpoint_info", *(key for key, _ in FRAGMENT_KEYS))
_OF_AN_OPTIMIZER = re.compile(r"optim|(^|\.)(state|param_groups)\.")
_NUMPY_ARRAY = re.compile(r"numpy\..*\._reconstruct")
_NUMPY_NON_FLOAT = re.compile(r"[biuSUOMm]\d*")


def weights_in(folder: Location) -> str:
    """The name of the weights file that its library would load, or ''."""
    return weights_file_in(folder) or next((name for name in LORA_NAMES if (folder / name).is_file()), "")


def holds_a_changed_base(checkpoint: SavedCheckpoint, model: SavedModel) -> bool:
    """Whether its adapter is of no use without these frozen weights, as after PiSSA or a merge in mid-training."""
    if not (adapters := find_configs(checkpoint, model, None).adapters.values()):
        return False
    view = model.view()
    if not any(".base_layer." in name for name in view.weights):
        return False
    if any(map(changes_the_base, adapters)):
        return True
    bases = [config.get("base_model_name_or_path") for config in adapters]
    base = weights_at_hand(str(bases[0]))
    if not base and any(bases):  # It is not on this machine, so it cannot be compared.
        return True
    changing = view.buffers | (Origin(checkpoint, model).trained(view) or set())
    names = {name: own for name, own in of_the_base(view.weights).items() if name not in changing and own in base}
    pairs = ((view.weights[name], base[own]) for name, own in names.items())
    return any(held.shape == original.shape and not same_values(held, original) for held, original in pairs)


def require_no_further_weights(checkpoint: SavedCheckpoint, model: SavedModel) -> None:
    """Scripts put an EMA or an extra head into the shards, where no conversion takes it along."""
    if not model.location.is_file() and holds_a_changed_base(checkpoint, model):
        raise UnsupportedError(
            f"{escape(model.location)} holds the only copy of a base model that training has changed, and its adapter "
            "needs that. To free the space, export it with `accel-ckpt convert --merge-lora`, and remove it."
        )
    if model.zero_shards and (keys := _in_client_state(model.zero_shards)):
        where = "in DeepSpeed's client state"
    elif isinstance(model.reader, DcpReader) and (keys := _outside_the_models(model.reader.folder)):
        where = "outside its models"
    else:
        return
    raise UnsupportedError(
        f"{escape(model.location)} has floating-point arrays {where} ({first_few(keys)}). They may be weights, such "
        "as an EMA, and would be deleted with the shards. Save them to a file of their own in future."
    )


def _in_client_state(shards: ZeroFiles) -> list[str]:
    """The keys of DeepSpeed's client state that hold arrays, in each pipeline stage whose file is on this node."""
    parts = [part for part in shards.parts if part.model_file(0).is_file()] if shards.has_model_file else []
    entries = (entry for part in parts for entry in part.model_state.items() if entry[0] not in _ENGINES_TENSORS)
    return list(dict.fromkeys(str(key) for key, value in entries if _has_weights(value, set())))


def _outside_the_models(dcp: DcpFolder) -> list[str]:
    taken = {id(tensor) for view in dcp.models().values() for tensor in view.weights.values()}
    left: dict[str, object] = {key: tensor for key, tensor in dcp.tensors.items() if id(tensor) not in taken}
    left |= {key: item.open().value for key, item in dcp.values.items() if not _OF_AN_OPTIMIZER.search(key)}
    return [key for key, value in left.items() if not _OF_AN_OPTIMIZER.search(key) and _has_weights(value, set())]


def _has_weights(value: object, seen: set[int]) -> bool:
    """Whether it holds a floating-point array. A single number is a loss or a count, and integers are random states."""
    if isinstance(value, LazyTensor):
        return is_castable(value.dtype) and value.numel > 1
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, UnknownObject):  # Such as a whole module.
        parts = value.arguments, value.state, value.entries
        return _is_numpy_floats(value) or any(_has_weights(part, seen) for part in parts)
    if isinstance(value, dict):
        return any(_has_weights(each, seen) for each in value.values())
    return isinstance(value, list | tuple) and any(_has_weights(each, seen) for each in value)


def _is_numpy_floats(value: UnknownObject) -> bool:
    if not _NUMPY_ARRAY.fullmatch(value.origin):
        return False
    match value.state:
        case (_, tuple(shape), UnknownObject(arguments=(code, *_)), *_) if all(type(n) is int for n in shape):
            return math.prod(shape) > 1 and not _NUMPY_NON_FLOAT.fullmatch(str(code))
    return True


def is_rounded(copy: SavedModel, model: SavedModel) -> bool:
    """Whether the copy may have a lower precision than the model. A false alarm only costs a conversion."""
    held, trained = _types_in(copy), _types_in(model)
    return not trained or any(all(other.itemsize <= dtype.itemsize for other in held) for dtype in trained - held)


def _types_in(model: SavedModel) -> set[DType]:
    tensors = _held_by_engine(model.zero_shards) if model.zero_shards else model.view().weights.values()
    return {each.dtype for each in tensors if isinstance(each, LazyTensor) and is_castable(each.dtype)}


def _held_by_engine(shards: ZeroFiles) -> Iterator[object]:
    """The engine's working weights, from the files on rank 0's node. A pipeline has them in layer files."""
    yield from (shards.model_state["module"] or {}).values()
    for file in shards.layer_files().values():
        if file.is_file():
            yield from shards.tensors_in(file).values()


def holds(folder: Location, plan: ExportPlan, view: ModelView) -> bool:
    """Whether the folder has every tensor that the plan makes of the view, with equal values."""
    pairs: list[tuple[LazyTensor, LazyTensor | None]] = []
    for name, file in plan.lay_out(view, folder).weights.items():
        place = (folder / name).parent
        found = place / (OUTSIDE_ADAPTER if name == OUTSIDE_ADAPTER else weights_in(place) or name)
        held = unless_damaged(SavedModel("model", found).view)
        pairs += [(tensor, held.weights.get(key) if held else None) for key, tensor in file.tensors.items()]
    if not weights_in(folder) or not all(held and _is_as_precise(held.dtype, t.dtype) for t, held in pairs):
        return False
    differences: list[str | None] = []
    with checking([tensor for pair in pairs for tensor in pair if tensor]):
        in_threads(lambda pair: differences.append(difference(*pair)), pairs)
    return not any(differences)


def _is_as_precise(held: DType, wanted: DType) -> bool:
    """bfloat16 and float16 have the same size, but neither holds all values of the other."""
    return held == wanted or held.itemsize > wanted.itemsize
