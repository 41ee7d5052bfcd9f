"""Writes what torch.load reads, without torch and without holding a tensor in memory."""

import pickle
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from accel_ckpt.dtypes import bytes_of, name_of
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.formats.torch_archive import zips
from accel_ckpt.formats.torch_archive.read import STORAGE_CLASSES
from accel_ckpt.tiles import strides_of
from accel_ckpt.view import LazyTensor

_ALIGNMENT = 64
_ZIP64 = 45
_COMMON = (_ZIP64, 0x808, 0, 0, 0x21)
"""The version needed; flags for a descriptor and UTF-8; stored; midnight; the first day of 1980."""


@dataclass(frozen=True, eq=False)
class Call:
    """Unpickles as `origin(*arguments)`; with `state`, as an instance of `origin` that is given this state."""

    origin: str
    arguments: tuple[Any, ...] = ()
    state: Any = None


def pickled(value: Any, tensors: list[LazyTensor] | None = None) -> bytes:
    """The standard pickler would have to import each class that it names. Tensors are appended to `tensors`."""

    def name(origin: str) -> bytes:
        module, _, attribute = origin.rpartition(".")
        return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()

    def many(items: Iterable[Any]) -> bytes:
        return pickle.MARK + b"".join(map(one, items))

    def one(item: Any) -> bytes:
        if isinstance(item, str):
            return pickle.BINUNICODE + struct.pack("<I", len(text := item.encode(errors="surrogatepass"))) + text
        if item is None or isinstance(item, int | float):
            return pickle.dumps(item, 2)[2:-1]
        if isinstance(item, tuple):
            return many(item) + pickle.TUPLE
        if isinstance(item, list):
            return pickle.EMPTY_LIST + many(item) + pickle.APPENDS
        if isinstance(item, Mapping):
            return pickle.EMPTY_DICT + many(part for pair in item.items() for part in pair) + pickle.SETITEMS
        if isinstance(item, np.dtype):
            return name(f"torch.{name_of(item)}")
        if isinstance(item, Call) and item.state is None:
            return name(item.origin) + one(item.arguments) + pickle.REDUCE
        if isinstance(item, Call):
            return name(item.origin) + one(item.arguments) + pickle.NEWOBJ + one(item.state) + pickle.BUILD
        if isinstance(item, LazyTensor) and tensors is not None and item.dtype.name in STORAGE_CLASSES:
            return tensor(item, tensors)
        raise UnsupportedError(f"A {type(item).__name__} in this checkpoint cannot be written without torch.")

    def tensor(item: LazyTensor, tensors: list[LazyTensor]) -> bytes:
        tensors.append(item)
        kind, key = name(f"torch.{STORAGE_CLASSES[item.dtype.name]}"), str(len(tensors) - 1)
        storage = many(["storage"]) + kind + many([key, "cpu", item.numel])[1:] + pickle.TUPLE + pickle.BINPERSID
        rest = many([0, item.shape, strides_of(item.shape), False, Call("collections.OrderedDict")])[1:]
        return name("torch._utils._rebuild_tensor_v2") + pickle.MARK + storage + rest + pickle.TUPLE + pickle.REDUCE

    return pickle.PROTO + b"\2" + one(value) + pickle.STOP


def write_torch_file(stream: Any, value: Any, advance: Callable[[int], None]) -> None:
    def blocks(tensor: LazyTensor) -> Iterable[memoryview]:
        for span in tensor.ranges():
            yield (block := bytes_of(tensor.read(*span)))
            advance(len(block))

    tensors: list[LazyTensor] = []
    records: list[tuple[str, Iterable[bytes | memoryview]]] = [("data.pkl", [pickled(value, tensors)])]
    records += [(f"data/{key}", blocks(tensor)) for key, tensor in enumerate(tensors)]
    write_archive(stream, [*records, ("byteorder", [b"little"]), ("version", [b"3\n"])])


def write_archive(stream: Any, records: Iterable[tuple[str, Iterable[bytes | memoryview]]]) -> None:
    """Always zip64, with data aligned as torch aligns it. `zipfile` would spend most of the time on its slower CRC."""
    entries = []
    for short_name, blocks in records:
        name, header, crc, size = f"archive/{short_name}".encode(), stream.tell(), 0, 0
        padding = -(header + zips.LOCAL.size + len(name) + 4) % _ALIGNMENT
        extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
        stream.write(zips.LOCAL.pack(zips.LOCAL_MAGIC, *_COMMON, 0, 0, 0, len(name), len(extra)) + name + extra)
        for block in blocks:
            crc, size = zlib_ng.crc32(block, crc), size + stream.write(block)
        stream.write(struct.pack("<4sI2Q", zips.DESCRIPTOR_MAGIC, crc, size, size))
        wide, many = struct.pack("<2H3Q", 1, 24, size, size, header), zips.OVERFLOW
        fields = (_ZIP64, *_COMMON, crc, many, many, len(name), len(wide), 0, 0, 0, 0, many)
        entries.append(zips.ENTRY.pack(zips.ENTRY_MAGIC, *fields) + name + wide)
    start, directory, count = stream.tell(), b"".join(entries), len(entries)
    extent = (count, count, len(directory), start)
    end = zips.END64.pack(zips.END64_MAGIC, zips.END64.size - 12, _ZIP64, _ZIP64, 0, 0, *extent)
    end += zips.LOCATOR.pack(zips.LOCATOR_MAGIC, 0, start + len(directory), 1)
    stream.write(directory + end + zips.END.pack(zips.END_MAGIC, 0, 0, 0xFFFF, 0xFFFF, zips.OVERFLOW, zips.OVERFLOW, 0))
