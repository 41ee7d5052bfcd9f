"""Digests of any state that can be pickled: the same for equal values, on whatever device."""

import copyreg
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from zlib_ng import zlib_ng

from accel_ckpt.training.state.digests import Digest, Span, is_plain, measure
from accel_ckpt.training.state.sums import Sum

OBJECT, OBJECT_BY_TEXT = "value", "object"
"""What stands for the dtype in the digest of an object. Checkpoints of release 0.2 have the second."""
_CYCLE = "cycle"
_SHORT = 64


def of_value(state: object, like: object = None) -> Digest:
    """It can be compared with the recorded digest `like`."""
    if isinstance(state, torch.Tensor) and is_plain(state):
        return Sum.of(measure(Span.whole(state))).digests().pop()
    if isinstance(like, Digest) and like.dtype == OBJECT_BY_TEXT:
        return Digest(OBJECT_BY_TEXT, 0, _crc(repr(_described(state, (), {}))))
    return Digest(OBJECT, 0, _crc(_text_of_graph(state)))


def _crc(text: str) -> int:
    return zlib_ng.crc32(text.encode(errors="backslashreplace"))


class _Visit(NamedTuple):
    value: object
    parts: Iterator[object]
    texts: list[str]
    """Of the parts so far."""


def _text_of_graph(state: object) -> str:
    """Each object is visited once, without recursion, and stands for a hash of its parts.

    Where a cycle is entered depends on the order of a set, which a load changes. So all objects that lead to a cycle
    stand for one word, and their hashes are listed apart.
    """
    known: dict[int, str] = {}
    kept: list[object] = []  # So that no other object gets the same identity.
    in_cycles: set[str] = set()
    top = _Visit(None, iter([state]), [])
    path = [top]
    while path:
        value, parts, texts = path[-1]
        for part in parts:
            text = known.get(id(part)) or _text_of_scalar(part)
            if text is None:
                known[id(part)] = _CYCLE
                kept.append(part)
                path.append(_Visit(part, iter(_parts_of(part)), []))
                break
            texts.append(text)
        else:
            if path.pop() is top:
                break
            text = _hash_of_parts(value, texts)
            if _CYCLE in texts:
                in_cycles.add(text)
            else:
                known[id(value)] = text
            path[-1].texts.append(known[id(value)])
    return " ".join([*top.texts, *sorted(in_cycles)])


def _text_of_scalar(value: object) -> str | None:
    if isinstance(value, int):
        return hex(value)  # Python refuses to write a long one in decimal.
    if isinstance(value, float):
        return value.hex()
    if value is None or isinstance(value, torch.dtype) or (isinstance(value, str) and len(value) <= _SHORT):
        return ascii(value)
    if isinstance(value, torch.device):
        return "device"
    if isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType):
        return ascii(getattr(value, "__qualname__", None))
    return None


def _parts_of(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return chain.from_iterable(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, str):
        return [_crc(value)]
    if isinstance(value, bytes | bytearray):
        return [zlib_ng.crc32(value)]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _facts_of_array(value)
    if isinstance(value, torch.storage.TypedStorage):
        return [value._untyped_storage]
    if isinstance(value, torch.UntypedStorage):
        return [torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)]
    if isinstance(value, torch.Tensor):
        if hasattr(value, "to_local"):
            return [value.to_local()]
        if is_plain(value):
            return measure(Span.whole(value))
        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            return [value.dtype]
    return [_recipe_of(value)]


def _hash_of_parts(value: object, texts: list[str]) -> str:
    if isinstance(value, dict):
        texts = sorted(map(":".join, zip(texts[::2], texts[1::2], strict=True)))
    elif isinstance(value, set | frozenset):
        texts = sorted(texts)
    return xxhash.xxh3_64_hexdigest(",".join(texts).encode())


def _facts_of_array(array: np.ndarray[Any, Any]) -> tuple[object, ...]:
    return str(array.dtype), array.shape, zlib_ng.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _recipe_of(value: object) -> object:
    """What pickle would save of it."""
    reducer = copyreg.dispatch_table.get(type(value))
    recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    return recipe if isinstance(recipe, str) else [recipe[1:3], [list(rest or ()) for rest in recipe[3:5]]]


def _described(value: object, within: tuple[int, ...], entered: dict[int, object]) -> object:
    """As data whose `repr` gives an `OBJECT_BY_TEXT` digest. Its length doubles with each level of dicts.

    A container may lie `within` itself, and any other object is `entered` once.
    """
    if value is None or isinstance(value, int | float | complex | str | torch.dtype):
        return value
    if isinstance(value, torch.Tensor):
        local = value.to_local() if hasattr(value, "to_local") else value
        return measure(Span.whole(local)) if is_plain(local) else str(local.dtype)
    if isinstance(value, bytes | bytearray):
        return zlib_ng.crc32(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _facts_of_array(value)
    if isinstance(value, torch.device) or id(value) in within or id(value) in entered:
        return None
    describe = partial(_described, within=(*within, id(value)), entered=entered)
    if isinstance(value, dict):
        return sorted(repr((describe(key), describe(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item)) for item in value)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    entered[id(value)] = value
    return describe(_recipe_of(value))
