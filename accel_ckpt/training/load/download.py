"""Bringing a checkpoint from a URL or the mirror onto each node's disk, because DeepSpeed loads only from there."""

from collections.abc import Callable
from pathlib import Path

from accel_ckpt.location import Location
from accel_ckpt.progress import progress
from accel_ckpt.store.remote import transfer
from accel_ckpt.training.cluster.nodes import Nodes


def download(source: Callable[[], Location], folder: Path, nodes: Nodes) -> None:
    """A collective."""

    def fetch() -> None:
        transfer.fetch(source(), folder, lambda total: progress("Downloading", total))

    nodes.each("load_state", fetch)
