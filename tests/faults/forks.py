"""Copies a running job, so that each fault costs a part of one save instead of a whole start.

Each rank forks. The copies connect to each other through a store and gloo groups of their own, and are then a job like
any other, while the ranks that they came from act as their launcher.
"""

import itertools
import os
import random
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from accel_ckpt.training.cluster.link import link_of_job
from accel_ckpt.training.cluster.store import JobStore
from tests.support.ranks import PRINT_STACKS

GRACE = 0.05
"""The survivor gets a moment in which to do harm, as it would before a launcher notices."""
DEADLINE = 30


def gather(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def fork_job(log):
    """A collective. Returns None in the copies; in the ranks, once the copies are gone, whether they ended in time."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = gather(listener.getsockname()[1])[0]
        state = random.getstate()
        if not (pid := os.fork()):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            random.setstate(state)  # Python seeds it anew in a fork.
            return _reconnect(port, listener.detach())
    copies = [os.pidfd_open(each) for each in gather(pid)]
    if ended := wait(copies, DEADLINE):
        wait([copies[dist.get_rank()]], GRACE)
    else:
        os.kill(pid, PRINT_STACKS)
        time.sleep(0.3)
    os.kill(pid, signal.SIGKILL)
    in_time = all(gather(bool(ended)))
    os.waitpid(pid, 0)
    for copy in copies:
        os.close(copy)
    dist.barrier()
    return in_time


_inherited = []
"""Their threads did not survive the fork, so their destructors would wait for ever."""


def _reconnect(port, listener):
    rank, world, groups = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._world.pg_map
    hosting = {"master_listen_fd": listener} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port, world, rank == 0, wait_for_workers=False, use_libuv=False, **hosting)
    _inherited.append(dict(groups))
    for group, (name, _) in list(groups.items()):
        own = dist.PrefixStore(group.group_name, store)
        backend = dist.ProcessGroupGloo(own, group.rank(), group.size())
        # A group keeps the first backend of each type, so the new one takes a type that is still free.
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        groups[group] = name, own
    link_of_job().__init__(JobStore(store), rank)  # Its threads are gone, and it must use the new store.


def in_a_fork(function):
    if not (pid := os.fork()):
        try:
            os._exit(function())
        finally:
            traceback.print_exc()
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die_within(operations, folder, function):
    """Kills this process before its so-manieth change to the folder, or else at the function's end."""
    counter = itertools.count(1)

    def watch(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        is_change = is_change or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and str(arguments[0]).startswith(str(folder)) and next(counter) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    function()
    os.kill(os.getpid(), signal.SIGKILL)
