"""Many ranks as threads, each with its own link to one real TCPStore."""

import os
import threading
from concurrent.futures import Future

import torch.distributed as dist

from accel_ckpt.training.cluster.link import Link
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.store import JobStore

_TWO_REQUESTS = ("get", "multi_get")  # Each waits first.


class CountingStore(JobStore):
    requests = 0

    def connect(self):
        return _Counting(self, super().connect())


class _Counting:
    def __init__(self, owner, connection):
        self._owner, self._connection = owner, connection

    def __getattr__(self, name):
        self._owner.requests += 2 if name in _TWO_REQUESTS else 1
        return getattr(self._connection, name)


def _without_name_server():
    """torch looks up the name of each connection's address, and a name server does not bear thousands of those."""
    os.environ["RES_OPTIONS"] = "attempts:0"


def host_a_store():
    _without_name_server()
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def on_light_ranks(function, port, ranks, world, timeout=60, deadline=100):
    """Calls `function` with each of these ranks' cluster and store, and returns the results."""
    _without_name_server()
    shared = dist.TCPStore("127.0.0.1", port)
    outcomes = {rank: Future() for rank in ranks}

    def run(rank):
        try:
            store = CountingStore(shared)
            outcomes[rank].set_result(function(Cluster(timeout, Link(store, rank), world), store))
        except BaseException as error:
            outcomes[rank].set_exception(error)

    for rank in ranks:
        threading.Thread(target=run, args=(rank,), name=f"accel_ckpt rank {rank}", daemon=True).start()
    return [outcome.result(deadline) for outcome in outcomes.values()]
