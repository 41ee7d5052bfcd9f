"""Writes what torch.load reads, without torch and without holding a tensor in memory."""

import pickle
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from accel_ckpt.dtypes import bytes_of, name_of
from accel_ckpt.errors import UnsupportedError
from accel_ckpt.formats.file_plan import PlanBuilder
from accel_ckpt.formats.torch_archive import zips
from accel_ckpt.formats.torch_archive.read import STORAGE_CLASSES
from accel_ckpt.tiles import strides_of
from accel_ckpt.view import LazyTensor

_ALIGNMENT = 64
_CRC_IN_ENTRY = 16
_ALWAYS = {"byteorder": b"little", "version": b"3\n"}
_ZIP64 = 45
_COMMON = (_ZIP64, 0x808, 0, 0, 0x21)
"""The fields that all headers share: version, flags (a descriptor follows; UTF-8), no compression, time and date."""


@dataclass(frozen=True, eq=False)
class PickledCall:
    """Unpickles as `origin(*arguments)`; with `state`, as an instance of `origin` that is given this state."""

    origin: str
    arguments: tuple[Any, ...] = ()
    state: Any = None


def pickled(value: Any, tensors: list[LazyTensor] | None = None) -> bytes:
    """Pickles by hand, since the standard pickler imports each class that it names. Tensors are added to `tensors`."""

    def name(origin: str) -> bytes:
        module, _, attribute = origin.rpartition(".")
        return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()

    def many(items: Iterable[Any]) -> bytes:
        return pickle.MARK + b"".join(map(one, items))

    def one(item: Any) -> bytes:
        if isinstance(item, str):
            text = item.encode(errors="surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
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
        if isinstance(item, PickledCall) and item.state is None:
            return name(item.origin) + one(item.arguments) + pickle.REDUCE
        if isinstance(item, PickledCall):
            return name(item.origin) + one(item.arguments) + pickle.NEWOBJ + one(item.state) + pickle.BUILD
        if isinstance(item, LazyTensor) and tensors is not None and item.dtype.name in STORAGE_CLASSES:
            return tensor(item, tensors)
        raise UnsupportedError(f"A {type(item).__name__} in this checkpoint cannot be written without torch.")

    def tensor(item: LazyTensor, tensors: list[LazyTensor]) -> bytes:
        key = str(len(tensors))
        tensors.append(item)
        kind = name(f"torch.{STORAGE_CLASSES[item.dtype.name]}")
        identifier = pickle.MARK + one("storage") + kind + one(key) + one("cpu") + one(item.numel) + pickle.TUPLE
        rest = map(one, [0, item.shape, strides_of(item.shape), False, PickledCall("collections.OrderedDict")])
        arguments = pickle.MARK + identifier + pickle.BINPERSID + b"".join(rest) + pickle.TUPLE
        return name("torch._utils._rebuild_tensor_v2") + arguments + pickle.REDUCE

    return pickle.PROTO + b"\2" + one(value) + pickle.STOP


def write_torch_file(stream: Any, value: Any, advance: Callable[[int], None]) -> None:
    def blocks(tensor: LazyTensor) -> Iterable[memoryview]:
        for span in tensor.ranges():
            block = bytes_of(tensor.read(*span))
            yield block
            advance(len(block))

    tensors: list[LazyTensor] = []
    content = pickled(value, tensors)
    write_archive(stream, [(len(content), [content]), *((tensor.nbytes, blocks(tensor)) for tensor in tensors)])


def write_archive(stream: Any, records: Sequence[tuple[int, Iterable[bytes | memoryview]]]) -> None:
    """`records` gives the size and the blocks of the pickle, and then those of each storage."""
    builder = PlanBuilder()
    add_archive(builder, [size for size, _ in records])
    plan = builder.plan()
    crcs = [0] * len(records)
    for slot, (_, blocks) in enumerate(records):
        stream.write(plan.gap_with(slot, crcs.__getitem__))
        for block in blocks:
            crcs[slot] = zlib_ng.crc32(block, crcs[slot])
            stream.write(block)
    stream.write(plan.gap_with(len(records), crcs.__getitem__))


def add_archive(builder: PlanBuilder, sizes: Sequence[int]) -> None:
    """Adds a zip64 archive with slots for a pickle and its storages. The data is aligned as torch aligns it."""
    origin = builder.size
    names = ["data.pkl", *(f"data/{key}" for key in range(len(sizes) - 1))]
    entries = [_add_record(builder, origin, name, size) for name, size in zip(names, sizes, strict=True)]
    entries += [_add_record(builder, origin, name, len(text), text) for name, text in _ALWAYS.items()]
    start = builder.size - origin
    for entry, slot in entries:
        builder.add_bytes(entry, crc_of=slot, at=_CRC_IN_ENTRY)
    stop = builder.size - origin
    extent = (len(entries), len(entries), stop - start, start)
    builder.add_bytes(zips.END64.pack(zips.END64_MAGIC, zips.END64.size - 12, _ZIP64, _ZIP64, 0, 0, *extent))
    builder.add_bytes(zips.LOCATOR.pack(zips.LOCATOR_MAGIC, 0, stop, 1))
    builder.add_bytes(zips.END.pack(zips.END_MAGIC, 0, 0, 0xFFFF, 0xFFFF, zips.OVERFLOW, zips.OVERFLOW, 0))


def _add_record(
    builder: PlanBuilder, origin: int, short_name: str, size: int, content: bytes | None = None
) -> tuple[bytes, int | None]:
    """Adds a record, with a slot unless `content` is given. Returns its entry for the directory, and that slot."""
    name = f"archive/{short_name}".encode()
    header = builder.size - origin
    padding = -(builder.size + zips.LOCAL.size + len(name) + 4) % _ALIGNMENT
    extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
    builder.add_bytes(zips.LOCAL.pack(zips.LOCAL_MAGIC, *_COMMON, 0, 0, 0, len(name), len(extra)) + name + extra)
    if content is None:
        slot, crc = builder.add_slot(size), 0
    else:
        slot, crc = None, zlib_ng.crc32(content)
        builder.add_bytes(content)
    builder.add_bytes(struct.pack("<4sI2Q", zips.DESCRIPTOR_MAGIC, crc, size, size), crc_of=slot, at=4)
    zip64 = struct.pack("<2H3Q", 1, 24, size, size, header)
    fields = (_ZIP64, *_COMMON, crc, zips.OVERFLOW, zips.OVERFLOW, len(name), len(zip64), 0, 0, 0, 0, zips.OVERFLOW)
    return zips.ENTRY.pack(zips.ENTRY_MAGIC, *fields) + name + zip64, slot
