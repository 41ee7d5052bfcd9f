"""The layer files of a PipelineModule, which stand in for the `module` of its stages' model files."""

import math

from accel_ckpt.errors import first_few
from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.formats.zero.join import look_alike
from accel_ckpt.formats.zero.parallel import PIPELINE, unknown_variant
from accel_ckpt.view import LazyTensor, ModelView, Shape, StridedView, identity_of

_TIED = "tied_modules."


def add_layers(view: ModelView, files: ZeroFiles) -> list[str]:
    """Adds what the optimizers do not hold. Returns the tied modules that no layer file was found for."""
    tied: dict[str, dict[str, LazyTensor]] = {}
    for name, master in view.weights.items():
        if name.startswith(_TIED):
            key, _, rest = name.removeprefix(_TIED).partition(".")
            tied.setdefault(_TIED + key, {})[rest] = master
    own = {name.partition(".")[0] for name in (*view.weights, *view.buffers)}
    unseen = dict.fromkeys(tied)
    for number, file in files.layer_files().items():
        held, prefix = files.tensors_in(file), str(number)
        if prefix not in own:  # Nothing records which layers a tied module stands for, so compare their values.
            prefix = next((key for key, masters in tied.items() if _is_copy(held, masters)), prefix)
            unseen.pop(prefix, None)
        for key, tensor in held.items():
            _give_shape(view, f"{prefix}.{key}", tensor.shape)
        owners = {identity_of(t): f"{prefix}.{key}" for key, t in held.items() if f"{prefix}.{key}" in view.weights}
        for key, tensor in held.items():
            name = f"{prefix}.{key}"
            view.dtypes[name] = tensor.dtype
            if name not in view.weights:
                owner = owners.setdefault(identity_of(tensor), name) if tensor.numel else name
                view.weights[name] = view.weights.get(owner, tensor)
                if view.optimizer and name not in view.buffers and (owner == name or owner in view.frozen):
                    view.frozen.add(name)
    if unseen and files.model_state["param_shapes"] is None:
        raise unknown_variant(files.folder, PIPELINE, f"no layer file gives the shapes in {first_few(unseen)}")
    return list(unseen)


def _give_shape(view: ModelView, name: str, shape: Shape) -> None:
    """Reshapes a flat master weight and its slots. At stage 0 only the layer files have the shapes."""
    if (master := view.weights.get(name)) and master.shape != shape and master.shape == (math.prod(shape),):
        view.weights[name] = StridedView(master, 0, shape)
        slots = view.optimizer.slots.get(name, {}) if view.optimizer else {}
        slots |= {slot: StridedView(tensor, 0, shape) for slot, tensor in slots.items()}


def _is_copy(held: dict[str, LazyTensor], masters: dict[str, LazyTensor]) -> bool:
    return all(key in held and look_alike(_flat(held[key]), _flat(master)) for key, master in masters.items())


def _flat(tensor: LazyTensor) -> LazyTensor:
    return StridedView(tensor, 0, (tensor.numel,))
