"""How the ranks of `doctor` reach each other: through the launcher's key-value store.

These processes fork the checks, so they must use no GPU and no process group themselves.
"""

import os
import pickle
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch._C._distributed_c10d import HashStore, PrefixStore, TCPStore
from torch.distributed.rendezvous import rendezvous

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0
"""The time limit of a check, and of the wait for the other ranks to start."""
_GATHER_MARGIN_SECONDS = 10.0


class Ranks:
    """The ranks of the launch. Until `join`, and once a rank is lost, this one works as if it were alone."""

    def __init__(self) -> None:
        self.rank, self.world = 0, 1
        self.timeout = TIMEOUT_SECONDS
        self.why_alone: str | None = None
        """Why the other ranks cannot be reached, if there should be some."""
        self._store: Any = None
        self._prefix, self._round = "", 0
        self._signal: int | None = None

    def interrupt(self, number: int) -> None:
        """For a signal handler. It only notes the signal, since an exception raised there could be lost in a fork."""
        self._signal = number

    def exit_if_interrupted(self) -> None:
        if self._signal:
            sys.exit(128 + self._signal)

    def join(self) -> None:
        counts = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        started = max(int(os.environ.get(name, 1)) for name in counts)
        if "WORLD_SIZE" not in os.environ and started > 1:
            self.why_alone = "srun or mpirun has started ranks that know nothing of each other. Have it start torchrun"
        elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
            try:
                store, rank, world = next(rendezvous("env://", timeout=timedelta(seconds=self.timeout)))
                # torchrun's store outlives a restart, and its nodes may differ in their counts of restarts.
                self._prefix = f"accel_ckpt doctor/{(store.add('accel_ckpt doctor', 1) - 1) // world}"
            except (RuntimeError, ValueError) as error:
                self._go_on_alone(error)
            else:
                self._store, self.rank, self.world = store, rank, world

    def _go_on_alone(self, error: Exception) -> None:
        self.why_alone = str(error).partition("\n")[0]
        self._store, self.rank, self.world = None, 0, 1

    def _key(self, name: object) -> str:
        return f"{self._prefix}/{self._round}/{name}"

    def _ask(self, question: Callable[[Any], T]) -> T | None:
        """Calls `question` with the store. Returns None if there is no store, or if it has just been lost."""
        try:
            return None if self._store is None else question(self._store)
        except RuntimeError as error:
            self._go_on_alone(error)
            return None

    def gather(self, own: T) -> list[T]:
        """Every rank's value, on every rank."""

        def exchange(store: Any) -> list[T]:
            keys = [self._key(rank) for rank in range(self.world)]
            store.set(keys[self.rank], pickle.dumps(own))
            # Another rank may have a whole check still to go.
            store.wait(keys, timedelta(seconds=self.timeout + _GATHER_MARGIN_SECONDS))
            return list(map(pickle.loads, store.multi_get(keys)))

        values = self._ask(exchange) or [own]
        self._round += 1
        return values

    def count_failure(self) -> int:
        """Notes that the current check has failed here, and returns on how many ranks it has failed so far."""
        return self._ask(lambda store: store.add(self._key("failed"), 1)) or 1

    def has_any_failed(self) -> bool:
        return bool(self._ask(lambda store: store.check([self._key("failed")])))

    def leave(self) -> None:
        """Waits for all ranks. Rank 0 may host the store, so it goes last."""
        self.gather(None)
        self._ask(lambda store: store.set(self._key(self.rank), ""))
        if self.rank == 0:
            self._ask(lambda store: store.wait([self._key(rank) for rank in range(self.world)]))

    def store_of_check(self) -> Any:
        """In a check's process: a connection and keys of its own, for its process group."""
        if self._store is None:
            return HashStore()
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return PrefixStore(self._key("group"), TCPStore(address, port, wait_for_workers=False))
