"""How ranks agree. They meet on torch's key-value store, never in NCCL, whose watchdog kills a job that waits.

A meeting is one gather and scatter: every rank does some work, rank 0 decides from the results, and every rank gets the
decision. Errors travel as values: a rank that fails still reaches the meeting, and all ranks raise the same error.
"""

import builtins
import copy
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch.distributed as dist

from accel_ckpt import meter
from accel_ckpt.errors import CheckpointError, DamageError, describe_os_error, first_few
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.training.cluster.exchange import Exchange
from accel_ckpt.training.cluster.link import Link, link_of_job
from accel_ckpt.training.cluster.messages import Message, Reply
from accel_ckpt.training.cluster.rounds import (
    BACKGROUND,
    TERMINATING,
    TRAINING,
    VOTES,
    Channel,
    Reopened,
    Round,
    Wording,
)
from accel_ckpt.training.cluster.watchdog import StallError, Watch, watching
from accel_ckpt.training.log import logger

T = TypeVar("T")
R = TypeVar("R")
Storage: TypeAlias = Literal["shared", "local"] | None
_working: ContextVar["tuple[Cluster, str] | None"] = ContextVar("accel_ckpt meeting", default=None)
"""The cluster and the action, while this thread does the part of a meeting that all ranks do."""


def nothing(*_: object) -> Any:
    return None


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_in_a_meeting() -> bool:
    """Whether this thread is doing its rank's part of a save or a load."""
    return _working.get() is not None


def catch_up() -> None:
    """A barrier between disk work and a collective, so that ranks wait for a slow one here, and not in NCCL."""
    if working := _working.get():
        cluster, action = working
        cluster.agree(action)


class Question(NamedTuple):
    """The parts of a meeting that is folded into another one, to save a round trip."""

    work: Callable[[], Any]
    decide: Callable[[list[Any]], Any]
    hear: Callable[[Any], None]
    """Called on each rank with the decision."""


class _Failure(NamedTuple):
    """A rank has left the meeting at `depth` with an error. So that meeting, and all inside it, only raise it."""

    depth: int
    error: CheckpointError


@dataclass
class _Operation:
    """What one thread does in one outermost `heartbeat` block."""

    watch: Watch
    exchange: Exchange | None
    depth: int = 0
    failed: _Failure | None = None


