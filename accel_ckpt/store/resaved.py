"""Telling damage from the files that the user's `save_pretrained` or `save_model` wrote over a checkpoint's own."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from accel_ckpt.dtypes import BY_NAME, Array, DType, bytes_of, cast_into, is_castable
from accel_ckpt.errors import DamageError, UnsupportedError, as_damage
from accel_ckpt.formats.file_checks import check_structure
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.records import crc_of
from accel_ckpt.formats.safetensors import read_metadata, read_safetensors
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.store.file_hash import hash_of
from accel_ckpt.store.folder import COPY_MANIFEST, UNSHARDED
from accel_ckpt.store.manifest import FileRecord, SidecarManifest
from accel_ckpt.view import LazyTensor

DIGESTS = "run_state/digests.json"
WEIGHTS_FILES = ("model.safetensors", "adapter_model.safetensors")
_SETTINGS = re.compile(
    r"(\w*config|tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|chat_template\.jinja|training_args\.bin"
)
_ROLES = ("weight", "rounded master weight", "master weight", "buffer")
_SAMPLE, _SEARCHED_BYTES = 1024, 1 << 15
Tensors = Mapping[str, LazyTensor]
_Digests = dict[str, set[tuple[str, int]]]
"""Of one model: the types and CRCs that each of its tensors was saved with."""


class Resaved(NamedTuple):
    """How to get the saved weights, where their file was written again."""

    rounded: list[str]
    """The tensors whose saved bits are gone."""
    copy: str | None = None
    """The folder of the unsharded copy, if the weights are to be read from there."""


def samples_of(file: Location) -> dict[str, str] | None:
    """For a weights file: hashes that outlast a cast to 16 bits, other names for the tensors, and another order."""
    try:
        return _samples(read_safetensors(file)) if file.name in WEIGHTS_FILES else None
    except (DamageError, UnsupportedError):  # A save hook's file, of which only the bytes can be compared.
        return None


def _samples(tensors: Tensors) -> dict[str, str]:
    found: dict[str, set[bytes]] = {"bfloat16": set(), "float16": set()}
    for tensor in tensors.values():
        values = tensor.read(start := max(tensor.numel - _SAMPLE, 0) // 2, min(start + _SAMPLE, tensor.numel))
        for dtype, hashes in found.items():
            hashes.add(xxhash.xxh3_64_digest(bytes_of(_cast(values, BY_NAME[dtype])), seed=tensor.numel))
    return {dtype: xxhash.xxh3_64_hexdigest(b"".join(sorted(hashes))) for dtype, hashes in found.items()}


def _cast(values: Array, dtype: DType) -> Array:
    if values.dtype == dtype or not (is_castable(values.dtype) and is_castable(dtype)):
        return values
    cast_into(values, target := np.empty(values.shape, dtype))
    return target


def resaved_weights(folder: Location, name: str, record: FileRecord, thorough: bool = True) -> Resaved | None:
    """For a file that is not the recorded one: None unless it holds the saved weights all the same."""
    file = folder / name
    if name not in WEIGHTS_FILES or not record.samples or not (folder / DIGESTS).is_file():
        return None
    try:
        tensors, metadata = read_safetensors(file), read_metadata(file)
        if metadata and metadata.get("format") != "pt":
            return None
        is_resized, samples = file.size() != record.size, _samples(tensors).items()
        is_alike = bool(samples & record.samples.items())
        if not thorough and is_alike and is_resized:
            return Resaved([])
        models = _read_digests(folder / DIGESTS)
        # A flipped bit leaves the size as it is, so at that size each tensor must have its own name and type.
        rounded = _rounded(tensors, models, strictly=not is_resized) if is_alike else None
        if rounded == []:
            return Resaved([])
        copy = _from_copy(folder, tensors, models) if is_resized else None
    except (DamageError, UnsupportedError):  # The caller goes on to name the damage.
        return None
    return copy or (None if rounded is None else Resaved(rounded))


def _read_digests(file: Location) -> list[_Digests]:
    models: defaultdict[str, _Digests] = defaultdict(dict)
    with as_damage("a list of digests", file):
        for model, role, name, _, value in read_json(file)["values"]:
            if model and role in _ROLES:
                models[model].setdefault(name, set()).add((value[0], value[2]))
    return list(models.values())


def _rounded(tensors: Tensors, models: list[_Digests], strictly: bool = False, sound: bool = False) -> list[str] | None:
    """The tensors that were saved in another type, or None if any is of another save. `sound` ones may be renamed."""
    found = {name: (tensor.dtype.name, crc_of(tensor)) for name, tensor in tensors.items()}

    def against(digests: _Digests) -> list[str] | None:
        saved, rounded = set().union(*digests.values()), []
        for name, (dtype, crc) in found.items():
            own = digests.get(name, set())
            if (dtype, crc) in own:
                continue
            if strictly or dtype in dict(own):
                return None
            if (dtype, crc) not in saved and (own or not sound):
                if dtype not in ("bfloat16", "float16"):
                    return None
                rounded.append(name)
        return rounded

    most = max((len(digests.keys() & found.keys()) for digests in models), default=0)
    verdicts = (against(digests) for digests in models if len(digests.keys() & found.keys()) == most)
    return min((verdict for verdict in verdicts if verdict is not None), key=len, default=None)


def _from_copy(folder: Location, tensors: Tensors, models: list[_Digests]) -> Resaved | None:
    """The unsharded copy has the names of `save_pretrained`, so it also vouches for weights that were renamed."""
    files = SidecarManifest.read(folder / COPY_MANIFEST).files if (folder / COPY_MANIFEST).is_file() else {}
    copies = defaultdict(list)
    for name in files:
        if match := re.fullmatch(rf"({UNSHARDED}/[^/]+)/model[^/]*\.safetensors", name):
            copies[match[1]].append(name)
    for place, names in copies.items():
        if any(not (folder / n).is_file() or hash_of(folder / n, files[n].parts) != files[n].xxh3 for n in names):
            continue
        copy = {key: tensor for name in names for key, tensor in read_safetensors(folder / name).items()}
        shared = copy.keys() & tensors.keys()
        is_alike = shared and _samples(copy).items() & _samples(tensors).items()
        is_same = is_alike and all(_is_cast_of(tensors[key], copy[key]) for key in shared)
        if is_same and (rounded := _rounded(copy, models, sound=True)) is not None:
            return Resaved(rounded, place)
    return None


def _is_cast_of(tensor: LazyTensor, exact: LazyTensor) -> bool:
    return tensor.shape == exact.shape and all(
        bytes_of(tensor.read(*span)) == bytes_of(_cast(exact.read(*span), tensor.dtype)) for span in tensor.ranges()
    )


def is_resaved_setting(folder: Location, name: str, record: FileRecord) -> bool:
    """For a config or a tokenizer's file that is not the recorded one. No state is loaded from those."""
    file = folder / name
    if not _SETTINGS.fullmatch(name):
        return False
    try:
        refuse_placeholder(file)
        if check_structure(file):
            return True
    except (DamageError, UnsupportedError):  # The caller goes on to name the damage.
        return False
    return file.size() != record.size or (record.size <= _SEARCHED_BYTES and not _is_one_bit_off(file, record))


def _is_one_bit_off(file: Location, record: FileRecord) -> bool:
    content = bytearray(file.read(0, record.size))
    for index, byte in enumerate(bytes(content)):
        for bit in range(8):
            content[index] = byte ^ 1 << bit
            if xxhash.xxh3_128_hexdigest(content) == record.xxh3:
                return True
        content[index] = byte
    return False
