"""Files that torch.save wrote, read without torch: the pickle becomes plain data, each tensor a lazy one."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from accel_ckpt.dtypes import BY_NAME, DType
from accel_ckpt.errors import USE_TORCH, Kind, UnsupportedError, as_damage, damaged, escape, share_text, size_text
from accel_ckpt.formats import limits
from accel_ckpt.formats.records import Record, Stored, checked_view
from accel_ckpt.formats.torch_archive.pickles import ALLOWED, UnknownObject, short_name, unpickle
from accel_ckpt.formats.torch_archive.sharded import SHARDED_KINDS
from accel_ckpt.formats.torch_archive.zips import read_directory
from accel_ckpt.location import Location
from accel_ckpt.view import Foreign, LazyTensor

_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_QUANTIZED_STORAGES = {"QInt32Storage": "int32"} | dict.fromkeys(
    ("QInt8Storage", "QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"), "uint8"
)


class TorchFile(NamedTuple):
    value: Any
    records: Sequence[Record]
    written_as: str | None = None
    """The name that the file had when torch wrote it, without its extension."""

    def check(self) -> "TorchFile":
        for record in self.records:
            record.check()
        return self


def is_legacy(file: Location) -> bool:
    return _LEGACY_MAGIC in file.read(0, min(file.size(), 32))


def read_torch_file(file: Location) -> TorchFile:
    return _read_legacy(file) if is_legacy(file) else read_archive(file, read_directory(file))


def read_archive(file: Location, records: Sequence[Record]) -> TorchFile:
    by_name = {record.name.partition("/")[2]: record for record in records}
    if "data.pkl" not in by_name:
        raise damaged(file, "is a zip without the data.pkl that torch.save writes")
    if "byteorder" in by_name and by_name["byteorder"].size == len("big"):
        raise UnsupportedError(f"{escape(file)} was written on a big-endian machine. Load and save it once with torch.")

    def refuse(name: str, size: int) -> Record:
        raise damaged(file, f"lacks the {size:,} bytes of {name} that its pickle refers to")

    name = by_name["data.pkl"].name.partition("/")[0]
    return TorchFile(read_records(file, by_name, refuse), records, None if name == "archive" else name)


def read_pickle(records: Sequence[Record]) -> bytes:
    """The data.pkl among an archive's records, or no bytes if it has none."""
    for record in records:
        if record.name.endswith("/data.pkl"):
            return record.content()
    return b""


def read_records(file: Location, records: Mapping[str, Record], lacking: Callable[[str, int], Record]) -> Any:
    """Unpickles an archive. `lacking` gives a stand-in, or raises, for a storage that is absent or of another size."""
    storages: dict[str, Stored] = {}

    def storage(identifier: tuple[Any, ...]) -> Stored:
        _, dtype, key, _, numel = identifier
        name = f"data/{_key(key)}"
        size = _size(file, numel, dtype)
        if key not in storages:
            record = records.get(name)
            if record is None or record.size != size:
                record = lacking(name, size)
            storages[key] = Stored(record, dtype)
        return storages[key]

    limits.enforce(file, "bytes of metadata", records["data.pkl"].size, limits.METADATA_BYTES)
    return unpickle(io.BytesIO(records["data.pkl"].content()), file, _allowed(file), storage)


def _read_legacy(file: Location) -> TorchFile:
    """torch's format before 1.6: three pickles of preamble, the value, the storages' keys, then the storages."""
    storages: dict[str, Stored] = {}

    def storage(identifier: tuple[Any, ...]) -> Stored:
        _, dtype, key, _, numel, _ = identifier
        record = Record(file, f"storage {_key(key)}", -1, _size(file, numel, dtype))
        return storages.setdefault(key, Stored(record, dtype))

    stream = file.stream()
    *_, value, keys = (unpickle(stream, file, _allowed(file), storage) for _ in range(5))
    position = stream.tell()
    with as_damage("a file that torch.save wrote", file):
        if sorted(keys) != sorted(storages):
            raise ValueError("its list of storages is wrong")
        for key in keys:
            record = storages[key].record
            record.place_at(position + 8)  # Its length comes first.
            position = record.offset + record.size
    if position > file.size():
        raise damaged(file, f"is cut short: {share_text(file.size(), position)}", kind=Kind.CUT_SHORT)
    if position < file.size():
        raise damaged(file, f"has {size_text(file.size() - position)} added")
    return TorchFile(value, [stored.record for stored in storages.values()])


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError("a storage's key is not text")
    return key


