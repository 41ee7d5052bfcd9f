"""FSDP models and optimizers, which Accelerate's own functions write and read."""

import re
from pathlib import Path
from typing import Any

from accelerate import utils as accelerate_utils

from ..operations.saved import suffix
from .models import LiveModel
from .writer import Writer


def _is_sharded(accelerator: Any) -> bool:
    return bool(accelerator.state.fsdp_plugin.state_dict_type.name == "SHARDED_STATE_DICT")


def _position(path: str) -> int:
    return int(match[0]) if (match := re.search(r"\d+", path)) else 0


def save_model(accelerator: Any, model: LiveModel, writer: Writer, **options: Any) -> str:
    position = model.position
    path = f"pytorch_model_fsdp_{position}" if _is_sharded(accelerator) else f"pytorch_model_fsdp{suffix(position)}.bin"
    with writer.guard(path):
        plugin = accelerator.state.fsdp_plugin
        accelerate_utils.save_fsdp_model(plugin, accelerator, model.held, str(writer.staging), position, **options)
    return path


def save_optimizer(accelerator: Any, optimizer: Any, model: LiveModel, index: int, writer: Writer) -> str:
    path = f"optimizer_{index}" if _is_sharded(accelerator) else f"optimizer{suffix(index)}.bin"
    with writer.guard(path):
        plugin = accelerator.state.fsdp_plugin
        accelerate_utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model.held, str(writer.staging), index)
    return path


def folders_for(accelerator: Any, models: list[LiveModel], optimizers: int) -> list[str]:
    """Accelerate makes these just before a collective, where a rank that failed to would leave its peers waiting."""
    if accelerator.distributed_type != "FSDP" or not _is_sharded(accelerator):
        return []
    folders = [f"pytorch_model_fsdp_{model.position}" for model in models if model.is_prepared]
    return folders + [f"optimizer_{index}" for index in range(optimizers)]


def load_model(accelerator: Any, model: LiveModel, folder: Path, path: str) -> None:
    plugin = accelerator.state.fsdp_plugin
    accelerate_utils.load_fsdp_model(plugin, accelerator, model.held, str(folder), _position(path))


def load_optimizer(accelerator: Any, optimizer: Any, model: LiveModel, folder: Path, path: str) -> None:
    plugin = accelerator.state.fsdp_plugin
    accelerate_utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model.held, str(folder), _position(path))
