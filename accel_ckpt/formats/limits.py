"""Caps on what a file may claim. Each is far above any real checkpoint."""

from accel_ckpt.errors import UnsupportedError, escape

METADATA_BYTES = 1 << 30
JSON_BYTES = 100 << 20
TEXT_BYTES = 16 << 30
NESTING = 64
ENTRIES = 10_000_000
DIMENSIONS = 32
TENSOR_ELEMENTS = 1 << 40
EXPANDED_ELEMENTS = 1 << 28
"""Of a tensor with a stride of zero, through which a few stored bytes could pose as terabytes."""
RANKS = 1 << 17
LAYERS = 10_000


def enforce(file: object, what: str, claimed: int, limit: int) -> None:
    if claimed > limit:
        shown = f"{claimed:,}" if claimed < 1 << 128 else "an astronomical number of"
        raise UnsupportedError(
            f"{escape(file)} claims {shown} {what}, past the limit of {limit:,}. "
            "No real checkpoint comes near that: the file is damaged or made to do harm. Use another copy."
        )


def checked_shape(file: object, sizes: object) -> tuple[int, ...]:
    """Validates a shape that was read from a file. Empty dimensions count as 1, as when numpy allocates."""
    if not isinstance(sizes, tuple | list):
        raise TypeError("a shape is not a list")
    enforce(file, "dimensions in a tensor", len(sizes), DIMENSIONS)
    elements = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            raise ValueError("a shape holds something other than sizes")
        elements *= size or 1
        enforce(file, "elements in a tensor", elements, TENSOR_ELEMENTS)
    return tuple(sizes)


def checked_size(file: object, size: object) -> int:
    """Validates a size, an offset or a stride that was read from a file."""
    return checked_shape(file, [size])[0]
