"""A run at rest: its checkpoints, the best of them, and the one that a resume would take."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, pairwise

from accel_ckpt.checkpoint.member import CLOSING_FILES, Member
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.formats.names import STOCK_FOLDER, TRAINER_STATE, TRAINING_ARGUMENTS
from accel_ckpt.formats.rank_files.reader import roles_in
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import MANIFEST, State
from accel_ckpt.store.retention import Best, best_of, parse_best
from accel_ckpt.store.run_folder import RunEntry, entry_of, find_run, holds_a_lineage, in_order, list_run

_VALIDATION_LOSS = re.compile(r"(eval|val|valid|validation)[_/]loss")
_DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?!\.?\d)")
_CHECKED = 8
"""How many damaged checkpoints a listing passes over in its search for the one to resume."""


class Survey:
    def __init__(self, folder: Location) -> None:
        """`folder` is a run's, or a lone checkpoint's."""
        self.folder, entries = folder, _entries_in(folder)
        self.members = _by_all_numbers([member for member in map(Member, entries) if not member.is_remnant])
        """Oldest first."""
        self.line_chosen_at = 0.0
        """When the newest save or rollback was made, in seconds of the clock."""
        if holds_a_lineage(folder, entries):
            from accel_ckpt.store.lineage import line_in  # A stock run need not pay for pydantic's import.

            line = line_in(folder, entries)
            self.line_chosen_at = (line.sequence + 1) / 1000
            for member in self.members:
                member.is_abandoned = not line.holds(member.entry)
        stock = [member for member in self.members if member.is_plain_stock]
        closed = {member.entry.series for member in stock if not CLOSING_FILES.isdisjoint(member.names)}
        for member in (member for member in stock if CLOSING_FILES.isdisjoint(member.names)):
            is_trainers = TRAINING_ARGUMENTS in member.names and member.entry.is_named_automatically
            member.lacks_closing_file = is_trainers or member.entry.series in closed

    @cached_property
    def line(self) -> list[Member]:
        """Those that count, oldest first."""
        return [member for member in self.members if member.is_usable and not member.is_abandoned]

    def in_order_of_resume(self) -> Iterator[Member]:
        """Inf may be meant, so it is taken where nothing is finite."""
        whole = [member for member in reversed(self.line) if not member.entry.is_weights_only]
        yield from (member for member in whole if member.health in (None, "finite"))
        yield from (member for member in whole if member.health == "inf")

    @cached_property
    def resumed(self) -> tuple[Member | None, list[Member]]:
        """What a resume would take, and those before it that a quick look finds damaged."""
        damaged: list[Member] = []
        for member in islice(self.in_order_of_resume(), _CHECKED):
            if not (isinstance(self.folder, LocalPath) and (member.problems or member.has_lost_optimizer)):
                return member, damaged
            damaged.append(member)
        return None, damaged

    @cached_property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for member in reversed(self.line) for name in member.metrics))

    @cached_property
    def trainers_best(self) -> Member | None:
        newest = next((member.trainer_state for member in reversed(self.line) if TRAINER_STATE in member.names), None)
        return next((member for member in self.line if newest and member.name == newest.best), None)

    @cached_property
    def rule(self) -> Best | None:
        """What the job's `keep_best` said; or else the lowest loss, unless Trainer has a best of its own."""
        saved = (member.entry.manifest for member in reversed(self.line))
        recorded = next((parse_best(each.best_by) for each in saved if each and each.best_by), None)
        if recorded and recorded.metric in self.metric_names:
            return recorded
        if self.trainers_best:
            return None
        losses = list(filter(_VALIDATION_LOSS.fullmatch, self.metric_names))
        losses += ["loss"] * any("loss" in member.entry.metrics for member in self.line)  # Not Trainer's running one.
        return Best(losses[0]) if losses else None

    @cached_property
    def best(self) -> Member | None:
        return self.best_by(self.rule) if self.rule else self.trainers_best

    def best_by(self, rule: Best) -> Member | None:
        return next((self.line[index] for index in best_of(self.line, Best(rule.metric, rule.mode))), None)

    def require_metric(self, name: str) -> None:
        if name not in self.metric_names:
            raise UsageError(
                f"No checkpoint in {escape(self.folder)} has the metric '{escape(name)}'. "
                f"They have: {first_few(self.metric_names, 20) or 'none'}. `accel-ckpt score` records one."
            )

    def at_step(self, step: int, advice: str = "") -> Member:
        """One on the current line wins over one that was abandoned."""
        usable = [member for member in self.members if member.is_usable]
        if found := [member for member in reversed(usable) if member.step == step]:
            return min(found, key=lambda member: member.is_abandoned)
        steps = first_few(sorted({member.step for member in usable}, reverse=True), 20) or "none"
        raise UsageError(f"{escape(self.folder)} has no checkpoint of step {step}. It has: {steps}.{advice}")


