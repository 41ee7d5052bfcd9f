"""Writing what was rescued: a whole checkpoint, or else the weights with their configs and a new manifest."""

import uuid

from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.companions import CONFIG, companions_in
from accel_ckpt.checkpoint.configs import find_configs, saved_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, suffix
from accel_ckpt.commands.recover import neighbours
from accel_ckpt.commands.recover.remains import absent_files
from accel_ckpt.commands.recover.standing import Rescue
from accel_ckpt.export.plan import Layout
from accel_ckpt.export.write import WeightsFile, json_bytes
from accel_ckpt.formats.records import checking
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
from accel_ckpt.store.folder import MANIFEST, MODEL_INFO, RECOVERY_REPORT, later_draws_file
from accel_ckpt.store.manifest import PartRecord
from accel_ckpt.store.remote.addresses import Address


def write_whole(checkpoint: SavedCheckpoint, rescues: dict[str, Rescue], staging: Destination) -> bool:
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


def paths_of(checkpoint: SavedCheckpoint, rescues: dict[str, Rescue]) -> dict[str, str]:
    """Each model's weights file in the output."""
    order = [record.name for record in checkpoint.manifest.models] if checkpoint.manifest else []
    if not checkpoint.is_whole_folder or not order:
        order = list(rescues)
    paths = {name: f"model{suffix(order.index(name))}.safetensors" for name in rescues}
    return paths | {name: checkpoint.models[name].location.name for name in rescues if rescues[name].is_untouched}


def write_weights(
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


def write_configs(checkpoint: SavedCheckpoint, staging: Destination, config: Address | None) -> None:
    if manifest := checkpoint.manifest:
        beside = companions_in(checkpoint.folder, saved=saved_in(checkpoint)).files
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


def write_manifest(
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
