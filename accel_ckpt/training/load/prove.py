"""After a load: digests the live state again, and compares it with what was saved."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.training.backends import inventory as roles
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.inventory import Inventory, Key
from accel_ckpt.training.load.own_logic import loads_in_its_own_way
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.load.stock_digests import measure_files
from accel_ckpt.training.log import logger
from accel_ckpt.training.passes.tallies import Ledger
from accel_ckpt.training.state import digests
from accel_ckpt.training.state.digests import Digest
from accel_ckpt.training.state.values import OBJECT, OBJECT_BY_TEXT, of_value

Value: TypeAlias = Digest | float
_OTHER_ORIGINS = {roles.WEIGHT: (roles.ROUNDED, roles.MASTER), roles.MASTER: (roles.WEIGHT,)}
"""The other saved values that a live one may have come from, if their dtype is the same."""


@dataclass
class Report:
    """The digests of one rank's live state, or of a range of ranks'."""

    sums: proof.Sums
    values: dict[Key, set[Value]]
    opaque: set[Key]
    self_loading: set[Key]
    sums_in_files: proof.Sums
    """For a checkpoint without digests: those of the same spans in its files."""
    values_in_files: dict[Key, Value]

    def merge(self, later: "Report") -> "Report":
        proof.merge_sums(self.sums, later.sums)
        for key, values in later.values.items():
            self.values.setdefault(key, set()).update(values)
        self.opaque |= later.opaque
        self.self_loading |= later.self_loading
        proof.merge_sums(self.sums_in_files, later.sums_in_files)
        self.values_in_files |= later.values_in_files
        return self


def on_all_ranks(plan: LoadPlan, measure_own: Callable[[], Report]) -> None:
    """A collective. Raises if the live state is not the saved one, and else says what was proved."""
    plan.checkpoint.nodes.cluster.reduce("load_state", measure_own, Report.merge, partial(_judge, plan))


def measure(plan: LoadPlan, inventory: Inventory, ledger: Ledger | None = None) -> Report:
    """On every rank. Frozen weights that the checkpoint lacks were compared with its fingerprint before."""
    unsaved = {key for key in inventory.frozen if key.model not in plan.sources or plan.sources[key.model].lacks_frozen}
    inventory.spans = [(key, span) for key, span in inventory.spans if key not in unsaved]
    if not plan.digests:  # Our readers give only the first rank's copy to compare with.
        backends = {model.name: model.backend for model in plan.models}
        inventory.spans = [(k, s) for k, s in inventory.spans if not k.model or backends[k.model].span_in_view(s)]
    recorded = plan.digests.values if plan.digests else {}
    values: dict[Key, Value] = {key: of_value(state, recorded.get(key)) for key, state in inventory.objects.items()}
    values |= inventory.numbers
    rank, is_same_world = plan.checkpoint.nodes.cluster.rank, plan.checkpoint.world == plan.world
    own_keys = {key[:3]: key for key in recorded if key.rank == rank and is_same_world}

    def as_saved(key: Key) -> Key:
        return own_keys.get(key[:3], key)

    parts_in_files, values_in_files = ([], {}) if plan.digests else measure_files(plan, inventory)
    measured = digests.measure_all([span for _, span in inventory.spans], ledger)
    return Report(
        proof.add_up([(as_saved(key), part) for (key, _), (part, _) in zip(inventory.spans, measured, strict=True)]),
        {as_saved(key): {value} for key, value in values.items()},
        inventory.opaque | unsaved,
        inventory.self_loading,
        proof.add_up(parts_in_files),
        values_in_files,
    )


def _judge(plan: LoadPlan, report: Report) -> None:
    saved = plan.digests or proof.Digests()
    if not plan.digests:
        in_files = proof.digests_in(report.sums_in_files)
        saved.values = report.values_in_files | {key: found.pop() for key, found in in_files.items() if found}
    live: dict[Key, set[Value]] = {key: {*found} for key, found in proof.digests_in(report.sums).items()}
    for key, values in report.values.items():
        live.setdefault(key, set()).update(values)
    comparison = _StateComparison(plan, saved, report.opaque, report.self_loading)
    comparison.compare(live)
    folder = plan.checkpoint.path
    if wrong := comparison.wrong:
        raise CheckpointError(
            f"After loading {folder}, the job's state is not the one that was saved. These differ: "
            f"{first_few(wrong, 10)}. The files are sound, so a loader has dropped or misplaced them, and this "
            "job must not train on. Build it as the job that saved them did, with the same library versions."
        )
    for reason, keys in comparison.doubtful.items():
        logger.warning(f"After loading {folder}, these are not as they were saved: {first_few(keys)}. {reason}")
    against = "their digests" if plan.digests else "the files"
    proved = comparison.proved
    message = f"Proved {proved['tensors']} tensors and {proved['values']} other values against {against} in {folder}."
    if comparison.passed_over:
        passed_over = ", ".join(f"{count} {reason}" for reason, count in comparison.passed_over.items())
        message += f" Not compared: {passed_over}."
    logger.info(message)


@dataclass
class _StateComparison:
    """Sorts each key into proved, passed over (not comparable), doubtful (a warning) or wrong (an error)."""

    plan: LoadPlan
    saved: proof.Digests
    opaque: set[Key]
    self_loading: set[Key]
    proved: Counter[str] = field(default_factory=Counter)
    passed_over: Counter[str] = field(default_factory=Counter)
    wrong: list[Key] = field(default_factory=list)
    doubtful: dict[str, list[Key]] = field(default_factory=dict)

    def compare(self, live: dict[Key, set[Value]]) -> None:
        values = self.saved.values
        stepped = {(key.model, key.name) for key in values if key.role in (roles.WEIGHT, roles.MASTER)}
        stepped &= {(key.model, key.name) for key in live if key.role == roles.WEIGHT}
        # Our readers cannot name every slot in a stock checkpoint, so there only a slot that they found can differ.
        with_slots = {key.model for key in values if self.plan.digests and (key.is_slot or key.role == roles.OPTION)}
        for key in {**live, **values, **dict.fromkeys(self.opaque)}:
            is_known = (key.model, key.name) in stepped or key.rank is not None
            if key not in live and key not in self.opaque and not (key.is_slot and is_known):
                self._note_absent(key)
            elif reason := self._why_not_compared(key, live.get(key)):
                self.passed_over[reason] += 1
            elif key not in live:
                self._differs(key)
            elif expected := self._expected(key):
                self._compare_one(key, live[key], expected)
            elif not (key.is_slot and is_known and key.model in with_slots):
                self.passed_over["that the checkpoint has no record of"] += 1
            elif not all(map(_is_blank, live[key])):  # An optimizer may make its slots before its first step.
                self._differs(key)

    def _note_absent(self, key: Key) -> None:
        if key.rank and key.role == roles.REGISTERED and self.plan.checkpoint.world != self.plan.world:
            reason = f"Each of {self.plan.checkpoint.world} ranks had its own, and now all have rank 0's."
            self.doubtful.setdefault(reason, []).append(key)
        elif key.role in (roles.WEIGHT, roles.BUFFER) and key.rank is None and self.plan.loads(key.model):
            self.passed_over["that this job's model has no name for"] += 1

    def _why_not_compared(self, key: Key, found: set[Value] | None) -> str | None:
        plan, options, model = self.plan, self.plan.options, self.plan.model(key.model)
        if self.saved.by_hooks and key._replace(rank=None) in self.saved.by_hooks:
            return "that your own code saves and loads"
        if key in self.opaque and key.role == roles.WEIGHT and key not in self.saved.values:
            return "frozen weights that the save left out"
        is_trained = options.with_optimizer and (model is None or model.has_optimizer)
        is_asked_for = options.with_schedule if key.role == roles.SCHEDULE else is_trained
        if key.role == roles.MASTER and options.weights_alone:
            is_asked_for = True
        if not plan.loads(key.model) or not (key.is_of_the_model or key.role == roles.REGISTERED or is_asked_for):
            return "that this load leaves out"
        is_moved = plan.checkpoint.world != plan.world or plan.is_resharded(key.model)
        is_hidden = self.opaque and key.is_slot and key._replace(role=roles.MASTER) in self.opaque
        if key in self.opaque or is_hidden or found == set() or (key.rank is not None and key.is_slot and is_moved):
            return "in a layout that cannot be digested"
        return None

    def _expected(self, key: Key) -> list[Value]:
        keys = [key, *(key._replace(role=role) for role in _OTHER_ORIGINS.get(key.role, ()))]
        return [self.saved.values[other] for other in keys if other in self.saved.values]

    def _compare_one(self, key: Key, found: set[Value], expected: list[Value]) -> None:
        first = next(iter(found))
        if isinstance(first, Digest):
            expected = [value for value in expected if isinstance(value, Digest) and value.dtype == first.dtype]
        if not expected:
            self.passed_over["in another dtype"] += 1
        elif found.issubset(expected) or set(map(repr, found)) <= set(map(repr, expected)):  # NaN equals NaN here.
            is_tensor = isinstance(first, Digest) and first.dtype not in (OBJECT, OBJECT_BY_TEXT)
            self.proved["tensors" if is_tensor else "values"] += 1
        elif self._is_cast(key, first):
            self.passed_over["in another dtype"] += 1
        else:
            self._differs(key, found)

    def _is_cast(self, key: Key, live: Value) -> bool:
        """A library's own loader casts the saved working weight, even where a master of the live dtype was saved."""
        saved = self.saved.values.get(key)
        if key.role != roles.WEIGHT or self.plan.is_resharded(key.model):
            return False
        return isinstance(saved, Digest) and isinstance(live, Digest) and saved.dtype != live.dtype

    def _differs(self, key: Key, found: set[Value] | None = None) -> None:
        is_number = not any(isinstance(value, Digest) for value in (*(found or ()), self.saved.values.get(key)))
        if is_number and self.plan.is_resharded(key.model) and not (found and self._is_lost_count(key, found)):
            self.passed_over["counters that the new layout keeps in another way"] += 1
        elif excuse := self._excuse_for(key):
            self.doubtful.setdefault(excuse, []).append(key)
        else:
            self.wrong.append(key)

    def _excuse_for(self, key: Key) -> str | None:
        """Why the value may differ on purpose."""
        options, model = self.plan.options, self.plan.model(key.model)
        is_up_to_its_owner = key.role in (roles.REGISTERED, roles.EXTRA_STATE, roles.OPTION)
        if is_up_to_its_owner or key in self.self_loading or (model and loads_in_its_own_way(model, key)):
            return "They have load code of their own, which may do that on purpose."
        if key.is_of_the_model and not options.strict:
            return "strict=False allows that."
        has_hooks = options.has_hooks if key.is_of_the_model else options.has_optimizer_hooks
        if has_hooks:
            return "Your load hook or Trainer subclass loaded them, and may do that on purpose."
        return None

    def _is_lost_count(self, key: Key, found: set[Value]) -> bool:
        """Whether it is a step count that no saved parameter had. ZeRO has one for a group, so any one's will do."""
        counts = {value for other, value in self.saved.values.items() if other[:2] == key[:2]}
        return key.role == "step" and bool(counts) and not found <= counts


def _is_blank(value: Value) -> bool:
    return value == (digests.of_zeros(value.dtype, value.numel) if isinstance(value, Digest) else 0)
