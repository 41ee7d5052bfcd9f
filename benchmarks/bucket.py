"""The memory of writing to a bucket, on a loopback S3 server. That server is slow, so the times say little."""

import multiprocessing
import os
import shutil
import sys
from pathlib import Path

from .commands import workload
from .measure import ACCEL_CKPT, run_once


def serve(connection):
    """In a process of its own, since a child's peak memory starts at its parent's."""
    import s3fs

    from tests.support.servers import s3_server

    with s3_server() as environment:
        os.environ.update(environment)
        (files := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bench")
        connection.send(environment)
        while folder := connection.recv():
            connection.send(files.du(folder))


def main(work, size="400M"):
    source = workload(work, f"{size}-8", "synthetic", size, "8")
    connection, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    os.environ.update(connection.recv())
    commands = {
        "convert to float32": ["convert", source, "s3://bench/a", "--dtype", "float32"],
        "copy of its 8 ranks' files": ["copy", source, "s3://bench/b"],
        "convert to bfloat16, from that copy": ["convert", "s3://bench/b", "s3://bench/c", "--dtype", "bfloat16"],
    }
    print(f"\n{size} parameters to a bucket")
    for name, words in commands.items():
        cost = run_once([ACCEL_CKPT, *words])
        connection.send(words[2])
        stored = connection.recv() / 1e9
        print(f"  {name:<42}{stored:6.2f} GB{cost.seconds:8.1f} s{cost.mebibytes:8.0f} MiB", flush=True)
    shutil.rmtree(source)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
