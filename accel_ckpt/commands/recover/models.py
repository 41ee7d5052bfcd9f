"""Rescuing each model of a checkpoint in the way that its format allows, or else from the unsharded copy."""

from dataclasses import replace
from functools import partial

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.commands.recover import dcp, neighbours
from accel_ckpt.commands.recover.archives import Archives, rewrite
from accel_ckpt.commands.recover.standing import INFERRED, LOST, PROVED, Rescue
from accel_ckpt.commands.recover.zero import rescue_zero
from accel_ckpt.errors import CheckpointError, DamageError, escape, unless_damaged
from accel_ckpt.formats.dcp.reader import DcpReader
from accel_ckpt.formats.names import METADATA
from accel_ckpt.formats.safetensors import is_safetensors
from accel_ckpt.formats.state_dict import StateDictReader, models_in
from accel_ckpt.formats.torch_archive.read import flatten_tensors
from accel_ckpt.store.folder import form_of
from accel_ckpt.store.remote.addresses import Address


def rescue_models(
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
    if not _is_one_torch_file(model):
        standing = (PROVED,) if checkpoint.manifest else (INFERRED, "the file looks whole, but has no checksums")
        for name, tensor in checks.sound_view(checkpoint, model).weights.items():
            rescue.add(name, tensor, *standing)
        rescue.repairs = {}
    else:
        salvaged = archives.open(model.location)
        for name, tensor in flatten_tensors(_state_dict_of(model, salvaged.loaded.value)).items():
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


def _is_one_torch_file(model: SavedModel) -> bool:
    file = model.location
    if not isinstance(model.reader, StateDictReader) or file.name.endswith((".safetensors", ".json")):
        return False
    return not (file.is_dir() or is_safetensors(file))


def _state_dict_of(model: SavedModel, saved: object) -> object:
    """If the file holds several models that could not be listed, all of them, each under its key."""
    models = models_in(saved)
    if model.key:
        return models[model.key]
    return models if len(models) > 1 else next(iter(models.values()))
