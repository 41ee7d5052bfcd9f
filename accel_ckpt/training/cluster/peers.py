"""Reading other nodes' files, a block at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from accel_ckpt.errors import CheckpointError
from accel_ckpt.location import BLOCK, LocalPath, Location
from accel_ckpt.store.folder import ListedFolder
from accel_ckpt.training.cluster.link import link_of_job
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.tcp import Client, Ticket


@contextmanager
def reading_across(action: str, nodes: Nodes, folder: Path) -> Iterator[tuple[Location, dict[str, int]]]:
    """A collective. Gives each leader the folder as if it were whole, and the sizes of the files that lie elsewhere.

    Each node serves its files until it leaves the block, so the block must end in a meeting.
    """
    local, link, timeout = LocalPath(folder), link_of_job(), nodes.cluster.timeout
    own: dict[str, int] = {}

    def serve(name: str, offset: int, count: int) -> bytearray:
        if name not in own or count > BLOCK:
            raise CheckpointError(f"Rank {nodes.cluster.rank} does not offer that part of {name} in {folder}.")
        block = bytearray(count)
        (local / name).read_into(offset, memoryview(block))
        return block

    def offer() -> tuple[Ticket, dict[str, int]]:
        own.update({name: (local / name).size() for name in local.files()})
        server = link.server_for(nodes.leaders, timeout)
        ticket = server.offer(serve, timeout)
        stack.callback(server.withdraw, ticket)
        return ticket, own

    def read_into(name: str, offset: int, buffer: memoryview) -> None:
        if name in own:
            (local / name).read_into(offset, buffer)
            return
        for start in range(0, len(buffer), BLOCK):
            holders[name].read_into(name, offset + start, buffer[start : start + BLOCK])

    with ExitStack() as stack:
        holders: dict[str, Client] = {}
        elsewhere: dict[str, int] = {}
        for ticket, sizes in nodes.each(action, offer, list, tell_all=False) or ():
            client = stack.enter_context(closing(link.client(ticket, timeout)))
            for name in sizes.keys() - own.keys() - elsewhere.keys():
                holders[name], elsewhere[name] = client, sizes[name]
        yield ListedFolder(local, elsewhere | own, read_into), elsewhere


def with_whole_folder(action: str, nodes: Nodes, folder: Path, work: Callable[[Location], None]) -> None:
    """A collective. Rank 0 does `work` on the folder as it would be if all nodes' files lay together."""
    with ExitStack() as stack:
        whole: Location = LocalPath(folder)
        if nodes.is_split:
            whole, _ = stack.enter_context(reading_across(action, nodes, folder))
        nodes.each(action, lambda: work(whole) if nodes.cluster.rank == 0 else None)
