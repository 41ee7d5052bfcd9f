"""A save's first meeting. In it the ranks settle all that they must know before any of them writes."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.errors import DifferentFoldersError, first_few
from accel_ckpt.store import disk
from accel_ckpt.store.folder import STAGING
from accel_ckpt.store.leftovers import hidden_in
from accel_ckpt.store.transaction import Transaction, begin
from accel_ckpt.training.cluster.nodes import Nodes, NodeSearch, Site, differ_on_a_machine, here
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load.repair import settle_commits
from accel_ckpt.training.log import WarnOnce, logger
from accel_ckpt.training.run import clear_away
from accel_ckpt.training.save import gate
from accel_ckpt.training.save.costs import Cost
from accel_ckpt.training.save.request import SaveRequest, StagedSave
from accel_ckpt.training.staging.memory import Need, share_out
from accel_ckpt.training.staging.snapshot import Snapshots

_ACTION = "save_state"
NO_ROOM = "Host memory cannot hold a copy of the state, so saves block until they are written."


class _RankFacts(NamedTuple):
    """What one rank brings to the meeting."""

    place: tuple[str, str]
    """Its `here()`, and the path that it saves to."""
    site: Site
    size: int
    """The fewest bytes that it will write."""
    need: Need | None
    """For a snapshot. None if saves block anyway."""
    why_unguarded: str | None
    kind: type[Transaction] | None
    """Of the transaction that this rank has begun for its node."""
    replies: list[Any]
    """To the request's questions."""


class _Decision(NamedTuple):
    """What rank 0 sends back to one rank."""

    groups: list[list[int]]
    probe: str | None
    kind: type[Transaction] | None
    """None unless every node has begun."""
    sizes: list[int]
    allowance: int | None
    """The bytes that its snapshot may allocate. None if the save must block."""
    has_room: bool
    answers: list[Any]
    """To the request's questions."""


@dataclass
class Opener:
    """Holds the first meeting of each of a job's saves."""

    snapshots: Snapshots | None
    """Given if saves are to run in the background."""
    warn_once: WarnOnce
    world: int
    needs_one_path: bool = False
    """Whether to refuse a save for which ranks of one machine give different paths."""
    last_sizes: dict[tuple[Path, int], int] = field(default_factory=dict)
    """On the leader of a node with its own disk: the bytes of its last save, by run folder and number of ranks."""

    def open(self, request: SaveRequest, cluster: Cluster, cost: Cost) -> tuple[StagedSave, int | None]:
        """A collective. Also returns the bytes that this rank's snapshot may allocate, or None if the save blocks."""
        started, opening = time.monotonic(), _Opening(self, request, cluster)
        try:
            decision = cluster.scatter(_ACTION, opening.own_facts, opening.decide)
            nodes, transaction = opening.complete(decision)
        except BaseException:
            if opening.begun:  # No rank has written into it yet.
                close_after_a_failure(opening.begun)
                opening.begun.release()
            raise
        if self.snapshots and not decision.has_room:
            self.snapshots.free()
        return StagedSave(request, nodes, transaction, started, cost), decision.allowance


