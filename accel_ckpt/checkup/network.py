"""The check of how ranks reach each other."""

import os
import statistics
import time

import torch
import torch.distributed as dist

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.site import Site
from accel_ckpt.errors import size_text

REMEDY = (
    "Check that the nodes reach each other and MASTER_ADDR. If they have several interfaces, name the right one in "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
)
_LARGE_BYTES = 9 << 20
"""More than the key-value store takes in one value."""
_SLOW_SECONDS = 0.25


def network(site: Site) -> Finding:
    cluster = site.cluster()
    count = torch.ones(1, device=site.device())
    dist.all_reduce(count)
    if count.item() != cluster.world:
        return Finding("fail", f"A sum of ones over {cluster.world} ranks gave {count.item():g}.", REMEDY)
    if cluster.world == 1:
        return Finding("skip", "There is one rank.", "To check the network, start doctor under torchrun on all nodes.")
    meetings = []
    for _ in range(7):
        started = time.monotonic()
        cluster.agree("doctor")
        meetings.append(time.monotonic() - started)
    latency, last = statistics.median(meetings), cluster.world - 1

    # It goes to rank 0 and back to one rank only, so the cost does not grow with the job.
    message = os.urandom(_LARGE_BYTES) if cluster.rank == last else b""
    started = time.monotonic()
    returned = cluster.agree("doctor", lambda: message, lambda messages: messages[last], told=[last])
    if cluster.rank == last and returned != message:
        return Finding("fail", f"A message of {size_text(_LARGE_BYTES)} came back changed.", REMEDY)
    detail = (
        f"{cluster.world} ranks on {dist.get_backend()} synchronize in {latency * 1000:.1f} ms. "
        f"A message of {size_text(_LARGE_BYTES)} goes there and back in {time.monotonic() - started:.2f} s."
    )
    if latency > _SLOW_SECONDS:
        return Finding(
            "warn", detail, "Each save synchronizes the ranks dozens of times. Put MASTER_ADDR on the fastest network."
        )
    return Finding("pass", detail)
