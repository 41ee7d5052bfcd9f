"""How ranks agree. They meet on torch's key-value store, never in NCCL, whose watchdog kills a job that waits.

Errors travel as values: a rank that fails still reaches the meeting, and all ranks raise the same error.
"""

import builtins
import copy
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch.distributed as dist

from accel_ckpt.errors import CheckpointError, DamageError, describe_os_error, first_few
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.training.cluster.link import link_of_job
from accel_ckpt.training.cluster.rounds import ADVICE, Round
from accel_ckpt.training.cluster.watchdog import StallError, Watch, watching
from accel_ckpt.training.log import logger

T = TypeVar("T")
R = TypeVar("R")
Storage: TypeAlias = Literal["shared", "local"] | None
_VOTE = "The vote on whether to save (save_if_due)"


def nothing(*_: object) -> Any:
    return None


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class _Letter(NamedTuple):
    action: str
    depth: int
    content: Any


@dataclass
class _Operation:
    """What one thread does in one outermost `heartbeat` block."""

    watch: Watch
    round: Round | None
    depth: int = 0
    """How many calls of `agree` are open: the work of one may hold another."""
    settled: tuple[int, CheckpointError] | None = None
    """A depth and an error. Some rank has left the meeting at that depth, so it and all within it only raise."""


