"""Writes what is left of the training state beside the rescued weights, so that a job can go on from there."""

import re
from typing import Any

from accel_ckpt.catalog.entry import Entry
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.saved import SavedCheckpoint, suffix
from accel_ckpt.commands.recover import dcp, optimizers
from accel_ckpt.commands.recover.archives import Archives
from accel_ckpt.commands.recover.standing import OptimizerRescue, Rescue
from accel_ckpt.errors import unless_damaged
from accel_ckpt.export.write import json_bytes
from accel_ckpt.formats.names import (
    LATEST,
    RANK_RANDOM_STATE,
    STOCK_FILE,
    STOCK_FOLDER,
    TRAINER_STATE,
    TRAINING_ARGUMENTS,
    WEIGHTS_FILE,
)
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.torch_archive.write import write_torch_file
from accel_ckpt.location import Location, relative_to
from accel_ckpt.progress import progress
from accel_ckpt.store.destination import Destination, copy_files, create, names_in, write_new
from accel_ckpt.store.folder import RUN_STATE, UNSHARDED, Form, is_bookkeeping
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.store.model_info import DIGESTS
from accel_ckpt.store.remains import Remains, engine_file

_OPTIMIZER = re.compile(r"optimizer(_\d+)?\.(bin|pt)|optimizer_(\d+)")
_OF_OTHER_FILES = re.compile(rf"accel_ckpt\..*|{UNSHARDED}/.*|{LATEST}|zero_to_\w+\.py|{re.escape(DIGESTS)}")
"""These describe files or values that the output no longer has, so they are not copied."""
_TRAINERS_POSITION = f"{RUN_STATE}/trainer_position.pt"


def is_of_a_job(checkpoint: SavedCheckpoint) -> bool:
    """Whether the manager or Trainer would resume from it, if it were whole."""
    if any(model.zero_shards for model in checkpoint.models.values()):
        return True
    if not checkpoint.is_whole_folder:
        return False
    if checkpoint.manifest:
        return not checkpoint.manifest.weights_only
    return any(map(STOCK_FILE.fullmatch, checkpoint.folder.names()))


def absent_files(checkpoint: SavedCheckpoint) -> set[str]:
    """The files that a resume needs and a stock checkpoint lacks. Without a manifest, nothing else notices them."""
    if checkpoint.manifest or not (checkpoint.is_whole_folder and is_of_a_job(checkpoint)):
        return set()
    names = set(checkpoint.folder.names())
    is_trainers = bool(names & {TRAINER_STATE, TRAINING_ARGUMENTS})
    needed = {TRAINER_STATE} if is_trainers else set()
    if not any(model.zero_shards for model in checkpoint.models.values()):
        needed.add("scheduler.pt" if is_trainers else "random_states_0.pkl")
        if not any(map(_OPTIMIZER.fullmatch, names)):
            needed.add("optimizer.pt" if is_trainers else "optimizer.bin")
    return needed - names


def _bare_trainer_state(arguments_file: Location | None, step: int) -> dict[str, Any]:
    """The smallest trainer_state.json that Trainer resumes from. It needs a batch size, but only for a warning."""
    arguments: dict[str, Any] = {}
    if arguments_file:
        arguments = unless_damaged(lambda: read_torch_file(arguments_file).value.fields) or {}
    state = {"global_step": step, "train_batch_size": arguments.get("per_device_train_batch_size", 1)}
    return state | {"stateful_callbacks": {"TrainerControl": {}}}


