"""From a broken checkpoint to a whole one, or else to its weights and what is left beside them, with a report."""

import json
import uuid
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.companions import CONFIG, companions_in
from accel_ckpt.checkpoint.configs import find_configs
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel, suffix
from accel_ckpt.commands.recover import dcp, neighbours
from accel_ckpt.commands.recover.archives import Archives, rewrite
from accel_ckpt.commands.recover.remains import RemainsWriter, absent_files, is_of_a_job
from accel_ckpt.commands.recover.standing import INFERRED, LOST, PROVED, Rescue, Standing
from accel_ckpt.commands.recover.zero import rescue_zero
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, first_few, unless_damaged
from accel_ckpt.export.plan import Layout
from accel_ckpt.export.write import WeightsFile, json_bytes
from accel_ckpt.formats.dcp.reader import DcpReader
from accel_ckpt.formats.names import METADATA
from accel_ckpt.formats.records import checking
from accel_ckpt.formats.safetensors import is_safetensors
from accel_ckpt.formats.state_dict import StateDictReader, models_in
from accel_ckpt.formats.torch_archive.read import flatten_tensors
from accel_ckpt.location import relative_to
from accel_ckpt.progress import progress
from accel_ckpt.store.destination import (
    Destination,
    copy_file,
    copy_files,
    names_in,
    record_of,
    require_space,
    write_new,
)
from accel_ckpt.store.folder import MANIFEST, MODEL_INFO, RECOVERY_REPORT, form_of, later_draws_file
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.store.output import output_at, require_a_folders_name
from accel_ckpt.store.remains import Remains
from accel_ckpt.store.remote.addresses import Address, locate, real_path


@dataclass(frozen=True)
class Recovery:
    """The outcome of `recover`, which is also written to accel_ckpt.recovery.json in `path`.

    Attributes:
        source: The checkpoint that was chosen.
        path: The folder that was written.
        is_whole: Whether `path` is a whole checkpoint, from which a job resumes exactly.
        tensors: The `Standing` of each weight, by model and then by name.
        notes: What was chosen, and what is not proved.
        remains: If it is not whole, but a job can go on from it: the step, and the state that is lost.
            None if it is whole, or holds only weights.
    """

    source: str
    path: str
    is_whole: bool
    tensors: dict[str, dict[str, Standing]]
    notes: tuple[str, ...]
    remains: Remains | None = None

    @property
    def lost(self) -> list[str]:
        """The names of the weights that could not be recovered."""
        return [name for named in self.tensors.values() for name, found in named.items() if found.standing == LOST]


def recover(
    source: Address, destination: Address, *, like: Address | None = None, config: Address | None = None
) -> Recovery:
    """Saves what is left of a damaged checkpoint: all of it if possible, or else its weights and what else is sound.

    If no weight is lost, the manager and the callback resume from the output at its step, with a fresh optimizer where
    that state was lost. It never changes the source, never fills a gap, and never mixes steps.

    Args:
        source: A checkpoint's folder, a run's folder (its newest checkpoint is taken) or a weights file, as a path
            or a URL.
        destination: A new or empty folder, on a disk or in a bucket, outside the checkpoint.
        like: For a DCP folder without its `.metadata`: another checkpoint of the same run, on as many ranks.
        config: The model's config, as a folder, a file or a Hub name, or a `torch.save` of its state dict. For a DCP
            folder without its `.metadata` it gives the weights, if there is no checkpoint for `like`.

    Returns:
        A `Recovery`. Look at its `lost`: missing weights are left out, and raise no error.

    Raises:
        CheckpointError: Nothing can be recovered, or the destination is not empty.

    Example:
        >>> report = accel_ckpt.recover("run/checkpoint-500", "rescued")
        >>> report.is_whole, report.lost
        (True, [])
    """
    target = locate(destination)
    checkpoint = find_checkpoint(source, whole_only=False, despite_manifest=True)
    require_a_folders_name(target, destination, checkpoint.path)
    if real_path(target).is_relative_to(real_path(checkpoint.path)):
        raise UsageError(f"{escape(target)} lies in the checkpoint, which recover never changes. Name another folder.")
    if (checkpoint.folder / RECOVERY_REPORT).is_file() and (checkpoint.notes or checkpoint.remains):
        raise UsageError(f"{escape(checkpoint.path)} is what recover wrote, with gaps. Run it on the original.")
    has_hooks_models = _has_sound_models_of_hooks(checkpoint)
    if not (checkpoint.models or has_hooks_models):
        raise CheckpointError(f"{escape(checkpoint.path)} holds no model. {neighbours.advice(checkpoint)}")
    archives = Archives(partial(neighbours.is_foreign, checkpoint), checkpoint.manifest is not None)
    with output_at(target) as staging:
        rescues = _rescue_models(checkpoint, archives, like, config)
        notes, paths = [*checkpoint.notes, *_notes(checkpoint, rescues)], _paths_of(checkpoint, rescues)
        is_whole, remains, optimizers = _write_whole(checkpoint, rescues, staging), None, None
        if not is_whole:
            _write_weights(checkpoint, rescues, paths, staging)
            _write_configs(checkpoint, staging, config)
            lacks_weights = any(r.lost for r in rescues.values()) or (checkpoint.by_hooks and not has_hooks_models)
            if lacks_weights or not is_of_a_job(checkpoint):
                notes += _left_behind(checkpoint)
            else:
                other = None if like is None else find_checkpoint(like, whole_only=False).folder
                writer = RemainsWriter(checkpoint, rescues, paths, archives, other)
                remains, optimizers = writer.write(staging), writer.parts
                notes += remains.losses()
        standings = {name: rescue.standings for name, rescue in rescues.items()}
        report = Recovery(str(checkpoint.path), str(target), is_whole, standings, tuple(notes), remains)
        content = json.dumps({**asdict(report), "lost": report.lost}, indent=1)
        write_new(staging / RECOVERY_REPORT, content.encode())
        if checkpoint.manifest and not is_whole:
            _write_manifest(checkpoint, paths, optimizers, staging)
    return report


