"""What goes from rank to rank, and who may read it."""

import os
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from accel_ckpt import CheckpointError
from accel_ckpt.cores import local_ranks
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.cluster.peers import reading_across
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.cluster.tcp import Client, Server
from tests.support import jobs
from tests.support.ranks import run_ranks


def read(ticket, store_host=None):
    Client(ticket, store_host, 5).read_into("name", 1, memoryview(buffer := bytearray(3)))
    return buffer


def test_an_offer_needs_its_secret_and_ends_when_withdrawn():
    server = Server(1, True, None)
    ticket = server.offer(lambda name, offset, count: name.encode()[offset : offset + count], 5)
    assert read(ticket) == b"ame"
    assert read(replace(ticket, hosts=(None,)), "localhost") == b"ame"
    with pytest.raises(CheckpointError, match=r"Rank 1 cannot be reached.*does not know the secret"):
        read(replace(ticket, secret=bytes(32)))
    server.withdraw(ticket)
    with pytest.raises(CheckpointError, match="Rank 1 cannot be reached"):
        read(ticket)


def listening():
    own = (each for each in psutil.net_connections("tcp") if each.pid == os.getpid())
    return {each.laddr.ip for each in own if each.status == "LISTEN"}


def across(root):
    jobs.new_accelerator("ddp")
    cluster, rank = Cluster.of_job(20), dist.get_rank()
    assert cluster.world == 2
    before = listening()
    (folder := root / str(rank)).mkdir()
    (folder / f"of {rank}").write_bytes(bytes([rank]) * (3 << 20))
    (folder / f"lost {rank}").write_bytes(b"1")
    with reading_across("test", Nodes(cluster, [[0], [1]]), folder) as (whole, elsewhere):
        (folder / f"lost {rank}").unlink()
        cluster.agree("test")
        assert elsewhere == {f"of {1 - rank}": 3 << 20, f"lost {1 - rank}": 1}
        with pytest.raises(CheckpointError, match=f"lost {1 - rank}"):
            (whole / f"lost {1 - rank}").read_into(0, memoryview(bytearray(1)))
        (whole / f"of {1 - rank}").read_into(0, memoryview(buffer := bytearray(3 << 20)))
        assert buffer == bytes([1 - rank]) * (3 << 20)
        cluster.agree("test")
    assert listening() <= before | {"127.0.0.1"}
    with (
        mock.patch("socket.create_connection", side_effect=ConnectionRefusedError("refused")),
        pytest.raises(CheckpointError, match="Rank 1 cannot be reached"),
    ):
        cluster.agree("test", lambda: bytes(1 << 20))
    dist.barrier()
    assert cluster.agree("test", lambda: bytes(1 << 20), lambda both: sum(map(len, both))) == 2 << 20


def test_files_and_large_messages_cross_on_loopback_and_failures_reach_all(tmp_path):
    run_ranks(across, 2, tmp_path, deadline=40)


@pytest.mark.parametrize(
    ("environment", "count"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 8),
        ({"LOCAL_SIZE": "4"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"MV2_COMM_WORLD_LOCAL_SIZE": "3"}, 3),
        ({"MPI_LOCALNRANKS": "6"}, 6),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
    ],
)
def test_local_ranks(environment, count):
    with mock.patch.dict(os.environ, environment, clear=True):
        assert local_ranks() == count
