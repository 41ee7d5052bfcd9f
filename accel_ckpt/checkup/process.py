"""The process from which each check is forked. It must never ask for CUDA.

So it imports nothing but torch and our own modules. Accelerate, DeepSpeed and transformers may look for a GPU as they
are imported, and each check imports them for itself.
"""

import gc
import os
import signal
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from accel_ckpt.checkup.examination import examine
from accel_ckpt.checkup.ranks import Ranks

_SLOW_TO_IMPORT = ("torch._dynamo", "torch.distributed.checkpoint.state_dict")


def main(descriptor: int) -> None:
    caller = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=caller.close)  # A check that outlived us would keep the caller waiting.
    top, mirror, count = caller.recv()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # So far there is nothing to clear up.
    watcher = threading.Thread(target=_stop_once_closed, args=(caller,), daemon=True)
    watcher.start()
    for module in _SLOW_TO_IMPORT:
        with suppress(Exception):  # The check that needs the module meets the same error, and reports it.
            import_module(module)
    gc.freeze()  # Or each check would search all that for garbage, and so copy it.

    ranks = Ranks()
    ranks.join()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: ranks.interrupt(number))
    caller.send(examine(ranks, top, mirror, count))
    watcher.join()
    ranks.leave()


def _stop_once_closed(caller: Connection) -> None:
    caller.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)
