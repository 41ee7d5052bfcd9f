"""Cutting a checkpoint down to its weights. That is a save over its folder, so it is whole or absent as any save is."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.companions import CONFIG
from accel_ckpt.checkpoint.contents import open_exactly, weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.commands.prune import files
from accel_ckpt.commands.prune.remove import as_listed
from accel_ckpt.commands.prune.safeguards import (
    holds,
    holds_a_changed_base,
    is_rounded,
    require_no_further_weights,
    weights_in,
)
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError, escape, unless_damaged
from accel_ckpt.export.of_checkpoint import ExportOptions, export_of
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.formats.names import INDEX_SUFFIX, TRAINER_STATE
from accel_ckpt.formats.state_dict import indexed_files
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.progress import ProgressCallback
from accel_ckpt.store import disk, unsharded_copy
from accel_ckpt.store.abilities import abilities_of
from accel_ckpt.store.checksums import Checker, is_needed, record_file
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST, SCORES, UNSHARDED, is_moving, read_manifest
from accel_ckpt.store.manifest import FileRecord, Manifest, ModelRecord, now
from accel_ckpt.store.own_files import require_written
from accel_ckpt.store.transaction import ByMarker
from accel_ckpt.view import ModelView


def cut_down(entry: Entry, advance: ProgressCallback = lambda _: None) -> None:
    """Raises Busy if it is in use, or no longer as it was listed."""
    with as_listed(entry) as transaction:
        if entry.is_plain_stock and not entry.scores:  # An earlier save's would count again once their witness is gone.
            (entry.path / SCORES).unlink(missing_ok=True)
        CutDown(entry, partial(files.saved_files, entry.path)).carry_out(transaction, advance)


class CutDown:
    """Keeps each trained model in one piece, frozen models, what save hooks wrote, and the small files.

    It reads the folder once and caches that. So `forecast`, which takes no lock and also works in a bucket, must not
    share an instance with `carry_out`. `saved_files` lists the files that are still as the save wrote them.
    """

    def __init__(self, entry: Entry, saved_files: Callable[[], list[str]]) -> None:
        self.entry, self._saved_files = entry, saved_files
        self._folder = LocalPath(entry.path) if isinstance(entry.folder, LocalPath) else entry.folder
        self._exports: dict[str, tuple[ExportPlan, ModelView]] = {}
        self._is_exact: dict[str, bool] = {}

    @cached_property
    def _checkpoint(self) -> SavedCheckpoint:
        if self._folder.is_file():
            raise UnsupportedError(f"{escape(self._folder)} is one file. Export its weights with `accel-ckpt convert`.")
        if (found := open_exactly(self._folder)) is None:
            raise UnsupportedError(f"{escape(self._folder)} holds no weights that accel_ckpt can read.")
        return found

    @property
    def _old(self) -> Manifest | None:
        return self._checkpoint.manifest

    @cached_property
    def _copy(self) -> dict[str, FileRecord]:
        """The files of its unsharded copy, if all are there."""
        return unsharded_copy.whole(self._folder, self._old) if self._old else {}

    @cached_property
    def _known(self) -> dict[str, FileRecord]:
        return (self._old.files if self._old else {}) | self._copy

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self._folder, self._known)

    @cached_property
    def _unchanged(self) -> set[str]:
        return set(self._saved_files()) - {MANIFEST, SCORES, COPY_MANIFEST}

    @cached_property
    def _files(self) -> set[str]:
        """The files that the checkpoint consists of."""
        present = self._unchanged - set(self._old.links if self._old else ())
        return present | self._spared | set(filter(is_needed, self._known))

    @cached_property
    def _spared(self) -> set[str]:
        """The files that a stock checkpoint's models are read from, but that were written after its save."""
        unsharded = (model for model in self._checkpoint.models.values() if not self._old and model.location.is_file())
        names = {relative_to(self._folder, file) for model in unsharded for file in model.reader.files()}
        return names - self._unchanged

    @cached_property
    def _trained(self) -> list[SavedModel]:
        models = self._checkpoint.models
        if self._old:
            return [models[record.name] for record in self._old.models if record.trained and record.path]
        if any(model.key and model.location.is_file() for model in models.values()):
            raise UnsupportedError(
                f"{escape(self._folder)} has several models in one file. Export each with `accel-ckpt convert --model`."
            )
        return [model for model in models.values() if model.key or model.view().trained is not False]

    def forecast(self) -> tuple[set[str], int]:
        """The files that would be deleted, and the bytes that conversions would add. It reads only headers."""
        added = 0
        for model in self._replaced:
            has_whole_model_at_top = "" in self._places(model) and self.entry.model
            if not (self._copy_of(model) or has_whole_model_at_top):
                view = model.view()
                added += sum(view.as_trained(name).nbytes for name in view.weights.keys() - view.aliases().keys())
        return self._to_delete, added

    def carry_out(self, transaction: ByMarker, advance: ProgressCallback) -> None:
        """Nothing is deleted until all that stays has been read and found sound."""
        kept = self._records(sorted(self._files - self._to_delete))
        found = {model.name: self._copy_of(model) or self._equal_file_of(model) for model in self._replaced}
        ranks = self._old.world_size if self._old else checks.stock_world_size(self._checkpoint)

        def commit() -> None:
            staging = transaction.staging
            staging.mkdir(exist_ok=True)
            paths = {m.name: found[m.name] or self._convert(m, staging, advance) for m in self._replaced}
            written = {name: record_file(LocalPath(staging / name)) for name in disk.payload_files(staging)}
            transaction.prepare(self._manifest(paths, kept | written, ranks))
            require_written(staging, written)
            require_written(self.entry.path, {name: kept[name] for name in kept if name not in self._checker.changed})
            transaction.commit()

        try:
            commit()
        except OSError as error:
            present = [file for name in self._to_delete if (file := self.entry.path / name).exists()]
            if error.errno not in disk.NO_SPACE or is_moving(self._folder) or not (present and all(found.values())):
                raise
            # The disk is full, but every model has a verified copy. Delete one file early to fit the manifest.
            transaction.settle()
            max(present, key=lambda file: file.stat().st_size).unlink()
            commit()

    def _path(self, model: SavedModel) -> str:
        return relative_to(self._folder, model.location)

    @cached_property
    def _replaced(self) -> list[SavedModel]:
        """The trained models whose files are deleted in favour of an unsharded copy.

        Shards always are. A single file is only if there is a copy, and no config beside it makes the folder loadable.
        """
        top = weights_file_in(self._folder)

        def is_replaced(model: SavedModel) -> bool:
            if self._path(model) in self._spared or holds_a_changed_base(self._checkpoint, model):
                return False
            if self._path(model) == top:
                return bool(self._copy_of(model)) and not (self._folder / CONFIG).is_file()
            return bool(self._copy_of(model) or (top and "" in self._places(model)))

        replaced = [model for model in self._trained if not model.location.is_file() or is_replaced(model)]
        for model in replaced:
            require_no_further_weights(self._checkpoint, model)
        return replaced

    @cached_property
    def _to_delete(self) -> set[str]:
        names = files.for_resuming(self._checkpoint, self._files)
        for model in self._replaced:
            names |= files.of_model(self._path(model), self._files) | self._files_of_rounded_copy(model)
        names |= self._outdated()
        return {name for name in names - self._spared if not self._is_changed_by_user(name)}

    def _is_changed_by_user(self, name: str) -> bool:
        return name in self._known and name not in self._unchanged and (self._folder / name).is_file()

    def _outdated(self) -> set[str]:
        """The conversions of an earlier cut, if a stock job has since saved new shards over it."""
        if self._old or not (earlier := unless_damaged(lambda: read_manifest(self._folder))):
            return set()
        sharded = {model.name for model in self._replaced if not model.location.is_file()}
        paths = [model.path for model in earlier.models if model.name in sharded and model.path]
        shards = (
            str(Path(path).with_name(name))
            for path in paths
            if path.endswith(INDEX_SUFFIX) and (self._folder / path).is_file()
            for name in indexed_files(self._folder / path)
        )
        return self._files.intersection([*paths, *shards])

    def _places(self, model: SavedModel) -> list[str]:
        """The folders in which the model's copy may lie, best first. Trainer's lies at the top."""
        is_trainers = TRAINER_STATE in self.entry.names and model is self._trained[0]
        own = f"{UNSHARDED}/{model.name}/"
        return ["", own] if is_trainers else [own]

    def _copy_of(self, model: SavedModel) -> str | None:
        """The weights file of the copy that its save made, unless `unsharded=` asked for a type that rounds them."""
        name = self._any_copy_of(model)
        if name is None:
            return None
        if name not in self._is_exact:
            self._is_exact[name] = not is_rounded(SavedModel("model", self._folder / name), model)
        return name if self._is_exact[name] else None

    def _any_copy_of(self, model: SavedModel) -> str | None:
        found = (place + weights_in(self._folder / place) for place in self._places(model))
        return next((name for name in found if name in self._copy), None)

    def _files_of_rounded_copy(self, model: SavedModel) -> set[str]:
        """The files of a copy in a lower precision, which a new conversion replaces."""
        file = self._any_copy_of(model)
        if file is None or self._copy_of(model):
            return set()
        beside = (name for name in self._copy if Path(name).parent == Path(file).parent)
        return {name for name in beside if ".safetensors" in name or Path(name).name == CONFIG}

    def _stays(self, name: str) -> bool:
        return (self._folder / name).is_file() and name not in self._to_delete

    def _equal_file_of(self, model: SavedModel) -> str | None:
        """A weights file that the library saved beside the shards, if it has their values."""
        for place in self._places(model):
            name = place + weights_in(self._folder / place)
            if name in self._files - self._to_delete and holds(self._folder / place, *self._export_of(model)):
                return name
        return None

    def _export_of(self, model: SavedModel) -> tuple[ExportPlan, ModelView]:
        if model.name not in self._exports:
            export = export_of(Origin(self._checkpoint, model), ExportOptions(), notes=[])
            self._exports[model.name] = export.plan, export.view
        return self._exports[model.name]

    def _convert(self, model: SavedModel, staging: Path, advance: ProgressCallback) -> str:
        """Writes the model in one piece, checks it, and returns the name of the new weights file."""
        plan, view = self._export_of(model)
        places = self._places(model)
        free = [place for place in places if not self._stays(place + weights_in(self._folder / place))]
        if not free:
            raise CheckpointError(
                f"{escape(self._folder / places[-1])} already holds weights that differ from the shards', and the "
                "converted model would replace them. Move that folder away, and prune again."
            )
        place = free[0]
        abilities_of(staging)
        lacking = {name: content for name, content in plan.files.items() if not self._stays(place + name)}
        replace(plan, files=lacking).write(view, staging / place, advance, model.location)
        written = LocalPath(staging / place)
        if not holds(written, plan, view):
            raise UnsupportedError(
                f"{escape(model.location)} was converted, but the result did not read back with the same values. "
                "The shards were kept."
            )
        return place + weights_in(written)

    def _records(self, names: list[str]) -> dict[str, FileRecord]:
        """Verifies these files, and returns their records. An edited one keeps its old record, and stays the user's."""
        if self._old:
            problems = list(filter(None, map(self._checker.problem_of, self._known.keys() & names)))
        else:
            to_check = checks.files_to_check(self._checkpoint).keys() & names
            problems = checks.check_files(self._checkpoint, to_check).problems
        if problems:
            raise DamageError(*problems)
        return {name: self._known.get(name) or record_file(self._folder / name) for name in names}

    def _manifest(self, paths: dict[str, str], records: dict[str, FileRecord], ranks: int) -> Manifest:
        if old := self._old:
            models = [record.model_copy(update={"path": paths.get(record.name, record.path)}) for record in old.models]
            changes = {"models": models, "optimizers": [], "schedulers": [], "nodes": None, "files": records}
            return old.model_copy(update=changes | {"weights_only": True})
        return Manifest(
            id=uuid.uuid4().hex,
            created=self.entry.created or now(),
            layout="trainer" if TRAINER_STATE in self.entry.names else "accelerate",
            step=max(self.entry.step, 0),
            optimizer_steps=max(self.entry.step, 0),
            world_size=ranks,
            models=[
                ModelRecord(name=name, trained=model in self._trained, path=paths.get(name) or self._path(model))
                for name, model in self._checkpoint.models.items()
            ],
            metrics=self.entry.trainer_state.metrics if self.entry.trainer_state else {},
            weights_only=True,
            was_stock=True,
            replaces=sorted(self._to_delete),
            spared=sorted(self._spared),
            files=records,
        )