class Cluster:
    """All ranks of a job, or by default this rank as if it were the only one."""

    def __init__(self, timeout: float, rank: int = 0, world: int = 1, storage: Storage = None) -> None:
        self.timeout, self.rank, self.world, self.storage = timeout, rank, world, storage
        self._channel = "training"
        self._terminating = threading.Event()
        self._operation: _Operation | None = None
        self._link = link_of_job() if self.world > 1 else None

    @classmethod
    def of_job(cls, timeout: float, storage: Storage = None) -> "Cluster":
        return cls(timeout, own_rank(), world_size(), storage)

    @contextmanager
    def heartbeat(self) -> Iterator[_Operation]:
        """Puts the block under the watchdog. It may take any time, as long as some rank makes progress.

        Once a wait in the block has been given up, its other meetings raise at once, and their work is left out.
        """
        if self._operation:
            yield self._operation
            return
        round_ = Round(self._link, self._channel, own_rank(), self.world, self.timeout) if self._link else None
        try:
            with watching(self.timeout, own_rank(), round_.share if round_ else None) as watch:
                self._operation = _Operation(watch, round_ if self.world > 1 else None)
                yield self._operation
        finally:
            self._operation = None
            if round_:
                round_.leave()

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
        hearers = range(self.world) if told is None else set(told)
        decision: R = self._meet(action, work, decide, lambda all_, rank: all_ if rank in hearers else None)
        return decision

    def deal(self, action: str, work: Callable[[], T], decide: Callable[[list[T]], list[R]]) -> R:
        """As `agree`, but the decision is a list, and each rank gets only its own item."""
        dealt = self._meet(action, work, decide, lambda items, rank: [items[rank]])
        own: R = dealt[0]
        return own

    def _meet(
        self, action: str, work: Callable[[], Any], decide: Callable[[Any], Any], part: Callable[[Any, int], Any]
    ) -> Any:
        """Rank 0 gets the decision, and each of the others its `part` of it."""
        causes: list[BaseException] = []

        def attempt(function: Callable[[], Any]) -> Any:
            try:
                return function()
            except Exception as error:
                causes.append(error)
                return self.as_checkpoint_error(action, error)

        def judge(letters: list[_Letter]) -> Any:
            if errors := [letter.content for letter in letters if isinstance(letter.content, CheckpointError)]:
                return _merge(errors)
            if strays := [f"rank {rank} is in {it.action}" for rank, it in enumerate(letters) if it.action != action]:
                return CheckpointError(
                    f"Rank 0 is in {action}, but {first_few(strays)}. All ranks must make the same calls. {ADVICE}"
                )
            return attempt(lambda: decide([letter.content for letter in letters]))

        with self.heartbeat() as operation:
            if operation.settled:
                raise operation.settled[1]
            operation.depth += 1
            try:
                with _noting_stalls(operation):
                    if operation.round:
                        operation.round.enter()
                    letter = _Letter(action, operation.depth, attempt(work))
                    outcome = operation.settled[1] if operation.settled else self._send(operation, letter, judge, part)
            finally:
                if operation.settled and operation.settled[0] == operation.depth:
                    operation.settled = None
                operation.depth -= 1
        if isinstance(outcome, CheckpointError):
            raise outcome from (outcome.__cause__ if outcome in causes else next(iter(causes), None))
        return outcome

    def _send(
        self,
        operation: _Operation,
        own: _Letter,
        judge: Callable[[list[_Letter]], Any],
        part: Callable[[Any, int], Any],
    ) -> Any:
        def when_slow() -> None:
            if isinstance(own.content, CheckpointError) and not isinstance(own.content, DamageError):
                logger.error(f"Rank {self.rank} waits for the others to raise this: {own.content}")

        if operation.round is None:
            return judge([own])
        if self.rank:
            depth, outcome = operation.round.ask(own.action, own, operation.watch, when_slow)
            if self._terminating.is_set():  # Rank 0 clears what was announced before its first meeting.
                self.announce_termination()
        else:
            posted = operation.round.collect(own.action, operation.watch, when_slow)
            letters = [own, *(letter for _, letter in posted)]
            depth, outcome = min(letter.depth for letter in letters), judge(letters)
            is_error = isinstance(outcome, CheckpointError)
            operation.round.answer(
                {to: (depth, outcome if is_error else part(outcome, rank)) for rank, (to, _) in enumerate(posted, 1)}
            )
        if isinstance(outcome, CheckpointError) and depth < own.depth:
            operation.settled = depth, outcome
        return outcome

    def on_first(self, action: str, work: Callable[[], R]) -> R:
        """Rank 0 works once all have arrived, and all get the result."""
        return self.agree(action, decide=lambda _: work())

    def together(self, action: str, work: Callable[[], T]) -> T:
        """Each rank keeps its own result. If `work` raises on one, all raise at their next meeting in it or after."""
        results: list[T] = []
        self.agree(action, lambda: results.append(work()))
        return results[0]

    def run_foreign(self, action: str, work: Callable[[], object]) -> None:
        """As `agree`, for code that is not ours. Its barriers become meetings, which notice a peer's failure."""
        stock, thread = dist.barrier, threading.current_thread()

        def barrier(group: Any = None, async_op: bool = False, *others: Any, **options: Any) -> Any:
            if group in (None, dist.group.WORLD) and not async_op and threading.current_thread() is thread:
                return self.agree(f"a barrier in {action}")
            return stock(group, async_op, *others, **options)

        def run() -> None:
            with patched(dist, barrier=barrier if self.world > 1 else stock):
                work()

        self.agree(action, run)

    def any(self, vote: bool) -> bool:
        """Quick enough for every step: one counter in the store."""
        if self.world == 1:
            return vote
        with self.heartbeat() as operation, _noting_stalls(operation):
            if operation.settled:
                raise operation.settled[1]
            assert operation.round
            operation.round.enter()
            return operation.round.vote(
                _VOTE, vote, operation.watch, lambda: self.agree(_VOTE, lambda: vote, builtins.any)
            )

    def wait_until(self, action: str, is_over: Callable[[Any], bool]) -> None:
        """Polls `is_over` with the store. It is no meeting, but the wait is logged and given up like one."""
        with self.heartbeat() as operation, _noting_stalls(operation):
            assert operation.round
            operation.round.enter()
            operation.round.wait_until(action, is_over, operation.watch)

    def alone(self) -> "Cluster":
        """This rank as if it were the only one. The others still hear of its progress, should they wait for it."""
        other = copy.copy(self)
        other.rank, other.world, other.storage, other._operation = 0, 1, None, None
        return other

    def in_background(self) -> "Cluster":
        """The same ranks, with mailboxes of their own for another thread."""
        other = copy.copy(self)
        other._channel, other._operation = "background", None
        return other

    def announce_termination(self) -> None:
        self._terminating.set()
        if self._link:  # In a signal handler, and the store may have had the signal too: no answer is awaited.
            self._link.submit(lambda store: store.set("terminating", "1"))

    def is_terminating(self) -> bool:
        """Whether any rank has had SIGTERM."""
        return self._terminating.is_set() or bool(
            self._link and self._link.call(lambda store: store.check(["terminating"]), self.timeout)
        )

    def tally(self, name: str, change: int = 0) -> int:
        """A counter that all ranks share, for news that needs no meeting. A change is not waited for."""
        if self._link and change:
            self._link.submit(lambda store: store.add(name, change))
        elif self._link:
            return int(self._link.call(lambda store: store.add(name, 0), self.timeout))
        return 0

    def next_place(self, name: str) -> int:
        """Adds one to a tally, and returns the sum, which is another on each rank."""
        assert self._link
        return int(self._link.call(lambda store: store.add(name, 1), self.timeout))

    def as_checkpoint_error(self, action: str, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        if isinstance(error, OSError):
            return CheckpointError(f"Rank {self.rank}: {describe_os_error('write or read', 'a file', error)}")
        return CheckpointError(f"Rank {self.rank} failed in {action}: {type(error).__name__}: {error}")


@contextmanager
def _noting_stalls(operation: _Operation) -> Iterator[None]:
    try:
        yield
    except StallError as error:
        operation.settled = 0, error
        raise


def _merge(errors: list[CheckpointError]) -> CheckpointError:
    if len(errors) > 1 and all(isinstance(error, DamageError) for error in errors):
        return DamageError(
            *dict.fromkeys(p for error in errors if isinstance(error, DamageError) for p in error.problems)
        )
    return next((error for error in errors if not isinstance(error, DamageError)), errors[0])
