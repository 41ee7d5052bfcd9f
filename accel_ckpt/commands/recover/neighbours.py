"""Help from outside the damaged files: the unsharded copy, other checkpoints of the run, and the model's config."""

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.checkpoint.companions import CONFIG
from accel_ckpt.checkpoint.configs import config_source
from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.commands.recover.standing import LOWER_PRECISION, PROVED, Rescue
from accel_ckpt.commands.verify import verify
from accel_ckpt.errors import CheckpointError, UnsupportedError, escape, needing_packages, unless_damaged
from accel_ckpt.formats.dcp.plans import Skeleton
from accel_ckpt.formats.names import METADATA, series_of
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location, relative_to
from accel_ckpt.store import unsharded_copy
from accel_ckpt.store.checksums import check_file
from accel_ckpt.store.folder import UNSHARDED
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.view import clean_names


def is_foreign(checkpoint: SavedCheckpoint, file: Location) -> bool:
    """Whether a file that is sound in itself is not the one that the manifest recorded."""
    name = relative_to(checkpoint.folder, file)
    files = checkpoint.manifest.files if checkpoint.manifest else {}
    return name in files and check_file(checkpoint.folder, name, files, thorough=False) is not None


def whole_copy(checkpoint: SavedCheckpoint, model: SavedModel) -> Rescue | None:
    """Our unsharded copy, if its checksums hold and it was made from this very checkpoint."""
    manifest, top = checkpoint.manifest, checkpoint.folder
    folder = f"{UNSHARDED}/{model.name}/" if (top / UNSHARDED / model.name).is_dir() else ""
    files = unless_damaged(lambda: unsharded_copy.records(top, manifest)) or {}
    name = folder + weights_file_in(top / folder if folder else top)
    if not manifest or name not in files:
        return None
    if not folder and model.name != manifest.models[0].name:  # At the top lies the one that Trainer trained.
        return None
    if any(check_file(top, file, files) for file in files if file.startswith(folder) and "safetensors" in file):
        return None
    rescue = Rescue()
    for key, tensor in read_state_dict(top / name).weights.items():
        is_rounded = "float" in tensor.dtype.name and tensor.dtype.itemsize < 4
        rescue.add(key, tensor, LOWER_PRECISION if is_rounded else PROVED, "taken from the unsharded copy")
    return rescue


def advice(checkpoint: SavedCheckpoint) -> str:
    """Names the newest intact checkpoint beside this one whose name differs only in its number."""
    for own in (checkpoint.path, *(model.location for model in checkpoint.models.values())):
        for entry in reversed(Catalog.read(own.parent).on_line):
            is_kin = entry.name != own.name and series_of(entry.name) == series_of(own.name)
            if is_kin and _is_intact(entry.folder):
                return f"The newest intact checkpoint beside it is {escape(entry.folder)}."
    return "No intact checkpoint of the run lies beside it."


def _is_intact(folder: Location) -> bool:
    try:
        return verify(folder).ok
    except CheckpointError:  # Then it is no help either.
        return False


def sibling_with_metadata(folder: Location) -> Location | None:
    """A DCP folder with metadata: beside this one, or under the same name in a neighbouring checkpoint."""
    beside = [folder.parent / name for name in folder.parent.names() if not name.startswith(("optim", "pytorch_model"))]
    cousins = [folder.parent.parent / name / folder.name for name in folder.parent.parent.names()]
    others = (other for other in reversed([*cousins, *beside]) if str(other) != str(folder))
    return next((other for other in others if (other / METADATA).is_file()), None)


def is_weights_file(config: Address) -> bool:
    file = locate(config)
    return file.is_file() and not file.name.endswith(".json")


def skeleton_from(config: Address) -> Skeleton:
    """From a transformers config; or, for any other model, from a state dict of it saved with torch.save."""
    if is_weights_file(config):
        view = read_state_dict(locate(config)).with_clean_names()
        shapes = {name: tensor.shape for name, tensor in view.weights.items()}
        return Skeleton(shapes, aliases=frozenset(view.aliases()))
    with needing_packages("Applying a config"):
        from accel_ckpt.export.hf import meta_models, save_rules

    source = config_source(config)
    model = next(meta_models.meta_models(read_json(source if source.is_file() else source / CONFIG)), None)
    if model is None:
        raise UnsupportedError(f"{escape(config)} names no architecture that transformers has.")
    index = save_rules.index_of(model)
    parameters = set(clean_names(dict(model.named_parameters(remove_duplicate=False))).values())
    return Skeleton(index.shapes, frozenset(index.shapes.keys() - parameters), frozenset(index.ties))
