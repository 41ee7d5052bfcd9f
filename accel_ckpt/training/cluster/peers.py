"""Reading another node's files over torch.distributed, a block at a time."""

import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import BLOCK, LocalPath, Location
from accel_ckpt.store.folder import ListedFolder
from accel_ckpt.training.cluster.nodes import Nodes


@contextmanager
def reading_across(
    nodes: Nodes, reader: int, folder: Path, holders: Mapping[str, tuple[int, int]]
) -> Iterator[Location]:
    """For all leaders at once. The `reader` gets the folder as if it were whole; the others serve it until it is done.

    `holders` gives each file's size and the leader that has it, and matters only to the reader.
    """
    local = LocalPath(folder)
    if not nodes.is_split:
        yield local
        return
    group, lock = nodes.cluster.file_group(), threading.Lock()
    if nodes.cluster.rank != reader:
        _serve(local, reader, group)
        yield local
        return

    def read_into(name: str, offset: int, buffer: memoryview) -> None:
        if (holder := holders[name][0]) == reader:
            (local / name).read_into(offset, buffer)
            return
        for start in range(0, len(buffer), BLOCK):
            part = buffer[start : start + BLOCK]
            with lock:
                _send(pickle.dumps((name, offset + start, len(part))), holder, group)
                if failure := _receive(holder, group):
                    raise pickle.loads(failure)
                dist.recv(torch.frombuffer(part, dtype=torch.uint8), holder, group)

    try:
        yield ListedFolder(local, {name: size for name, (_, size) in holders.items()}, read_into)
    finally:
        for leader in nodes.leaders:
            if leader != reader:
                _send(b"", leader, group)


def _serve(folder: Location, reader: int, group: Any) -> None:
    buffer = memoryview(bytearray(BLOCK))
    while request := _receive(reader, group):
        name, offset, count = pickle.loads(request)
        try:
            (folder / name).read_into(offset, buffer[:count])
        except CheckpointError as error:
            _send(pickle.dumps(error), reader, group)
        else:
            _send(b"", reader, group)
            dist.send(torch.frombuffer(buffer[:count], dtype=torch.uint8), reader, group)


def _send(message: bytes, rank: int, group: Any) -> None:
    dist.send(torch.tensor([len(message)], device="cpu"), rank, group)
    if message:
        dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), rank, group)


def _receive(rank: int, group: Any) -> bytes:
    dist.recv(size := torch.zeros(1, dtype=torch.int64, device="cpu"), rank, group)
    message = bytearray(int(size))
    if message:
        dist.recv(torch.frombuffer(message, dtype=torch.uint8), rank, group)
    return bytes(message)


def with_whole_folder(action: str, nodes: Nodes, folder: Path, work: Callable[[Location], None]) -> None:
    """A collective. Rank 0 does `work` on the folder as it would be if all nodes' files lay together."""
    holders = find_holders(action, nodes, folder) if nodes.is_split else {}

    def take_part() -> None:
        with reading_across(nodes, 0, folder, holders) as whole:
            if nodes.cluster.rank == 0:
                work(whole)

    nodes.each(action, take_part)


def find_holders(action: str, nodes: Nodes, folder: Path) -> dict[str, tuple[int, int]]:
    """Tells the leaders where each file is: on their own node, if it is there."""
    local = LocalPath(folder)
    own = {name: (nodes.cluster.rank, (local / name).size()) for name in local.files()} if nodes.is_leader else {}
    merged = nodes.each(
        action, lambda: own, lambda listings: {n: h for files in listings[::-1] for n, h in files.items()}, False
    )
    return (merged or {}) | own
