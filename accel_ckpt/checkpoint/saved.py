"""A checkpoint at rest: which models it holds, where each lies, and its view."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from accel_ckpt.errors import (
    CheckpointError,
    DamageError,
    Problem,
    UnsupportedError,
    UsageError,
    as_damage,
    escape,
    first_few,
)
from accel_ckpt.formats.dcp.folder import read_dcp
from accel_ckpt.formats.names import LIGHTNING_SUFFIX, WEIGHTS_FILE, WEIGHTS_NAMES
from accel_ckpt.formats.optimizers import name_optimizer
from accel_ckpt.formats.reader import Reader
from accel_ckpt.formats.registry import reader_for
from accel_ckpt.formats.text import read_json
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.zero.files import ZeroFiles
from accel_ckpt.formats.zero.shards import ZeroReader
from accel_ckpt.location import Location
from accel_ckpt.store.folder import ITSELF, MODEL_INFO, RECOVERY_REPORT, Form, committed_files, form_of, read_manifest
from accel_ckpt.store.model_info import read_parameters
from accel_ckpt.store.reading import ReadHandle, pinned
from accel_ckpt.store.remains import Remains, read_remains
from accel_ckpt.store.saved_over import is_saved_over
from accel_ckpt.view import Groups, ModelView, OptimizerView

if TYPE_CHECKING:
    from accel_ckpt.store.checksums import Checker
    from accel_ckpt.store.manifest import Manifest

_POSITIONED = [
    r"pytorch_model(?:_(\d+))?",
    r"pytorch_model_fsdp_(\d+)",
    r"pytorch_model_fsdp(?:_(\d+))?\.bin",
    r"model(?:_(\d+))?\.safetensors",
    r"pytorch_model(?:_(\d+))?\.bin",
]
"""How Accelerate names the model at each position of `prepare`, best first."""


def suffix(position: int) -> str:
    return f"_{position}" if position else ""


@dataclass
class SavedModel:
    name: str
    location: Location
    """Its file or folder, in any format."""
    optimizer: Location | None = None
    """Its optimizer's file or DCP folder, if that is separate from the model's."""
    info: Location | None = None
    """The folder in which our save recorded its config, its parameters and its export plan."""
    key: str | None = None
    """Its outer key, in a DCP folder or a torch file that holds several models."""

    @cached_property
    def reader(self) -> Reader:
        return reader_for(self.location, self.key)

    @property
    def zero_shards(self) -> ZeroFiles | None:
        """For code that works on DeepSpeed's files alone."""
        return self.reader.shards if isinstance(self.reader, ZeroReader) else None

    def problems(self) -> list[Problem]:
        """Missing, truncated and mixed-up files, as far as they show without reading tensors."""
        try:
            return self.reader.problems()
        except DamageError as error:
            return list(error.problems)
        except UnsupportedError:  # What we cannot read need not be damaged. Whatever needs its view is told why.
            return []

    @cached_property
    def listed(self) -> tuple[dict[str, str], Groups]:
        """Its ties and its optimizer's groups, as far as the save listed them."""
        return read_parameters(self.info)

    def view(self, with_optimizer: bool = False, groups: Groups | None = None) -> ModelView:
        """`groups` is the caller's guess at the optimizer's parameters, for checkpoints that do not name them."""
        ties, listed_groups = self.listed
        groups = listed_groups or groups
        view = self.reader.view(groups)
        for alias, owner in ties.items():
            if owner in view.weights:
                view.weights[alias] = view.weights[owner]
        if with_optimizer and view.optimizer is None:
            view.optimizer = read_optimizer(self.optimizer, view, groups) if self.optimizer else self.reader.optimizer()
        return view.with_clean_names()


def read_optimizer(location: Location, view: ModelView, groups: Groups | None) -> OptimizerView | None:
    if location.is_dir():
        return read_dcp(location).optimizer_of(view)
    with as_damage("an optimizer's state", location):
        saved = read_torch_file(location).value
        by_name = [group["params"] for group in saved["param_groups"]]
        if all(isinstance(name, str) for names in by_name for name in names):  # FSDP puts names in place of positions.
            groups = by_name
        return None if groups is None else name_optimizer(saved, groups, view.weights)


