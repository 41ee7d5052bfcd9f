"""One checkpoint of a run, ours or stock, as far as its names and small files tell."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain

from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.contents import open_exactly, weights_file_in
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.checkpoint.trainer_state import TrainerState, read_trainer_state
from accel_ckpt.errors import CheckpointError, DamageError, Problem, UnsupportedError, UsageError, unless_damaged
from accel_ckpt.formats.names import STOCK_FILE, STOCK_FOLDER, TORCH_SUFFIXES, TRAINER_STATE
from accel_ckpt.formats.registry import is_part
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.folder import CONVERTING, MANIFEST, SCORES, UNSHARDED, State
from accel_ckpt.store.run_folder import RunEntry, entry_of
from accel_ckpt.view import LazyTensor

CLOSING_FILES = frozenset({TRAINER_STATE, "random_states_0.pkl"})
"""What Trainer and Accelerate write last."""
_NAMED_BY_STEP = re.compile(r"checkpoint-\d+|.*steps?[-_=]?\d+")
_OPTIMIZER = re.compile(r"optim(izer)?(_\d+)?(\.\w+)?|model_and_optim")
_OPTIMIZER_FILE = re.compile(r"optimizer(_\d+)?\.(pt|bin)")
_HEADER_BYTES = 1 << 20
"""A weights file that is larger holds values."""


@dataclass(eq=False)
class Member:
    entry: RunEntry
    is_abandoned: bool = False
    lacks_closing_file: bool = False
    """Of a stock checkpoint: its save has not ended, or never did."""
    ends_in_its_count: bool = True
    """False if the last number in its name is, say, a loss or a day of the month."""

    @property
    def folder(self) -> Location:
        return self.entry.folder

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def health(self) -> str | None:
        return self.entry.health

    @cached_property
    def names(self) -> list[str]:
        return self.folder.names()

    @property
    def is_finished(self) -> bool:
        return self.entry.state is not State.INCOMPLETE and not self.lacks_closing_file

    @property
    def is_usable(self) -> bool:
        return self.is_finished and not self.entry.error

    @property
    def is_plain_stock(self) -> bool:
        return self.entry.state is State.STOCK and not self.entry.cut_from_stock

    @cached_property
    def trainer_state(self) -> TrainerState | None:
        return unless_damaged(lambda: read_trainer_state(self.folder)) if TRAINER_STATE in self.names else None

    @cached_property
    def known_step(self) -> int | None:
        if saved := self.entry.manifest or self.entry.cut_from_stock:
            return saved.step
        if not (self.is_plain_stock and self.is_finished):
            return None
        if self.trainer_state:
            return self.trainer_state.step
        if self.ends_in_its_count and _NAMED_BY_STEP.fullmatch(self.name):
            return self.entry.number
        try:
            return self._step_in_files()
        except (DamageError, UnsupportedError, UsageError, LookupError, TypeError):  # It is only for display.
            return None

    @property
    def step(self) -> int:
        return self.entry.number if self.known_step is None else self.known_step

    def _step_in_files(self) -> int | None:
        """For a name such as `checkpoint_3` or `epoch_1`, whose number is no step."""
        if "optimizer.bin" in self.names:
            states = read_torch_file(self.folder / "optimizer.bin").value["state"]
            step = states[min(states)]["step"] if states else 0
            return int(step.read()[0] if isinstance(step, LazyTensor) else step)
        found = open_exactly(self.folder, whole_only=False)
        engines = filter(None, (model.zero_shards for model in (found.models.values() if found else ())))
        return max((engine.model(0).step or 0 for engine in engines), default=None)

    @cached_property
    def metrics(self) -> dict[str, float]:
        logged = self.trainer_state.metrics if self.is_plain_stock and self.trainer_state else {}
        return logged | self.entry.metrics

    def remember_time(self) -> datetime | None:
        """Reads when it was saved, so that `has_changed` can tell a later save under the same name."""
        return self.created

    @cached_property
    def created(self) -> datetime | None:
        if saved := self.entry.manifest or self.entry.cut_from_stock:
            return saved.created
        if not (self.is_plain_stock and isinstance(self.folder, LocalPath)):
            return None
        # Not a folder's time, which a score or a note changes.
        file = min(CLOSING_FILES.intersection(self.names), default=None) or self._first_saved_file or ""
        try:
            return datetime.fromtimestamp(os.stat(os.path.join(self.folder.path, file)).st_mtime).astimezone()
        except FileNotFoundError:  # The job has just removed it.
            return None

    @cached_property
    def _first_saved_file(self) -> str | None:
        at_top = (name for name in self.names if is_part(name) or STOCK_FILE.fullmatch(name))
        folders = (name for name in self.names if not name.startswith("."))
        below = (f"{name}/{inner}" for name in folders for inner in (self.folder / name).names() if is_part(inner))
        return next(chain(at_top, below), None)

    @property
    def is_remnant(self) -> bool:
        """A removal has left nothing but the user's files, in a folder that is named as one of shards is."""
        if not self.is_plain_stock or self._first_saved_file or weights_file_in(self.folder):
            return False
        inner = [name for top in filter(STOCK_FOLDER.fullmatch, self.names) for name in (self.folder / top).names()]
        return bool(inner) and not any(name.endswith((*TORCH_SUFFIXES, ".safetensors")) for name in inner)

    @cached_property
    def size(self) -> int | None:
        if not self.is_plain_stock:
            return self.entry.size
        if isinstance(self.folder, LocalPath):
            return _size_below(str(self.folder.path))
        return sum((self.folder / name).size() for name in self.folder.files() if name != SCORES) or None

    @cached_property
    def has_optimizer(self) -> bool:
        """False once it is cut down, if it was saved without one, and if that has been deleted or is yet to come."""
        if self.entry.is_weights_only:
            return False
        places = (self.folder / name for name in self.names if _OPTIMIZER.fullmatch(name))
        is_there = any(place.is_file() or place.names() for place in places)
        if is_there or (self.entry.manifest and TRAINER_STATE not in self.names):
            return True
        if TRAINER_STATE in self.names and not any(map(STOCK_FOLDER.fullmatch, self.names)):
            return False
        try:
            found = open_exactly(self.folder, whole_only=False)
            models = found.models.values() if found else ()
            return any((view := m.view()).trained or view.optimizer or m.reader.optimizer() for m in models)
        except (DamageError, UnsupportedError, UsageError):  # Reading it names the cause.
            return True

    @property
    def has_lost_optimizer(self) -> bool:
        """Trainer writes random states only with an optimizer. People delete that to free space."""
        return self.is_plain_stock and any(n.startswith("rng_state") for n in self.names) and not self.has_optimizer

    @cached_property
    def model(self) -> Location | None:
        """The folder that holds its first trained model in one piece, if one does yet."""
        if not self.is_usable or CONVERTING in self.names:
            return None
        saved = self.entry.manifest or self.entry.cut_from_stock
        record = next((model for model in saved.models if model.trained), None) if saved else None
        if record and UNSHARDED in self.names and _holds_weights(copy := self.folder / f"{UNSHARDED}/{record.name}"):
            return copy
        if saved and saved.layout == "accelerate" and not saved.weights_only:
            return None  # The file that Accelerate wrote has no config beside it.
        return self.folder if (file := weights_file_in(self.folder)) and self._has_values(file) else None

    def _has_values(self, name: str) -> bool:
        """Under ZeRO-3, a stock save can leave a file of empty tensors."""
        file = self.folder / name
        if not (self.is_plain_stock and any(map(STOCK_FOLDER.fullmatch, self.names))):
            return True
        if MANIFEST in self.names:  # It was cut down and then saved over, so the file may be the older save's.
            return False
        try:
            if file.size() > _HEADER_BYTES:
                return True
            view = SavedModel("model", file).view()
        except (DamageError, UnsupportedError):
            return False
        return bool(view.weights) and not checks.emptied_by_zero3(file, view)

    @cached_property
    def problems(self) -> list[Problem]:
        """What sizes, headers and last bytes show. That the other nodes hold the rest is no problem."""
        try:
            found = open_exactly(self.folder, whole_only=False)
            if self.is_plain_stock:
                self._read_optimizers_headers()
            return checks.check_quickly(found) if found and not checks.absent_ranks(found) else []
        except DamageError as error:
            return list(error.problems)
        except (UnsupportedError, UsageError):  # What we cannot read need not be damaged.
            return []
        except CheckpointError as error:
            if not self.has_changed():
                raise
            return [Problem(str(self.folder), "changed while it was being read", str(error))]

    def has_changed(self) -> bool:
        """Whether a job has removed it, or saved under its name, since it was listed."""
        now = entry_of(self.folder)
        if now and self.is_plain_stock and Member(now).created != self.created:
            return True
        return now is None or (now.state, now.digest) != (self.entry.state, self.entry.digest)

    def _read_optimizers_headers(self) -> None:
        for name in filter(_OPTIMIZER_FILE.fullmatch, self.names):
            with suppress(UnsupportedError):
                read_torch_file(self.folder / name)


def _holds_weights(folder: Location) -> bool:
    """Whatever its library calls them. A copy's index is moved into place last."""
    names = [name for name in folder.names() if ".safetensors" in name]
    return any("-of-" not in name for name in names) or any(
        _holds_weights(folder / n) for n in folder.names() if not names
    )


def _size_below(folder: str) -> int:
    total = 0
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                total += _size_below(entry.path) if entry.is_dir(follow_symlinks=False) else entry.stat().st_size
    except FileNotFoundError:  # The job is removing it.
        pass
    return total
