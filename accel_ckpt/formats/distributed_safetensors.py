"""What transformers' `save_pretrained(distributed_checkpoint=True)` writes: each rank's boxes, and no index."""

import json
import re
from functools import cached_property
from typing import Any

from accel_ckpt.errors import (
    DamageError,
    Kind,
    Problem,
    UnsupportedError,
    as_damage,
    collecting_damage,
    damaged,
    escape,
)
from accel_ckpt.formats import limits
from accel_ckpt.formats.dcp.folder import DcpFolder, read_dcp
from accel_ckpt.formats.dcp.reader import DcpReader
from accel_ckpt.formats.names import INDEX_SUFFIX
from accel_ckpt.formats.optimizers import add_state
from accel_ckpt.formats.reader import Reader
from accel_ckpt.formats.safetensors import read_metadata, read_safetensors
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.tiles import Tile, Tiled
from accel_ckpt.view import Groups, LazyTensor, ModelView, OptimizerView, ParameterGroup

_NAME = re.compile(r"shard-(\d{5})-model-\d{5}-of-\d{5}\.safetensors")
_OFFSETS = "DCP_SHARDING_INFO"
_ROWS_IN_CONFIG = {
    "lm_head.weight": ("vocab_size",),
    "model.embed_tokens.weight": ("vocab_size",),
    r"model\.layers\.\d+\.self_attn\.o_proj\.weight": ("hidden_size",),
    r"model\.layers\.\d+\.mlp\.experts\.down_proj": ("num_local_experts", "num_experts", "n_routed_experts"),
}
"""The config's keys for some tensors' numbers of rows.

The files do not record whole shapes, so if the last rank's file were missing, the tensors would just seem shorter.
"""


class DistributedSafetensorsReader(Reader):
    PARTS = _NAME

    @classmethod
    def detect(cls, location: Location) -> bool:
        """A folder that was consolidated in place is an ordinary model."""
        whole = ("model.safetensors", f"model.safetensors{INDEX_SUFFIX}")
        return super().detect(location) and not any((location / name).is_file() for name in whole)

    def view(self, groups: Groups | None = None) -> ModelView:
        return ModelView("distributed safetensors", dict(self._tensors), ranks=max(self._shards.values()))

    def optimizer(self) -> OptimizerView | None:
        return (
            _read_flat_optimizer(read_dcp(self._optimizer), self._tensors)
            if DcpReader.detect(self._optimizer)
            else None
        )

    def files(self) -> list[Location]:
        files = [self.location / name for name in self._shards]
        if DcpReader.detect(self._optimizer):
            files.append(self._optimizer)
        return files

    @property
    def _optimizer(self) -> Location:
        """Where to look for what `save_optimizer_distributed` wrote. The user chooses that folder."""
        return self.location if DcpReader.detect(self.location) else self.location / "optimizer"

    @cached_property
    def _shards(self) -> dict[str, int]:
        """Each file's number, which is its rank plus one."""
        return {name: int(match[1]) for name in self.location.names() if (match := _NAME.fullmatch(name))}

    @cached_property
    def _tensors(self) -> dict[str, LazyTensor]:
        chunks: dict[str, list[Tile]] = {}
        problems: list[Problem] = []
        for shard in self._shards:
            file = self.location / shard
            with collecting_damage(problems):
                for name, chunk in _chunks_in(file).items():
                    others = chunks.setdefault(name, [])
                    if chunk.numel and any(other.numel and other.corner == chunk.corner for other in others):
                        raise damaged(file, f"repeats another rank's part of {name}", kind=Kind.MIXED_UP)
                    others.append(chunk)
        if problems:
            raise DamageError(*problems)
        tensors = {name: self._whole(name, parts) for name, parts in chunks.items()}
        self._require_all_rows(tensors)
        return tensors

    def _require_all_rows(self, tensors: dict[str, LazyTensor]) -> None:
        file = self.location / "config.json"
        config = read_json(file) if file.is_file() else {}
        if "quantization_config" in config:
            return
        for pattern, keys in _ROWS_IN_CONFIG.items():
            rows = next((config[key] for key in keys if isinstance(config.get(key), int)), 0)
            for name in filter(re.compile(pattern).fullmatch, tensors):
                if tensors[name].shape < (rows,):
                    raise self._missing_shard(f"{name} has fewer than the {rows} rows that config.json gives")

    def _whole(self, name: str, chunks: list[Tile]) -> LazyTensor:
        held = [chunk for chunk in chunks if chunk.numel] or chunks
        try:
            ends = [[at + size for at, size in zip(chunk.corner, chunk.shape, strict=True)] for chunk in held]
            if len({chunk.dtype for chunk in held}) > 1:
                raise ValueError("they have different types")
            return Tiled(tuple(map(max, zip(*ends, strict=True))), held[0].dtype, held)
        except ValueError as error:
            raise self._missing_shard(f"the other files' parts do not make up {name}") from error

    def _missing_shard(self, sign: str) -> DamageError:
        numbers = set(self._shards.values())
        absent = min(set(range(1, max(numbers) + 2)) - numbers)
        file = self.location / f"shard-{absent:05d}-model-00001-of-00001.safetensors"
        advice = "Each rank writes one such file. Copy all of them again from one checkpoint."
        return damaged(file, f"is missing, or files of two saves are mixed: {sign}", advice, Kind.MISSING)


def _chunks_in(file: Location) -> dict[str, Tile]:
    tensors, metadata = read_safetensors(file), read_metadata(file)
    if _OFFSETS not in metadata:
        raise UnsupportedError(f"{escape(file)} does not say where its shards belong. Name one file to read it alone.")
    with as_damage("one rank's part of a distributed save", file):
        places = json.loads(metadata[_OFFSETS])
        return {n: Tile(limits.checked_shape(file, places[n]["saved_offsets"]), t) for n, t in tensors.items()}


def _read_flat_optimizer(folder: DcpFolder, weights: dict[str, LazyTensor]) -> OptimizerView | None:
    """Its keys are `state.<name>.<slot>` and `param_groups.<name>.<option>`. Equal options make a group."""
    optimizer = OptimizerView([])
    options: dict[str, dict[str, Any]] = {}
    values = {key: item.open().value for key, item in folder.values.items()}
    for key, value in (folder.tensors | values).items():
        kind, _, rest = key.removeprefix("optimizer.").partition(".")
        name, _, field = rest.rpartition(".")
        if name in weights and kind == "state":
            add_state(optimizer, name, weights[name].shape, {field: value})
        elif name in weights and kind == "param_groups":
            options.setdefault(name, {})[field] = value
    groups: dict[str, list[str]] = {}
    for name in sorted(options):
        groups.setdefault(repr(_with_values(sorted(options[name].items()))), []).append(name)
    optimizer.groups = [ParameterGroup(names, options[names[0]]) for names in groups.values()]
    return optimizer if optimizer.slots or optimizer.scalars else None


def _with_values(option: Any) -> Any:
    """Reads the tensors in an option, such as a learning rate. A lazy tensor's `repr` has only its type and shape."""
    if isinstance(option, LazyTensor):
        return option.read().tolist()
    if isinstance(option, list | tuple):
        return [_with_values(each) for each in option]
    return option
