"""Safetensors files. The library of that name cannot stream one out, or read a range without mapping the file."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from accel_ckpt.dtypes import BY_NAME, FLOAT4_PAIRS, name_of
from accel_ckpt.errors import Kind, UnsupportedError, as_damage, damaged, escape, share_text, size_text
from accel_ckpt.formats import limits
from accel_ckpt.formats.file_plan import FilePlan
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.records import Record, Stored, checked_view
from accel_ckpt.location import Location
from accel_ckpt.view import Foreign, LazyTensor, Shape

# In the order in which the library lays tensors out, so that our files equal its own byte for byte.
_DTYPES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "int8",
    "U8": "uint8",
    "F4": "float4_e2m1fn_x2",
    "BOOL": "bool",
}
_CODES = {BY_NAME[name]: (rank, code) for rank, (code, name) in enumerate(_DTYPES.items())}
TYPE_NAMES = frozenset(_DTYPES.values())
VIEWS = "accel_ckpt.views"
"""The key in a file's metadata whose value is a JSON object of `Window`s, by name."""
_SOUND_FILE = "a sound safetensors file"


class Window(NamedTuple):
    """A tensor that is not in the file, because it is a view of the elements of one that is."""

    owner: str
    offset: int
    shape: Shape
    strides: Shape


def is_safetensors(file: Location) -> bool:
    return file.size() > 9 and file.read(8, 2) in (b'{"', b"{}", b"{ ", b"{\n")


def read_safetensors(file: Location) -> dict[str, LazyTensor]:
    size = file.size()
    if not is_safetensors(file):
        refuse_placeholder(file)
        if size <= 9:
            raise damaged(file, f"is cut short: it ends after {size_text(size)}", kind=Kind.CUT_SHORT)
        raise damaged(file, "does not start like a safetensors file: its start was overwritten, or bytes were added")
    header_size = int.from_bytes(file.read(0, 8), "little")
    limits.enforce(file, "bytes of header", header_size, limits.JSON_BYTES)
    start = 8 + header_size
    if start > size:
        raise damaged(file, f"is cut short: it ends after {size_text(size)}, inside its header", kind=Kind.CUT_SHORT)
    tensors: dict[str, LazyTensor] = {}
    with as_damage(_SOUND_FILE, file):
        header = json.loads(file.read(8, header_size))
        header.pop("__metadata__", None)
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape = limits.checked_shape(file, entry["shape"])
            if entry["dtype"] in _DTYPES:
                dtype = BY_NAME[_DTYPES[entry["dtype"]]]
                if dtype == FLOAT4_PAIRS:  # The format counts the halves of a byte, and torch the bytes.
                    shape = (*shape[:-1], shape[-1] // 2)
                count = math.prod(shape) * dtype.itemsize
                tensors[name] = Stored(Record(file, name, start + end, count), dtype, shape)
            else:
                count = max(entry["data_offsets"][1] - end, 0)
                tensors[name] = Foreign(file, entry["dtype"], shape)
            if entry["data_offsets"] != [end, end + count]:
                raise ValueError(f"the offsets of {name} contradict its shape")
            end += count
    if size < start + end:
        raise damaged(file, f"is cut short: {share_text(size, start + end)}", kind=Kind.CUT_SHORT)
    if size > start + end:
        raise damaged(file, f"has {size_text(size - start - end)} added")
    return tensors


def read_metadata(file: Location) -> dict[str, str]:
    """The header's `__metadata__`, of a file that `read_safetensors` has accepted."""
    with as_damage(_SOUND_FILE, file):
        header_size = int.from_bytes(file.read(0, 8), "little")
        return dict(json.loads(file.read(8, header_size)).get("__metadata__") or {})


def read_windows(file: Location) -> dict[str, Window]:
    with as_damage(_SOUND_FILE, file):
        return {name: Window(*entry) for name, entry in json.loads(read_metadata(file).get(VIEWS, "{}")).items()}


def read_with_views(file: Location) -> dict[str, LazyTensor]:
    tensors = read_safetensors(file)
    with as_damage(_SOUND_FILE, file):
        for name, (owner, offset, shape, strides) in read_windows(file).items():
            if owner in tensors:  # Else the user has saved the file again, without it.
                tensors.setdefault(name, checked_view(file, tensors[owner], offset, shape, strides))
    return tensors


def plan_of(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> tuple[FilePlan, list[str]]:
    """The plan of a file with these tensors, and their names in the order of its slots."""
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise UnsupportedError(f"{escape(name)} is {escape(name_of(tensor.dtype))}, which safetensors cannot hold.")
    order = sorted(tensors, key=lambda name: (_CODES[tensors[name].dtype], name))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in order:
        tensor = tensors[name]
        offsets = [end, end + tensor.nbytes]
        end = offsets[1]
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if tensor.dtype == FLOAT4_PAIRS else tensor.shape
        header[name] = {"dtype": _CODES[tensor.dtype][1], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
    text += b" " * (-len(text) % 8)
    return FilePlan.end_to_end([tensors[name].nbytes for name in order], len(text).to_bytes(8, "little") + text), order
