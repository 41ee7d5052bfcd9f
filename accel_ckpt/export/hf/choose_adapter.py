"""Chooses how a saved model with adapters is written: from its weights, or from what PEFT saved of them."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterator
from dataclasses import replace
from typing import Any

from accel_ckpt.checkpoint.companions import ADAPTER_CONFIG, CONFIG
from accel_ckpt.checkpoint.configs import Configs, config_source
from accel_ckpt.errors import CheckpointError, UnsupportedError, escape, first_few, needing_packages
from accel_ckpt.export.hf.fit import Fit, best_fit, fit_of, left_out, same_values
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import (
    ADAPTER_STEM,
    ONE_FILE,
    OUTSIDE_ADAPTER,
    Content,
    ExportPlan,
    ParameterIndex,
    folder_of_adapter,
)
from accel_ckpt.export.sentence_modules import TRANSFORMER_PREFIX
from accel_ckpt.export.write import json_bytes
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location
from accel_ckpt.view import ModelView, Weights

Choice = tuple[ExportPlan, ModelView]
_WRAPPED = ("base_model.", "prompt_embeddings")
_ADDED_BY_PEFT = frozenset({"base_model", "model", "modules_to_save", "base_layer", "weight"})


def has_adapter_weights(view: ModelView, configs: Configs) -> bool:
    """False for a merged model, whatever adapter config lies beside it."""
    marks = {"base_model", "prompt_embeddings", "prompt_encoder", *configs.adapters}
    marks |= {f"{settings.get('peft_type')}_".lower() for settings in configs.adapters.values()}
    parts = (part for name in view.weights for part in name.split("."))
    return any(part in marks or part.partition("_")[0] + "_" in marks for part in parts)


def _names_an_adapter(name: str, adapters: Container[str]) -> bool:
    """In a live model, the name of an adapter's tensor has the adapter's name as one of its parts."""
    return any(part in adapters for part in name.split("."))


def choose_adapter(
    view: ModelView, configs: Configs, origin: Origin | None, stored: ExportPlan | None, notes: list[str]
) -> Choice:
    if stored and (stored.stem, set(stored.outputs)) != (ADAPTER_STEM, set(map(folder_of_adapter, configs.adapters))):
        stored = None
    if _is_as_peft_saved(view, configs, origin):
        plan, view = _from_peft_files(view, configs, origin, stored, notes)
    else:
        plan, view = _from_live_names(view, configs, origin, stored, notes)
    if plan.outside:
        notes.append(f"The adapter lacks {first_few(plan.outside)}, which may have trained. See {OUTSIDE_ADAPTER}.")
    files = dict[str, Content](configs.files)
    for name, settings in configs.adapters.items():
        if folder_of_adapter(name) in plan.outputs:
            files[f"{folder_of_adapter(name)}/{ADAPTER_CONFIG}".lstrip("/")] = json_bytes(settings)
        else:
            notes.append(f"The adapter '{escape(name)}' has a config, but no weights in the checkpoint.")
    return replace(plan, files=files), view


def _is_as_peft_saved(view: ModelView, configs: Configs, origin: Origin | None) -> bool:
    """Whether the view is an adapter's file, and not a live model with adapters or a whole model."""
    if origin and origin.is_adapter_file:
        return True
    if view.is_zero or any(_names_an_adapter(name, configs.adapters) for name in view.weights):
        return False
    is_named = any(re.search(r"\.lora_[AB]\.\w+\.weight$|^prompt_encoder\.", name) for name in view.weights)
    return not is_named and all(name.startswith(_WRAPPED) for name in view.weights)


def _from_peft_files(
    view: ModelView, configs: Configs, origin: Origin | None, stored: ExportPlan | None, notes: list[str]
) -> Choice:
    """For a view of one adapter's file. Other adapters lie beside it, and so may weights that trained outside them."""
    if origin is None or not origin.is_adapter_file:
        return _joined({"": view.weights}, {})
    folder, rest = origin.model.location.parent, origin.rest
    folders = {"": view.weights} | _adapters_saved_in(folder, [name for name in configs.adapters if name != "default"])
    further = [name for name in folder.names() if name not in folders and _file_in(folder / name).is_file()]
    if further:
        notes.append(f"The adapters in {first_few(further)} have no config, and were left out.")
    outside = read_state_dict(folder / OUTSIDE_ADAPTER).weights if (folder / OUTSIDE_ADAPTER).is_file() else {}
    live = [*rest, *stored.index.shapes] if stored and rest else list(rest)
    adapters = {*configs.adapters, *further, *_other_names(live, configs.adapters)}
    return _joined(folders, outside | _outside_adapters(folders, rest, adapters, notes))


