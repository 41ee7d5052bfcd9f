"""Which saved model goes into which live one."""

import re
from dataclasses import replace

from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint
from accel_ckpt.errors import CheckpointError, DamageError, Problem, first_few
from accel_ckpt.export.plan import ADAPTER_STEM
from accel_ckpt.store.manifest import ModelRecord
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.plan import LoadOptions
from accel_ckpt.training.log import logger


def match_models(
    saved: SavedCheckpoint, models: list[LiveModel], options: LoadOptions, config: Config
) -> dict[str, str]:
    """On rank 0: the saved name of each live model that has one. The job may have fewer models than were saved."""
    names = list(saved.models)
    if saved.manifest:  # One model's own file or folder may have been named.
        records = [r for r in saved.manifest.models if r.name in saved.models or not (r.path and saved.models)]
        names = _for_this_load(records, models)
        saved = replace(saved, models={name: model for name, model in saved.models.items() if name in names})
    if options.weights_alone:
        needed = [model.name for model in models if model.trained] or [model.name for model in models]
    else:
        needed = [model.name for model in models if model.trained or not config.skips(model)]

    if (saved.manifest or options.weights_alone) and set(needed) <= set(names):
        matched = {model.name: model.name for model in models if model.name in names}
    else:
        chosen = _by_position(saved, names, models, options, config)
        if not chosen:
            return _left_to_others(saved, names, models, options)
        matched = {model.name: name for model, name in zip(chosen, names, strict=False)}

    if options.weights_alone:
        for model in models:
            if model.name not in matched:
                logger.warning(f"{saved.path} has no weights for '{model.name}', which keeps its own.")
    elif unsaved := [name for name in needed if name not in matched]:
        message = f"{saved.path} was written by stock tools and has no weights for {first_few(unsaved)}."
        if not options.frozen_is_optional:
            raise CheckpointError(f'{message} Nothing was loaded. Pass frozen="skip" to keep this job\'s own.')
        logger.warning(f"{message} They keep the ones that this job gave them.")
    if unclaimed := [name for name in saved.models if name not in matched.values()]:
        if saved.models.keys().isdisjoint(matched.values()) and not options.has_hooks:
            raise _other_models(saved, names, models)  # Its one model would get nothing, and the load would pass.
        logger.warning(f"{saved.path} also holds {first_few(unclaimed)}, for which this job has no model.")
    return matched


def _for_this_load(records: list[ModelRecord], models: list[LiveModel]) -> list[str]:
    """The saved models to match now. Those that the search for unsaved state found are loaded later, one by one."""
    live, is_of_found = {model.name for model in models}, any(model.is_found for model in models)
    return [r.name for r in records if r.name in live or not (r.found or is_of_found) or len(records) == 1]


def _by_position(
    saved: SavedCheckpoint, names: list[str], models: list[LiveModel], options: LoadOptions, config: Config
) -> list[LiveModel]:
    """The live models that take the saved ones in their order. Empty if that would be a guess."""
    prepared, trained = [model for model in models if model.is_prepared], [model for model in models if model.trained]
    if options.weights_alone:
        for chosen in (models, trained):
            pairs = zip(chosen, names, strict=False)
            is_crossed = any(model.name in names and model.name != name for model, name in pairs)
            if len(chosen) == len(names) and not (is_crossed and config.models):
                return chosen
    elif not saved.manifest and len(names) == len(trained) < len(prepared):
        return trained  # People hide their frozen engines from stock save_state, which renumbers the rest.
    if len(names) < len(prepared):
        return []
    if not saved.manifest:
        return prepared
    # Names that the user gives are meant. Without any, the job loads as it would without accel_ckpt.
    records = [record for record in saved.manifest.models if record.name in names][: len(prepared)]
    kinds = {re.sub(r"_\d+", "", record.path) for record in records if record.path}
    if config.models or len(kinds) > 1:  # A model that only `models=` named has a kind of file that stock passes over.
        return []
    is_swapped = any(model.has_optimizer and not r.trained for model, r in zip(prepared, records, strict=True))
    return [] if is_swapped else prepared


def _left_to_others(
    saved: SavedCheckpoint, names: list[str], models: list[LiveModel], options: LoadOptions
) -> dict[str, str]:
    """For a checkpoint that has too few models, or others: only a load hook or Trainer may know what to do."""
    if options.weights_alone and options.has_hooks and not names:
        return {model.name: model.name for model in models}
    trained = [model for model in models if model.trained]
    if saved.manifest or options.weights_alone or len(names) >= len(trained):
        raise _other_models(saved, names, models)
    if options.has_hooks and not any(model.backend.holds_optimizer for model in trained):
        return {}
    if options.accepts_exported and (adapters := _adapters_in_folders(saved)):
        if adapters.isdisjoint(trained[0].adapter_names()):  # Trainer would add them, and train its own from the start.
            raise CheckpointError(
                f"{saved.path} holds the adapters {first_few(sorted(adapters))}, which this job's model does not have. "
                "Nothing was loaded. Give the adapter the name that it was saved with."
            )
        return {}
    file = saved.folder / (trained[-1].tag if trained[-1].backend.holds_optimizer else "model.safetensors")
    cause = f"is missing: the folder holds {len(names)} models of this job's {len(trained)}"
    raise DamageError(Problem(str(file), cause, "The save did not finish. Use another checkpoint."))


def _adapters_in_folders(saved: SavedCheckpoint) -> set[str]:
    """PEFT saves each adapter that is not named "default" in a folder of its name."""
    folders = (saved.folder / name for name in saved.folder.names())
    return {each.name for each in folders if each.is_dir() and weights_file_in(each).startswith(ADAPTER_STEM)}


def _other_models(saved: SavedCheckpoint, names: list[str], models: list[LiveModel]) -> CheckpointError:
    live = first_few([model.name for model in models], 20)
    return CheckpointError(
        f"{saved.path} holds the models {first_few(names, 20) or 'none'}, but this job has {live}. Nothing was loaded. "
        'Give the same names in `models=`, or frozen="skip" for a frozen model that is new. '
        'With only="weights" you can also name one model\'s own file or folder.'
    )
