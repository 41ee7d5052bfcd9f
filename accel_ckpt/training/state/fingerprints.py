"""Fingerprints of frozen weights: a CRC-32 for each tensor, the same however it is cut across ranks."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from accel_ckpt.dtypes import BY_NAME, bytes_of, is_castable
from accel_ckpt.errors import as_damage
from accel_ckpt.export.hf.torch_tensors import LiveTensor
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.store.folder import MODEL_INFO
from accel_ckpt.view import cast

Pieces = Iterable[tuple[str, torch.Tensor | None]]
"""This rank's run of each tensor's elements, if it has one."""
Fingerprint = dict[str, tuple[str, int]]
"""Each tensor's dtype and CRC."""


class Part(NamedTuple):
    dtype: str
    crc: int
    size: int


def file_name(model: str) -> str:
    return f"{MODEL_INFO}/{model}/fingerprint.json"


def measure(pieces: Pieces, like: Fingerprint | None = None) -> dict[str, Part]:
    """A base that was trained on in bfloat16 is the same base in float32, so `like` says what to cast to."""
    return {name: part_of(piece, (like or {}).get(name, ("",))[0]) for name, piece in pieces if piece is not None}


def part_of(piece: torch.Tensor, dtype: str = "") -> Part:
    live = LiveTensor(piece)
    source = cast(live, BY_NAME[dtype]) if dtype in BY_NAME and is_castable(live.dtype) else live
    crc = 0
    for span in source.ranges():
        crc = zlib_ng.crc32(bytes_of(source.read(*span)), crc)
    return Part(source.dtype.name, crc, source.nbytes)


def combine(parts_by_rank: list[dict[str, Part]]) -> Fingerprint:
    whole: Fingerprint = {}
    for parts in parts_by_rank:
        for name, part in parts.items():
            whole[name] = part.dtype, zlib_ng.crc32_combine(whole.get(name, ("", 0))[1], part.crc, part.size)
    return whole


def to_bytes(fingerprint: Fingerprint) -> bytes:
    return json.dumps(fingerprint, separators=(",", ":")).encode()


def read(file: Location) -> Fingerprint:
    with as_damage("a fingerprint", file):
        return {name: (str(dtype), int(crc)) for name, (dtype, crc) in read_json(file).items()}