def _outside_adapters(
    folders: dict[str, Weights], live: Weights, adapters: Container[str], notes: list[str]
) -> Weights:
    """The live model's tensors that belong to no adapter. It notes any of an adapter's that PEFT did not save."""
    saved = {_bare(name, adapters) for weights in folders.values() for name in weights}
    others = {name: tensor for name, tensor in live.items() if _bare(name, adapters) not in saved}
    if inner := [name for name in others if _names_an_adapter(name, adapters)]:
        notes.append(f"PEFT does not save {first_few(inner)} under such a name, so neither does this.")
    return {name: tensor for name, tensor in others.items() if name not in inner}


def _bare(name: str, adapters: Container[str]) -> tuple[str, ...]:
    """A key that, for most methods, is equal for a tensor's name in a live model and in an adapter's file."""
    parts = re.sub(f"^{TRANSFORMER_PREFIX}", "", name).split(".")
    return tuple(part for part in parts if part not in _ADDED_BY_PEFT and part not in adapters)


def _file_in(folder: Location) -> Location:
    return folder / f"{ADAPTER_STEM}.safetensors"


def _adapters_saved_in(place: Location, adapters: list[str]) -> dict[str, Weights]:
    files = {folder_of_adapter(name): _file_in(place if name == "default" else place / name) for name in adapters}
    return {folder: read_state_dict(file).weights for folder, file in files.items() if file.is_file()}


def _joined(folders: dict[str, Weights], outside: Weights) -> Choice:
    """One view of several files, and the plan that writes them as separate files again."""
    weights = {f"{folder}/{name}": tensor for folder, named in folders.items() for name, tensor in named.items()}
    index = ParameterIndex.of(weights | outside)
    outputs: dict[str, Any] = {at: {name: f"{at}/{name}" for name in named} for at, named in folders.items()}
    plan = ExportPlan(index, outputs, ADAPTER_STEM, ONE_FILE, outside={name: name for name in outside})
    return plan, ModelView("", weights | outside)


def _from_live_names(
    view: ModelView, configs: Configs, origin: Origin | None, stored: ExportPlan | None, notes: list[str]
) -> Choice:
    """For a view of the whole model. If no plan gives the names that PEFT saved beside it, PEFT's file is used."""
    trained = origin.trained(view) if origin else set()
    saved = _saved_with(view, configs)
    own_notes: list[str] = []
    try:
        fit = (stored and fit_of(stored, view)) or _fitted(view, configs, trained, own_notes)
    except UnsupportedError as error:
        if not saved:
            raise
        notes.append(str(error))
    else:
        if all(fit.plan.outputs.get(folder, {}).keys() == weights.keys() for folder, weights in saved.items()):
            notes += own_notes
            return _with_all_that_trained(fit, trained, origin, notes), fit.view
    notes.append("The adapter was taken from the file that PEFT saved in the checkpoint, which has the same values.")
    live = {name: view.as_trained(name) for name in view.weights if name in (trained or ())}
    outside = _outside_adapters(saved, live, configs.adapters, notes)
    _note_the_base([name for name in view.weights if name not in live], trained is not None, notes)
    return _joined(saved, outside)


def _saved_with(view: ModelView, configs: Configs) -> dict[str, Weights]:
    """The adapters' files in the checkpoint itself, if they are whole and have the same values as the view."""
    for place in configs.places:
        saved = _adapters_saved_in(place, list(configs.adapters))
        if len(saved) == len(configs.adapters) and all(
            _agrees(saved[folder_of_adapter(name)], view, name, configs.adapters) for name in configs.adapters
        ):
            return saved
    return {}


def _agrees(saved: Weights, view: ModelView, adapter: str, adapters: dict[str, Any]) -> bool:
    """Compares only the adapter's own tensors, since a frozen one is the same at every step."""
    method = f"_{adapters[adapter].get('peft_type')}_".lower()  # X-LoRA names its tensors after the method.
    live = {_bare(n, adapters): tensor for n, tensor in view.weights.items() if adapter in n.split(".") or method in n}
    pairs = [(tensor, live[bare]) for name, tensor in saved.items() if (bare := _bare(name, adapters)) in live]
    return bool(pairs) and all(t.numel for t in saved.values()) and all(same_values(*pair) for pair in pairs)


