"""Finding the base of an adapter, and proving that it is the one that the adapter trained on."""

import os
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from accel_ckpt.checkpoint.companions import CONFIG, Companions, companions_in
from accel_ckpt.checkpoint.configs import companions_from_hub, folder_at_hand, from_hub, is_hub_name
from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.dtypes import BY_NAME, DType, is_castable
from accel_ckpt.errors import UnsupportedError, UsageError, escape
from accel_ckpt.formats.records import checking, crc_of
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.model_info import Fingerprint
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.threads import in_threads
from accel_ckpt.view import LazyTensor, Weights, cast

_WEIGHTS_ON_THE_HUB = (
    ["model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"],
)
"""The second list is fetched only if the first matches nothing."""


@dataclass
class Base:
    name: str
    config: dict[str, Any] | None = None
    weights: Weights = field(default_factory=dict)
    companions: Companions = field(default_factory=Companions)
    _crcs: dict[tuple[LazyTensor, tuple[DType, ...]], int] = field(default_factory=dict)

    def differing(self, weights: Weights, fingerprint: Fingerprint) -> list[str]:
        """The names among the base's `weights` whose CRCs are not those of the base that the adapter trained on."""
        differing = set[str]()

        def compare(name: str) -> None:
            dtype, crc = BY_NAME[fingerprint[name][0]], fingerprint[name][1]
            # A job may load the base in 16 bits, and then hold it in more.
            ways: list[tuple[DType, ...]] = [(dtype,)]
            if dtype.itemsize > 2:
                ways += [(BY_NAME["bfloat16"], dtype), (BY_NAME["float16"], dtype)]
            if not any(self._crc(weights[name], dtypes) == crc for dtypes in ways):
                differing.add(name)

        with checking(weights.values()):
            in_threads(compare, weights)
        return [name for name in weights if name in differing]

    def _crc(self, tensor: LazyTensor, dtypes: tuple[DType, ...]) -> int:
        """The CRC of the tensor after a cast to each of the dtypes in turn."""
        key = tensor, dtypes
        if key not in self._crcs:
            if is_castable(tensor.dtype):
                tensor = reduce(cast, dtypes, tensor)
            self._crcs[key] = crc_of(tensor)
        return self._crcs[key]


def open_base(given: Address, revision: str | None, with_weights: bool = True) -> Base:
    """From a model's folder, a URL, or a name on the Hub."""
    name, folder = os.fspath(given), locate(given)
    if folder.is_dir():
        name = str(folder)
    elif folder.is_file() or not is_hub_name(name):
        raise UsageError(f"The base {escape(folder)} is not a folder. Give --base a model's folder or its Hub name.")
    else:
        folder = _fetch(name, revision, with_weights)
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    base = Base(name, config, companions=companions_in(folder, model_bytes=partial(_bytes_in, folder)))
    if not with_weights:
        return base
    file = weights_file_in(folder)
    if not file or file.startswith("adapter_"):
        raise UsageError(f"The base {escape(name)} holds no model's weights. Give --base what save_pretrained wrote.")
    if config and config.get("quantization_config"):
        raise UnsupportedError(
            f"The base {escape(name)} is quantized, and merging would round the adapter away. "
            "Give --base the model that it was made from."
        )
    base.weights = read_state_dict(folder / file).weights
    return base


def _weights_in(folder: Location) -> Weights:
    file = weights_file_in(folder)
    return read_state_dict(folder / file).weights if file else {}


def _bytes_in(folder: Location) -> int:
    return sum(tensor.nbytes for tensor in _weights_in(folder).values())


def weights_at_hand(name: str) -> Weights:
    """The weights in a model's folder, or of a model in the Hub's cache. Nothing is fetched."""
    return _weights_in(LocalPath(folder_at_hand(name) or name))


def _fetch(name: str, revision: str | None, with_weights: bool) -> Location:
    """Downloads a model from the Hub. Its custom code is copied, but never run."""
    folder = companions_from_hub(name, revision)
    if with_weights:
        from_hub(name, revision, _WEIGHTS_ON_THE_HUB[0])
    if with_weights and not weights_file_in(folder):
        from_hub(name, revision, _WEIGHTS_ON_THE_HUB[1])
    return folder