def _has_sound_models_of_hooks(checkpoint: SavedCheckpoint) -> bool:
    """Whether save hooks wrote models and all are intact. Load hooks read those files, so they are never rebuilt."""
    folders = {
        relative_to(checkpoint.folder, model.location).partition("/")[0] for model in checkpoint.by_hooks.values()
    }
    if not folders:
        return False
    names = [name for name in checks.files_to_check(checkpoint) if name.partition("/")[0] in folders]
    return not checks.check_files(checkpoint, names).problems


def _rescue_models(
    checkpoint: SavedCheckpoint, archives: Archives, like: Address | None, config: Address | None
) -> dict[str, Rescue]:
    """A model that was saved as found state is dropped from `checkpoint` if damaged: a job can go on without it."""
    rescues, main = {}, set(checkpoint.main_models)
    for name, model in list(checkpoint.models.items()):
        try:
            rescues[name] = _rescue(checkpoint, model, archives, like, config)
        except CheckpointError:
            if name in main:
                raise
        if name not in main and (name not in rescues or rescues[name].lost):
            rescues.pop(name, None)
            del checkpoint.models[name]
            checkpoint.notes.append(f"The model '{escape(name)}' is damaged and left out. A job goes on with its own.")
    return rescues


def _rescue(
    checkpoint: SavedCheckpoint, model: SavedModel, archives: Archives, like: Address | None, config: Address | None
) -> Rescue:
    try:
        if model.zero_shards:
            rescue = rescue_zero(model.location, archives, unless_damaged(lambda: model.listed[1]) or None)
        elif isinstance(model.reader, DcpReader):
            rescue = replace(_rescue_dcp(model, archives, like, config), layout="FSDP")
        else:
            rescue = _rescue_other(checkpoint, model, archives)
    except DamageError as error:
        if (copy := neighbours.whole_copy(checkpoint, model)) is None:
            raise CheckpointError(f"{error}\nNothing could be recovered. {neighbours.advice(checkpoint)}") from error
        return copy
    if rescue.lost and (copy := neighbours.whole_copy(checkpoint, model)):
        if not set(rescue.lost) <= copy.weights.keys():  # It has other names, so the two cannot be mixed.
            return replace(copy, layout=rescue.layout, engine=rescue.engine)
        for name in rescue.lost:
            rescue.weights[name], rescue.standings[name] = copy.weights[name], copy.standings[name]
    return rescue