class _Opening:
    """The first meeting of one save, which also begins its transaction.

    If all ranks share the folder, rank 0 begins it while it decides. On node-local disks, each leader of the last save
    begins before the meeting. So only a first save there, or one after a crash, takes further meetings.
    """

    def __init__(self, opener: Opener, request: SaveRequest, cluster: Cluster) -> None:
        self._opener, self._request, self._cluster = opener, request, cluster
        self._folder, self._run = request.folder, request.run
        self._search = NodeSearch(self._run.folder if self._run else self._folder, cluster, is_run=bool(self._run))
        self._size_key = self._folder.parent, cluster.world
        self.begun: Transaction | None = None

    def own_facts(self) -> _RankFacts:
        request, opener = self._request, self._opener
        trained = [] if request.weights_only else [model for model in request.models if model.trained]
        size = sum(model.backend.least_bytes() for model in trained)
        replies = [question.work() for question in request.questions]
        last_size = opener.last_sizes.get(self._size_key)
        if last_size is not None and self._run and self._run.is_claimed and not (self._folder / STAGING).exists():
            self._run.require_lock()
            self._begin(last_size, is_split=True)
        need = why_unguarded = None
        if opener.snapshots:
            need, why_unguarded = opener.snapshots.need(size), gate.why_unguarded(opener.world, self._cluster.world)
        kind = type(self.begun) if self.begun else None
        place = here(), str(self._folder)
        return _RankFacts(place, self._search.own_site(), size, need, why_unguarded, kind, replies)

    def decide(self, all_facts: list[_RankFacts]) -> list[_Decision]:
        self._require_one_folder([facts.place for facts in all_facts])
        answers = []
        for index, question in enumerate(self._request.questions):
            answers.append(question.decide([facts.replies[index] for facts in all_facts]))
        allowances, has_room = self._share_memory(all_facts)
        groups, probe = self._search.plan([facts.site for facts in all_facts])
        sizes, kinds = [facts.size for facts in all_facts], [all_facts[group[0]].kind for group in groups]
        if len(groups) == 1 and not self.begun:
            if self._run:
                self._run.claim_on(_ACTION, Nodes(self._cluster.alone(), [[0]]))
            kinds = [self._begin(sum(sizes), is_split=False)]
        kind = kinds[0] if all(kinds) else None
        return [_Decision(groups, probe, kind, sizes, allowance, has_room, answers) for allowance in allowances]

    def complete(self, decision: _Decision) -> tuple[Nodes, Transaction]:
        for question, answer in zip(self._request.questions, decision.answers, strict=True):
            question.hear(answer)
        nodes, kind = self._search.nodes(_ACTION, decision.groups, decision.probe), decision.kind
        size = sum(decision.sizes[rank] for rank in nodes.own)

        def begin_on_node() -> type[Transaction]:
            return type(self.begun) if self.begun else self._begin(size, nodes.is_split)

        if kind is None:
            if self._run:
                self._run.claim_on(_ACTION, nodes)
            if nodes.is_split:
                settle_commits(_ACTION, nodes, [self._folder], but_here=bool(self.begun))
            kind = nodes.each(_ACTION, begin_on_node, lambda kinds: kinds[0])
        if nodes.is_split and nodes.is_leader:
            self._opener.last_sizes[self._size_key] = size
        return nodes, self.begun or kind(self._folder, self._hide_in(nodes.is_split))

    def _hide_in(self, is_split: bool) -> Path | None:
        """Where the folder is hidden while it is written. None if it must have its name from the start.

        It must under a background save, because the script may write into it as soon as the call returns.
        """
        if is_split or self._opener.snapshots or not self._request.may_hide:
            return None
        return self._run.bookkeeping if self._run else self._folder.parent

    def _begin(self, size: int, is_split: bool) -> type[Transaction]:
        folder, run = self._folder, self._run
        clear_away(run.leftovers() if run else hidden_in(folder.parent, like=folder.name), self._opener.warn_once)
        if self._request.before:
            self._request.before()
        disk.require_space(folder, size)
        self.begun = begin(folder, self._hide_in(is_split), self._cluster.timeout)
        return type(self.begun)

    def _require_one_folder(self, places: list[tuple[str, str]]) -> None:
        request, folders = self._request, sorted({folder for _, folder in places})
        is_scattered = self._opener.needs_one_path and not request.on_each_node and differ_on_a_machine(places)
        has_several_names = len({Path(folder).name for folder in folders}) > 1
        if (is_scattered or has_several_names) and (request.run or request.models):
            raise DifferentFoldersError(*(folder for _, folder in places))
        if len(folders) > 1 and not request.autosave:
            self._opener.warn_once(
                f"The ranks save to different paths: {first_few(folders, 2)}. Unless those lead to one folder, each "
                "gets only its ranks' files, and a load needs them all. If the path has a time in it, take rank 0's.",
                topic="paths",
            )

    def _share_memory(self, all_facts: list[_RankFacts]) -> tuple[list[int] | list[None], bool]:
        """Each rank's allowance, and whether the snapshots would fit on every machine."""
        blocking = [None] * len(all_facts)
        needs = [facts.need for facts in all_facts if facts.need]
        if len(needs) < len(all_facts):
            return blocking, True
        if reason := next((facts.why_unguarded for facts in all_facts if facts.why_unguarded), None):
            self._opener.warn_once(f"This save blocks until it is written, because {reason}.")
            return blocking, True
        allowances = share_out(needs)
        if allowances is None:
            self._opener.warn_once(NO_ROOM)
            return blocking, False
        return allowances, True


def close_after_a_failure(transaction: Transaction) -> None:
    """An error in clearing up is only logged. The first failure is the one to raise, on all ranks."""
    try:
        transaction.close()
    except OSError as error:
        logger.warning(f"The save in {transaction.folder} could not be tidied up. The next one does that: {error}")
