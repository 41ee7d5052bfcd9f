"""FSDP models and optimizers, in Accelerate's files."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate import utils as accelerate_utils
from torch.distributed.checkpoint import state_dict as distributed_state
from torch.distributed.fsdp import FSDPModule

from accel_ckpt import versions
from accel_ckpt.checkpoint.saved import SavedModel, suffix
from accel_ckpt.formats.dcp.folder import read_dcp
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.base import Backend, LiveModel, innermost
from accel_ckpt.training.backends.wrappers import unwrap
from accel_ckpt.training.staging.writer import Writer


class _FsdpBackend(Backend):
    has_fsdp_files = needs_all_ranks = True

    def __init__(self, model: LiveModel) -> None:
        super().__init__(model)
        self.plugin = model.accelerator.state.fsdp_plugin
        self.is_sharded = self.plugin.state_dict_type.name == "SHARDED_STATE_DICT"
        position = model.position
        self.path = f"pytorch_model_fsdp_{position}" if self.is_sharded else f"pytorch_model_fsdp{suffix(position)}.bin"

    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        return True

    def _optimizer_path(self, position: int) -> str:
        return f"optimizer_{position}" if self.is_sharded else f"optimizer{suffix(position)}.bin"


class Fsdp1Backend(_FsdpBackend):
    """Left to Accelerate's own functions, which block."""

    can_skip_frozen = False

    def __init__(self, model: LiveModel) -> None:
        super().__init__(model)
        self._job = self.plugin, model.accelerator

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, accelerator: Any) -> bool:
        return "_fsdp_wrapped_module" in held._modules

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        with writer.guard(self.path):
            folder = str(writer.staging)
            accelerate_utils.save_fsdp_model(*self._job, self.module, folder, self.model.position, **options)
        return self.path

    def save_optimizer(self, writer: Writer, optimizer: Any, position: int, name: str) -> str:
        with writer.guard(path := self._optimizer_path(position)):
            accelerate_utils.save_fsdp_optimizer(*self._job, optimizer, self.module, str(writer.staging), position)
        return path

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        accelerate_utils.load_fsdp_model(*self._job, self.module, str(path.parent), _position(path), **options)

    def load_optimizer(self, optimizer: Any, path: Path, **options: Any) -> None:
        accelerate_utils.load_fsdp_optimizer(*self._job, optimizer, self.module, str(path.parent), _position(path))


class Fsdp2Backend(_FsdpBackend):
    """Reads the kind of file that the checkpoint has, whichever this job would write."""

    def __init__(self, model: LiveModel) -> None:
        super().__init__(model)
        self.exports_from_shards, is_full = self.is_sharded, not self.is_sharded
        self._options = distributed_state.StateDictOptions(full_state_dict=is_full, cpu_offload=is_full)

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, accelerator: Any) -> bool:
        return isinstance(unwrap(held), FSDPModule)

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        """With `adapter_only`, as Accelerate saves a PEFT model: in shards, under the adapter's own names."""
        with writer.guard(self.path):
            state = distributed_state.get_model_state_dict(self.module, options=self._options)
            if without_frozen and self.is_sharded and options.get("adapter_only"):
                from peft import get_peft_model_state_dict

                state = get_peft_model_state_dict(self.model.bare, adapter_name=self.model.bare.active_adapter)
            elif without_frozen:
                state = self.model.without_frozen(state)
            self._write(writer, self.path, "model", state)
        return self.path

    def save_optimizer(self, writer: Writer, optimizer: Any, position: int, name: str) -> str:
        with writer.guard(path := self._optimizer_path(position)):
            state = distributed_state.get_optimizer_state_dict(self.module, innermost(optimizer), options=self._options)
            self._write(writer, path, "optimizer", state)
        return path

    def _write(self, writer: Writer, path: str, key: str, state: Any) -> None:
        if self.is_sharded:
            writer.save_dcp(path, {key: state})
        elif writer.rank == 0:
            writer.save(path, state)

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        if path.is_dir():
            state = distributed_state.get_model_state_dict(self.module)
            state = _load_in_place(path, self.model.without_frozen(state) if lacks_frozen else state, "model")
        else:
            state = torch.load(path, map_location="cpu", mmap=True)
        lenient = distributed_state.StateDictOptions(full_state_dict=not path.is_dir(), strict=False)
        distributed_state.set_model_state_dict(self.module, state, options=lenient)

    def load_optimizer(self, optimizer: Any, path: Path, **options: Any) -> None:
        inner = innermost(optimizer)
        if path.is_dir():
            state = distributed_state.get_optimizer_state_dict(self.module, inner)  # This also creates its slots.
            if versions.names_slots_by_position(read_dcp(LocalPath(path)).tensors):
                loaded = _load_in_place(path, inner.state_dict(), "optimizer")
                inner.load_state_dict(loaded | {"state": inner.state_dict()["state"]})
                return
            state = _load_in_place(path, state, "optimizer")
        else:
            state = torch.load(path, map_location="cpu")
        kind = distributed_state.StateDictOptions(full_state_dict=not path.is_dir())
        distributed_state.set_optimizer_state_dict(self.module, inner, state, options=kind)


def _position(path: Path) -> int:
    return int(match[0]) if (match := re.search(r"\d+", path.name)) else 0


def _load_in_place(folder: Path, state: dict[str, Any], key: str) -> dict[str, Any]:
    nested = {key: state}
    dcp.load(nested, storage_reader=dcp.FileSystemReader(folder))  # type: ignore[attr-defined]
    return nested[key]
