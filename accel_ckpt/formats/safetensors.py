"""Safetensors files. The library of that name cannot stream one out, or read a range without mapping the file."""

import json
import math
from collections.abc import Mapping

from accel_ckpt.dtypes import BY_NAME
from accel_ckpt.errors import Kind, UnsupportedError, as_damage, damaged, escape, share_text, size_text
from accel_ckpt.formats import limits
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.records import Record, Stored
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor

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
    "BOOL": "bool",
}
_CODES = {BY_NAME[name]: (rank, code) for rank, (code, name) in enumerate(_DTYPES.items())}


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
    if (start := 8 + header_size) > size:
        raise damaged(file, f"is cut short: it ends after {size_text(size)}, inside its header", kind=Kind.CUT_SHORT)
    tensors: dict[str, LazyTensor] = {}
    with as_damage("a sound safetensors file", file):
        header = json.loads(file.read(8, header_size))
        header.pop("__metadata__", None)
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise UnsupportedError(f"{escape(file)} holds {escape(name)} in a type that we cannot read.")
            dtype, shape = BY_NAME[_DTYPES[entry["dtype"]]], limits.checked_shape(file, entry["shape"])
            count = math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [end, end + count]:
                raise ValueError(f"the offsets of {name} contradict its shape")
            tensors[name] = Stored(Record(file, name, start + end, count), dtype, shape)
            end += count
    if size < start + end:
        raise damaged(file, f"is cut short: {share_text(size, start + end)}", kind=Kind.CUT_SHORT)
    if size > start + end:
        raise damaged(file, f"has {size_text(size - start - end)} added")
    return tensors


def read_metadata(file: Location) -> dict[str, str]:
    """The free text in the header of a file that `read_safetensors` has taken."""
    with as_damage("a sound safetensors file", file):
        return dict(json.loads(file.read(8, int.from_bytes(file.read(0, 8), "little"))).get("__metadata__") or {})


def lay_out(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> tuple[bytes, list[str]]:
    """A file's header, and the order in which the tensors' bytes must follow it."""
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise UnsupportedError(f"{escape(name)} is {tensor.dtype}, which safetensors cannot hold.")
    order = sorted(tensors, key=lambda name: (_CODES[tensors[name].dtype], name))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in order:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype][1], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order
