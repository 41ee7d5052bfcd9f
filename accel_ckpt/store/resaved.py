"""Weights that the user has saved again over a checkpoint's own, or split into shards.

They count if their values are proved to be the saved ones.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from accel_ckpt.dtypes import bytes_of, is_castable, name_of
from accel_ckpt.errors import DamageError, UnsupportedError, as_damage
from accel_ckpt.formats.names import INDEX_SUFFIX, SHARD_NUMBER, WEIGHTS_NAMES
from accel_ckpt.formats.records import crc_of
from accel_ckpt.formats.safetensors import plan_of
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.store.file_hash import FileHash, is_unchanged
from accel_ckpt.store.folder import COPY_MANIFEST, MODEL_INFO, UNSHARDED
from accel_ckpt.store.manifest import FileRecord, SidecarManifest
from accel_ckpt.store.model_info import DIGESTS, read_fingerprint, read_parameters
from accel_ckpt.view import LazyTensor, cast, is_identical

Tensors = Mapping[str, LazyTensor]
_Values = dict[str, tuple[str, int]]
"""Each tensor's type and CRC."""


class Resaved(NamedTuple):
    file: str
    """The weights file or index at the checkpoint's top."""
    copy: str | None = None
    """The unsharded copy's weights file, if `file` is rounded or renamed and the weights must be read from the copy."""


def find_resaved(folder: Location, files: Mapping[str, FileRecord], changed: str) -> Resaved | None:
    """Looks for a file with the saved values in place of the weights file `changed`, which was changed or deleted."""
    record = files[changed]
    for name in _in_place_of(folder, files, changed):
        try:
            tensors = read_state_dict(folder / name).weights
            if _has_saved_digests(folder, tensors) or _hash_as_one_file(tensors, record.parts) == record.xxh3:
                return Resaved(name)
            if copy := _copy_that_gives(folder, tensors):
                return Resaved(name, copy)
        except (DamageError, UnsupportedError):  # The caller goes on to name the damage.
            continue
    return None


def unsharded_name(name: str) -> str:
    """`model.safetensors` for that file, for any of its shards, and for their index."""
    return re.sub(SHARD_NUMBER, "", name).removesuffix(INDEX_SUFFIX)


def _in_place_of(folder: Location, files: Mapping[str, FileRecord], changed: str) -> list[str]:
    """The files or indexes that a loader may take for the same model."""
    if changed in WEIGHTS_NAMES and not changed.endswith(INDEX_SUFFIX) and (folder / changed).is_file():
        return [changed]
    own_index = unsharded_name(changed) + INDEX_SUFFIX
    names = (name for name in WEIGHTS_NAMES if name.startswith("adapter_") == changed.startswith("adapter_"))
    return [name for name in names if (name == own_index or name not in files) and (folder / name).is_file()]


def _hash_as_one_file(tensors: Tensors, parts: list[int] | None) -> str:
    """The hash that the tensors would have as one safetensors file. That layout is deterministic."""
    plan, order = plan_of(tensors)
    digest = FileHash(parts)
    digest.update(plan.gaps[0])
    for name in order:
        for span in tensors[name].ranges():
            digest.update(bytes_of(tensors[name].read(*span)))
    return digest.xxh3


def _has_saved_digests(folder: Location, tensors: Tensors) -> bool:
    """Whether they are all the weights of one model, under the names that it has in memory."""
    if not (folder / DIGESTS).is_file():
        return False
    found = {name: (name_of(tensor.dtype), crc_of(tensor)) for name, tensor in tensors.items()}
    return any(_is_model(found, *model) for model in _saved_models(folder))


def _is_model(found: _Values, saved: _Values, needed: set[str], ties: dict[str, str]) -> bool:
    def owner(name: str) -> str:
        return ties.get(name, name)

    if any(saved.get(name, saved.get(owner(name))) != value for name, value in found.items()):
        return False
    return set(map(owner, needed)) <= set(map(owner, found))


def _saved_models(folder: Location) -> Iterator[tuple[_Values, set[str], dict[str, str]]]:
    """For each model: the digests of all its tensors, the names that its own file must have, and its ties."""
    values, needed = defaultdict[str, _Values](dict), defaultdict[str, set[str]](set)
    with as_damage("a list of digests", folder / DIGESTS):
        digests = read_json(folder / DIGESTS)
        elsewhere = {tuple(key) for key in digests["in_rest"]}
        for model, role, name, rank, value in digests["values"]:
            if model and role in ("weight", "buffer") and rank is None:
                values[model][name] = value[0], value[2]
                if (model, role, name, rank) not in elsewhere:
                    needed[model].add(name)
        for model, saved in values.items():
            info = folder / MODEL_INFO / model
            ties, _ = read_parameters(info)
            yield saved | read_fingerprint(info), needed[model], ties


def _copy_that_gives(folder: Location, tensors: Tensors) -> str | None:
    """The unsharded copy's weights file, if the tensors equal its own, under the same names and after rounding."""
    files = SidecarManifest.read(folder / COPY_MANIFEST).files if (folder / COPY_MANIFEST).is_file() else {}
    copies = defaultdict(list)
    for name in files:
        if match := re.fullmatch(rf"{UNSHARDED}/([^/]+)/model[^/]*\.safetensors", name):
            copies[match[1]].append(name)
    for model, names in copies.items():
        copy = {key: tensor for name in names for key, tensor in read_state_dict(folder / name).weights.items()}
        ties, _ = read_parameters(folder / MODEL_INFO / model)
        copy |= {alias: copy[owner] for alias, owner in ties.items() if owner in copy}
        is_same = tensors and all(key in copy and _is_cast_of(tensor, copy[key]) for key, tensor in tensors.items())
        if is_same and all(is_unchanged(folder / name, files[name]) for name in names):
            return names[0] if len(names) == 1 else f"{UNSHARDED}/{model}/model.safetensors{INDEX_SUFFIX}"
    return None


def _is_cast_of(tensor: LazyTensor, exact: LazyTensor) -> bool:
    if is_castable(tensor.dtype) and is_castable(exact.dtype):
        exact = cast(exact, tensor.dtype)
    return is_identical(tensor, exact)
