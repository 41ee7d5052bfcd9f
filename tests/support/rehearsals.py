"""`rehearse` on a function, whose ranks are forked: three starts take two seconds, where a launch takes forty.

The rehearsed command only tells this process its plan, and then stands for the ranks: it ends as they do.
"""

import os
import sys
import tempfile
import threading
from multiprocessing.connection import Client, Listener

import accel_ckpt
from accel_ckpt.rehearsal.records import VARIABLE
from tests.support.ranks import RanksFailed, run_ranks

_CLIENT = f"""
import os, sys
from multiprocessing.connection import Client
with Client(sys.argv[1]) as ranks:
    ranks.send(os.environ["{VARIABLE}"])
    sys.exit(ranks.recv())
"""


def rehearse(function, *arguments, world=1, deadline=120, **options):
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        server = threading.Thread(target=_serve, args=(listener, world, deadline, function, arguments))
        server.start()
        try:
            return accel_ckpt.rehearse([sys.executable, "-S", "-c", _CLIENT, listener.address], **options)
        finally:
            with Client(listener.address) as last:
                last.send(None)
            server.join()


def _serve(listener, world, deadline, function, arguments):
    while True:
        with listener.accept() as command:
            if (plan := command.recv()) is None:
                return
            failure = None
            try:
                run_ranks(_as_a_command, world, plan, function, arguments, deadline=deadline)
            except (RanksFailed, TimeoutError) as error:
                failure = str(error)
            if not command.poll():  # Else it has been killed, and the ranks have ended for that.
                command.send(failure)


def _as_a_command(plan, function, arguments):
    """What the start-up file does."""
    from accel_ckpt.rehearsal.inside.entry import begin

    os.environ[VARIABLE] = plan
    accel_ckpt.install()
    begin()
    function(*arguments)