def _fitted(view: ModelView, configs: Configs, trained: set[str] | None, notes: list[str]) -> Fit:
    with needing_packages("Converting this adapter"):
        from accel_ckpt.export.hf import meta_models, save_rules  # Seconds of imports.

    def adapted(base: Any) -> tuple[Any, bool]:
        is_grown = meta_models.resize_to(base, {name: tensor.shape for name, tensor in view.weights.items()})
        return meta_models.with_adapters(base, adapters, is_wrapped), is_grown

    def is_whole(fit: Fit) -> bool:
        """The base's config may name another head than the one that trained with the adapter."""
        own = (name for name in fit.view.weights if _names_an_adapter(name, adapters))
        return all(name in fit.plan.index.shapes for name in own)

    def candidates() -> Iterator[tuple[ExportPlan, Any]]:
        bases = meta_models.meta_models(configs.model or _base_config(configs))
        for model, is_grown in meta_models.those_that_build(adapted, bases):
            from accel_ckpt.export.hf.adapters import adapter_plan, is_resized  # Only now is PEFT known to exist.

            index = save_rules.index_of(model)
            resized = is_grown or is_resized(model)
            plan = at_their_folders(adapter_plan(model, index, bool(resized)))
            if resized is None:  # The base's config was not found, so keep the embeddings if the checkpoint has them.
                larger = at_their_folders(adapter_plan(model, index, True))
                if larger.outputs != plan.outputs:
                    unsure.append(larger)
                    yield larger, model
            yield plan, model

    def at_their_folders(plan: ExportPlan) -> ExportPlan:
        folders = map(folder_of_adapter, configs.adapters)
        return replace(plan, outputs=dict(zip(folders, plan.outputs.values(), strict=True)))

    adapters = _as_the_weights_name_them(view, configs.adapters, trained)
    unsure: list[ExportPlan] = []
    is_wrapped = any(re.search(r"(^|\.)(base_model|prompt_encoder)\.", name) for name in view.weights)
    fit = best_fit(view, candidates(), notes, is_whole)
    if any(fit.plan is plan for plan in unsure):
        notes.append(
            "The embeddings were kept, since the base's config was not found to show whether tokens were added."
        )
    return fit


def _other_names(names: Collection[str], adapters: dict[str, Any]) -> set[str]:
    """The adapters' names in a live model's weights, if the only config does not say what its adapter was called."""
    if not names or list(adapters) != ["default"] or any("default" in name.split(".") for name in names):
        return set()
    with needing_packages("Converting this adapter"):
        from accel_ckpt.export.hf.meta_models import tuner_prefix

    pattern = re.compile(rf"(?:^|\.)(?:{re.escape(tuner_prefix(adapters['default']))}\w*|prompt_encoder)\.([^.]+)")
    return {match[1] for name in names if (match := pattern.search(name))} - {"weight", "bias"}


def _as_the_weights_name_them(view: ModelView, adapters: dict[str, Any], trained: set[str] | None) -> dict[str, Any]:
    found = _other_names(trained or view.weights, adapters) if _other_names(view.weights, adapters) else set()
    if len(found) > 1:
        raise UnsupportedError(
            f"The checkpoint has the adapters {first_few(sorted(found))}, and the config does not say which it is for. "
            "Give --config a folder that has each one's adapter_config.json in a sub-folder of its name."
        )
    return {found.pop(): adapters["default"]} if found else adapters


def _with_all_that_trained(fit: Fit, trained: set[str] | None, origin: Origin | None, notes: list[str]) -> ExportPlan:
    """The plan that also writes the weights that trained outside the adapter."""
    plan, view = replace(fit.plan, outside={}), fit.view
    is_known = trained is not None
    parameters = dict(fit.model.named_parameters(remove_duplicate=False)) if fit.model else {}
    buffers = view.buffers | (plan.index.shapes.keys() - parameters.keys() if fit.model else set())
    learned = {fit.names[name] for name in trained or () if name in fit.names} | set(fit.plan.outside.values())
    if origin and fit.model and not is_known and (shapes := origin.stepped_shapes()):
        # The optimizer gives only shapes. A frozen parameter may match too, which does no harm.
        own = {id(p): tuple(p.shape) for name, p in parameters.items() if p.requires_grad and name in view.weights}
        shapes -= Counter(own.values())
        is_known = True
        learned = {name for name, tensor in view.weights.items() if tensor.shape in shapes and name not in buffers}
    unread = left_out(plan, view)
    shapes_held = {name: view.weights[name].shape for name in unread}
    plan = replace(plan, index=replace(plan.index, shapes=plan.index.shapes | shapes_held))
    plan = plan.with_outside(learned.intersection(unread), buffers.intersection(unread))
    unread = left_out(plan, view)
    if unknown := [name for name in unread if name not in fit.plan.index.shapes]:
        notes.append(f"The configs do not describe {first_few(unknown)}, which were left out.")
    _note_the_base([name for name in unread if name in fit.plan.index.shapes], is_known, notes)
    return plan


def _note_the_base(names: list[str], is_known: bool, notes: list[str]) -> None:
    if names:
        doubt = "" if is_known else " The checkpoint does not say whether any of them trained."
        notes.append(f"{len(names)} tensors of the base are no part of the adapter: {first_few(names, 2)}.{doubt}")


def _base_config(configs: Configs) -> dict[str, Any]:
    name = next(iter(configs.adapters.values())).get("base_model_name_or_path") or ""
    try:
        return read_json(config_source(str(name)) / CONFIG)
    except CheckpointError as error:
        raise UnsupportedError(
            f"The config of the adapter's base ({escape(name) or 'it names none'}) was not found. "
            f"Give --config a folder that has its {CONFIG} beside the {ADAPTER_CONFIG}."
        ) from error
