"""One checkpoint in a run's folder, ours or stock, as far as its names and small files tell."""

import os
import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from accel_ckpt.checkpoint import checks, lightning
from accel_ckpt.checkpoint.contents import open_exactly, weights_file_in
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.checkpoint.trainer_state import TrainerState, read_trainer_state
from accel_ckpt.checkpoint.weights import has_readable_weights, holds_values, require_some_weights
from accel_ckpt.errors import CheckpointError, DamageError, Problem, UnsupportedError, UsageError, unless_damaged
from accel_ckpt.formats.names import (
    LIGHTNING_SUFFIX,
    STATE_FILE,
    STOCK_FOLDER,
    TRAINER_STATE,
    series_of,
)
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import MANIFEST, SCORES, STAGING, UNSHARDED, UPLOAD_NOTES, Form, is_moving
from accel_ckpt.store.run_folder import NAMED_AUTOMATICALLY, base_name, number_in
from accel_ckpt.store.saved_over import witness_in
from accel_ckpt.view import LazyTensor

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Lineage, Manifest

AUTOMATIC_SERIES = "checkpoint-0"
LAST = re.compile(r"(last|latest)([-_]checkpoint)?(-v\d+)?(\.ckpt)?")
_STEP = r"checkpoint|ckpt|(?:global_)?step|iter"
_BY_PROGRESS = re.compile(
    rf"({_STEP}|(global_)?steps|epochs?|iteration)[-_=]?\d+|(epoch|step)=\d+(-\w+=-?[\d.]+)*(-v\d+)?\.ckpt",
    re.IGNORECASE,
)
LIGHTNING_NAME = re.compile(r"(.*(epoch|step)=\d.*|last(-v\d+)?)\.ckpt")
_STEP_IN_NAME = re.compile(r"(?:checkpoint-|\D*steps?[-_=]?)(\d{1,18})|.*step=(\d{1,18}).*\.ckpt")
_LIGHTNINGS_TAG = "checkpoint"
_OPTIMIZER = re.compile(r"optim(izer)?(_\d+)?(\.\w+)?|model_and_optim")
_HEADER_BYTES = 1 << 20
"""A weights file that is larger holds values."""