def _rescue_dcp(model: SavedModel, archives: Archives, like: Address | None, config: Address | None) -> Rescue:
    folder = model.location
    if found := dcp.find_metadata(folder):
        return dcp.rescue_by_metadata(found, model.key, foreign=dcp.foreign_files(found, archives))
    if like is not None:
        models = find_checkpoint(like, whole_only=False).models
        return dcp.rescue_like(folder, models.get(model.name, next(iter(models.values()))).location)
    if config is not None:
        return dcp.rescue_by_plan(folder, neighbours.skeleton_from(config))
    sibling = neighbours.sibling_with_metadata(folder)
    suggestion = f"--like {escape(sibling)}" if sibling else "--like and another checkpoint of the run"
    raise CheckpointError(
        f"{escape(folder)} has no sound {METADATA}, under that or a temporary name. `*` does not copy dotfiles, so "
        f"look first where it was copied from. Otherwise run this again with {suggestion}, or with --config and the "
        "model."
    )


def _rescue_other(checkpoint: SavedCheckpoint, model: SavedModel, archives: Archives) -> Rescue:
    """A torch archive is salvaged record by record. Any other format gives all its weights, if they read as sound."""
    rescue, file = Rescue(), model.location
    may_be_archive = isinstance(model.reader, StateDictReader) and not file.name.endswith((".safetensors", ".json"))
    may_be_archive = may_be_archive and not file.is_dir()
    if not may_be_archive or is_safetensors(file):
        standing = (PROVED,) if checkpoint.manifest else (INFERRED, "the file looks whole, but has no checksums")
        for name, tensor in checks.sound_view(checkpoint, model).weights.items():
            rescue.add(name, tensor, *standing)
        rescue.repairs = {}
    else:
        salvaged = archives.open(model.location)
        models = models_in(salvaged.loaded.value)  # Several that could not be listed are kept apart by their keys.
        value = models[model.key] if model.key else models if len(models) > 1 else next(iter(models.values()))
        for name, tensor in flatten_tensors(value).items():
            found = archives.standing_of(tensor)
            rescue.add(name, None if found.standing == LOST else tensor, found.standing, found.reason)
        if salvaged.is_whole:
            rescue.repairs = {str(model.location): partial(rewrite, salvaged)} if salvaged.records else {}
    holds_a_training_state = checkpoint.is_whole_folder and form_of(checkpoint.folder) is not None
    if not holds_a_training_state:
        return replace(rescue, repairs=None)
    if "fsdp" in file.name:
        return replace(rescue, layout="FSDP")
    is_plain = isinstance(model.reader, StateDictReader) and model.key is None
    is_at_the_top = str(file.parent) == str(checkpoint.folder)
    return replace(rescue, is_untouched=is_plain and is_at_the_top and rescue.repairs == {})


def _write_whole(checkpoint: SavedCheckpoint, rescues: dict[str, Rescue], staging: Destination) -> bool:
    """Writes a whole checkpoint and returns True, if every file is intact or can be repaired. Else writes nothing."""
    if any(rescue.repairs is None for rescue in rescues.values()) or absent_files(checkpoint):
        return False
    top = checkpoint.path
    repairs = {relative_to(top, path): write for r in rescues.values() for path, write in (r.repairs or {}).items()}
    rescued = {relative_to(top, model.location) for model in checkpoint.models.values()}

    def is_other(name: str) -> bool:
        return rescued.isdisjoint([name, name.rpartition("/")[0]])

    lacking = [relative_to(top, problem.file) for problem in checks.check_completeness(checkpoint)]
    others = filter(is_other, checks.files_to_check(checkpoint))
    if any(map(is_other, lacking)) or checks.check_files(checkpoint, others).problems:
        return False
    manifest = checkpoint.manifest if checkpoint.is_whole_folder else None
    names = manifest.files if manifest else top.files()
    made_anew = {*repairs, MANIFEST, RECOVERY_REPORT}
    copy_files(top, (name for name in names if name not in made_anew), staging)
    for name, write in repairs.items():
        write(staging / name)
    if manifest:
        files = manifest.files | {name: record_of(staging / name) for name in repairs}
        write_new(staging / MANIFEST, manifest.model_copy(update={"files": files}).to_bytes())
        _copy_later_draws(checkpoint, manifest.id, staging)
    return True


def _paths_of(checkpoint: SavedCheckpoint, rescues: dict[str, Rescue]) -> dict[str, str]:
    """Each model's weights file in the output."""
    order = [record.name for record in checkpoint.manifest.models] if checkpoint.manifest else []
    if not checkpoint.is_whole_folder or not order:
        order = list(rescues)
    paths = {name: f"model{suffix(order.index(name))}.safetensors" for name in rescues}
    return paths | {name: checkpoint.models[name].location.name for name in rescues if rescues[name].is_untouched}


