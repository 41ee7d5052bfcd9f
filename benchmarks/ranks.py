"""What a save's meetings cost rank 0 as the ranks grow: the real steps of a save, on ranks that have no model."""

import json
import os
import resource
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from accel_ckpt.catalog.rules import Retention
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.inventory import MASTER, ROUNDED, Inventory, Key
from accel_ckpt.training.config import Config
from accel_ckpt.training.recorder import Recorder
from accel_ckpt.training.run import Run
from accel_ckpt.training.save import background, gate
from accel_ckpt.training.save.costs import Cost, Costs
from accel_ckpt.training.save.coverage import CoverageReport
from accel_ckpt.training.save.parts import SavedParts, SaveInfo
from accel_ckpt.training.save.pipeline import Saver
from accel_ckpt.training.save.request import SaveRequest
from accel_ckpt.training.save.unsharded import UnshardedExporter
from accel_ckpt.training.state.digests import Part
from tests.support.light_ranks import host_a_store, on_light_ranks
from tests.support.ranks import run_ranks

WORLDS = (16, 128, 1024)
_PROCESSES, _SECONDS = 4, 900


def llama_70b():
    """Its tensors' names and sizes."""
    wide, inner, narrow, words = 8192, 28672, 1024, 128256
    layer = {
        f"self_attn.{name}_proj": wide * size for name, size in zip("qkvo", (wide, narrow, narrow, wide), strict=True)
    }
    layer |= {f"mlp.{name}_proj": wide * inner for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": wide, "post_attention_layernorm": wide}
    sizes = {f"model.layers.{index}.{name}.weight": size for index in range(80) for name, size in layer.items()}
    return sizes | {
        "model.embed_tokens.weight": wide * words,
        "lm_head.weight": wide * words,
        "model.norm.weight": wide,
    }


def report_of(rank, world):
    """As under ZeRO-3 with AdamW, where each rank has a part of every tensor."""
    parts, numbers = [], {}
    for name, numel in llama_70b().items():
        numbers[Key("model", "step", name)] = 1.0
        for role in (MASTER, ROUNDED, "exp_avg", "exp_avg_sq"):
            parts.append(
                (Key("model", role, name), Part("float32", numel, rank * numel // world, numel // world, rank))
            )
    return CoverageReport(proof.add_up(parts), numbers, {}, {})


def add_up_digests(cluster, _):
    def count(report):
        return sum(len(found) == 1 for found in proof.digests_in(report.sums).values())

    cluster.agree("benchmark")
    if cluster.rank == 0:
        tracemalloc.start()
    whole = cluster.reduce("benchmark", partial(report_of, cluster.rank, cluster.world), CoverageReport.merge, count)
    assert whole == 4 * len(llama_70b())
    return tracemalloc.get_traced_memory()[1]


def save_twice(root, cluster, store):
    """Returns the requests and the seconds of the second save's stall."""

    def write(writer):
        writer.save(f"random_states_{cluster.rank}.pkl", torch.zeros(1))
        return SavedParts([], Inventory)

    config, run = Config(background=True), Run(root, Retention(keep_last=1))
    saver = Saver(
        config, UnshardedExporter(config), cluster, Costs(lambda *_: None, Recorder(cluster.rank, cluster.world))
    )
    for step in (1, 2):
        info = SaveInfo(step=step, optimizer_steps=step, world_size=cluster.world, global_batch=None, metrics={})
        cluster.agree("benchmark")
        cluster.agree("benchmark")  # All ranks leave this one at about the same time.
        before, started = store.requests, time.monotonic()
        saver.save(SaveRequest(root / f"checkpoint-{step}", [], write, info, run), cluster, None, Cost())
        stall = store.requests - before, time.monotonic() - started
        cluster.agree("benchmark")
        saver.wait()
    return stall


class _OwnThreads(list):
    """Unlike a WeakSet, it bears many ranks in one process."""

    add = list.append


def in_a_process(function, port, world):
    """Rank 0 has a process to itself."""
    sys.setswitchinterval(0.5)  # Hundreds of threads that wait for the GIL would each wake every 5 ms.
    index = int(os.environ["RANK"])
    ranks = range(index, world, _PROCESSES - 1) if index else [0]
    with (
        mock.patch.object(gate, "why_unguarded", return_value=None),
        mock.patch.object(background, "_threads", _OwnThreads()),
    ):
        return on_light_ranks(function, port, ranks, world, _SECONDS, _SECONDS)


def on_all(function, world):
    host = host_a_store()
    results = run_ranks(in_a_process, _PROCESSES, function, host.port, world, deadline=_SECONDS)
    return [result for of_process in results for result in of_process]


def measure(folder, worlds):
    """Yields each number of ranks with its figures."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for world in worlds:
        stalls = on_all(partial(save_twice, folder / f"{world} ranks"), world)
        yield (
            world,
            {
                "rank 0's requests in a stall": stalls[0][0],
                "any rank's": max(requests for requests, _ in stalls),
                "rank 0's stall, s": round(stalls[0][1], 3),
                "rank 0's memory for a 70B model's digests, MiB": round(on_all(add_up_digests, world)[0] / 2**20, 1),
            },
        )


if __name__ == "__main__":
    for count, figures in measure(Path(sys.argv[1]), list(map(int, sys.argv[2:])) or WORLDS):
        print(f"{count} ranks: {json.dumps(figures)}", flush=True)
