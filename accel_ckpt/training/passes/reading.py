"""A load's pass over the bytes: from a mapped file into their tensors, by several threads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate import utils as accelerate_utils
from torch.overrides import TorchFunctionMode

from accel_ckpt.cores import own_cores
from accel_ckpt.dtypes import Array
from accel_ckpt.errors import CheckpointError
from accel_ckpt.formats.file_plan import CHUNK, FilePlan, Piece
from accel_ckpt.formats.torch_archive.zips import read_directory
from accel_ckpt.location import LocalPath
from accel_ckpt.store import engine
from accel_ckpt.training.passes import device, sources
from accel_ckpt.training.passes.sources import Source

_LARGE = CHUNK
"""Below this, torch's own copy is faster than starting threads."""
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_PLACED_BY_TORCH = (b"_rebuild_wrapper_subclass", b"_rebuild_device_tensor")
"""These functions of a pickle need a device as `map_location`, and fail on a function."""


def load(file: Path, map_location: Any = None, home: torch.device | None = None, **options: Any) -> Any:
    """As Accelerate's `load`. What was saved from a device goes to `home`, if that is given."""
    is_placed_simply = map_location is None or isinstance(map_location, str | torch.device)
    if options.get("mmap") or not (is_placed_simply and _can_be_mapped(file)):
        return accelerate_utils.load(file, map_location, **options)

    @cache
    def device_for(location: str) -> torch.device:
        return home if home and location != "cpu" else torch.device(map_location or location)

    def restore(mapped: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        return _copy_of_storage(mapped, device_for(location))

    return accelerate_utils.load(file, restore, **options | {"mmap": True})


def _can_be_mapped(file: Path) -> bool:
    """Whether it is a plain zip of torch.save's. torch would map compressed records without unpacking them."""
    try:
        records = read_directory(LocalPath(file))
        pickles = [record.content() for record in records if record.name.endswith("/data.pkl")]
    except CheckpointError:  # torch's own loader then reads the file, or says what is wrong with it.
        return False
    return bool(pickles) and not any(name in content for content in pickles for name in _PLACED_BY_TORCH)


def copy_of(mapped: torch.Tensor) -> torch.Tensor:
    """As `clone`."""
    if not _is_large_and_dense(mapped):
        return mapped.clone()
    copy = torch.empty_like(mapped)
    _copy(sources.of_tensor(copy), sources.of_tensor(mapped))
    return copy


def _copy_of_storage(mapped: torch.UntypedStorage, target: torch.device) -> torch.UntypedStorage:
    copy = torch.UntypedStorage(mapped.nbytes(), device=target)
    if mapped.nbytes() < _LARGE or target.type == "meta":
        copy.copy_(mapped)
    else:
        _copy(sources.of_storage(copy, torch.uint8), sources.of_storage(mapped, torch.uint8))
    return copy


def _copy(target: Source, origin: Source) -> None:
    fill(target, lambda start, out: origin.copy_to(out, out.ctypes.data, 0, start, out.size))


def fill(target: Source, read: Callable[[int, Array], None]) -> None:
    """`read(start, array)` must fill the array with the target's new bytes from `start` on. Several threads call it."""
    engine.scan(FilePlan.end_to_end([target.size]), _Filling(target, read), own_cores())


class _Filling(engine.Contents):
    """The engine in reverse. Host memory is filled directly, and a device's through the buffer."""

    def __init__(self, target: Source, read: Callable[[int, Array], None]) -> None:
        self._target, self._read, self._devices = target, read, sources.devices_of([target])
        self._in_place = target.as_array() if target.address is not None else None
        device.fence(self._devices)  # The engine's threads have other streams than this one.

    def new_buffer(self, size: int) -> Array:
        return device.new_buffer(size if self._in_place is None else 0, self._devices)

    def fill(self, pieces: list[Piece], buffer: Array) -> None:
        [(_, start, size, _)] = pieces
        if self._in_place is not None:
            self._read(start, self._in_place[start : start + size])
            return
        self._read(start, buffer[:size])
        device.copy_in(self._target.holder, start, buffer[:size])
        device.fence(self._devices)


def through_the_engine() -> AbstractContextManager[object]:
    """Around a library's own loader. Its large copies from the host are made by the engine, with the same result."""
    return _CopyThroughEngine()


class _CopyThroughEngine(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: object, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        if function is torch.Tensor.copy_ and len(arguments) == 2 and _can_fill(*arguments):
            target, origin = arguments
            _copy(sources.of_tensor(target), sources.of_tensor(origin))
            torch.autograd.graph.increment_version(target)
            return target
        return function(*arguments, **(options or {}))


def _can_fill(target: Any, origin: Any) -> bool:
    if not (_is_large_and_dense(target) and _is_large_and_dense(origin) and origin.is_cpu):
        return False
    if torch.is_grad_enabled() and (target.requires_grad or origin.requires_grad):
        return False
    is_alike = (target.shape, target.dtype) == (origin.shape, origin.dtype)
    return is_alike and target.untyped_storage() is not origin.untyped_storage()


def _is_large_and_dense(tensor: Any) -> bool:
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.nbytes < _LARGE or tensor.is_meta or tensor.is_quantized:
        return False
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
