"""What transformers' `save_pretrained(distributed_checkpoint=True)` writes: each rank's boxes, and no index."""

import json
import re
from functools import cached_property
from typing import Any

from accel_ckpt.errors import DamageError, Kind, Problem, UnsupportedError, as_damage, damaged, escape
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
"""The files give no tensor's shape, so without the last rank's file the tensors would just be shorter."""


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
        return _flattened(read_dcp(self._optimizer), self._tensors) if DcpReader.detect(self._optimizer) else None

    def files(self) -> list[Location]:
        return [*(self.location / name for name in self._shards), *filter(DcpReader.detect, [self._optimizer])]

    @property
    def _optimizer(self) -> Location:
        """For `save_optimizer_distributed`, whose folder the user names."""
        return self.location if DcpReader.detect(self.location) else self.location / "optimizer"

    @cached_property
    def _shards(self) -> dict[str, int]:
        """Each file's number, which is its rank plus one."""
        return {name: int(match[1]) for name in self.location.names() if (match := _NAME.fullmatch(name))}

    @cached_property
    def _tensors(self) -> dict[str, LazyTensor]:
        chunks, problems = dict[str, list[Tile]](), list[Problem]()
        for file in (self.location / name for name in self._shards):
            try:
                for name, chunk in _chunks_in(file).items():
                    if chunk.numel and any(c.numel and c.corner == chunk.corner for c in chunks.get(name, ())):
                        raise damaged(file, f"repeats another rank's part of {name}", kind=Kind.MIXED_UP)
                    chunks.setdefault(name, []).append(chunk)
            except DamageError as error:
                problems += error.problems
        if problems:
            raise DamageError(*problems)
        tensors = {name: self._whole(name, parts) for name, parts in chunks.items()}
        config = read_json(file) if (file := self.location / "config.json").is_file() else {}
        for pattern, keys in _ROWS_IN_CONFIG.items() if "quantization_config" not in config else ():
            rows = next((config[key] for key in keys if isinstance(config.get(key), int)), 0)
            for name in filter(re.compile(pattern).fullmatch, tensors):
                if tensors[name].shape < (rows,):
                    raise self._lacking(f"{name} has fewer than the {rows} rows that config.json gives")
        return tensors

    def _whole(self, name: str, chunks: list[Tile]) -> LazyTensor:
        held = [chunk for chunk in chunks if chunk.numel] or chunks
        try:
            ends = [[at + size for at, size in zip(chunk.corner, chunk.shape, strict=True)] for chunk in held]
            if len({chunk.dtype for chunk in held}) > 1:
                raise ValueError("they have different types")
            return Tiled(tuple(map(max, zip(*ends, strict=True))), held[0].dtype, held)
        except ValueError as error:
            raise self._lacking(f"the other files' parts do not make up {name}") from error

    def _lacking(self, sign: str) -> DamageError:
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


def _flattened(folder: DcpFolder, weights: dict[str, LazyTensor]) -> OptimizerView | None:
    """Its keys are `state.<name>.<slot>` and `param_groups.<name>.<option>`. Equal options make a group."""
    optimizer, options = OptimizerView([]), dict[str, dict[str, Any]]()
    for key, value in (folder.tensors | {key: item.open().value for key, item in folder.values.items()}).items():
        kind, _, rest = key.removeprefix("optimizer.").partition(".")
        name, _, field = rest.rpartition(".")
        if name in weights and kind == "state":
            add_state(optimizer, name, weights[name].shape, {field: value})
        elif name in weights and kind == "param_groups":
            options.setdefault(name, {})[field] = value
    groups: dict[str, list[str]] = {}
    for name in sorted(options):
        groups.setdefault(repr(sorted(options[name].items())), []).append(name)
    optimizer.groups = [ParameterGroup(names, options[names[0]]) for names in groups.values()]
    return optimizer if optimizer.slots or optimizer.scalars else None