class RemainsWriter:
    """`paths` gives each model's weights file in the output. `like` is the folder of another checkpoint of the run."""

    def __init__(
        self,
        checkpoint: SavedCheckpoint,
        rescues: dict[str, Rescue],
        paths: dict[str, str],
        archives: Archives,
        like: Location | None,
    ) -> None:
        self._checkpoint, self._rescues, self._paths = checkpoint, rescues, paths
        self._archives, self._like = archives, like
        self._names = self._other_files()
        self._lost = self._unsound_files()
        self._optimizers: dict[str, OptimizerRescue | None] = {}
        """The optimizers that are rewritten, by their file in the output."""
        self.parts = list(checkpoint.manifest.optimizers) if checkpoint.manifest else []
        """The manifest's record of the optimizers."""

    def write(self, staging: Destination) -> Remains:
        self._rescue_damaged_optimizers()
        self._add_optimizers_of_engines()
        self._copy_sound_files(staging)
        with progress("Writing the optimizer", sum(o.nbytes for o in self._optimizers.values() if o)) as advance:
            states = {name: found.state_dict for name, found in self._optimizers.items() if found}
            states |= {engine_file(name): rescue.engine for name, rescue in self._rescues.items() if rescue.engine}
            for name, state in states.items():
                found = self._optimizers.get(name)
                with create(staging / name, found.nbytes if found else 0) as stream:
                    write_torch_file(stream, state, advance)
        step = self._step()
        if TRAINER_STATE in self._lost and step is not None:
            arguments = None if TRAINING_ARGUMENTS in self._lost else self._checkpoint.folder / TRAINING_ARGUMENTS
            write_new(staging / TRAINER_STATE, json_bytes(_bare_trainer_state(arguments, step)))
        self._lost |= {name for name, found in self._optimizers.items() if found is None}
        return Remains(
            step,
            self._world_size(),
            {self._paths[name]: rescue.layout for name, rescue in self._rescues.items() if not rescue.is_untouched},
            {name: found.fresh for name, found in self._optimizers.items() if found and found.fresh},
            sorted(self._lost),
        )

    def _other_files(self) -> list[str]:
        """All files except the models' own and their exports."""
        checkpoint = self._checkpoint
        if not checkpoint.is_whole_folder:
            return []
        models = {model.location.name for model in checkpoint.models.values()}
        names = []
        for name in checkpoint.manifest.files if checkpoint.manifest else checkpoint.folder.files():
            top = name.partition("/")[0]
            is_shard = STOCK_FOLDER.fullmatch(top) and not _OPTIMIZER.fullmatch(top)
            is_export = models and WEIGHTS_FILE.fullmatch(name)
            if not (top in models or is_shard or is_export or is_bookkeeping(name) or _OF_OTHER_FILES.fullmatch(name)):
                names.append(name)
        return names

    def _unsound_files(self) -> set[str]:
        """Without a manifest, a DCP folder is checked as one, and named by the first of its files that fails."""
        checkpoint = self._checkpoint
        entries = {*self._names, *(name.partition("/")[0] for name in self._names)}
        problems = checks.check_files(checkpoint, filter(entries.__contains__, checks.files_to_check(checkpoint)))
        lost = {relative_to(checkpoint.folder, problem.file) for problem in problems.problems}
        lacking = (relative_to(checkpoint.folder, problem.file) for problem in checks.check_completeness(checkpoint))
        return lost | absent_files(checkpoint) | set(filter(RANK_RANDOM_STATE.fullmatch, lacking))

    def _rescue_damaged_optimizers(self) -> None:
        folder = self._checkpoint.folder
        for entry in sorted({name.partition("/")[0] for name in self._lost}):
            match = _OPTIMIZER.fullmatch(entry)
            if match is None:
                continue
            self._names = [name for name in self._names if name.partition("/")[0] != entry]
            self._lost = {name for name in self._lost if name.partition("/")[0] != entry}
            if match[3] is None:
                self._optimizers[entry] = self._rescue_file(folder / entry)
                continue
            file, like = f"optimizer{suffix(int(match[3]))}.bin", self._like and self._like / entry
            self._optimizers[file] = dcp.rescue_optimizer(folder / entry, like, self._archives)
            self.parts = [p.model_copy(update={"path": file}) if p.path == entry else p for p in self.parts]

    def _rescue_file(self, file: Location) -> OptimizerRescue | None:
        return unless_damaged(lambda: optimizers.rescue_file(file, self._archives))

    def _add_optimizers_of_engines(self) -> None:
        manifest = self._checkpoint.manifest
        frozen = {record.name for record in manifest.models if not record.trained} if manifest else set()
        for name, model in self._checkpoint.models.items():
            rescue = self._rescues[name]
            if model.zero_shards and name not in frozen and not rescue.is_frozen:
                file = self._paths[name].replace("model", "optimizer").replace(".safetensors", ".bin")
                self._optimizers[file] = rescue.optimizer
                self.parts.append(PartRecord(path=file, model=name))

    def _copy_sound_files(self, staging: Destination) -> None:
        names = set(self._names) - self._lost - set(names_in(staging))
        if _TRAINERS_POSITION in self._lost:  # The ranks' own mean nothing without it, so Trainer goes by its step.
            names = {name for name in names if not name.startswith(f"{RUN_STATE}/position_")}
        optimizer_bytes = sum(found.nbytes for found in self._optimizers.values() if found)
        copy_files(self._checkpoint.folder, names, staging, optimizer_bytes)

    def _world_size(self) -> int:
        if manifest := self._checkpoint.manifest:
            return manifest.world_size
        ranks = [int(match[2]) + 1 for match in map(RANK_RANDOM_STATE.fullmatch, self._names) if match]
        engines = [rescue.engine.get("dp_world_size", 1) for rescue in self._rescues.values() if rescue.engine]
        return max([1, *ranks, *engines])

    def _step(self) -> int | None:
        """The optimizer steps taken. A scheduler's count is not used: only the job knows how often it steps that."""
        checkpoint = self._checkpoint
        if checkpoint.manifest:
            return checkpoint.manifest.optimizer_steps
        for rescue in self._rescues.values():
            if rescue.engine and "global_steps" in rescue.engine and not rescue.is_frozen:
                return int(rescue.engine["global_steps"])
        return Entry(checkpoint.folder, Form.STOCK, sorted(set(self._names) - self._lost)).known_step
