"""The signals of `run --restarts`. Each must reach the command once, as it does when `run` becomes the command.

A terminal, SLURM and systemd signal all the processes. Passing that on would be a second signal, at which a launcher
no longer waits for its ranks' last save. So an idle process stands beside the command, and shows whether it was hit.
"""

import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_WITNESS_SECONDS = 0.25


class Relay:
    def __init__(self, command: Sequence[str]) -> None:
        self.stopped_by: int | None = None
        self._command, self._heard = command, deque[int]()
        self._witness = self._new_witness()

    def _new_witness(self) -> subprocess.Popen[bytes]:
        """It bears the command's words, so that `pkill -f` treats both alike."""
        return subprocess.Popen(["/bin/sh", "-c", "read _", "sh", *self._command], stdin=subprocess.PIPE)

    def hear(self, number: int, _: object) -> None:
        self._heard.append(number)
        if number in STOPPING:
            self.stopped_by = number

    def missed_by_the_command(self) -> Iterator[int]:
        if not self._heard and self._witness.poll() is None:
            return
        time.sleep(_WITNESS_SECONDS)  # The sender may come to either of us first.
        ended_by = -(self._witness.poll() or 0)
        if ended_by:
            self.dismiss_witness()
            self._witness = self._new_witness()
        while self._heard:
            number = self._heard.popleft()
            if number != ended_by:
                yield number

    def dismiss_witness(self) -> None:
        self._witness.kill()
        self._witness.communicate()


@contextmanager
def relaying(command: Sequence[str]) -> Iterator[Relay]:
    with ExitStack() as stack:
        relay = Relay(command)
        stack.callback(relay.dismiss_witness)
        for number in (*STOPPING, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup. The command inherits that.
                stack.callback(signal.signal, number, signal.signal(number, relay.hear))
        yield relay
