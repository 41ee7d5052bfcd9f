"""A model of which every rank has the whole: one process, or DDP."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from accel_ckpt.checkpoint.saved import SavedModel, suffix
from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.export.hf.save_rules import live_state, takes
from accel_ckpt.export.hf.torch_tensors import dtype_name
from accel_ckpt.formats.names import INDEX_SUFFIX
from accel_ckpt.formats.safetensors import TYPE_NAMES, VIEWS, Window, read_windows
from accel_ckpt.formats.state_dict import indexed_files
from accel_ckpt.location import LocalPath
from accel_ckpt.tiles import strides_of
from accel_ckpt.training.backends.base import Backend, is_of_fsdp
from accel_ckpt.training.backends.quantized import require_same_scales, scales_of
from accel_ckpt.training.passes import reading
from accel_ckpt.training.runtime import Runtime
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state.digests import is_plain
from accel_ckpt.view import clean_names


class ReplicatedBackend(Backend):
    is_replicated = True

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, runtime: Runtime) -> bool:
        return True

    def save(self, writer: Writer, without_frozen: bool = False, **options: Any) -> str:
        """Takes `safe_serialization`, and the `state` and `position` that Accelerate's save hooks have left."""
        state = options["state"] if "state" in options else self.module.state_dict()
        ending = suffix(options.get("position", self.model.position))
        if without_frozen:
            state = self.model.without_frozen(state)
        # The coverage step keeps a module's extra state that is no tensor.
        tensors = {n: value for n, value in state.items() if torch.is_tensor(value) or not n.endswith("_extra_state")}
        if options.get("safe_serialization", True) and all(map(_fits_safetensors, tensors.values())):
            name = f"model{ending}.safetensors"
            if writer.rank == 0:
                self._save_safetensors(writer, name, tensors)
        else:  # Accelerate loads whichever of the two files it finds.
            name = f"pytorch_model{ending}.bin"
            if writer.rank == 0:
                writer.save(name, state, reuse=not self.model.trained)
        return name

    def save_for_trainer(self, writer: Writer, optimizer: Any, without_frozen: bool) -> tuple[str, str]:
        """Trainer has written the weights already."""
        return "", self.save_optimizer(writer, optimizer, 0, "optimizer.pt")

    def _save_safetensors(self, writer: Writer, file: str, tensors: dict[str, torch.Tensor]) -> None:
        """Accelerate refuses a file that has a tensor twice. The header lists the views that are not plain ties."""
        views, clean, ties = _views_in(tensors), clean_names(tensors), self.model.index.ties
        listed = {name: view for name, view in views.items() if ties.get(clean[name]) != clean[view.owner]}
        own = {name: tensor for name, tensor in tensors.items() if name not in views}
        writer.save_tensors(file, own, {VIEWS: json.dumps(listed)} if listed else {}, reuse=not self.model.trained)

    def overlapping_names(self) -> set[str]:
        addresses = {}
        for name, tensor in self.model.tensors.items():
            if is_plain(tensor) and tensor.numel():
                addresses[name] = tensor.untyped_storage().data_ptr()
        counts = Counter(addresses.values())
        return {name for name, address in addresses.items() if counts[address] > 1}

    def can_load_native(self, saved: SavedModel, world: int) -> bool:
        return saved.zero_shards is None and not is_of_fsdp(saved)

    def load_native(self, path: Path, lacks_frozen: bool = False, **options: Any) -> None:
        state = _read(path, options.pop("map_location", "cpu"))
        live = live_state(self.module)
        own_names = {clean: name for name, clean in clean_names(live).items()}
        for name, clean in clean_names(state).items():  # In place, for the `_metadata` that modules may ask for.
            state[own_names.get(clean, name)] = state.pop(name)
        if options.get("strict", True) and not lacks_frozen:
            require_same_scales(scales_of(self.module), state, path)
        # The file has a tied tensor under only one of its names.
        by_tensor = {id(tensor): state[name] for name, tensor in live.items() if name in state}
        state.update({name: by_tensor[id(t)] for name, t in live.items() if torch.is_tensor(t) and id(t) in by_tensor})
        # What the model's `state_dict` renames or leaves out is put in place afterwards.
        lenient = {"strict": False} if takes(self.module.load_state_dict, "strict") else {}
        spared = self.overlapping_names() | (self.model.frozen_names() if lacks_frozen else set())
        if not lenient:
            state.update({n: live[n] for clean, n in own_names.items() if clean in spared and n not in state})
        with reading.through_the_engine():
            result = self.module.load_state_dict(state, **options | lenient)
        needed = {name for clean, name in own_names.items() if clean not in spared and torch.is_tensor(live[name])}
        faults = [f"it lacks {name}" for name in getattr(result, "missing_keys", ()) if name in needed]
        faults += [f"it has {name}" for name in getattr(result, "unexpected_keys", ()) if name not in live]
        if faults and options.get("strict", True):
            raise CheckpointError(
                f"{path} is not of this job's '{self.model.name}': {first_few(faults)}. "
                "Build the model as the job that saved it did, or pass strict=False."
            )


def _fits_safetensors(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and dtype_name(value.dtype) in TYPE_NAMES


def _views_in(tensors: dict[str, torch.Tensor]) -> dict[str, Window]:
    """The tensors that lie in another one's memory, which the file stores only once.

    That owner is the first tensor that covers the whole storage, or else the first with the same offset and strides.
    """
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    wholes: dict[object, str] = {}
    for name, tensor in tensors.items():
        if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            wholes.setdefault(_storage_of(tensor), name)
    first: dict[object, str] = {}
    views = {}
    for name, tensor in tensors.items():
        storage, offset, shape = _storage_of(tensor), int(tensor.storage_offset()), tuple(tensor.shape)
        if storage in wholes:
            view = Window(wholes[storage], offset, shape, tensor.stride())
        else:
            twin = first.setdefault((storage, offset, shape, tensor.stride()), name)
            view = Window(twin, 0, shape, strides_of(shape))
        if view.owner != name:
            views[name] = view
    return views


def _storage_of(tensor: torch.Tensor) -> object:
    """Equal for tensors that read the same bytes as the same values."""
    storage = tensor.untyped_storage()
    return storage.device, storage.data_ptr(), storage.nbytes(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _read(path: Path, device: torch.device | str) -> Any:
    if path.name.endswith(INDEX_SUFFIX):  # The user has split the weights into shards.
        shards = (_read(path.with_name(name), device) for name in indexed_files(LocalPath(path)))
        return {name: tensor for shard in shards for name, tensor in shard.items()}
    if path.suffix != ".safetensors":
        return reading.load(path, device)
    state = safetensors.torch.load_file(path, str(device))
    for name, (owner, offset, shape, strides) in read_windows(LocalPath(path)).items():
        if owner in state:
            state.setdefault(name, state[owner].as_strided(shape, strides, state[owner].storage_offset() + offset))
    return state
