"""Before the commit: saves the live state that the library's files leave out, checks for gaps, and digests it all."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError, first_few
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MODEL_INFO
from accel_ckpt.store.manifest import Health, worst
from accel_ckpt.store.model_info import BASES, DIGESTS, FINGERPRINT, REST
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.inventory import (
    BUFFER,
    EXTRA_STATE,
    FOUND,
    MASTER,
    ROUNDED,
    WEIGHT,
    Inventory,
    Key,
    unsaved_slots,
)
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.load.live_names import under_live_names
from accel_ckpt.training.log import logger
from accel_ckpt.training.passes.sources import Source
from accel_ckpt.training.save import own_values
from accel_ckpt.training.save.bases import Bases, OwnSamples
from accel_ckpt.training.save.frozen import FrozenDigests
from accel_ckpt.training.save.parts import SavedParts
from accel_ckpt.training.staging.writer import Writer
from accel_ckpt.training.state import digests
from accel_ckpt.training.state.digests import Digest, Sharing, Span
from accel_ckpt.training.state.values import of_value
from accel_ckpt.view import ModelView

_Item = tuple[Key, Span, Source]


@dataclass
class CoverageReport:
    """What one rank, or a range of ranks, has found out about the state that it has saved."""

    sums: proof.Sums
    numbers: dict[Key, float]
    not_finite: dict[Key, Health]
    samples: dict[str, OwnSamples]

    def merge(self, later: "CoverageReport") -> "CoverageReport":
        proof.merge_sums(self.sums, later.sums)
        self.numbers = later.numbers | self.numbers
        for key, health in later.not_finite.items():
            self.not_finite[key] = worst([health, self.not_finite.get(key, "finite")])
        for name, samples in later.samples.items():
            self.samples.setdefault(name, OwnSamples()).merge(samples)
        return self


class Coverage:
    """One rank's check of one save. After `take_stock` it reads nothing that training changes."""

    def __init__(
        self,
        models: list[LiveModel],
        parts: SavedParts,
        writer: Writer,
        never_finite: set[Key],
        frozen: FrozenDigests,
        bases: Bases,
    ) -> None:
        self._never_finite, self._frozen, self._bases = never_finite, frozen, bases
        self._samples: dict[str, OwnSamples] = {}
        self._models, self._parts, self._writer = {model.name: model for model in models}, parts, writer
        self._records = {record.name: record for record in parts.models}
        self._digests, self._inventory = proof.Digests(), Inventory()
        self._per_rank: dict[Key, Any] = {}
        """What may differ from rank to rank, though the library saves only rank 0's."""
        self._measured: proof.Parts = []
        self._live: list[_Item] = []
        """What has no snapshot, and so is digested on the training thread."""
        self._copied: list[_Item] = []
        """What is digested from the snapshot."""
        self._not_finite: dict[Key, Health] = {}
        self.health: Health = "finite"
        """Of all ranks' state, once the commit is prepared."""
        self._needed: list[Key] = []
        """What the library's files must hold."""
        self._left_out: set[Key] = set()
        """Frozen weights that the model's own code does not save, such as the base inside a SentenceTransformer."""

    def take_stock(self, found: Callable[[], dict[Key, Any]]) -> dict[Key, Digest]:
        """Call it on the training thread, once the writer has the state. Returns digests of what may differ by rank."""
        self._frozen.begin()
        with self._writer.guard(DIGESTS):
            self._inventory = self._parts.take_stock()
            self._inventory.objects |= found()
            self._per_rank = self._classify()
            return {key: of_value(value) for key, value in self._per_rank.items()}
        return {}

    def compare_ranks(self, groups: list[own_values.Alike]) -> dict[int, list[Key]]:
        """On rank 0. Returns what each rank has to save for itself."""
        differences = own_values.differences(groups)
        self._digests.values |= groups[0].digests
        for rank, differing in differences.items():
            self._digests.values |= {key._replace(rank=rank): digest for key, digest in differing.items() if digest}
        return {rank: list(differing) for rank, differing in differences.items()}

    def save_own(self, keys: list[Key]) -> None:
        """Saves this rank's own values. One that it lacks is saved as None, or a load would give it rank 0's."""
        per_rank, self._per_rank = self._per_rank, {}
        if keys:
            own = {key: per_rank.get(key) for key in keys}
            self._writer.save(proof.own_rest(self._writer.rank), proof.as_rest(own))

    def _classify(self) -> dict[Key, Any]:
        """Decides for each value where it is saved and when it is digested. Returns what may differ by rank."""
        inventory, is_first_rank = self._inventory, self._writer.rank == 0
        objects = inventory.objects.items()
        per_rank = {key: state for key, state in objects if not self._is_skipped(key) and self._is_saved(key)}
        rest = {key: state for key, state in per_rank.items() if key.role in (EXTRA_STATE, FOUND)}
        for key, span in inventory.spans:
            is_replica = span.sharing is Sharing.REPLICA
            if not self._is_skipped(key):
                if not self._is_saved(key):
                    continue
                if is_replica and self._is_outside_files(key):
                    if key in inventory.frozen and not self._records[key.model].skipped:
                        self._left_out.add(key)
                    else:
                        rest[key] = span.holder
                elif is_first_rank and key.model and key.rank is None:
                    self._needed.append(key)
                if is_replica and key.role == BUFFER:
                    per_rank[key] = span.holder
                    continue
            if is_first_rank or not is_replica:
                self._queue_for_digest(key, span)
        if is_first_rank:
            self._save_rest(rest)
        inventory.numbers = {key: number for key, number in inventory.numbers.items() if self._is_saved(key)}
        self._measure(self._live)
        inventory.spans, self._live = [], []
        return per_rank

    def _save_rest(self, rest: dict[Key, Any]) -> None:
        """On rank 0. It adds the slots that an optimizer's own state dict leaves out."""
        for model in self._models.values():
            if self._parts.has_optimizer and model.backend.is_replicated:
                rest |= unsaved_slots(model, self._writer.has_saved)
            _ = model.state_names  # Cached now, since the writer thread must not look at the live model.
        if rest:
            self._digests.in_rest = set(rest)
            self._writer.save(REST, proof.as_rest(rest))

    def _is_skipped(self, key: Key) -> bool:
        """Whether it is a frozen weight of which the checkpoint keeps only a fingerprint."""
        record = self._records.get(key.model)
        is_asked = record is not None and record.skipped and (not record.trained or key in self._inventory.frozen)
        return is_asked or key in self._left_out

    def _is_saved(self, key: Key) -> bool:
        """Whether this save is to hold it. If the user's own code has taken it over, that is noted for the load."""
        parts = self._parts
        if key.is_of_the_model:
            is_taken_over = key.name in parts.taken_by_hooks.get(key.model, ())
        else:
            is_taken_over = parts.optimizer_is_hooks
        if is_taken_over:
            self._digests.by_hooks.add(key)
            return False
        return key.is_of_the_model or parts.has_optimizer

    def _is_outside_files(self, key: Key) -> bool:
        if key.role not in (WEIGHT, BUFFER) or key in self._inventory.mastered:
            return False
        return not key.model or key.name not in self._parts.in_files.get(key.model, self._models[key.model].state_names)

    def _queue_for_digest(self, key: Key, span: Span) -> None:
        source = digests.source_of(span)
        if copy := self._writer.copy_of(source):
            self._copied.append((key, span, copy))
        elif self._writer.copies_state and key.role == WEIGHT and self._is_skipped(key):
            self._measured += self._frozen.add(key, span)
        else:
            self._live.append((key, span, source))
        if self._is_skipped(key) and self._records[key.model].trained:
            own = self._samples.setdefault(key.model, OwnSamples())
            self._bases.add(own, self._models[key.model], key.name, span)

    def _measure(self, items: list[_Item]) -> None:
        found = digests.measure_all([span for _, span, _ in items], self._writer.ledger, [each for *_, each in items])
        for (key, _, _), (part, health) in zip(items, found, strict=True):
            self._measured.append((key, part))
            if health != "finite" or self._never_finite:
                self._note_health(key, health)

    def _note_health(self, key: Key, health: Health) -> None:
        is_trained = key.role not in (BUFFER, ROUNDED) and key not in self._inventory.frozen
        if is_trained and (not key.model or self._records[key.model].trained):
            weight = key._replace(role=WEIGHT if key.role == MASTER else key.role, rank=None)
            if health == "finite":  # It may have been given its first values only later.
                self._never_finite.discard(weight)
            elif weight not in self._never_finite:
                self._not_finite[key] = health

    def expect_copies(self) -> None:
        """Call it before the snapshot is written, so that the copies are digested on their way to the files."""
        for _, span, source in self._copied:
            digests.expect(span, source, self._writer.ledger)

    def measure(self) -> CoverageReport:
        """Call it once the writer has finished."""
        self._measure(self._copied)
        self._copied = []
        sums = proof.add_up(self._measured + self._frozen.measure())
        return CoverageReport(sums, self._inventory.numbers, self._not_finite, self._samples)

    def record(self, report: CoverageReport, folder: Path) -> Health:
        """On rank 0, once all ranks have written. Raises if the files have a gap, and else writes the digests."""
        values, staging = self._digests.values, self._writer.staging
        values |= {key: found.pop() for key, found in proof.digests_in(report.sums).items() if len(found) == 1}
        values |= report.numbers
        if lacking := [key for name in self._records for key in self._lacking(name)]:
            raise CheckpointError(
                f"The save to {folder} would not hold the {first_few(lacking)}, so it was not committed. "
                "Earlier checkpoints are untouched. Check any code that changes what the model or the optimizer saves."
            )
        for name in self._records:
            if fingerprint := self._fingerprint(name):
                disk.write_new(staging / MODEL_INFO / name / FINGERPRINT, json.dumps(fingerprint).encode())
        self._record_bases(report.samples)
        self._digests.classes = self._writer.classes
        self._digests.values = {key: value for key, value in values.items() if not self._is_skipped(key)}
        disk.write_new(staging / DIGESTS, self._digests.to_bytes())
        if report.not_finite:
            logger.warning(
                f"The state being saved to {folder} is not finite: there is NaN or Inf in the "
                f"{first_few(report.not_finite, 3)}. The run seems to have diverged. "
                "Its last finite checkpoint is kept, and a resume goes back to that."
            )
        return worst(report.not_finite.values())

    def _record_bases(self, samples: dict[str, OwnSamples]) -> None:
        bases = {name: samples[name].complete()._asdict() for name in sorted(samples)}
        if bases:
            disk.write_new(self._writer.staging / BASES, json.dumps(bases, separators=(",", ":")).encode())

    def _fingerprint(self, name: str) -> dict[str, tuple[str, int]]:
        """Of a frozen model, or of the frozen weights that were left out."""
        keys = [key for key in self._digests.values if key.model == name and key.role in (WEIGHT, BUFFER)]
        if self._records[name].trained:
            keys = list(filter(self._is_skipped, keys))
        elif any(key.model == name for key in self._inventory.opaque):
            return {}
        state_names, fingerprint = self._models[name].state_names, {}
        for key in keys:
            digest = self._digests.values[key]
            if isinstance(digest, Digest) and key.rank is None:
                fingerprint[state_names.get(key.name, key.name)] = digest.dtype, digest.crc
        return fingerprint

    def _lacking(self, name: str) -> list[Key]:
        """What the model's files should hold and do not. It reads their headers back, as a load would."""
        backend, path = self._models[name].backend, self._records[name].path
        needed = [key for key in self._needed if key.model == name]
        if backend.is_replicated:  # What its optimizer leaves out is in the rest, and so is all that its files lack.
            needed = [key for key in needed if key.is_of_the_model and name not in self._parts.in_files]
        if not needed or path is None:
            return needed
        staging = LocalPath(self._writer.staging)
        optimizer = next((staging / part.path for part in self._parts.optimizers if part.model == name), None)
        try:
            saved = SavedModel(name, staging / path, optimizer, staging / MODEL_INFO / name)
            view = saved.view(not backend.is_replicated)
            if path.endswith((".safetensors", ".index.json")) and not backend.is_replicated:  # An export.
                view = under_live_names(self._models[name], view)
        except (UnsupportedError, DamageError):  # Only its own library reads it. The load's proof still holds.
            return []
        has_optimizer = optimizer is not None or bool(view.trained)
        return [key for key in needed if not _holds(view, key, self._models[name].names_of(key.name), has_optimizer)]


def _holds(view: ModelView, key: Key, names: set[str], has_optimizer: bool) -> bool:
    if key.is_of_the_model or key.role == MASTER:
        return not view.weights.keys().isdisjoint(names)
    if view.optimizer is None or view.optimizer.opaque:  # bitsandbytes packs its slots into one of another name.
        return has_optimizer
    return any(key.role in {**view.optimizer.slots.get(n, {}), **view.optimizer.scalars.get(n, {})} for n in names)