@dataclass(eq=False)
class Entry:
    """Its fields come from the listing. The properties read further files, once."""

    folder: Location
    """For a Lightning checkpoint it may be a file."""
    form: Form
    names: list[str] = field(default_factory=list)
    manifest: "Manifest | None" = None
    """Its list of files is emptied, to save memory."""
    cut_from_stock: "Manifest | None" = None
    """The manifest that a stock checkpoint got when it was cut down. It has no lineage, so it is not `manifest`."""
    error: CheckpointError | None = None
    """Why the folder or its manifest could not be read."""
    listed_size: int | None = None
    digest: int | None = None
    """A hash of the manifest's text. None if only its beginning was read, and so not verified."""
    scores: dict[str, float] = field(default_factory=dict)
    is_link: bool = False

    # Its name.

    @cached_property
    def name(self) -> str:
        return self.folder.name

    @property
    def path(self) -> Path:
        """Only for a local checkpoint."""
        assert isinstance(self.folder, LocalPath)
        return self.folder.path

    @cached_property
    def base_name(self) -> str:
        """The name that it had before another save displaced it."""
        if self.manifest:
            return base_name(self.name, self.manifest.id)
        return base_name(self.name) if self.error else base_name(self.name, save_id="")

    @cached_property
    def number(self) -> int:
        return number_in(self.base_name)

    @cached_property
    def is_named_automatically(self) -> bool:
        return bool(NAMED_AUTOMATICALLY.fullmatch(self.base_name))

    @cached_property
    def series(self) -> str:
        """The same for names that differ only in their numbers."""
        if self.is_named_automatically:
            return AUTOMATIC_SERIES
        if LIGHTNING_NAME.fullmatch(self.name):  # Lightning adds a version where a name is taken.
            return series_of(re.sub(r"-v\d+(?=\.ckpt$)|(?<==)-", "", self.name))
        return series_of(self.base_name)

    @property
    def is_named_by_progress(self) -> bool:
        """Whether it has a name such as `step_100` or `last`, which scripts give to saves and people not to copies."""
        return bool(_BY_PROGRESS.fullmatch(self.base_name) or LAST.fullmatch(self.base_name))

    @property
    def key(self) -> str:
        """What identifies it in a `Lineage`: its id, or the name of a stock checkpoint."""
        return self.manifest.id if self.manifest else self.name

    # Its kind.

    @property
    def any_manifest(self) -> "Manifest | None":
        return self.manifest or self.cut_from_stock

    @property
    def lineage(self) -> "Lineage | None":
        return self.manifest.lineage if self.manifest else None

    @property
    def save_id(self) -> str | None:
        return self.manifest.id if self.manifest else None

    @property
    def is_plain_stock(self) -> bool:
        return self.form is Form.STOCK and not self.cut_from_stock

    @property
    def is_weights_only(self) -> bool:
        return bool(self.cut_from_stock or (self.manifest and self.manifest.weights_only))

    @property
    def is_of_one_node(self) -> bool:
        """Whether this is one node's part, and other nodes' disks hold the rest. A mirror has all the parts."""
        if not (self.manifest and self.manifest.nodes and isinstance(self.folder, LocalPath)):
            return False
        return not any(name.startswith(UPLOAD_NOTES) for name in self.names)

    @property
    def is_skimmed(self) -> bool:
        return self.manifest is not None and self.digest is None

    @cached_property
    def is_tag(self) -> bool:
        """Whether it is a DeepSpeed tag folder, such as `global_step500`."""
        return any(map(STATE_FILE.fullmatch, self.names))

    @property
    def health(self) -> str | None:
        return self.manifest.health if self.manifest else None

    @property
    def version(self) -> tuple[object, ...]:
        """Equal for two readings of one folder, unless it has changed in a way that matters."""
        written_at = self.created if self.is_plain_stock else None
        return self.form, self.manifest, self.cut_from_stock, bool(self.error), self.scores, written_at

    # Its place in the run.

    @cached_property
    def trainer_state(self) -> TrainerState | None:
        return unless_damaged(lambda: read_trainer_state(self.folder)) if TRAINER_STATE in self.names else None

    @cached_property
    def lightnings_best(self) -> set[str]:
        """The names of the checkpoints that Lightning held to be the best when it saved this one."""
        if not self.name.endswith(LIGHTNING_SUFFIX):
            return set()
        try:
            return lightning.recorded_best(self.folder)
        except (DamageError, UnsupportedError, UsageError):  # Its checks name what is wrong with it.
            return set()

    @cached_property
    def known_step(self) -> int | None:
        if saved := self.any_manifest:
            return saved.step
        if self.form is not Form.STOCK:
            return None
        try:
            if self.trainer_state:
                return self.trainer_state.step
            if match := _STEP_IN_NAME.fullmatch(self.base_name):
                return int(match[1] or match[2])
            return self._step_in_files()
        except (CheckpointError, LookupError, TypeError, ValueError):  # Its checks name what is wrong with it.
            return None

    @property
    def step(self) -> int:
        return self.number if self.known_step is None else self.known_step

    def _step_in_files(self) -> int | None:
        """Reads the step from the files, for a name such as `checkpoint_3` or `epoch_1`, whose number is no step."""
        if self.name.endswith(LIGHTNING_SUFFIX) and not self.names:
            return int(read_torch_file(self.folder).value["global_step"])
        if "optimizer.bin" in self.names:
            states = read_torch_file(self.folder / "optimizer.bin").value["state"]
            step = states[min(states)]["step"] if states else 0
            return int(step.read()[0] if isinstance(step, LazyTensor) else step)
        engines = [model.zero_shards for model in self._models() if model.zero_shards]
        return max((engine.model(0).step or 0 for engine in engines), default=None)

    def _models(self) -> list[SavedModel]:
        found = open_exactly(self.folder)
        return list(found.models.values()) if found else []

    @cached_property
    def metrics(self) -> dict[str, float]:
        if self.any_manifest:
            return self.any_manifest.metrics | self.scores
        if self.is_plain_stock and self.trainer_state:
            return self.trainer_state.metrics | self.scores
        return dict(self.scores)

    @cached_property
    def witness(self) -> str | None:
        """For a stock checkpoint, the file that dates its save and tells it from a later one."""
        return witness_in(self.folder, self.names)

    @cached_property
    def created(self) -> datetime | None:
        """When it was saved. The folder's own time is not used, since adding a score or a note changes it."""
        if saved := self.any_manifest:
            return saved.created
        if not (self.is_plain_stock and isinstance(self.folder, LocalPath)):
            return None
        try:
            return datetime.fromtimestamp((self.folder.path / (self.witness or "")).stat().st_mtime).astimezone()
        except OSError:  # The job has just removed it.
            return None

    # What it holds.

    @cached_property
    def size(self) -> int | None:
        if not self.is_plain_stock:
            return self.listed_size
        if not self.names:
            return unless_damaged(self.folder.size)
        if isinstance(self.folder, LocalPath):
            return _size_below(str(self.folder.path))
        return sum((self.folder / name).size() for name in self.folder.files() if name != SCORES) or None

    @cached_property
    def has_optimizer(self) -> bool:
        """False if it was cut down or saved without an optimizer, or if those files are deleted or not yet written."""
        if self.is_weights_only:
            return False
        if self.manifest:
            return self.manifest.layout != "trainer" or any(n.startswith(("optim", "global_")) for n in self.names)
        places = (self.folder / name for name in self.names if _OPTIMIZER.fullmatch(name))
        if not self.names or any(place.is_file() or place.names() for place in places):
            return True
        if TRAINER_STATE in self.names and not any(map(STOCK_FOLDER.fullmatch, self.names)):
            return False
        try:
            return any(map(_has_an_optimizer, self._models()))
        except (DamageError, UnsupportedError, UsageError):  # Reading it names the cause.
            return True

    @property
    def has_intact_weights(self) -> bool:
        """Whether its damage, if any, is all in files that only a resume needs."""
        return not self.error and checks.has_intact_weights(self.folder, self.problems)

    @cached_property
    def has_readable_weights(self) -> bool:
        """Whether any weights in it can be read, even if they are not the saved ones."""
        return has_readable_weights(self.folder)

    @cached_property
    def model(self) -> Location | None:
        """The folder that holds its first trained model in one piece, if one does yet."""
        if self.form is Form.INCOMPLETE or self.error or (STAGING in self.names and is_moving(self.folder)):
            return None
        if saved := self.any_manifest:
            trained = [model.name for model in saved.models if model.trained]
            if trained and UNSHARDED in self.names:
                copy = self.folder / UNSHARDED / trained[0]
                if _holds_weights(copy):
                    return copy
            if saved.layout != "trainer" and not saved.weights_only:
                return None  # The file that Accelerate wrote has no config beside it.
        file = weights_file_in(self.folder)
        return self.folder if file and self._has_values(file) else None

    def _has_values(self, name: str) -> bool:
        if not (self.is_plain_stock and any(map(STOCK_FOLDER.fullmatch, self.names))):
            return True
        if MANIFEST in self.names:  # A stock job has saved over ours, so the file may be the older save's.
            return False
        try:
            return (self.folder / name).size() > _HEADER_BYTES or holds_values(self.folder / name)
        except (DamageError, UnsupportedError):
            return False

    @cached_property
    def problems(self) -> list[Problem]:
        """The damage that sizes, headers and last bytes show. Files that lie on other nodes do not count as missing."""
        try:
            found = open_exactly(self.folder)
            if found is None:
                require_some_weights(self.folder)
                return []
            if checks.absent_ranks(found):
                return []
            return checks.with_way_on(found, checks.first_for_each_file(checks.check_quickly(found)))
        except DamageError as error:
            return list(error.problems)
        except (UnsupportedError, UsageError):  # What we cannot read need not be damaged.
            return []
        except CheckpointError as error:
            self.error = without_frames(error)
            return []


