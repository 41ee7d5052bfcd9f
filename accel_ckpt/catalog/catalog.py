"""A run's folder as every job and command sees it: its checkpoints in order, each with one state."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from typing_extensions import Self

from accel_ckpt.catalog import lineage, membership
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.lineage import Line
from accel_ckpt.catalog.listing import list_run
from accel_ckpt.catalog.order import in_order
from accel_ckpt.checkpoint.contents import latest_tag
from accel_ckpt.errors import DamageError, StrEnum, UnsupportedError, UsageError, escape, first_few
from accel_ckpt.formats.names import AUTOMATIC_FOLDER, CLOSING_FILES, TRAINER_STATE, TRAINING_ARGUMENTS
from accel_ckpt.location import Location
from accel_ckpt.store.folder import RECOVERY_REPORT, Form

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Lineage


class State(StrEnum):
    COMPLETE = "complete"
    STOCK = "stock"
    WEIGHTS_ONLY = "weights only"
    NOT_FINITE = "not finite"
    DAMAGED = "damaged"
    INCOMPLETE = "incomplete"
    ABANDONED = "abandoned"
    NOT_IN_RUN = "not in run"
    NEWER_FORMAT = "newer format"
    UNREADABLE = "unreadable"


_BROKEN = (State.DAMAGED, State.INCOMPLETE)


class Catalog:
    def __init__(
        self,
        folder: Location,
        entries: Iterable[Entry],
        records: Sequence[Line] = (),
        trainer: int | None = None,
        looks: bool = True,
    ) -> None:
        """`records` are the run's line records. With `trainer`, only what that Trainer of the script saved is the run.

        With `looks=False`, no checkpoint is opened to find damage. Jobs use that, since they check all that they load.
        """
        listed = list(entries)
        self.folder, self._looks = folder, looks
        self.latest = latest_tag(folder) if any(entry.is_tag for entry in listed) else None
        self.entries = in_order(listed, self.latest)
        """Oldest first."""
        runs = self._run_ids(records)
        is_lone = len(listed) == 1 and str(listed[0].folder) == str(folder)
        self.strangers = {} if is_lone else membership.strangers_among(self.entries, runs, trainer, self.latest)
        """The entries that do not belong to the run, each with the reason."""
        self.own = [entry for entry in self.entries if entry not in self.strangers]
        own_records = [
            record
            for record in records
            if record.lineage and record.lineage.run in runs and trainer in (None, record.lineage.trainer)
        ]
        self.line = Line.of(self.own, own_records)

    def _run_ids(self, records: Sequence[Line]) -> set[str]:
        lineages = [entry.lineage for entry in self.entries if entry.lineage]
        # Where the manifests alone tell the runs, a record of another run is only a leftover.
        if not lineages or any(entry.form is Form.STOCK for entry in self.entries):
            lineages += [record.lineage for record in records if record.lineage]
        if not lineages:
            return set()
        places = [lineage.place_of(self.folder), lineage.place_of(self.folder / AUTOMATIC_FOLDER)]
        return membership.identities(lineages, places, self.folder.name)

    @classmethod
    def read(cls, folder: Location) -> Self:
        """`folder` is a run's folder, or a single checkpoint."""
        entries = list_run(folder)
        if not entries and not folder.is_dir():
            raise UsageError(f"{escape(folder)} is not a folder. Give the folder that holds a run's checkpoints.")
        return cls(folder, entries, lineage.read_records(lineage.records_folder(folder, entries)))

    @property
    def home(self) -> Location:
        """The folder that holds the run's line records, and the checkpoints that a resume has set aside."""
        return lineage.records_folder(self.folder, self.entries)

    def state(self, entry: Entry) -> State:
        if entry in self.strangers:
            return State.NOT_IN_RUN
        if not self.is_finished(entry):
            return State.INCOMPLETE
        if not self.line.holds(entry):
            return State.ABANDONED
        if self._looks and not entry.error and entry.problems:
            return State.DAMAGED
        if isinstance(entry.error, DamageError):
            return State.DAMAGED
        if entry.error:
            return State.NEWER_FORMAT if isinstance(entry.error, UnsupportedError) else State.UNREADABLE
        if entry.health in ("inf", "nan"):
            return State.NOT_FINITE
        if entry.is_weights_only or self.has_lost_its_optimizer(entry):
            return State.WEIGHTS_ONLY
        return State.COMPLETE if entry.manifest else State.STOCK

    def is_finished(self, entry: Entry) -> bool:
        """Whether its save has ended. A stock save has not if it lacks the files that its library writes last."""
        if not entry.is_plain_stock or not CLOSING_FILES.isdisjoint(entry.names) or RECOVERY_REPORT in entry.names:
            return entry.form is not Form.INCOMPLETE
        is_trainers = TRAINING_ARGUMENTS in entry.names and entry.is_named_automatically
        return not (is_trainers or entry.series in self._closed_series)

    def has_lost_its_optimizer(self, entry: Entry) -> bool:
        """Whether a stock Accelerate checkpoint lacks the optimizer that the others have. Loading it would fail."""
        if not entry.is_plain_stock or TRAINER_STATE in entry.names or "optimizer.bin" in entry.names:
            return False
        if RECOVERY_REPORT in entry.names:  # The manager goes on from what `recover` has left.
            return False
        return entry.series in self._series_with_optimizer and not entry.has_optimizer

    @cached_property
    def _closed_series(self) -> set[str]:
        return {e.series for e in self.entries if e.is_plain_stock and not CLOSING_FILES.isdisjoint(e.names)}

    @cached_property
    def _series_with_optimizer(self) -> set[str]:
        return {entry.series for entry in self.entries if "optimizer.bin" in entry.names}

    @cached_property
    def series(self) -> str | None:
        """The pattern of the run's numbered names, as in `Entry.series`."""
        return membership.main_series(self.own, self.latest)

    @cached_property
    def on_line(self) -> list[Entry]:
        """The run's checkpoints that it has not abandoned, oldest first. A stock one among them may be unfinished."""
        return [entry for entry in self.own if entry.form is not Form.INCOMPLETE and self.line.holds(entry)]

    @cached_property
    def counted(self) -> list[Entry]:
        """What `keep_last` and `keep_best` count: the line, and the checkpoints that their own job went back from."""
        usable = (entry for entry in self.own if self.is_finished(entry) and not entry.error)
        return [entry for entry in usable if self.line.holds(entry) or self.line.has_superseded(entry)]

    @cached_property
    def trainers_best(self) -> Entry | None:
        with_state = [entry for entry in self.on_line if TRAINER_STATE in entry.names]
        state = with_state[-1].trainer_state if with_state else None
        if state is None:
            return None
        return next((entry for entry in reversed(self.counted) if entry.base_name == state.best), None)

    @cached_property
    def lightnings_best(self) -> list[Entry]:
        """As the newest checkpoint that records any names them."""
        names = next((entry.lightnings_best for entry in reversed(self.on_line) if entry.lightnings_best), set())
        return [entry for entry in self.own if entry.name in names]

    @cached_property
    def resumed(self) -> Entry | None:
        """The checkpoint that a resume would take, unless its full checksums show damage."""
        found = next((entry for entry in resume_order(self) if self.state(entry) not in _BROKEN), None)
        return None if found and found.error else found

    def at_step(self, step: int, advice: str = "") -> Entry:
        """The checkpoint of this step. One on the current line wins over one that was abandoned."""
        usable = [entry for entry in self.own if self.is_finished(entry) and not entry.error]
        if found := [entry for entry in reversed(usable) if entry.step == step]:
            return max(found, key=self.line.holds)
        steps = first_few(sorted({entry.step for entry in usable}, reverse=True), 20) or "none"
        raise UsageError(f"{escape(self.folder)} has no checkpoint of step {step}. It has: {steps}.{advice}")

    def new_lineage(self, run: Location) -> "Lineage":
        return lineage.new_lineage(run, self.line, self.own)

    def going_on_from(self, parent: Entry, fresh: "Lineage") -> "Lineage":
        """`fresh` with the ancestry of a save that follows `parent`, which need not be in this catalog."""
        listed = next((entry for entry in self.own if entry.key == parent.key), None)
        ordered = self.own if listed else in_order([*self.own, parent], self.latest)
        return lineage.going_on_from(listed or parent, ordered, self.line, fresh)


def resume_order(catalog: Catalog, weights_suffice: bool = False) -> Iterator[Entry]:
    """The order in which to try the run's checkpoints: finite ones newest first, and then those with Inf.

    Inf may be intended, as in a table of forbidden transitions. Broken checkpoints are included, so that the caller can
    report them. With `weights_suffice`, those cut down are included, and broken ones only if their weights are intact.
    """
    for healths in ((None, "finite"), ("inf",)):
        for entry in reversed(catalog.on_line):
            if entry.health not in healths:
                continue
            state = catalog.state(entry)
            if weights_suffice:
                is_candidate = state not in _BROKEN or (state is State.DAMAGED and entry.has_intact_weights)
            else:
                is_candidate = state is not State.WEIGHTS_ONLY and not entry.is_weights_only
            if is_candidate:
                yield entry