def _write_weights(
    checkpoint: SavedCheckpoint, rescues: dict[str, Rescue], paths: dict[str, str], staging: Destination
) -> None:
    size = sum(tensor.nbytes for rescue in rescues.values() for tensor in rescue.weights.values())
    require_space(staging, size)
    with progress("Writing", size) as advance:
        for name, rescue in rescues.items():
            if rescue.is_untouched:  # Its library's own loader then takes it, as it would have before.
                model = checkpoint.models[name]
                for file in (model.location, *model.reader.files()):
                    if file.name not in names_in(staging):
                        copy_file(file, staging / file.name, advance)
            else:
                with checking(rescue.weights.values()):
                    WeightsFile(rescue.weights).write(staging / paths[name], advance)


def _write_configs(checkpoint: SavedCheckpoint, staging: Destination, config: Address | None) -> None:
    if manifest := checkpoint.manifest:
        beside = companions_in(checkpoint.folder).files
        info = [name for name in manifest.files if name.startswith(f"{MODEL_INFO}/") or name in beside]
        for name in info:
            if not checks.check_files(checkpoint, [name]).problems:
                copy_file(checkpoint.folder / name, staging / name)
    elif len(checkpoint.models) == 1:
        named = config if config is not None and not neighbours.is_weights_file(config) else None
        configs = find_configs(checkpoint, checkpoint.model(None), named)
        Layout.of(configs.files).write_others(staging)
        if configs.model:
            write_new(staging / CONFIG, json_bytes(configs.model))


def _write_manifest(
    checkpoint: SavedCheckpoint, paths: dict[str, str], optimizers: list[PartRecord] | None, staging: Destination
) -> None:
    """`optimizers` is None if only weights were written. The output is no copy of the source, so it gets a new id."""
    manifest, new_id = checkpoint.manifest, uuid.uuid4().hex
    assert manifest
    changes: dict[str, object] = {
        "id": new_id,
        "models": [model.model_copy(update={"path": paths.get(model.name)}) for model in manifest.models],
        "files": {name: record_of(staging / name) for name in sorted(names_in(staging))},
        "optimizers": optimizers or [],
        "nodes": None,
        "links": {},
    }
    if optimizers is None:  # In the run's folder, it must not pass for the newest.
        changes |= {"schedulers": [], "epoch": None, "sequence": 0}
    else:
        _copy_later_draws(checkpoint, new_id, staging)
    write_new(staging / MANIFEST, manifest.model_copy(update=changes).to_bytes())


def _copy_later_draws(checkpoint: SavedCheckpoint, new_id: str, staging: Destination) -> None:
    """Copies the random states that were added after the commit. No manifest lists them; each has its own checksum."""
    assert checkpoint.manifest
    for rank in range(checkpoint.manifest.world_size):
        file = checkpoint.folder / later_draws_file(checkpoint.manifest.id, rank)
        if file.is_file():
            copy_file(file, staging / later_draws_file(new_id, rank))


def _left_behind(checkpoint: SavedCheckpoint) -> list[str]:
    """A note on the files that were not copied and may hold weights, and so are a reason to keep the original."""
    registered = [name for name in checkpoint.path.names() if name.startswith("custom_checkpoint_")]
    if not (names := [*checkpoint.by_hooks, *registered]):
        return []
    return [
        f"What save hooks and registered objects wrote is not in the output: {first_few(names)}. "
        f"Copy it from {escape(checkpoint.path)} before you delete that."
    ]


def _notes(checkpoint: SavedCheckpoint, rescues: dict[str, Rescue]) -> list[str]:
    counts = Counter(found.standing for rescue in rescues.values() for found in rescue.standings.values())
    doubtful = [word for word in counts if word not in (PROVED, LOST)]
    notes = [f"Warning: {counts[word]} tensors are {word}, not proved." for word in doubtful]
    if not checkpoint.manifest:
        notes.append(
            "Checksums prove each file. Without a manifest, a file of another save shows only if it has a step."
        )
    if lost := [name for rescue in rescues.values() for name in rescue.lost]:
        notes.append(f"{len(lost)} tensors are lost, and left out: {first_few(lost)}. {neighbours.advice(checkpoint)}")
    return notes
