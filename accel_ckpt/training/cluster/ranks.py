"""How ranks agree. They meet on torch's key-value store, never in NCCL, whose watchdog kills a job that waits.

Errors travel as values: a rank that fails still reaches the meeting, and all ranks raise the same error.
"""

import copy
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from accel_ckpt.errors import CheckpointError, DamageError, describe_os_error, first_few
from accel_ckpt.training.cluster.topology import Topology

T = TypeVar("T")
R = TypeVar("R")
_A_DAY = 86400
_LAST_READ_SECONDS = 10


def nothing(*_: object) -> Any:
    return None


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class Cluster:
    """All ranks of an Accelerator's job, or without one this rank as if it were the only one."""

    def __init__(self, timeout: float, accelerator: Any = None) -> None:
        self.timeout, self._accelerator = timeout, accelerator
        self.rank, self.world = (own_rank(), world_size()) if accelerator else (0, 1)
        self._channel = "training"
        self._groups: dict[str, Any] = {}
        self._terminating = threading.Event()
        self._is_beating = False
        if self.world > 1:
            # The launcher's store outlives a restart of its workers.
            prefix = f"accel_ckpt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self._store = PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    @property
    def topology(self) -> Topology:
        return Topology.of(self._accelerator)

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Tells waiting peers that this rank is not silent, however long the block takes."""
        if self.world == 1 or self._is_beating:
            yield
            return
        done, self._is_beating = threading.Event(), True

        def beat() -> None:
            while not done.wait(min(self.timeout / 5, 5)):
                self._store.add(f"beat/{self.rank}", 1)

        heart = threading.Thread(target=beat, name="accel_ckpt heartbeat", daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            self._is_beating = False
            heart.join()

    def agree(
        self,
        action: str,
        work: Callable[[], T] = nothing,
        decide: Callable[[list[T]], R] = nothing,
        told: Collection[int] | None = None,
    ) -> R:
        """Every rank does `work`; rank 0 passes their results to `decide`; every rank gets the decision.

        `action` names what is being done, as in "save_state". If any part raises, all ranks raise one error.
        A large decision can be `told` to some ranks only; the others get None.
        """
        causes: list[BaseException] = []

        def attempt(function: Callable[[], Any]) -> Any:
            try:
                return function()
            except Exception as error:
                causes.append(error)
                return self.as_checkpoint_error(action, error)

        def judge(reports: list[Any]) -> Any:
            errors = [report for report in reports if isinstance(report, CheckpointError)]
            return _merge(errors) if errors else attempt(lambda: decide(reports))

        with self.heartbeat():
            report = attempt(work)
            if self.world == 1:
                outcome = judge([report])
            else:
                outcome = self._follow(action, report) if self.rank else self._lead(action, report, judge, told)
        if isinstance(outcome, CheckpointError):
            raise outcome from (outcome.__cause__ if outcome in causes else next(iter(causes), None))
        decision: R = outcome
        return decision

    def on_first(self, action: str, work: Callable[[], R]) -> R:
        """Rank 0 works once all have arrived, and all get the result."""
        return self.agree(action, decide=lambda _: work())

    def any(self, vote: bool) -> bool:
        """Quick enough for every step: one all-reduce, on a gloo group of our own."""
        if self.world == 1:
            return vote
        value = torch.tensor([int(vote)], device="cpu")
        try:
            dist.all_reduce(value, dist.ReduceOp.MAX, self._group("votes"))
        except RuntimeError as error:
            raise CheckpointError(
                f"Rank {self.rank} could not agree with its peers on whether to save. "
                f"Every rank must call save_if_due after every batch. ({error})"
            ) from error
        return bool(value)

    def writing_group(self) -> Any:
        """For DCP's collectives, which may run beside training. Call it on the training thread."""
        return self._group("writing") if self.world > 1 else None

    def file_group(self) -> Any:
        """For files that cross nodes. A node may wait for its turn for as long as a conversion takes."""
        return self._group("files", _A_DAY)

    def _group(self, purpose: str, seconds: float = 0) -> Any:
        if purpose not in self._groups:
            self._groups[purpose] = dist.new_group(
                backend="gloo", timeout=timedelta(seconds=max(seconds, self.timeout))
            )
        return self._groups[purpose]

    def in_background(self) -> "Cluster":
        """A collective: the same ranks, with mailboxes of their own for another thread."""
        other = copy.copy(self)
        other._channel, other._is_beating = self.on_first("save_state", lambda: uuid.uuid4().hex), False
        return other

    def announce_termination(self) -> None:
        self._terminating.set()
        if self.world > 1:
            with suppress(RuntimeError):  # In a signal handler, and the store may have had the signal too.
                self._store.set("terminating", "1")

    def is_terminating(self) -> bool:
        """Whether any rank has had SIGTERM."""
        return self._terminating.is_set() or (self.world > 1 and self._store.check(["terminating"]))

    def tally(self, name: str, change: int = 0) -> int:
        return self._store.add(name, change) if self.world > 1 else 0

    def as_checkpoint_error(self, action: str, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        if isinstance(error, OSError):
            return CheckpointError(f"Rank {self.rank}: {describe_os_error('write or read', 'a file', error)}")
        return CheckpointError(f"Rank {self.rank} failed in {action}: {type(error).__name__}: {error}")

    # Each rank has one mailbox and meetings are not numbered, so a call that timed out leaves nobody out of step.

    def _follow(self, action: str, report: object) -> Any:
        mailbox, reply = f"{self._channel}/from/{self.rank}", f"{self._channel}/to/{uuid.uuid4().hex}"
        self._store.set(mailbox, pickle.dumps((action, reply, report)))  # type: ignore[arg-type]
        if self._wait_for({0: reply}):
            self._store.delete_key(mailbox)
            return self._silence(action, [0])
        outcome = pickle.loads(self._store.get(reply))
        self._store.delete_key(reply)
        return outcome

    def _lead(
        self, action: str, report: object, judge: Callable[[list[Any]], Any], told: Collection[int] | None
    ) -> Any:
        mailboxes = {rank: f"{self._channel}/from/{rank}" for rank in range(1, self.world)}
        silent = self._wait_for(mailboxes)
        letters = {rank: pickle.loads(self._store.get(key)) for rank, key in mailboxes.items() if rank not in silent}
        for rank in letters:
            self._store.delete_key(mailboxes[rank])
        if silent:
            outcome: Any = self._silence(action, silent)
        elif strays := [f"rank {rank} is in {letter[0]}" for rank, letter in letters.items() if letter[0] != action]:
            outcome = CheckpointError(
                f"Rank 0 is in {action}, but {first_few(strays)}. All ranks must make the same calls."
            )
        else:
            outcome = judge([report, *(letter[2] for letter in letters.values())])
        answer, replies = pickle.dumps(outcome), [letter[1] for letter in letters.values()]
        for rank, reply in zip(letters, replies, strict=True):
            is_told = told is None or rank in told or isinstance(outcome, CheckpointError)
            self._store.set(reply, answer if is_told else pickle.dumps(None))  # type: ignore[arg-type]
        # This process may host the store, and must not exit while a peer has yet to read from it.
        started = time.monotonic()
        for reply in replies:
            while self._store.check([reply]) and time.monotonic() - started < _LAST_READ_SECONDS:
                _pause(started)
        return outcome

    def _wait_for(self, keys: dict[int, str]) -> list[int]:
        """Waits until each rank has set its key. Returns the ranks that stayed silent for the whole timeout."""
        started = looked = time.monotonic()
        heard = dict.fromkeys(keys, (-1, started))
        while not self._store.check(list(keys.values())):
            _pause(started)
            if (now := time.monotonic()) - looked > min(self.timeout / 10, 5):
                looked, absent = now, [rank for rank, key in keys.items() if not self._store.check([key])]
                for rank in absent:
                    if (beats := self._store.add(f"beat/{rank}", 0)) != heard[rank][0]:
                        heard[rank] = beats, now
                if any(now - heard[rank][1] > self.timeout for rank in absent):
                    return absent
        return []

    def _silence(self, action: str, silent: Sequence[int]) -> CheckpointError:
        return CheckpointError(
            f"{action} waited {self.timeout:g} s for rank {first_few(silent)}, which did not join it. "
            "It must be called on every rank, not on rank 0 alone: remove any `if accelerator.is_main_process` "
            "around it (under plain DDP, `save_state(..., alone=True)` allows that). "
            "If the rank is only slow, raise `timeout`."
        )


def _pause(started: float) -> None:
    """Short waits end promptly, and long ones spare the store. A blocking wait would lock out other threads."""
    time.sleep(min(max((time.monotonic() - started) / 20, 0.0002), 0.25))


def _merge(errors: list[CheckpointError]) -> CheckpointError:
    if len(errors) > 1 and all(isinstance(error, DamageError) for error in errors):
        return DamageError(
            *dict.fromkeys(p for error in errors if isinstance(error, DamageError) for p in error.problems)
        )
    return next((error for error in errors if not isinstance(error, DamageError)), errors[0])
