"""`accel-ckpt run --restarts` on a function, whose ranks are forked: a start takes a second, not twenty.

The supervised command stands for a node's launcher. It tells this process its variables, and ends as the ranks do.
"""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Listener

import accel_ckpt
from tests.support.ranks import RanksFailed, run_ranks

RUN = [sys.executable, "-m", "accel_ckpt", "run"]
_LAUNCHER = """
import os, sys
from multiprocessing.connection import Client
with Client(sys.argv[1]) as ranks:
    ranks.send((sys.argv[2], {name: value for name, value in os.environ.items() if name.startswith("ACCEL_CKPT_")}))
    sys.exit(ranks.recv())
"""


class Node:
    def __init__(self, line, **options):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(list(map(str, line)), stdout=self._log, stderr=self._log, **options)

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def status(self, seconds=120):
        return self.process.wait(seconds)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(40)
        self.process.kill()
        print(self.log)


class Supervised:
    def __init__(self):
        self.nodes, self.starts, self.results = [], 0, None


@contextmanager
def supervised(flags, function, *arguments, world=2, nodes=1):
    job = Supervised()
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket", backlog=4) as listener:
        server = threading.Thread(target=_serve, args=(job, listener, world, nodes, function, arguments))
        server.start()
        try:
            with ExitStack() as stack:
                for node in range(nodes):
                    line = [*RUN, *flags, "--", sys.executable, "-S", "-c", _LAUNCHER, listener.address, node]
                    job.nodes.append(stack.enter_context(Node(line)))
                yield job
        finally:
            with Client(listener.address) as last:
                last.send(None)
            server.join()


def _serve(job, listener, world, nodes, function, arguments):
    while True:
        with ExitStack() as stack:
            launchers, variables = [], {}
            while len(launchers) < nodes:
                launchers.append(stack.enter_context(listener.accept()))
                if (message := launchers[-1].recv()) is None:
                    return
                variables[int(message[0])] = message[1]
            job.starts += 1
            status = 0
            try:
                job.results = run_ranks(_as_a_command, world, variables, function, arguments, deadline=100, grace=0.5)
            except (RanksFailed, TimeoutError) as error:
                print(error)
                status = 1
            for launcher in launchers:
                with suppress(BrokenPipeError):  # It has been killed.
                    launcher.send(status)


def _as_a_command(variables, function, arguments):
    """What the launcher and the start-up file do."""
    on_each = int(os.environ["WORLD_SIZE"]) // len(variables)
    os.environ.update(variables[int(os.environ["RANK"]) // on_each], LOCAL_WORLD_SIZE=str(on_each))
    accel_ckpt.install()
    return function(*arguments)
