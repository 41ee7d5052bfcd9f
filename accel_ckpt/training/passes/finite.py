"""NaN and Inf in raw bytes, also of types that numpy lacks."""

from typing import NamedTuple

import numpy as np
import torch

from accel_ckpt.dtypes import Array
from accel_ckpt.store.manifest import Health


class _Bits(NamedTuple):
    """The two integer types of a float's width, and the bits of Inf. Those of any NaN are a larger integer."""

    signed: type[np.integer]
    unsigned: type[np.integer]
    infinity: int


BITS = {
    torch.bfloat16: _Bits(np.int16, np.uint16, 0x7F80),
    torch.float16: _Bits(np.int16, np.uint16, 0x7C00),
    torch.float32: _Bits(np.int32, np.uint32, 0x7F80 << 16),
    torch.float64: _Bits(np.int64, np.uint64, 0x7FF0 << 48),
}
BITS |= {dtype: BITS[dtype.to_real()] for dtype in (torch.complex32, torch.complex64, torch.complex128)}


def health_of(content: Array, dtype: torch.dtype) -> Health:
    """Finds the largest magnitude, by comparing the floats' bits as integers."""
    signed, unsigned, infinity = BITS[dtype]
    as_signed, as_unsigned = content.view(signed), content.view(unsigned)
    sign_bit = 1 << (8 * as_unsigned.itemsize - 1)
    # The largest signed integer is the largest positive float, and the largest unsigned one the most negative.
    largest = max(int(as_signed.max()), int(as_unsigned.max()) - sign_bit)
    if largest < infinity:
        return "finite"
    return "inf" if largest == infinity else "nan"
