"""How a model's weights are named and filed for the library that will load them."""

import base64
import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from accel_ckpt.dtypes import BY_NAME, DType, is_castable
from accel_ckpt.errors import UnsupportedError, as_damage, escape, first_few
from accel_ckpt.export.pieces import Piece, size_of, tensor_of, weights_of
from accel_ckpt.export.ranges import ByteRange, ranges_of, whole_files_of
from accel_ckpt.export.state_names import under_state_names
from accel_ckpt.export.write import WeightsFile, checking_the_rest, json_bytes
from accel_ckpt.formats.names import LORA_STEM
from accel_ckpt.location import Location, stays_inside
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store.destination import Destination, copy_file, require_space, write_new
from accel_ckpt.view import LazyTensor, ModelView, Shape, cast

ADAPTER_STEM = "adapter_model"
OUTSIDE_ADAPTER = "trained_outside_adapter.safetensors"
Content = bytes | Location | WeightsFile
"""What goes into a file: bytes, another file's content, or tensors."""
ONE_FILE = 1 << 62
"""A `shard_bytes` that no model reaches."""


def folder_of_adapter(name: str) -> str:
    """PEFT saves the adapter named `default` at the top, and each other one in a sub-folder of its name."""
    return "" if name == "default" else name


@dataclass(frozen=True)
class ParameterIndex:
    """A model's own list of its parameters and persistent buffers."""

    shapes: dict[str, Shape]
    ties: dict[str, str] = field(default_factory=dict)
    """Each tied name, and the first name of the same tensor."""

    @classmethod
    def of(cls, weights: Mapping[str, LazyTensor]) -> "ParameterIndex":
        """The index of these weights, without ties."""
        return cls({name: tensor.shape for name, tensor in weights.items()})

    def family_of(self, name: str) -> list[str]:
        """All names of the same tensor, beginning with its first."""
        owner = self.ties.get(name, name)
        return [owner, *(alias for alias, first in self.ties.items() if first == owner)]

    def find(self, view: ModelView, name: str) -> str | None:
        """The name under which the view holds this weight, which may be one that is tied to it."""
        return next((member for member in (name, *self.family_of(name)) if member in view.weights), None)

    def differences(self, view: ModelView, ignore: Container[str] = (), allow_extra: bool = False) -> list[str]:
        """How a checkpoint's view differs from this model, as phrases for a message."""
        found = {name: self.find(view, name) for name in self.shapes}
        shapes = {name: view.weights[held].shape for name, held in found.items() if held}
        lacking = [name for name, held in found.items() if held is None and name not in ignore]
        extra = [name for name in view.weights if name not in self.shapes and not allow_extra]
        other = [f"{n} is {list(s)}, not {list(self.shapes[n])}" for n, s in shapes.items() if s != self.shapes[n]]
        kinds = (("it lacks {}", lacking), ("it has {}, which the model lacks", extra), ("{}", other))
        return [sentence.format(first_few(names)) for sentence, names in kinds if names]


@dataclass(frozen=True)
class Layout:
    """The files that plans make of their views, by their paths below the output's folder."""

    weights: dict[str, WeightsFile] = field(default_factory=dict)
    others: dict[str, bytes | Location] = field(default_factory=dict)

    @classmethod
    def of(cls, files: Mapping[str, Content]) -> "Layout":
        weights = {name: file for name, file in files.items() if isinstance(file, WeightsFile)}
        return cls(weights, {name: file for name, file in files.items() if not isinstance(file, WeightsFile)})

    @property
    def tensors(self) -> list[LazyTensor]:
        return [tensor for file in self.weights.values() for tensor in file.tensors.values()]

    def add(self, folder: str, other: "Layout") -> None:
        self.weights.update({str(Path(folder, name)): file for name, file in other.weights.items()})
        self.others.update({str(Path(folder, name)): content for name, content in other.others.items()})

    def share(self, rank: int, world: int, cuts_files: bool) -> list[ByteRange]:
        """What one of `world` ranks writes of the weights: an equal run of the bytes, or else whole files."""
        if cuts_files:
            return ranges_of(self.weights, rank, world)
        return whole_files_of(self.weights, rank, world)

    def write_weights(self, target: Destination, advance: ProgressCallback) -> None:
        with checking_the_rest(self.tensors):
            for name, file in self.weights.items():
                file.write(target / name, advance)

    def write_others(self, target: Destination) -> None:
        for name, content in self.others.items():
            if isinstance(content, Location):
                copy_file(content, target / name)
            else:
                write_new(target / name, content)


