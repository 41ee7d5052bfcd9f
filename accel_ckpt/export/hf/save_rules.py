"""What transformers, PEFT and diffusers would save for a model, live or built without weights from its config."""

import copy
import inspect
import math
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_ckpt import versions
from accel_ckpt.checkpoint.companions import CONFIG
from accel_ckpt.errors import UnsupportedError, first_few
from accel_ckpt.export.hf import diffusers, sentence_models
from accel_ckpt.export.hf.classes import is_a, own_class
from accel_ckpt.export.hf.skeleton import shape_of, skeleton_of
from accel_ckpt.export.hf.torch_tensors import dtype_name
from accel_ckpt.export.hf.trace_save import trace
from accel_ckpt.export.pieces import whole_weights
from accel_ckpt.export.plan import ExportPlan, ParameterIndex
from accel_ckpt.view import clean_names, ties_in


def takes(method: Callable[..., Any], keyword: str) -> bool:
    """Whether a method accepts this keyword. A module's override may accept fewer than torch's own method."""
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in inspect.signature(method).parameters.values())


def live_state(module: torch.nn.Module) -> dict[str, Any]:
    """Its state dict with the parameters themselves, even if its own `state_dict` takes no `keep_vars`."""
    if takes(module.state_dict, "keep_vars"):
        return module.state_dict(keep_vars=True)
    own = {_memory_of(tensor): tensor for tensor in (*module.buffers(), *module.parameters())}
    return {name: own.get(_memory_of(value), value) for name, value in module.state_dict().items()}


def _memory_of(value: Any) -> object:
    """A key that is equal for views of the same memory. The address will not do: ZeRO-3's placeholders share one."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return value.untyped_storage()._cdata, value.storage_offset(), value.shape, value.stride(), value.dtype
    return id(value)


def index_of(module: torch.nn.Module) -> ParameterIndex:
    state = {n: value for n, value in live_state(module).items() if isinstance(value, torch.Tensor)}
    clean = clean_names(state)
    state = {clean[name]: tensor for name, tensor in state.items()}
    return ParameterIndex({name: shape_of(tensor) for name, tensor in state.items()}, ties_in(state))


def has_adapters(model: object) -> bool:
    return is_a(model, "peft", "PeftModel") or bool(getattr(model, "_hf_peft_config_loaded", False))


def plan_of(model: Any, index: ParameterIndex) -> ExportPlan:
    """Safe on one rank alone: it runs no collective or forward pass, draws no random number and asks no server."""
    require_names_before_autoep(model, index)
    if diffusers.is_diffusers(model):
        return diffusers.plan_of(model, index)
    if has_adapters(model):
        from accel_ckpt.export.hf import adapters

        plan = adapters.adapter_plan(model, index, resized=bool(adapters.is_resized(model)))
        skeleton = skeleton_of(model, {name: torch.empty(shape, device="meta") for name, shape in index.shapes.items()})
        trained = [name for name, p in skeleton.named_parameters(remove_duplicate=False) if p.requires_grad]
        return plan.with_outside(trained, dict(skeleton.named_buffers()))
    if found := sentence_models.transformer_of(model):
        return _sentence_plan(model, index, *found)
    if is_a(model, "transformers", "PreTrainedModel"):
        if getattr(model, "hf_quantizer", None) is not None:
            raise UnsupportedError("A quantized model can be saved only by its own save_pretrained.")
        others = {*index.ties, *(clean_names([name])[name] for name, _ in model.named_buffers())}
        metadata = {"total_parameters": sum(math.prod(shape) for n, shape in index.shapes.items() if n not in others)}
        outputs = {"": trace(partial(_pretrained_state, model, index), index.shapes)}
        return ExportPlan(index, outputs, shard_bytes=versions.pretrained_shard_bytes(), index_metadata=metadata)
    return ExportPlan.plain(index)


def _sentence_plan(model: Any, index: ParameterIndex, prefix: str, transformer: Any) -> ExportPlan:
    def inner(named: dict[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}

    ties = {name: owner.removeprefix(prefix) for name, owner in inner(index.ties).items()}
    own = ParameterIndex(inner(index.shapes), ties)
    top = trace(lambda state: _pretrained_state(transformer, own, inner(state)), index.shapes)
    # The top file has the further modules too, since it alone stands for the model in a checkpoint that was cut down.
    top |= {name: name for name in index.shapes if not name.startswith(prefix)}
    return ExportPlan(index, {"": top} | sentence_models.outputs_of_modules(model, index))


def require_names_before_autoep(model: Any, index: ParameterIndex) -> None:
    """Raises unless the model stored its experts in the usual way, which `index` assumes and AutoEP does not note."""
    if not is_a(model, "transformers", "PreTrainedModel"):
        return
    if any(getattr(module, "_is_autoep_layer", False) for module in model.modules()):
        with torch.device("meta"):
            before = index_of(type(model)(copy.deepcopy(model.config))).shapes
        if other := [name for name, shape in before.items() if "experts" in name and index.shapes.get(name) != shape]:
            raise UnsupportedError(f"AutoEP has repacked {first_few(other)} in a way that accel_ckpt cannot undo.")


def adapter_sources(model: Any, index: ParameterIndex) -> dict[str, str]:
    """Each name in the active adapter's file that stands for a whole weight, and that weight's name in the model."""
    from accel_ckpt.export.hf import adapters

    outputs = adapters.outputs_of(model, model.active_adapter, index, bool(adapters.is_resized(model)))
    return whole_weights(outputs, index.shapes)


def _pretrained_state(model: Any, index: ParameterIndex, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from transformers import modeling_utils

    model = skeleton_of(model, state)
    patterns = modeling_utils._get_tied_weight_keys(model)
    for owner in set(index.ties.values()):
        family = sorted(index.family_of(owner))
        declared = [name for name in family if any(re.search(pattern, name) for pattern in patterns)]
        for name in declared[: len(family) - 1]:
            del state[name]
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    return versions.names_on_disk(model, state)


def config_files(model: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes beside the weights. For an adapter, its base's config is under `base/`."""
    if diffusers.is_diffusers(model):
        return diffusers.config_files(model)
    if has_adapters(model):
        from accel_ckpt.export.hf import adapters

        base = adapters.base_of(model)
        of_base = _pretrained_files(base)
        if of_base:
            of_base[CONFIG] = adapters.as_the_base_wrote(base, of_base[CONFIG])
        files = {f"base/{name}": content for name, content in of_base.items()}
        return files | files_written_by(partial(adapters.save_configs, model))
    if found := sentence_models.transformer_of(model):
        return files_written_by(partial(sentence_models.save_configs, model, partial(_save_configs, found[1])))
    return _pretrained_files(model)


def _pretrained_files(model: Any) -> dict[str, bytes]:
    return files_written_by(partial(_save_configs, model)) if is_a(model, "transformers", "PreTrainedModel") else {}


def _save_configs(model: Any, folder: str) -> None:
    from transformers import modeling_utils

    config = copy.deepcopy(model.config)
    config.dtype = dtype_name(model.dtype)
    config.architectures = [own_class(model).__name__]
    if model._auto_class is not None:
        modeling_utils.custom_object_save(object.__new__(own_class(model)), folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def files_written_by(save: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
