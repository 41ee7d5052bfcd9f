"""torch's element types as numpy knows them, so that reading and casting need no torch."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from accel_ckpt.errors import UsageError, escape

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]


def opaque(name: str) -> DType:
    """A one-byte dtype for a type that numpy lacks. Its elements can be copied and compared, but not computed with."""
    return np.dtype([(name, np.uint8)])


def name_of(dtype: DType) -> str:
    return dtype.names[0] if dtype.names else dtype.name


FLOAT4_PAIRS = opaque("float4_e2m1fn_x2")
_NATIVE = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128"
_EXTENDED = "bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"

BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in _NATIVE.split()}
"""torch and numpy agree on these names."""
BY_NAME |= {name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED.split()}
BY_NAME[name_of(FLOAT4_PAIRS)] = FLOAT4_PAIRS

_SPELLINGS = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float64": ("fp64", "f64", "double"),
}
_CASTABLE = frozenset(BY_NAME[name] for name in _SPELLINGS)


def parse_dtype(spelling: object) -> DType:
    """A type that weights can be cast to, however it is usually spelled."""
    word = str(spelling).strip().lower().removeprefix("torch.")
    for name, others in _SPELLINGS.items():
        if word == name or word in others:
            return BY_NAME[name]
    raise UsageError(f"Unknown dtype '{escape(spelling)}'. Use one of {', '.join(_SPELLINGS)}.")


def is_castable(dtype: DType) -> bool:
    """False for integers, and for 8-bit floats, which are quantized values that go with a scale."""
    return dtype in _CASTABLE


def is_floating(dtype: DType) -> bool:
    return "float" in dtype.name


def cast_into(source: Array, target: Array) -> None:
    """Rounds as torch does: to nearest even, and by way of float32 if neither dtype is float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        if source.dtype != target.dtype and np.float32 not in (source.dtype, target.dtype):
            source = source.astype(np.float32)
        np.copyto(target, source, casting="unsafe")


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