@dataclass(frozen=True)
class ExportPlan:
    """All that an export needs besides the weights. It is plain data, so any process can carry it out, at any time."""

    index: ParameterIndex
    outputs: dict[str, dict[str, str | Piece]]
    """By sub-folder, then by name: a whole weight or a piece. The folder is '', except for further adapters."""
    stem: str = "model"
    shard_bytes: int = 50 * 10**9  # As `save_pretrained` has it.
    index_metadata: dict[str, Any] = field(default_factory=dict)
    files: Mapping[str, Content] = field(default_factory=dict)
    """Configs, tokenizer files and the like, to be written beside the weights."""
    dtype: str | None = None
    """Without one, each weight gets the type that the model held it in."""
    outside: dict[str, str] = field(default_factory=dict)
    """Weights that train, though no adapter's file has them, by their names in a file of their own."""
    headers: dict[str, dict[str, str]] = field(default_factory=dict)
    """By sub-folder: metadata for the header of its safetensors file."""

    __pydantic_config__: ClassVar = {"val_json_bytes": "base64", "arbitrary_types_allowed": True}

    @classmethod
    def plain(cls, index: ParameterIndex, **options: Any) -> "ExportPlan":
        """Every weight under its own name, tied ones too, so that a strict `load_state_dict` takes them."""
        return cls(index, {"": {name: name for name in index.shapes}}, **options)

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), default=lambda content: base64.urlsafe_b64encode(content).decode()).encode()

    @classmethod
    def from_json(cls, content: bytes, file: object) -> "ExportPlan":
        """Raises DamageError, which names `file`, if the content is no plan."""
        from pydantic import TypeAdapter  # It takes 0.1 s to import, which a stock checkpoint need not pay.

        with as_damage("an export plan", file):
            plan = TypeAdapter(cls).validate_json(content)
            names = [*plan.files, *filter(None, plan.outputs)]
            if not (re.fullmatch(r"\w+", plan.stem) and all(map(stays_inside, names))):
                raise ValueError("it names a file outside its folder")
            for output in plan._all_outputs:
                size_of(output, plan.index.shapes)
        return plan

    @property
    def is_of_an_adapter(self) -> bool:
        return self.stem in (ADAPTER_STEM, LORA_STEM)

    @property
    def sources(self) -> list[str]:
        """The weights that the export reads. A weight that is tied to one of them may stand in for it."""
        return list(dict.fromkeys(name for output in self._all_outputs for name in weights_of(output)))

    @property
    def _all_outputs(self) -> list[str | Piece]:
        return [*(output for named in self.outputs.values() for output in named.values()), *self.outside.values()]

    def with_files(self, files: dict[str, bytes], dtype: DType | None) -> "ExportPlan":
        """The plan that writes these files too, and its weights in `dtype`, which a config.json then names."""
        if dtype is not None and "config.json" in files:
            files = files | {"config.json": config_with_dtype(json.loads(files["config.json"]), dtype)}
        return replace(self, files=files, dtype=None if dtype is None else dtype.name)

    def has_been_applied_to(self, view: ModelView) -> bool:
        """Whether the view has the output's names and shapes already, as what `save_pretrained` wrote does."""
        outputs = self.outputs.get("", {}).items()
        shapes = {name: self.index.shapes[out] if isinstance(out, str) else out.shape for name, out in outputs}
        return bool(shapes) and all(n in view.weights and view.weights[n].shape == s for n, s in shapes.items())

    def apply(self, view: ModelView, origin: object = "The checkpoint") -> dict[str, dict[str, LazyTensor]]:
        """The outputs as lazy tensors. Raises UnsupportedError if a source is missing or has another shape."""
        if self._is_done(view):
            return {"": {name: self._in_dtype(view, name) for name in self.outputs[""]}}
        weights = self._weights(view, self.sources, origin)
        return {at: {n: tensor_of(out, weights) for n, out in named.items()} for at, named in self.outputs.items()}

    def tensors(self, view: ModelView, origin: object = "The checkpoint") -> list[LazyTensor]:
        """All that `write` writes."""
        outputs = [tensor for named in self.apply(view, origin).values() for tensor in named.values()]
        return [*outputs, *self.outside_tensors(view, origin).values(), *Layout.of(self.files).tensors]

    def names_read(self, view: ModelView) -> list[str]:
        """The names of the view's tensors that the export reads. The view must fit the plan."""
        if self._is_done(view):
            return list(self.outputs[""])
        return [held for name in self.sources if (held := self.index.find(view, name))]

    def write(self, view: ModelView, target: Destination, advance: ProgressCallback, origin: object) -> None:
        """Applies the plan, and writes the weights and the files beside them. `origin` names the view in an error."""
        layout = self.lay_out(view, origin)
        require_space(target, sum(tensor.nbytes for tensor in layout.tensors))
        layout.write_weights(target, advance)
        layout.write_others(target)

    def lay_out(self, view: ModelView, origin: object) -> Layout:
        """The files that `write` writes. Every process that has the same view gets the same."""
        view = under_state_names(view)
        layout = Layout()
        for folder, named in self.apply(view, origin).items():
            layout.add(folder, self._filed(named, self.headers.get(folder)))
        outside = self.outside_tensors(view, origin)
        if outside:
            layout.weights[OUTSIDE_ADAPTER] = WeightsFile(outside)
        layout.add("", Layout.of(self.files))
        return layout

    def with_outside(self, trained: Iterable[str], buffers: Iterable[str]) -> "ExportPlan":
        """The plan that also writes the trained parameters that no adapter's file has, and their modules' buffers."""
        ties = self.index.ties
        covered = {ties.get(name, name) for name in self.sources}
        owners = {ties.get(name, name) for name in trained} - covered
        modules = {name.rpartition(".")[0] for name in owners}
        owners |= {name for name in buffers if name.rpartition(".")[0] in modules} - covered
        return replace(self, outside={name: name for name in self.index.shapes if name in owners})

    def only_outside(self) -> "ExportPlan":
        """The plan for a folder that PEFT has saved the adapter in. It writes nothing if nothing else trains."""
        return replace(self, outputs={}, files={})

    def _is_done(self, view: ModelView) -> bool:
        """Whether the view is the plan's output already, and so cannot be its input."""
        is_one_file = len(self.outputs) == 1 and not self.outside
        return is_one_file and self.has_been_applied_to(view) and bool(self._faults(view, self.sources))

    def _faults(self, view: ModelView, names: Iterable[str]) -> list[str]:
        faults = []
        for name in names:
            if (held := self.index.find(view, name)) is None:
                faults.append(f"{name} is missing")
            elif (shape := view.weights[held].shape) != self.index.shapes[name]:
                faults.append(f"{name} is {list(shape)}, not {list(self.index.shapes[name])}")
        return faults

    def _weights(self, view: ModelView, names: Sequence[str], origin: object) -> dict[str, LazyTensor]:
        if faults := self._faults(view, names):
            raise UnsupportedError(f"{escape(origin)} does not hold the whole model: {first_few(faults)}.")
        return {name: self._in_dtype(view, held) for name in names if (held := self.index.find(view, name))}

    def outside_tensors(self, view: ModelView, origin: object) -> dict[str, LazyTensor]:
        weights = self._weights(view, list(self.outside.values()), origin)
        return {name: weights[source] for name, source in self.outside.items()}

    def _filed(self, tensors: dict[str, LazyTensor], header: dict[str, str] | None) -> Layout:
        """As `<stem>.safetensors`, or as shards and an index with the names that the Hub's libraries give them."""
        if sum(tensor.nbytes for tensor in tensors.values()) <= self.shard_bytes:
            return Layout({f"{self.stem}.safetensors": WeightsFile(tensors, header)})
        from huggingface_hub import split_state_dict_into_shards_factory

        split = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern=f"{self.stem}{{suffix}}.safetensors",
            max_shard_size=self.shard_bytes,
        )
        shards = {file: {name: tensors[name] for name in names} for file, names in split.filename_to_tensors.items()}
        index = {"metadata": self.index_metadata | split.metadata, "weight_map": split.tensor_to_filename}
        layout = Layout({file: WeightsFile(named) for file, named in shards.items()})
        if split.is_sharded:
            layout.others[f"{self.stem}.safetensors.index.json"] = json_bytes(index)
        return layout

    def _in_dtype(self, view: ModelView, name: str) -> LazyTensor:
        tensor = view.weights[name]
        return cast(tensor, BY_NAME[self.dtype]) if self.dtype and is_castable(tensor.dtype) else view.as_trained(name)


def config_with_dtype(config: dict[str, Any], dtype: DType) -> bytes:
    """A transformers config, with those nested in it, that names the type in which the weights were written."""

    def relabel(section: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in ("dtype", "torch_dtype") if isinstance(section.get(key), str)]
        nested = {key: relabel(sub) for key, sub in section.items() if isinstance(sub, dict) and "model_type" in sub}
        return section | nested | dict.fromkeys(keys, dtype.name)

    if "model_type" in config and not (config.get("dtype") or config.get("torch_dtype")):
        config = config | {"dtype": dtype.name}
    return json.dumps(relabel(config), indent=2).encode() + b"\n"