def _size(file: Location, numel: object, dtype: DType) -> int:
    if not isinstance(dtype, np.dtype):
        raise UnsupportedError(f"{escape(file)} holds a kind of storage that only torch can read. {USE_TORCH}")
    return limits.checked_size(file, numel) * dtype.itemsize


def _allowed(file: Location) -> dict[str, Any]:
    """Our stand-ins for the functions with which torch rebuilds tensors, by the names that a pickle gives them."""

    def tensor(storage: Any, offset: int, shape: Any, strides: Any, *_: Any, dtype: DType | None = None) -> LazyTensor:
        elements = storage if dtype is None else Stored(storage.record, dtype)
        if not isinstance(elements, Stored):
            raise TypeError("a tensor has no storage")
        return checked_view(file, elements, offset, shape, strides)

    def foreign(kind: str, shape: Any) -> LazyTensor:
        return Foreign(file, kind, limits.checked_shape(file, shape))

    def of_dtype(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> LazyTensor:
        if isinstance(rest[2], np.dtype):
            return tensor(storage, offset, shape, strides, dtype=rest[2])
        return foreign(short_name(rest[2]), shape)

    def sparse(layout: Any, parts: tuple[Any, ...]) -> LazyTensor:
        return foreign("sparse", next(part for part in parts if not isinstance(part, LazyTensor)))

    def of_subclass(rebuild: Callable[..., Any], kind: Any, arguments: tuple[Any, ...], state: Any) -> Any:
        """A wrapper subclass, such as DTensor, keeps its data in its state."""
        made = rebuild(*arguments)
        if not isinstance(made, UnknownObject):
            return made
        if short_name(made) == "_rebuild_wrapper_subclass" and short_name(kind) not in SHARDED_KINDS:
            return foreign(short_name(kind), arguments[2])
        made.state = state
        return made

    return ALLOWED | {
        "torch._utils._rebuild_tensor": tensor,
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_tensor_v3": of_dtype,
        "torch._utils._rebuild_sparse_tensor": sparse,
        "torch._utils._rebuild_qtensor": lambda storage, offset, shape, *_: foreign("quantized", shape),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": of_subclass,
        "torch.storage.UntypedStorage": BY_NAME["uint8"],
        **{f"torch.{kind}": BY_NAME[name] for name, kind in STORAGE_CLASSES.items()},
        **{f"torch.{kind}": BY_NAME[name] for kind, name in _QUANTIZED_STORAGES.items()},
    }


def flatten_tensors(value: Any, on_other: Callable[[str, Any], None] | None = None) -> dict[str, LazyTensor]:
    """The tensors in nested dicts and lists, under dotted names. `on_other` is called for every other leaf."""
    found: dict[str, LazyTensor] = {}
    entered: set[int] = set()

    def visit(name: str, item: Any, depth: int) -> None:
        if isinstance(item, UnknownObject) and item.entries:
            item = item.entries
        if isinstance(item, LazyTensor):
            found[name] = item
        elif isinstance(item, Mapping | list | tuple):
            if depth < limits.NESTING and id(item) not in entered:  # Shared containers could multiply without end.
                entered.add(id(item))
                children = item.items() if isinstance(item, Mapping) else enumerate(item)
                for key, inner in children:
                    if isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64):
                        visit(f"{name}.{key}" if name else str(key), inner, depth + 1)
        elif on_other:
            on_other(name, item)

    visit("", value, 0)
    return found
