"""Chooses the names and files under which a saved model is written, from whatever config there is."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from accel_ckpt.checkpoint.companions import CONFIG, is_of_a_tokenizer
from accel_ckpt.checkpoint.configs import Configs
from accel_ckpt.dtypes import BY_NAME, is_castable
from accel_ckpt.errors import UnsupportedError, first_few, needing_packages
from accel_ckpt.export.config_changes import without_wrappers
from accel_ckpt.export.hf import diffusers
from accel_ckpt.export.hf.choose_adapter import choose_adapter, has_adapter_weights
from accel_ckpt.export.hf.decoders import decoder_of
from accel_ckpt.export.hf.fit import best_fit, fit_of, left_out, same_values
from accel_ckpt.export.origin import Origin
from accel_ckpt.export.plan import ExportPlan, ParameterIndex, config_with_dtype
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.location import Location
from accel_ckpt.view import ModelView, Shape

_NO_CONFIG = (
    "No config.json was found, so the tensors have the model's own names and from_pretrained cannot load the folder. "
    "Pass --config with the model's folder or Hub name for that."
)
_UNCHECKED = "The model has code of its own or is quantized, so its tensors were not checked against its config."
_WRAPPERS_CODE = (
    "The config's auto_map names FSDP's class, and the checkpoint holds torch's code in place of the model's. "
    "Pass --config with the folder or Hub name that the run started from."
)
NO_TOKENIZER = "No tokenizer or processor was found. If the model has one, copy it from where the run started."


def as_it_is(view: ModelView, **options: Any) -> ExportPlan:
    """The plan that writes every weight under its own name."""
    return ExportPlan.plain(ParameterIndex.of(view.weights), **options)


def lacks_a_tokenizer(files: Iterable[str]) -> bool:
    return not any(is_of_a_tokenizer(name) or name.endswith("processor_config.json") for name in files)


def choose_plan(
    view: ModelView,
    configs: Configs,
    dtype: str | None,
    notes: list[str],
    insist: bool = False,
    origin: Origin | None = None,
    stored: ExportPlan | None = None,
) -> tuple[ExportPlan, ModelView]:
    """A plan, and the view to apply it to. Adds to `notes` what the user should know of the choice.

    A config that does not fit is an error if the user gave it (`insist`), and else is passed over with a note.
    `stored` is the plan that was saved with these configs. Where it fits, no model is built from them.
    """
    if plan := diffusers.choose_plan(view, configs, dtype, notes):
        return plan, view
    try:
        if configs.adapters and has_adapter_weights(view, configs):
            plan, view = choose_adapter(view, configs, origin, stored, notes)
            return replace(plan, dtype=dtype), view
        if configs.model and (insist or "model_type" in configs.model):
            files = configs.files_of_base | configs.files
            return _pretrained(view, without_wrappers(configs.model), files, dtype, stored, notes)
        notes.append(_NO_CONFIG)
    except UnsupportedError as error:
        if insist:
            raise
        notes.append(f"{error} The tensors have the model's own names, and from_pretrained cannot load the folder.")
    return as_it_is(view, files=configs.files, dtype=dtype), view


def plan_without_libraries(origin: Origin, view: ModelView, configs: Configs) -> ExportPlan | None:
    """A plan that needs no import of transformers: for a common decoder, or for weights that Trainer has saved."""
    if not configs.model or configs.adapters:
        return None
    if (decoder := decoder_of(configs.model)) and (plan := decoder.plan_of(configs.model, view.weights)):
        return plan
    file = origin.model.location
    if file.name.startswith("model.safetensors") and all((file.parent / n).is_file() for n in (TRAINER_STATE, CONFIG)):
        return as_it_is(view)
    return None


def shapes_from(configs: Configs) -> dict[str, Shape]:
    if not (configs.model and "model_type" in configs.model):
        return {}
    with needing_packages("Applying a config"):
        from accel_ckpt.export.hf import meta_models, save_rules

    return next((save_rules.index_of(model).shapes for model in meta_models.meta_models(configs.model)), {})


def _pretrained(
    view: ModelView,
    config: dict[str, Any],
    files: Mapping[str, Location],
    dtype: str | None,
    stored: ExportPlan | None,
    notes: list[str],
) -> tuple[ExportPlan, ModelView]:
    if "auto_map" in config or "quantization_config" in config:
        plan = as_it_is(view, dtype=dtype)
        notes.append(_UNCHECKED)
        if ".FSDP" in str(config.get("auto_map")):
            notes.append(_WRAPPERS_CODE)
    else:
        if stored and (stored.stem, list(stored.outputs)) == ("model", [""]) and fit_of(stored, view):
            plan, kind = stored, first_few(config.get("architectures") or ["model"])
        else:
            with needing_packages("Applying a config"):
                from accel_ckpt.export.hf import meta_models, save_rules  # Seconds of imports.

            plans = ((save_rules.plan_of(m, save_rules.index_of(m)), m) for m in meta_models.meta_models(config))
            plan, model, view, *_ = best_fit(view, plans, notes)
            kind = type(model).__name__
            config = config | {"architectures": [kind]}
        plan = _with_the_others(plan, view, kind, notes)
        if lacks_a_tokenizer(files):
            notes.append(NO_TOKENIZER)
        plan = replace(plan, dtype=dtype)
    floats = [tensor for tensor in plan.apply(view)[""].values() if is_castable(tensor.dtype)]
    main = max(floats, key=lambda tensor: tensor.numel).dtype if floats else BY_NAME["float32"]
    return replace(plan, files={**files, CONFIG: config_with_dtype(config, main)}), view


def _with_the_others(plan: ExportPlan, view: ModelView, kind: str, notes: list[str]) -> ExportPlan:
    """The plan that also writes the tensors that the config does not account for, with notes on them."""
    ties = plan.index.ties
    by_owner = {ties.get(name, name): view.weights[name] for name in plan.names_read(view)}
    extra, untied, unsaved = [], [], []
    for name in left_out(plan, view):
        twin = by_owner.get(ties.get(name, name))
        if twin is not None:
            if not same_values(twin, view.weights[name]):
                untied.append(name)
        elif name in plan.index.shapes or name in plan.outputs[""]:
            unsaved.append(name)
        else:
            extra.append(name)
    if extra:
        notes.append(f"A {kind} has no {first_few(extra)}. They were written too.")
    if untied:
        notes.append(
            f"The config ties {first_few(untied)} to a weight with other values. "
            "Both were written; check tie_word_embeddings."
        )
    if unsaved:
        notes.append(f"The save_pretrained of a {kind} leaves out {first_few(unsaved)}, and so does this.")
    added = {name: view.weights[name].shape for name in extra + untied}
    index = ParameterIndex(plan.index.shapes | added, ties)
    return replace(plan, index=index, outputs={"": plan.outputs[""] | {name: name for name in added}})
