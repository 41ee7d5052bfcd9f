"""FSDP models and optimizers, in Accelerate's files. FSDP1 is left to Accelerate's own functions, which block."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate import utils as accelerate_utils
from torch.distributed.checkpoint import state_dict as distributed_state

from accel_ckpt import versions
from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.formats.dcp.folder import read_dcp
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.models import LiveModel, is_fsdp1
from accel_ckpt.training.staging.writer import Writer

Select = Callable[[dict[str, Any]], dict[str, Any]]


def is_sharded(accelerator: Any) -> bool:
    return bool(accelerator.state.fsdp_plugin.state_dict_type.name == "SHARDED_STATE_DICT")


def _position(path: str) -> int:
    return int(match[0]) if (match := re.search(r"\d+", path)) else 0


def _options(sharded: bool) -> distributed_state.StateDictOptions:
    return distributed_state.StateDictOptions(full_state_dict=not sharded, cpu_offload=not sharded)


def save_model(accelerator: Any, model: LiveModel, writer: Writer, select: Select = dict) -> str:
    sharded, position = is_sharded(accelerator), model.position
    path = f"pytorch_model_fsdp_{position}" if sharded else f"pytorch_model_fsdp{suffix(position)}.bin"
    with writer.guard(path):
        if is_fsdp1(model):
            plugin = accelerator.state.fsdp_plugin
            accelerate_utils.save_fsdp_model(plugin, accelerator, model.held, str(writer.staging), position)
        else:
            state = distributed_state.get_model_state_dict(model.held, options=_options(sharded))
            _save(writer, path, "model", select(state) if state else state, sharded)
    return path


def save_optimizer(accelerator: Any, optimizer: Any, model: LiveModel, index: int, writer: Writer) -> str:
    sharded = is_sharded(accelerator)
    path = f"optimizer_{index}" if sharded else f"optimizer{suffix(index)}.bin"
    with writer.guard(path):
        if is_fsdp1(model):
            plugin = accelerator.state.fsdp_plugin
            accelerate_utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model.held, str(writer.staging), index)
        else:
            inner = model.torch_optimizer if optimizer is model.optimizer else optimizer.optimizer
            state = distributed_state.get_optimizer_state_dict(model.held, inner, options=_options(sharded))
            _save(writer, path, "optimizer", state, sharded)
    return path


def _save(writer: Writer, path: str, key: str, state: Any, sharded: bool) -> None:
    if sharded:
        writer.save_dcp(path, {key: state})
    elif writer.rank == 0:
        writer.save(path, state)


def _load_in_place(folder: Path, state: dict[str, Any], key: str = "model") -> dict[str, Any]:
    nested = {key: state}
    dcp.load(nested, storage_reader=dcp.FileSystemReader(folder))  # type: ignore[attr-defined]
    return nested[key]


def load_model(accelerator: Any, model: LiveModel, folder: Path, path: str, select: Select = dict) -> None:
    """Reads the kind of file that the checkpoint has, whichever this job would write."""
    if is_fsdp1(model):
        plugin = accelerator.state.fsdp_plugin
        accelerate_utils.load_fsdp_model(plugin, accelerator, model.held, str(folder), _position(path))
        return
    if sharded := (folder / path).is_dir():
        state = _load_in_place(folder / path, select(distributed_state.get_model_state_dict(model.held)))
    else:
        state = torch.load(folder / path, map_location="cpu", mmap=True)
    options = distributed_state.StateDictOptions(full_state_dict=not sharded, strict=False)
    distributed_state.set_model_state_dict(model.held, state, options=options)


def load_optimizer(accelerator: Any, optimizer: Any, model: LiveModel, folder: Path, path: str) -> None:
    if is_fsdp1(model):
        plugin = accelerator.state.fsdp_plugin
        accelerate_utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model.held, str(folder), _position(path))
        return
    inner = model.torch_optimizer if optimizer is model.optimizer else optimizer.optimizer
    if sharded := (folder / path).is_dir():
        state = distributed_state.get_optimizer_state_dict(model.held, inner)  # This also creates its slots.
        if versions.names_slots_by_position(read_dcp(LocalPath(folder / path)).tensors):
            loaded = _load_in_place(folder / path, inner.state_dict(), "optimizer")
            inner.load_state_dict(loaded | {"state": inner.state_dict()["state"]})
            return
        state = _load_in_place(folder / path, state, "optimizer")
    else:
        state = torch.load(folder / path, map_location="cpu")
    options = distributed_state.StateDictOptions(full_state_dict=not sharded)
    distributed_state.set_optimizer_state_dict(model.held, inner, state, options=options)