@dataclass
class SavedCheckpoint:
    folder: Location
    """Where its files are. If a commit was interrupted, each file is found wherever that has left it."""
    models: dict[str, SavedModel]
    manifest: "Manifest | None" = None
    notes: list[str] = field(default_factory=list)
    """Messages for the user on the choices that were made while finding it."""
    is_whole_folder: bool = True
    """False when one model's own file or folder was named, and whatever lies beside it is not meant."""
    handle: ReadHandle | None = None
    by_hooks: dict[str, SavedModel] = field(default_factory=dict)
    """Further models, which save hooks wrote. Only commands look for them: in a job, the load hooks read them."""

    @cached_property
    def checker(self) -> "Checker":
        """Checks files against the manifest, which it must have."""
        from accel_ckpt.store.checksums import Checker  # It imports pydantic, which a stock checkpoint does not need.

        assert self.manifest
        return Checker(self.folder, self.manifest.files)

    @cached_property
    def remains(self) -> Remains | None:
        """What is left, if `recover` wrote it and could not make it whole. A later save over it disowns that report."""
        report = self.folder / RECOVERY_REPORT
        is_its_own = RECOVERY_REPORT in self.manifest.files if self.manifest else report.is_file()
        return read_remains(report) if is_its_own else None

    @property
    def all_models(self) -> dict[str, SavedModel]:
        return self.models | self.by_hooks

    @property
    def main_models(self) -> dict[str, SavedModel]:
        """The models that a command works on when it is given no name."""
        found = {record.name for record in self.manifest.models if record.found} if self.manifest else set()
        return {name: model for name, model in self.models.items() if name not in found} or self.models or self.by_hooks

    @property
    def path(self) -> Location:
        return self.folder if self.is_whole_folder else next(iter(self.models.values())).location

    def held(self) -> "SavedCheckpoint":
        """Prepares it for a command: protects it from retention, and notes any gaps that `recover` left in it."""
        self.notes += self.recovery_notes()
        self.handle = ReadHandle(self.path if self.path.name.endswith(LIGHTNING_SUFFIX) else self.folder)
        return self

    def recovery_notes(self) -> list[str]:
        notes = []
        if (report := self.folder / RECOVERY_REPORT).is_file():
            with as_damage("a report of recover", report):
                entries = [entry for named in read_json(report)["tensors"].values() for entry in named.items()]
                for standing, verb in (("lost", "lacks"), ("lower precision", "has only 16 bits of")):
                    if names := [name for name, found in entries if found["standing"] == standing]:
                        notes.append(f"This is what `recover` could save, and it {verb} {first_few(names)}.")
        return notes

    def model(self, name: str | None) -> SavedModel:
        if name is None and len(self.main_models) == 1:
            return next(iter(self.main_models.values()))
        if name in self.all_models:
            return self.all_models[name]
        if not self.all_models:
            raise CheckpointError(
                f"{escape(self.folder)} holds no model's weights: a save hook or a copy left them out. "
                "Use another checkpoint."
            )
        problem = "holds several models" if name is None else f"has no model '{escape(name)}'"
        raise UsageError(f"{escape(self.folder)} {problem}. Choose one with --model: {first_few(self.all_models, 20)}.")


def open_folder(folder: Location) -> SavedCheckpoint:
    """The checkpoint that is exactly this folder, with the models that a manifest or Accelerate's names show."""
    folder = pinned(folder)
    form = form_of(folder)
    if form is Form.INCOMPLETE:
        raise CheckpointError(
            f"{escape(folder)} is incomplete: a save or a deletion is under way there, or was interrupted. "
            "Use the checkpoint before it."
        )
    manifest = read_manifest(folder) if form is Form.COMPLETE else None
    if manifest is None or is_saved_over(folder, manifest, folder.names()):
        return SavedCheckpoint(folder, positioned_models(folder))
    files = committed_files(folder, manifest)
    checkpoint = SavedCheckpoint(files, {}, manifest)
    lost = checkpoint.remains.lost_files if checkpoint.remains else []
    optimizers = {part.model: files / part.path for part in reversed(manifest.optimizers) if part.path not in lost}
    for model in manifest.models:
        if model.path:
            name = model.name
            location = files if model.path == ITSELF else files / _current_path(checkpoint, model.path)
            checkpoint.models[name] = SavedModel(name, location, optimizers.get(name), files / MODEL_INFO / name)
    return checkpoint


def _current_path(checkpoint: SavedCheckpoint, path: str) -> str:
    """Where the weights that the manifest lists at `path` are now. The user may have split or joined their files."""
    assert checkpoint.manifest
    if path not in WEIGHTS_NAMES:
        return path
    stem = path.partition(".")[0]
    present = set(checkpoint.folder.names())
    listed = filter(WEIGHTS_FILE.fullmatch, checkpoint.manifest.files)
    gone = [name for name in listed if name.startswith(stem) and name not in present]
    if not gone or checkpoint.checker.problem_of(gone[0]):
        return path
    return next(found.file for found in checkpoint.checker.resaved.values() if found)


def positioned_models(folder: Location) -> dict[str, SavedModel]:
    """The models in a folder that Accelerate's `save_state` wrote, by their positions in `prepare`."""
    names = folder.names()
    # Only one kind counts: beside engines, a model.safetensors is the user's own export.
    for pattern in _POSITIONED:
        if found := {int(match[1] or 0): name for name in names if (match := re.fullmatch(pattern, name))}:
            break
    models = {}
    for position, name in sorted(found.items()):
        choices = (f"optimizer_{position}", f"optimizer{suffix(position)}.bin", f"optimizer{suffix(position)}.pt")
        optimizer = next((folder / choice for choice in choices if choice in names), None)
        models[f"model{suffix(position)}"] = SavedModel(f"model{suffix(position)}", folder / name, optimizer)
    return models