def survey_of(folder: Location) -> Survey:
    survey = Survey(folder)
    if not survey.members and not folder.is_dir():
        raise UsageError(f"{escape(folder)} is not a folder. Give the folder that holds a run's checkpoints.")
    return survey


def entries_in_order(run: Location) -> list[RunEntry]:
    """As a survey orders them, without its further reads."""
    return [member.entry for member in _by_all_numbers(list(map(Member, _entries_below(run))))]


def _entries_below(run: Location) -> list[RunEntry]:
    """One without a number, such as `final`, does not hide those in `checkpoints`."""
    listed = list_run(run)
    unnumbered = [e for e in listed if e.number < 0 and e.name != "checkpoints" and e.state is not State.INCOMPLETE]
    found = find_run(run, [entry for entry in listed if entry not in unnumbered])
    return in_order([*found, *unnumbered]) if unnumbered else found


def _by_all_numbers(members: list[Member]) -> list[Member]:
    """Stock checkpoints come ordered by their last number, which is wrong for `step100-loss2.91` or for a date."""
    places = defaultdict[str, list[int]](list)
    for place, member in enumerate(members):
        if not member.entry.is_named_automatically:
            places[member.entry.series].append(place)
    for own in places.values():
        series = [members[place] for place in own]
        if not any(member.entry.manifest for member in series):
            for place, member in zip(own, _reordered(series), strict=True):
                members[place] = member
    return members


def _reordered(series: list[Member]) -> list[Member]:
    """Where the whole numbers in their names give another order, the times of their saves choose between the two.

    Where the names have only a decimal, as `loss2.91` has, their steps give the order, or else those times.
    """

    def numbers(member: Member) -> list[int]:
        return [int(number) for number in re.findall(r"\d{1,18}", _DECIMAL.sub("", member.name))]

    def time_of(member: Member) -> float:
        return member.created.timestamp() if member.created else 0

    def out_of_time(order: list[Member]) -> int:
        return sum(bool(a.created and b.created and a.created > b.created) for a, b in pairwise(order))

    has_decimal = bool(_DECIMAL.search(series[0].name))
    for member in series if has_decimal else ():
        member.ends_in_its_count = bool(re.search(r"(?<![\d.])\d+$", member.name))
    if has_decimal and len({tuple(numbers(member)) for member in series}) == 1:
        has_steps = all(member.known_step is not None for member in series)
        return sorted(series, key=lambda member: (member.step if has_steps else 0, time_of(member)))
    other = sorted(series, key=lambda member: (numbers(member), time_of(member) if has_decimal else 0))
    if other == series or out_of_time(other) > out_of_time(series):
        return series
    for member in series:
        member.ends_in_its_count = False
    return other


def _entries_in(folder: Location) -> list[RunEntry]:
    def is_part(name: str) -> bool:
        """DeepSpeed's own tags are checkpoints of a run; Accelerate's, and Trainer's one, are parts of a checkpoint."""
        is_own_tag = name.startswith("global_step") and not {MANIFEST, TRAINER_STATE} & set(folder.names())
        is_shards = STOCK_FOLDER.fullmatch(name) or name in ("optim", "optimizer", *roles_in(folder, [name]))
        return bool(is_shards) and not is_own_tag

    itself = list(filter(None, [entry_of(folder)]))
    return [entry for entry in _entries_below(folder) if not (itself and is_part(entry.name))] or itself
