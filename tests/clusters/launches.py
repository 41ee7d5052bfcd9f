"""Real launchers, for `make clusters`. The file's name keeps it out of `make test`."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

WORKER = Path(__file__).with_name("worker.py")


def test_two_torchrun_agents_resume_after_an_elastic_restart(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=1"]
    line += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    agents = [
        subprocess.Popen([*line, f"--rdzv-conf=is_host={int(node == 'a')}", WORKER, tmp_path, node], env=environment)
        for node in "ab"
    ]
    try:
        deadline = time.monotonic() + 240
        assert [agent.wait(deadline - time.monotonic()) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    first, a, b = (json.loads((tmp_path / name).read_text()) for name in ("first a", "second a", "second b"))
    assert (a["restarts"], b["restarts"]) == (0, 1)
    assert a["step"] == b["step"] == 2
    assert a["loaded"] == b["loaded"] == first["last"]
    assert (tmp_path / "run/checkpoint-4/random_states_1.pkl").is_file()
