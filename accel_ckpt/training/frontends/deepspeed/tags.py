"""The folders of a script that calls `engine.save_checkpoint` itself: tags, and the file `latest` beside them."""

import shutil
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from accel_ckpt.catalog.entry import is_the_only_tag
from accel_ckpt.catalog.lineage import recorded_line
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.contents import latest_tag
from accel_ckpt.errors import DamageError
from accel_ckpt.formats.names import CLOSING_FILES, LATEST
from accel_ckpt.location import LocalPath, relative_to
from accel_ckpt.store import disk
from accel_ckpt.store.folder import ITSELF, STAGING, Form, is_moving
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.frontends.deepspeed.frontend import EngineFrontend
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint, open_saved
from accel_ckpt.training.save.parts import SaveInfo
from accel_ckpt.training.save.request import SaveRequest
from accel_ckpt.training.staging.writer import Writer

_MODEL_FILE = "mp_rank_00_model_states.pt"


class Finding(IntEnum):
    """What a rank finds of a tag. Where nodes differ, the highest counts."""

    ABSENT = 0
    UNFIT = 1
    """It is unfinished, holds NaN, or has been rolled back."""
    RESUMABLE = 2
    FOREIGN = 3
    """It is part of a checkpoint of Accelerate's, Trainer's or a manager's."""
    ALONE = 4
    """Its directory is the checkpoint."""


def latest_in(directory: Path) -> str:
    """The tag that the file `latest` names, or ''. A crash may have left that file committed, and not yet in place."""
    here = LocalPath(directory)
    return (is_moving(here) and latest_tag(here / STAGING)) or latest_tag(here) or ""


@dataclass(frozen=True)
class Tag:
    """What DeepSpeed saves to `directory/name`."""

    directory: Path
    name: str

    @property
    def path(self) -> Path:
        return self.directory / self.name

    @property
    def is_alone(self) -> bool:
        """Whether its directory is the checkpoint, so that the script never finds that half-written."""
        return is_the_only_tag(self.directory.name, self.name)

    @property
    def checkpoint(self) -> Path:
        """The folder that gets the manifest."""
        return self.directory if self.is_alone else self.path

    def look(self) -> Finding:
        if above := read_entry(LocalPath(self.directory)):
            if above.form is Form.INCOMPLETE or above.error:  # The load says what is wrong with it.
                return Finding.ALONE
            if above.manifest and any(model.path == self.name for model in above.manifest.models):
                return Finding.ALONE if above.manifest.layout == "deepspeed" else Finding.FOREIGN
        entry = read_entry(LocalPath(self.path)) if self.name else None
        if entry is None:
            return Finding.ABSENT
        if above and not entry.manifest and not CLOSING_FILES.isdisjoint(above.names):
            return Finding.FOREIGN
        if entry.form is Form.INCOMPLETE or entry.health == "nan" or recorded_line(entry).has_rolled_back(entry):
            return Finding.UNFIT
        return Finding.RESUMABLE

    def has_one_weights_file(self, checkpoint: Path) -> bool:
        """It has below ZeRO-3, unless the model is split or frozen weights were left out."""
        entry = read_entry(LocalPath(checkpoint))
        if entry is None or entry.error or STAGING in entry.names:
            return False
        if entry.manifest and any(model.skipped for model in entry.manifest.models):
            return False
        return [file.name for file in self.path.glob("*model_states.pt")] == [_MODEL_FILE]

    def check_weights_file(self, checkpoint: Path) -> None:
        """Raises DamageError. The optimizer's files may have been deleted, to save space."""
        found = open_saved(checkpoint)
        name = relative_to(found.folder, LocalPath(self.path / _MODEL_FILE))
        if problems := checks.check_files(found, [name]).problems:
            raise DamageError(*problems)

    def make_latest(self) -> None:
        disk.write_atomically(self.directory / LATEST, [self.name.encode()])


class TagFrontend(EngineFrontend):
    """It saves the engine alone, as DeepSpeed does. The script keeps the rest in its `client_state`."""

    saves_found_state = False

    def request(self, folder: Path, models: list[LiveModel], info: SaveInfo, options: dict[str, Any]) -> SaveRequest:
        tag: Tag = options["tag"]
        info = info.copy()
        info["layout"] = "deepspeed"
        if tag.is_alone:  # The file `latest` is part of the checkpoint then, and would go with the old version.
            save_latest = options["save_latest"] or latest_in(tag.directory) == tag.name
            return super().request(folder, models, info, options | {"tag": tag.name, "save_latest": save_latest})
        info["save_latest"] = bool(options["save_latest"])

        def publish() -> None:
            for script in tag.path.glob("zero_to_*.py"):
                shutil.copy(script, tag.directory)
            if options["save_latest"]:
                tag.make_latest()

        request = super().request(folder, models, info, options | {"tag": ITSELF, "save_latest": False})
        return replace(request, once_in_place=publish)

    def skipped(self, models: list[LiveModel], options: dict[str, Any]) -> set[str]:
        """A frozen engine is saved whole, since the script has asked for that."""
        return super().skipped([model for model in models if model.trained], options)

    def write_loop(self, models: list[LiveModel], writer: Writer) -> None:
        return

    def load_options(self, checkpoint: VerifiedCheckpoint, arguments: dict[str, Any]) -> LoadOptions:
        """Stock does not record `exclude_frozen_parameters`, and loads such a tag only without strictness."""
        options = super().load_options(checkpoint, arguments)
        return replace(options, frozen_is_optional=not options.strict)

    def read_loop(self, plan: LoadPlan) -> None:
        self.data.skip(plan.checkpoint.skip_steps)