def is_a_counted_tag(name: str) -> bool:
    """Whether a job's retention counts a checkpoint to which a plain DeepSpeed script has given this name."""
    return name.isdecimal() or bool(_BY_PROGRESS.fullmatch(name))


def is_the_only_tag(directory: str, tag: str) -> bool:
    """Whether a DeepSpeed script makes a directory for each checkpoint, as `last.ckpt` or `step-40` for its tag."""
    step = re.fullmatch(rf"(?:{_STEP})[-_=]?0*(\d+)", directory)
    if tag == _LIGHTNINGS_TAG:
        return directory.endswith(LIGHTNING_SUFFIX) or bool(step)
    return bool(step and tag == f"global_step{step[1]}")


def without_frames(error: CheckpointError) -> CheckpointError:
    """Drops the traceback, which would keep its callers' `ReadHandle`s alive for as long as the entry lives."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _has_an_optimizer(model: SavedModel) -> bool:
    view = model.view()
    return bool(view.trained or view.optimizer or model.reader.optimizer())


def _holds_weights(folder: Location) -> bool:
    """Whether it has a whole safetensors model, under any name. A sharded one's index is moved into place last."""
    names = [name for name in folder.names() if ".safetensors" in name]
    if names:
        return any("-of-" not in name for name in names)
    return any(_holds_weights(folder / name) for name in folder.names())


def _size_below(folder: str) -> int:
    total = 0
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                total += _size_below(entry.path) if entry.is_dir(follow_symlinks=False) else entry.stat().st_size
    except OSError:  # The job is removing it, or it is not ours to look into.
        pass
    return total
