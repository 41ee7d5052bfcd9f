"""Meetings of more ranks than one of them hears from, and votes that training does not wait for."""

import operator
import os
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import PrefixStore

from accel_ckpt import CheckpointError
from accel_ckpt.errors import DamageError, Problem
from accel_ckpt.training.cluster import tree
from accel_ckpt.training.cluster.store import JobStore
from tests.support.light_ranks import host_a_store, on_light_ranks
from tests.support.ranks import run_ranks

WORLD = 14


@given(st.integers(1, 5000), st.data())
def test_each_rank_has_one_place_near_the_root(world, data):
    path = tree.path_to(data.draw(st.integers(0, world - 1)), world)
    assert tree.FAN_OUT ** (len(path) - 2) < world
    for subtree in path:
        children = tree.children_of(subtree)
        assert len(children) <= tree.FAN_OUT
        assert [rank for child in children for rank in child] == list(subtree[1:])


def in_a_deep_tree(function, timeout=20, world=WORLD, fan_out=2):
    tree.FAN_OUT, host = fan_out, host_a_store()
    return on_light_ranks(function, host.port, range(world), world, timeout)


def failure(call, *arguments):
    with pytest.raises(CheckpointError) as caught:
        call(*arguments)
    return caught.value


def every_kind_of_meeting(cluster, _):
    rank = cluster.rank
    assert cluster.world == WORLD
    assert cluster.agree("order", lambda: rank, list) == list(range(WORLD))
    assert cluster.reduce("merge", lambda: f"{rank},", operator.add, str) == "".join(f"{r}," for r in range(WORLD))
    assert cluster.agree("told", decide=len, told=[9]) == (WORLD if rank in (0, 9) else None)
    large = cluster.scatter("large", lambda: bytes([rank]) * 300_000, lambda all_: all_[::-1])
    assert large == bytes([WORLD - 1 - rank]) * 300_000

    def damaged():
        if rank % 4 == 1:
            raise DamageError(Problem(f"file {rank}", "is bad", "Mend it."))

    assert len(failure(cluster.agree, "damage", damaged).problems) == 4
    assert "Rank 12 failed in division" in str(failure(cluster.agree, "division", lambda: 1 / (12 - rank)))
    assert "TypeError" in str(failure(cluster.reduce, "merge", lambda: None if rank == 5 else 1, operator.add, int))
    assert "but rank 6 is in load." in str(failure(cluster.agree, "load" if rank == 6 else "save"))
    nested = failure(cluster.agree, "outer", lambda: (1 / (11 - rank), cluster.agree("inner"), cluster.agree("next")))
    assert "Rank 11 failed in outer" in str(nested)
    assert not cluster.has_heard_of_termination
    cluster.agree("signal", cluster.announce_termination if rank == 13 else dict)
    assert cluster.has_heard_of_termination
    votes = [cluster.count_later("vote", rank < step) for step in range(5)]
    assert cluster.agree("beside the votes", lambda: rank, max) == WORLD - 1
    return [vote.result(20) for vote in votes]


def test_results_and_errors_cross_the_tree():
    assert run_ranks(in_a_deep_tree, 1, every_kind_of_meeting) == [[[0, 1, 2, 3, 4]] * WORLD]


all_are_here = threading.Barrier(WORLD)


def with_absent_ranks(cluster, _):
    messages = []
    for absent in ([3], [8], [4, 13], [0]):  # A leaf, a rank that others report to, two at once, and the root.
        all_are_here.wait(20)
        cluster.agree("before")
        all_are_here.wait(20)
        if cluster.rank not in absent:
            messages.append(str(failure(cluster.agree, "save")).partition(", which")[0])
    return messages


@pytest.mark.wider
def test_all_ranks_name_the_absent_one_wherever_it_is_in_the_tree():
    [messages] = run_ranks(in_a_deep_tree, 1, with_absent_ranks, 2)
    assert messages[1] == messages[12] == [f"save waited 2 s for rank {who}" for who in ("3", "8", "4, 13", "0")]


def two_starts_on_one_store():
    """The first start ends in mid-meeting, with letters in the store. In the second, rank 0 comes last."""
    tree.FAN_OUT, host = 2, host_a_store()

    def cut_off(cluster, _):
        cluster.agree("first")
        if cluster.rank > 8:
            cluster.agree("save", lambda: bytes(300_000))

    def again(cluster, _):
        time.sleep(0.5 * (cluster.rank == 0))
        return cluster.agree("save", lambda: cluster.rank, sum)

    if not (child := os.fork()):
        threading.Timer(2, os._exit, [0]).start()
        on_light_ranks(cut_off, host.port, range(WORLD), WORLD)
    os.waitpid(child, 0)
    return on_light_ranks(again, host.port, range(WORLD), WORLD)


def test_an_earlier_start_leaves_nothing_that_counts():
    assert run_ranks(two_starts_on_one_store, 1) == [[sum(range(WORLD))] * WORLD]


def requests_of_a_meeting(cluster, store):
    counts = []
    for _ in range(5):
        before = store.requests
        cluster.agree("count", lambda: cluster.rank, sum)
        counts.append(store.requests - before)
    return min(counts)


def test_no_ranks_requests_grow_with_the_ranks():
    few, many = (max(run_ranks(in_a_deep_tree, 1, requests_of_a_meeting, 20, n, 3)[0]) for n in (13, 90))
    assert many < few + 15


def keys_after_many_meetings():
    host, counts = host_a_store(), []

    def meet(cluster, _):
        for _ in range(2):
            for _ in range(30):
                cluster.agree("meeting")
            cluster.on_first("count", lambda: counts.append(host.num_keys()))

    on_light_ranks(meet, host.port, range(3), 3)
    other_job = JobStore(PrefixStore("other", host)).connect()
    return counts[1] - counts[0], other_job.check(["training"]), JobStore(host).connect().check(["training"])


def test_meetings_leave_no_keys_and_keep_to_their_own_job():
    [(growth, is_seen_by_another_job, is_seen)] = run_ranks(keys_after_many_meetings, 1)
    assert growth < 10 and is_seen and not is_seen_by_another_job
