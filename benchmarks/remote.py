"""`convert` from a server with 50 ms of latency, against a parallel download of the same bytes."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.support.servers import web_server

from .commands import workload
from .measure import ACCEL_CKPT, report, run_once, side_by_side

LATENCY, PIECE = 0.05, 8 << 20
DOWNLOAD = """
import concurrent.futures, json, os, sys, urllib3
pool, out = urllib3.PoolManager(maxsize=16), os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT)
def get(piece):
    url, start, stop, offset = piece
    answer = pool.request("GET", url, headers={"Range": f"bytes={start}-{stop - 1}"}, preload_content=False)
    for chunk in answer.stream(1 << 19):
        offset += os.pwrite(out, chunk, offset)
list(concurrent.futures.ThreadPoolExecutor(16).map(get, json.load(open(sys.argv[1]))))
"""
"""It knows the ranges in advance, and checks nothing."""


def masters_of(source, url):
    from accel_ckpt import open_checkpoint
    from accel_ckpt.formats.records import records_of

    pieces, offset = [], 0
    for record in records_of(open_checkpoint(source).tensors().values()):
        address, end = f"{url}/{Path(str(record.file)).relative_to(source)}", record.offset + record.size
        for start in range(record.offset, end, PIECE):
            pieces.append((address, start, stop := min(start + PIECE, end), offset))
            offset += stop - start
    return pieces, offset


def measure(source, ram, title):
    with web_server(source) as server:
        server.fault = lambda name, span: time.sleep(LATENCY)
        pieces, size = masters_of(source, server.url)
        (ram / "pieces.json").write_text(json.dumps(pieces))
        out = ram / "out"
        ours = [ACCEL_CKPT, "convert", server.url, out, "--dtype", "float32"]
        run_once(ours)
        requests, fetched, server.sent = len(server.requests), server.sent, 0
        run_once([ACCEL_CKPT, "inspect", server.url])
        inspected = server.sent
        peer = ["sh", "-c", 'mkdir "$0" && exec "$@"', out, sys.executable, "-c", DOWNLOAD]
        commands = {
            "accel-ckpt convert": ours,
            "a download on 16 connections": [*peer, ram / "pieces.json", out / "bytes"],
            "accel-ckpt convert, from the disk": [ACCEL_CKPT, "convert", source, *ours[3:]],
        }
        report(f"{title} over HTTP with 50 ms of latency, RAM disk", side_by_side(commands, out))
    files = len(list(source.rglob("*.pt")))
    print(f"  {requests} requests for {files} files and {size / PIECE:.0f} times 8 MiB")
    print(f"  {fetched / size:.4f}x the weights were fetched; inspect fetched {inspected:,} bytes")


def main(work, size="400M"):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        for world in ("8", "256"):
            source = workload(work, f"{size}-{world}", "synthetic", size, world)
            measure(source, Path(ram), f"{size} on {world} ranks")
            shutil.rmtree(source)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
