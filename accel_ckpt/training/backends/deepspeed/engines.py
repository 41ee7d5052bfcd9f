"""Saving and restoring DeepSpeed engines, trained or frozen, and modules that Accelerate does not hold."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import CheckpointError
from accel_ckpt.formats.torch_archive.read import is_legacy
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.deepspeed import internals as ds
from accel_ckpt.training.backends.models import LiveModel
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.view import clean_names

_FRAGMENTS, _SHAPES = "frozen_param_fragments", "frozen_param_shapes"


def save_trained(model: LiveModel, writer: Writer, tag: str, without_frozen: bool = False, **options: Any) -> None:
    """A collective: DeepSpeed's own save, with its files sent through the writer."""
    unoptimized = _unoptimized_parameters(model)

    def save(state: dict[str, Any], path: str) -> None:
        with writer.guard(tag):
            if without_frozen and "module" in state:  # DeepSpeed would keep the second name of a tied one.
                state["module"] = model.without_frozen(state["module"])
            for name, parameter in unoptimized.items() if "module" in state else ():
                state[_SHAPES] = {**(state[_SHAPES] or {}), name: torch.Size(ds.full_shape(parameter))}
                state[_FRAGMENTS] = {**(state[_FRAGMENTS] or {}), name: ds.local_fragment(parameter)}
            writer.save(str(Path(path).relative_to(writer.staging)), state)

    options |= {"save_latest": False, "exclude_frozen_parameters": without_frozen}
    with writer.guard(tag), ds.saving_through(model.engine, save, lambda: writer.guard(tag)):
        model.engine.save_checkpoint(str(writer.staging), tag, **options)


def _unoptimized_parameters(model: LiveModel) -> dict[str, torch.nn.Parameter]:
    """Trainable parameters outside the optimizer, which ZeRO-3 saves nowhere. We file them with the frozen ones."""
    optimized = {id(parameter) for group in model.groups() for parameter in group}
    named = model.module.named_parameters()
    return {name: p for name, p in named if ds.is_partitioned(p) and p.requires_grad and id(p) not in optimized}


def load_trained(model: LiveModel, folder: Path, tag: str, **options: Any) -> None:
    """A collective, for a checkpoint with this job's ranks and stage."""
    if unoptimized := _unoptimized_parameters(
        model
    ):  # First, because DeepSpeed's load ends by gathering the small parameters.
        fragments = read_state(folder / tag / _file_name(model)).get(_FRAGMENTS) or {}
        with ds.rewriting_fragments(model.module, model.engine):
            for name in unoptimized.keys() & fragments.keys():
                ds.local_fragment(unoptimized[name]).copy_(fragments[name])
    if not ds.load_checkpoint(model.engine, str(folder), tag, read_state, **options):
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
        writer.save(f"{model.tag}/{name}", state, reuse=True)


def load_frozen(model: LiveModel, tag_folder: Path) -> None:
    """For a checkpoint with this job's ranks and partitioning."""
    state = read_state(tag_folder / _file_name(model))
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


def read_state(file: object) -> dict[str, Any]:
    """Executes the file's pickle, as DeepSpeed's own load does."""
    path = str(file)
    state: dict[str, Any] = torch.load(path, "cpu", weights_only=False, mmap=not is_legacy(LocalPath(path)))
    return state


def layout_name(model: LiveModel) -> str:
    if model.engine and model.trained:
        return f"ZeRO-{model.engine.zero_optimization_stage():d}"
    if any(map(ds.is_partitioned, model.module.parameters())):
        return "ZeRO-3"
    return "ZeRO-0" if model.is_stored_as_engine else "a plain model"


def has_layout_of(model: LiveModel, saved: SavedModel, world: int) -> bool:
    """Whether each rank can load its own files as they are. DeepSpeed's load checks little of this."""
    layout, files = layout_name(model), saved.zero
    if files is None or not layout.startswith("ZeRO"):
        return files is None and not layout.startswith("ZeRO")
    if not files.has_optimizer_shards:
        if files.is_partitioned or layout != "ZeRO-0":
            return layout == "ZeRO-3" and files.is_partitioned and not model.trained and files.world == world
        state = files.model_state.get("optimizer") or {}
        return not model.trained or ("optimizer_state_dict" in state) == (ds.flat_masters(model.engine) is not None)
    first = files.optimizer(0)
    if not (model.engine and model.trained) or (layout, world) != (f"ZeRO-{first.stage}", files.world):
        return False
    names = [list(shapes) for shapes in files.model_state["param_shapes"]]
    return ds.partition_layout(model.engine) == (names, first.runs, first.is_bf16_optimizer)
