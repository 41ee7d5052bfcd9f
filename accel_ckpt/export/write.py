"""Streams tensors into safetensors files, in memory that does not depend on their size."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from accel_ckpt.dtypes import bytes_of
from accel_ckpt.formats.safetensors import lay_out
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.disk import DurableFile
from accel_ckpt.view import LazyTensor

T = TypeVar("T")


def in_threads(work: Callable[[T], object], tasks: Iterable[T], threads: int = min(os.cpu_count() or 1, 4)) -> None:
    """Unlike an executor's `map`, draws the tasks one at a time, and so holds no more than it is working on."""
    remaining, lock, errors = iter(tasks), threading.Lock(), list[BaseException]()

    def drain() -> None:
        try:
            while not errors:
                with lock:
                    task = next(remaining, None)
                if task is None:
                    return
                work(task)
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # Some Pythons start no thread once the script has ended. One is enough.
        for _ in range(threads - 1):
            (helper := threading.Thread(target=drain)).start()
            helpers.append(helper)
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def write_safetensors(
    path: Path, tensors: Mapping[str, LazyTensor], advance: ProgressCallback, metadata: Mapping[str, str] | None = None
) -> None:
    header, order = lay_out(tensors, metadata)
    offsets, end = {}, len(header)
    for name in order:
        offsets[name], end = end, end + tensors[name].nbytes

    def copy(task: tuple[str, int, int]) -> None:
        name, start, stop = task
        elements = tensors[name].read(start, stop)
        file.write_at(offsets[name] + start * elements.itemsize, bytes_of(elements))
        advance(elements.nbytes)

    writes_anywhere = abilities_of(path.parent).writes_anywhere
    with DurableFile(path) as file:
        file.write_at(0, header)
        if writes_anywhere:  # In the model's order, not the file's: that is how the shards hold them.
            in_threads(copy, ((name, *span) for name, tensor in tensors.items() for span in tensor.ranges()))
        else:
            in_threads(copy, ((name, *span) for name in order for span in tensors[name].ranges()), threads=1)


def json_bytes(value: object) -> bytes:
    """As transformers formats its files."""
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