class Cluster:
    """All ranks of a job, or by default this rank as if it were the only one."""

    def __init__(self, timeout: float, link: Link | None = None, world: int = 1, storage: Storage = None) -> None:
        self.timeout, self.rank, self.world, self.storage = timeout, link.rank if link else 0, world, storage
        self.wording = Wording()
        self.has_heard_of_termination = False
        """Whether any rank had had SIGTERM at this thread's last meeting."""
        self.has_run_foreign_code = False
        """Whether `run_foreign` has returned since the last meeting. The ranks may then be far apart in time."""
        self._link, self._channel = link, TRAINING
        self._terminating = threading.Event()
        self._operation: _Operation | None = None

    @classmethod
    def of_job(cls, timeout: float, storage: Storage = None) -> "Cluster":
        return cls(timeout, link_of_job() if world_size() > 1 else None, world_size(), storage)

    @contextmanager
    def heartbeat(self) -> Iterator[_Operation]:
        """Puts the block under the watchdog. It may take any time, as long as some rank makes progress.

        Once a wait in the block has been given up, its other meetings raise at once, and their work is left out.
        """
        if self._operation:
            yield self._operation
            return
        link = self._link
        round_ = Round(link, self._channel, self.world, self.timeout, self.wording) if link else None
        try:
            with watching(self.timeout, link.rank if link else 0, round_.share if round_ else None) as watch:
                exchange = Exchange(round_, watch) if round_ and self.world > 1 else None
                self._operation = _Operation(watch, exchange)
                try:
                    yield self._operation
                finally:
                    if exchange:
                        exchange.await_readers()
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
        return self.reduce(action, lambda: [work()], operator.iadd, decide, told)

    def reduce(
        self,
        action: str,
        work: Callable[[], T],
        merge: Callable[[T, T], T],
        decide: Callable[[T], R],
        told: Collection[int] | None = None,
    ) -> R:
        """As `agree`, for large results. They are merged on their way to rank 0, in the ranks' order."""

        def tell(merged: T) -> list[R | None]:
            decision = decide(merged)
            if told is None:
                return [decision] * self.world
            recipients = {0, *told}
            return [decision if rank in recipients else None for rank in range(self.world)]

        decision: R = self.meet(action, work, merge, tell)
        return decision

    def scatter(self, action: str, work: Callable[[], T], decide: Callable[[list[T]], list[R]]) -> R:
        """As `agree`, but the decision is a list, and each rank gets only its own item."""
        own: R = self.meet(action, lambda: [work()], operator.iadd, decide)
        return own

    def meet(
        self, action: str, work: Callable[[], T], merge: Callable[[T, T], T], scatter: Callable[[T], Sequence[Any]]
    ) -> Any:
        """The general form: results are merged as by `reduce`, and each rank gets its own item as from `scatter`."""
        causes: list[BaseException] = []

        def attempt(function: Callable[..., Any], *arguments: Any, on_all_ranks: bool = False) -> Any:
            """Returns an error instead of raising it."""
            token = _working.set((self, action) if on_all_ranks else None)
            try:
                return function(*arguments)
            except Exception as error:
                causes.append(error)
                return self.as_checkpoint_error(action, error)
            finally:
                _working.reset(token)
                meter.advance()

        def decide(message: Message) -> list[Reply]:
            if isinstance(message.content, CheckpointError):
                outcomes: Any = message.content
            elif len(message.ranks) > 1:
                outcomes = self._mismatch_error(action, message)
            else:
                outcomes = attempt(scatter, message.content)
            if isinstance(outcomes, CheckpointError):
                outcomes = [outcomes] * self.world
            return [Reply(message.depth, outcome, message.is_terminating) for outcome in outcomes]

        with self.heartbeat() as operation:
            if operation.failed:
                raise operation.failed.error
            operation.depth += 1
            try:
                with _noting_stalls(operation):
                    if operation.exchange:
                        operation.exchange.round.enter()
                    content = attempt(work, on_all_ranks=True)
                    own = Message({action: [self.rank]}, operation.depth, content, self._terminating.is_set())
                    if operation.failed:
                        outcome = operation.failed.error
                    else:
                        outcome = self._send(operation, action, own, partial(attempt, merge), decide)
            finally:
                if operation.failed and operation.failed.depth == operation.depth:
                    operation.failed = None
                operation.depth -= 1
        if not isinstance(outcome, CheckpointError):
            return outcome
        if outcome in causes:  # This rank has raised it, so it has its own cause already.
            raise outcome from outcome.__cause__
        raise outcome from next(iter(causes), None)

    def _mismatch_error(self, action: str, message: Message) -> CheckpointError:
        name = self.wording.of
        others = ((other, ranks) for other, ranks in message.ranks.items() if other != action)
        strays = [f"rank {rank} is in {name(other)}" for other, ranks in others for rank in ranks]
        return CheckpointError(
            f"Rank 0 is in {name(action)}, but {first_few(strays)}. All ranks must make the same calls. "
            f"{self.wording.advice}"
        )

    def _send(
        self,
        operation: _Operation,
        action: str,
        own: Message,
        merge: Callable[[Any, Any], Any],
        decide: Callable[[Message], list[Reply]],
    ) -> Any:
        failure = own.content if isinstance(own.content, CheckpointError) else None

        def when_slow() -> None:
            if failure and not isinstance(failure, DamageError):
                logger.error(f"Rank {self.rank} waits for the others to raise this: {failure}")

        if operation.exchange:
            reply: Reply = operation.exchange.run(action, own, partial(Message.merge, combine=merge), decide, when_slow)
            if self.rank and self._terminating.is_set():  # Rank 0 clears what was announced before its first meeting.
                self.announce_termination()
        else:
            [reply] = decide(own)
        self.has_heard_of_termination = reply.is_terminating
        self.has_run_foreign_code = False
        if isinstance(reply.outcome, CheckpointError) and reply.depth < operation.depth:
            operation.failed = _Failure(reply.depth, reply.outcome)
        return reply.outcome

    def on_first(self, action: str, work: Callable[[], R]) -> R:
        """Rank 0 works once all have arrived, and all get the result."""
        return self.agree(action, decide=lambda _: work())

    def together(self, action: str, work: Callable[[], T]) -> T:
        """Each rank keeps its own result. If `work` raises on one rank, all raise, at the latest when it has ended."""
        results: list[T] = []
        self.agree(action, lambda: results.append(work()))
        return results[0]

    def any(self, action: str, vote: bool) -> bool:
        return self.agree(action, lambda: vote, builtins.any)

    def count_later(self, action: str, vote: int) -> Future[int]:
        """The sum of the votes. The ranks meet on another thread, so this one need not wait."""
        assert self._link
        voters = self._on(VOTES)
        return self._link.voter.submit(lambda: voters.reduce(action, lambda: int(vote), operator.add, int))

    def run_foreign(self, action: str, work: Callable[[], object], meets_after: bool = True) -> None:
        """Runs code that is not ours, such as a hook. Its barriers become meetings, which notice a peer's failure.

        Without `meets_after`, a failure is raised on this rank alone, and the caller must bring it to the next meeting.
        """
        stock, thread = dist.barrier, threading.current_thread()

        def barrier(group: Any = None, async_op: bool = False, *others: Any, **options: Any) -> Any:
            if group in (None, dist.group.WORLD) and not async_op and threading.current_thread() is thread:
                return self.agree(f"a barrier in {action}")
            return stock(group, async_op, *others, **options)

        def run() -> None:
            with patched(dist, barrier=barrier if self.world > 1 else stock):
                work()

        if meets_after:
            self.agree(action, run)
            return
        try:
            run()
        except CheckpointError:
            raise
        except Exception as error:
            raise self.as_checkpoint_error(action, error) from error
        finally:
            self.has_run_foreign_code = True

    def wait_until(self, action: str, is_over: Callable[[Any], bool]) -> None:
        """Waits for something in the store, whose writer must `notify` this rank. It times out as a meeting does."""
        with self.heartbeat() as operation, _noting_stalls(operation):
            assert operation.exchange
            operation.exchange.round.enter()
            while True:
                with suppress(Reopened):
                    operation.exchange.round.wait(
                        action, lambda store: is_over(store) or None, operation.watch, nothing
                    )
                    return

    def alone(self) -> "Cluster":
        """This rank as if it were the only one. The others still hear of its progress, should they wait for it."""
        other = self._on(self._channel)
        other.rank, other.world, other.storage = 0, 1, None
        return other

    def in_background(self) -> "Cluster":
        """The same ranks on another channel, so that the writer thread's meetings do not mix with training's."""
        return self._on(BACKGROUND)

    def _on(self, channel: Channel) -> "Cluster":
        other = copy.copy(self)
        other._channel, other._operation = channel, None
        return other

    def handling_a_failure(self) -> AbstractContextManager[None]:
        """In this block, a background save waits only for ranks that are still alive."""
        if self._link is None:
            return nullcontext()
        return patched(self._link, is_handling_a_failure=True)

    def announce_termination(self) -> None:
        self._terminating.set()
        if self._link:  # In a signal handler, and the store may have had the signal too: no reply is awaited.
            self._link.submit(lambda store: store.set(TERMINATING, "1"))

    def is_terminating(self) -> bool:
        """Whether any rank has had SIGTERM."""
        return self._terminating.is_set() or bool(
            self._link and self._link.call(lambda store: store.check([TERMINATING]), self.timeout)
        )

    def increment(self, counter: str, change: int = 1) -> None:
        """Adds to a counter that all ranks share, without waiting. It is for news that needs no meeting."""
        if self._link:
            self._link.submit(lambda store: store.add(counter, change))

    def read_counter(self, counter: str) -> int:
        if not self._link:
            return 0
        return int(self._link.call(lambda store: store.check([counter]) and store.add(counter, 0), self.timeout))

    def take_number(self, counter: str, last: int) -> int:
        """Returns 1 to the first rank that calls, 2 to the next, and so on. Number `last` removes the counter."""

        def take(store: Any) -> int:
            number = int(store.add(counter, 1))
            if number == last:
                store.delete_key(counter)
            return number

        assert self._link
        return self._link.call(take, self.timeout)

    def as_checkpoint_error(self, action: str, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        if isinstance(error, OSError):
            return CheckpointError(f"Rank {self.rank}: {describe_os_error('write or read', 'a file', error)}")
        return CheckpointError(f"Rank {self.rank} failed in {self.wording.of(action)}: {type(error).__name__}: {error}")


@contextmanager
def _noting_stalls(operation: _Operation) -> Iterator[None]:
    try:
        yield
    except StallError as error:
        operation.failed = _Failure(0, error)
        raise
