"""Writes what torch.load reads, without torch and without holding a tensor in memory."""

import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import bytes_of
from ..errors import UnsupportedError
from ..view import LazyTensor
from .torch_file import STORAGE_CLASSES

_ALIGNMENT = 64
_ZIP64_EXTRA = 20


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
            return name(f"torch.{item.name}")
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
        strides = tuple(int(np.prod(item.shape[axis + 1 :], dtype=np.int64)) for axis in range(len(item.shape)))
        rest = many([0, item.shape, strides, False, Call("collections.OrderedDict")])[1:]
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
    """`stream` needs only `write`, `tell` and `flush`. Data is aligned as torch aligns it, for loading with mmap."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, blocks in records:
            entry = zipfile.ZipInfo(f"archive/{name}")
            header = 30 + len(entry.filename.encode()) + 4 + _ZIP64_EXTRA
            padding = -(stream.tell() + header) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            with archive.open(entry, "w", force_zip64=True) as record:
                for block in blocks:
                    record.write(block)
