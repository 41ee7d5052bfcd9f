"""Saving and restoring DeepSpeed engines, trained or frozen, and modules that Accelerate does not hold."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..errors import CheckpointError
from ..view import clean_names
from . import deepspeed_internals as ds
from .models import LiveModel
from .writer import Writer

_FRAGMENTS, _SHAPES = "frozen_param_fragments", "frozen_param_shapes"


def save_trained(model: LiveModel, writer: Writer, tag: str, **options: Any) -> None:
    """A collective: DeepSpeed's own save, with its files sent through the writer."""
    strays = _strays(model)

    def save(state: dict[str, Any], path: str) -> None:
        if strays and "module" in state:
            with writer.guard(tag):
                state[_SHAPES] = {
                    **(state[_SHAPES] or {}),
                    **{n: torch.Size(ds.full_shape(p)) for n, p in strays.items()},
                }
                state[_FRAGMENTS] = {
                    **(state[_FRAGMENTS] or {}),
                    **{n: ds.local_fragment(p) for n, p in strays.items()},
                }
        writer.save(str(Path(path).relative_to(writer.staging)), state)

    with writer.guard(tag), ds.saving_through(model.engine, save, lambda: writer.guard(tag)):
        model.engine.save_checkpoint(str(writer.staging), tag, **{**options, "save_latest": False})


def _strays(model: LiveModel) -> dict[str, torch.nn.Parameter]:
    """Trainable parameters outside the optimizer, which ZeRO-3 saves nowhere. We file them with the frozen ones."""
    optimized = {id(parameter) for group in model.groups() for parameter in group}
    named = model.module.named_parameters()
    return {name: p for name, p in named if ds.is_partitioned(p) and p.requires_grad and id(p) not in optimized}


def load_trained(model: LiveModel, folder: Path, tag: str, **options: Any) -> None:
    """A collective, for a checkpoint with this job's ranks and stage."""
    if strays := _strays(model):  # First, because DeepSpeed's load ends by gathering the small parameters.
        fragments = _read(folder / tag / _file_name(model)).get(_FRAGMENTS) or {}
        with ds.rewriting_fragments(model.module, model.engine):
            for name in strays.keys() & fragments.keys():
                ds.local_fragment(strays[name]).copy_(fragments[name])
    if not ds.load_checkpoint(model.engine, str(folder), tag, **options):
        raise CheckpointError(f"DeepSpeed found nothing to load in {folder / tag}. Check that all ranks can read it.")


def save_frozen(model: LiveModel, writer: Writer) -> None:
    """Writes the model-states files that DeepSpeed would, were it able to save an engine without an optimizer."""
    name = _file_name(model)
    if writer.rank and name.startswith("mp_rank"):
        return
    with writer.guard(model.tag):
        module = model.module
        partitioned = {name: p for name, p in module.named_parameters() if ds.is_partitioned(p)}
        owners = {id(parameter): name for name, parameter in module.named_parameters()}
        every = dict(module.named_parameters(remove_duplicate=False))
        held = module.state_dict()
        for key in held.keys() & every.keys():
            if ds.is_partitioned(every[key]):  # A small parameter stays gathered, and would be saved twice.
                held[key] = torch.empty(0, dtype=every[key].dtype)
        state = {
            "module": held,
            "buffer_names": [key for key in held if key not in every],
            "shared_params": {key: owners[id(p)] for key, p in every.items() if owners[id(p)] != key},
            _SHAPES: {key: torch.Size(ds.full_shape(p)) for key, p in partitioned.items()} or None,
            _FRAGMENTS: {key: ds.local_fragment(p) for key, p in partitioned.items()} or None,
            "dp_world_size": dist.get_world_size() if dist.is_initialized() else 1,
            "mp_world_size": 1,
            **dict.fromkeys(("optimizer", "param_shapes", "lr_scheduler")),
            **dict.fromkeys(("global_steps", "global_samples", "skipped_steps"), 0),
        }
        writer.save(f"{model.tag}/{name}", state)


def load_frozen(model: LiveModel, tag_folder: Path) -> None:
    """For a checkpoint with this job's ranks and partitioning."""
    state = _read(tag_folder / _file_name(model))
    live = model.module.state_dict(keep_vars=True)
    own_names = {clean: name for name, clean in clean_names(live).items()}
    names = {name: own_names[clean] for name, clean in clean_names(state["module"]).items()}
    with ds.rewriting_fragments(model.module, model.engine), torch.no_grad():
        for name, value in state["module"].items():
            target = live[names[name]]
            if not isinstance(target, torch.Tensor):
                model.module.get_submodule(names[name].rpartition(".")[0]).set_extra_state(value)
            elif not ds.is_partitioned(target):
                target.copy_(value)
            elif name in state[_FRAGMENTS]:  # Tied names have no fragment of their own.
                ds.local_fragment(target).copy_(state[_FRAGMENTS][name])


def is_rank_specific(model: LiveModel) -> bool:
    """Whether only a job of the same shape can make sense of its files."""
    if model.engine:
        return ds.differs_by_rank(model.engine)
    return not model.is_prepared and any(isinstance(parameter, DTensor) for parameter in model.module.parameters())


def _file_name(model: LiveModel) -> str:
    rank = dist.get_rank() if dist.is_initialized() else 0
    if is_rank_specific(model) and not model.trained:
        return f"rank_{rank}_states.pt"
    if any(map(ds.is_partitioned, model.module.parameters())):
        return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
    return "mp_rank_00_model_states.pt"


def _read(file: Path) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=False)
    return state
