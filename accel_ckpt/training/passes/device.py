"""All that is asked of an accelerator: pin, copy out, copy in, and wait. Other code sees only host memory."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache

import torch

from accel_ckpt.dtypes import Array
from accel_ckpt.tiles import blocks_in
from accel_ckpt.training.log import WarnOnce

_POLL_SECONDS = 0.001
_warn_once, _one_thread = WarnOnce(), threading.Lock()


@cache  # It is asked for each tensor, and torch is slow to name a device's type.
def is_host(device: torch.device) -> bool:
    """Whether this process can read its memory by address."""
    return device.type == "cpu"


def new_buffer(size: int, devices: Iterable[torch.device]) -> Array:
    """A small host buffer for copies to or from these devices. torch caches pinned memory for the next call."""
    is_pinned = any(device.type == "cuda" for device in devices)
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned).numpy()


def pin(block: Array, device: torch.device) -> None:
    """Pins a large block in place. torch's allocator of pinned memory would round its size up to a power of two."""
    if device.type != "cuda":
        return
    with torch.cuda.device(device):
        status = int(torch.cuda.cudart().cudaHostRegister(block.ctypes.data, block.size, 0))
        if not status:
            weakref.finalize(block, _unpin, block.ctypes.data, device).atexit = False
            return
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch.
            torch.ones(1, device=device)
    _warn_once(f"Host memory cannot be pinned ({status}), so background saves copy more slowly. Check `ulimit -l`.")


def _unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


def copy_out(tensor: torch.Tensor, start: int, buffer: Array) -> None:
    """Fills the buffer with the tensor's bytes from `start` on, in row-major order. They are there after a `fence`."""
    with _calling(tensor.device), torch.inference_mode():
        for box, on_host in _boxes(tensor, start, buffer):
            # torch would resolve these on the host, before the bytes have arrived.
            on_host.copy_(box.resolve_conj().resolve_neg(), non_blocking=tensor.is_cuda)


def copy_in(tensor: torch.Tensor, start: int, buffer: Array) -> None:
    """The reverse of `copy_out`. The buffer is free after a `fence`."""
    with _calling(tensor.device), torch.inference_mode():
        for box, on_host in _boxes(tensor, start, buffer):
            box.copy_(on_host, non_blocking=tensor.is_cuda)


def _calling(device: torch.device) -> AbstractContextManager[object]:
    """Some devices, such as Apple's, allow only one thread at a time."""
    return nullcontext() if device.type in ("cpu", "cuda") else _one_thread


def _boxes(tensor: torch.Tensor, start: int, buffer: Array) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs each box of the tensor with its part of the buffer. Flattening a strided tensor would copy all of it."""
    rest, first = torch.from_numpy(buffer).view(tensor.dtype), start // tensor.element_size()
    for corner, shape in blocks_in(tuple(tensor.shape), first, first + len(rest)):
        count = math.prod(shape)
        box = tensor[tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=True))]
        yield box, rest[:count].view(shape)
        rest = rest[count:]


def fence(devices: Iterable[torch.device]) -> None:
    """Waits for all streams of these devices."""
    for device in devices:
        if device.type == "cuda":  # From a new thread, torch's general call would open a context on GPU 0.
            torch.cuda.synchronize(device)
        elif device.type != "cpu":
            with _one_thread:
                torch.accelerator.synchronize(device)


def beside_training(device: torch.device, copy: Callable[[], None]) -> Callable[[], None]:
    """On the training thread, after a `fence`: starts the `copy_out`s of `copy` on a stream of their own.

    Returns a function that waits for them. On another thread it only watches a flag in host memory, which the stream
    sets last: a CUDA call from there would break the capture of a graph.
    """
    if device.type != "cuda":
        copy()
        return lambda: None
    stream, one, flag = _side_stream(device)
    flag[0], training_thread = 0, threading.current_thread()
    with torch.cuda.stream(stream):
        copy()
        copy_out(one, 0, flag)

    def wait() -> None:
        while not flag[0]:
            if threading.current_thread() is training_thread:
                stream.synchronize()  # It raises if the device has failed.
            else:
                time.sleep(_POLL_SECONDS)

    return wait


@cache
def _side_stream(device: torch.device) -> tuple[torch.cuda.Stream, torch.Tensor, Array]:
    """With a byte on the device, and the flag that it is copied to. Freeing those would be a CUDA call."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        return stream, torch.ones(1, dtype=torch.uint8, device=device), new_buffer(1, [device])
