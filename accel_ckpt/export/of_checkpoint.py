"""From a saved model, or several to average, to the plan and the view that write it out."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from accel_ckpt.checkpoint import checks, finite
from accel_ckpt.checkpoint.companions import CONFIG, WHY_LEFT
from accel_ckpt.checkpoint.configs import Configs, find_configs
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, first_few
from accel_ckpt.export.average import Term, mean_of
from accel_ckpt.export.hf.choose import as_it_is, choose_plan, plan_without_libraries, shapes_from
from accel_ckpt.export.lora.merge import Merger
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.export.rename import Renaming
from accel_ckpt.export.sentence_modules import with_modules
from accel_ckpt.export.state_names import under_state_names
from accel_ckpt.export.stored import stored_plan
from accel_ckpt.formats.distributed_safetensors import DistributedSafetensorsReader
from accel_ckpt.location import relative_to
from accel_ckpt.store.folder import MODEL_INFO
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.view import ModelView


class ExportOptions(NamedTuple):
    dtype: str | None = None
    config: Address | None = None
    renaming: Renaming | None = None
    exclude_frozen: bool = False
    merger: Merger | None = None


class ModelExport(NamedTuple):
    plan: ExportPlan
    view: ModelView
    watched: list[finite.FiniteCheck]


def export_of(
    origin: Origin, options: ExportOptions, notes: list[str], averaged_with: Configs | None = None
) -> ModelExport:
    """For one of several that are averaged, `averaged_with` are the configs to use. The mean then watches for NaN."""
    checkpoint, saved = origin.checkpoint, origin.model
    is_alone = averaged_with is None
    view = origin.with_rest(under_state_names(checks.sound_view(checkpoint, saved)))
    watched = finite.watch(view.weights, view.buffers) if is_alone and not options.merger else []
    configs = averaged_with or find_configs(checkpoint, saved, options.config)
    _require_sound(checkpoint, configs)
    if isinstance(saved.reader, DistributedSafetensorsReader) and not (configs.model or configs.adapters):
        raise UsageError(
            f"{escape(saved.location)} has no {CONFIG}, and its shards do not record how many there were. If the last "
            "were missing, the tensors would come out short. Pass --config with the model's folder or Hub name."
        )
    notes += [*checkpoint.notes, *origin.notes()]
    if configs.left:
        notes.append(f"Not copied from beside the model: {first_few(configs.left, 10)}. {WHY_LEFT}")
    if renaming := options.renaming:
        if idle := renaming.idle_patterns(view):
            notes.append(f"--rename: no tensor matches {first_few(idle)}.")
        if dropped := renaming.dropped(view):
            notes.append(f"--rename dropped {first_few(dropped)}.")
        view = renaming.apply(view, cache(lambda: shapes_from(configs)))
    if options.merger:
        plan, merged = options.merger.merge(origin, view, configs, notes)
        if is_alone:
            watched = finite.watch(merged.weights, merged.buffers)
        return ModelExport(with_modules(plan, view), merged, watched)
    if options.exclude_frozen and (view.frozen or view.missing):
        trained = {name: tensor for name, tensor in view.weights.items() if name not in view.frozen}
        frozen = first_few([*sorted(view.frozen), *view.missing])
        notes.append(f"Without its frozen weights ({frozen}) this is not a whole model, so no config was written.")
        return ModelExport(as_it_is(replace(view, weights=trained), dtype=options.dtype), view, watched)
    if options.exclude_frozen:
        notes.append("The checkpoint marks no parameter as frozen, so none was left out.")
    stored = None
    if options.config is None and not renaming:
        if saved.info and (configs.adapters or (saved.info / CONFIG).is_file()):
            stored = stored_plan(saved, notes)
        if stored is None and not is_alone:
            stored = plan_without_libraries(origin, view, configs)
    plan, weights = choose_plan(view, configs, options.dtype, notes, options.config is not None, origin, stored)
    if view.missing and not plan.is_of_an_adapter:
        raise CheckpointError(
            f"{escape(saved.location)} was saved without {first_few(view.missing)}: they were frozen and left out, "
            "or outside the optimizer. Pass --exclude_frozen_parameters to convert the trained weights alone."
        )
    listed = checkpoint.manifest.models if checkpoint.manifest else []
    is_skipped = any(model.name == saved.name and model.skipped for model in listed)
    if is_skipped and not plan.is_of_an_adapter:
        notes.append('The checkpoint was saved with frozen="skip", so the output lacks the frozen weights.')
    return ModelExport(with_modules(plan, view), weights, watched)


def _require_sound(checkpoint: SavedCheckpoint, configs: Configs) -> None:
    """Checks the companions that the manifest lists. Those in the model's info folder were checked with the model."""
    if checkpoint.manifest:
        names = {relative_to(checkpoint.folder, file) for file in configs.files.values()}
        listed = [name for name in checkpoint.manifest.files if name in names and not name.startswith(MODEL_INFO)]
        if problems := checks.check_files(checkpoint, listed).problems:
            raise DamageError(*problems)


def export_of_mean(
    checkpoints: dict[str, SavedCheckpoint], model: str | None, options: ExportOptions, notes: list[str]
) -> tuple[ExportPlan, ModelView]:
    """Each checkpoint gets its own plan, since formats differ in their names. One without a config borrows one."""
    origins = [Origin(checkpoint, checkpoint.model(model)) for checkpoint in checkpoints.values()]
    found = [find_configs(origin.checkpoint, origin.model, options.config) for origin in reversed(origins)]
    shared = next((configs for configs in found if configs.model or configs.adapters), None)
    own_notes: list[str] = []
    exports = []
    for origin, configs in zip(reversed(origins), found, strict=True):
        if shared and not (configs.model or configs.adapters):
            configs = shared._replace(places=configs.places)
        plan, view, _ = export_of(origin, options, own_notes, configs)
        exports.append(Term(origin.model.location, plan, view))
    notes += dict.fromkeys(own_notes)
    notes.append(f"This is the mean of {first_few(checkpoints, len(checkpoints))}.")
    if exports[0].plan.is_of_an_adapter:
        notes.append(
            "Each of the adapter's tensors was averaged, which is not the mean of the models: LoRA multiplies A and B. "
            "Add --merge-lora for that."
        )
    return mean_of(exports[::-1])
