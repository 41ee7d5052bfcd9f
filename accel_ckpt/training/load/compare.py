"""Whether a verified checkpoint is of this job's models, and how each must be loaded. Nothing live changes here."""

from dataclasses import replace

import torch

from accel_ckpt.checkpoint.checks import emptied_by_zero3
from accel_ckpt.checkpoint.saved import SavedModel, read_optimizer
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError, first_few
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.hf.torch_tensors import LiveTensor
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.store.folder import ITSELF, MODEL_INFO
from accel_ckpt.store.manifest import ModelRecord
from accel_ckpt.store.model_info import read_fingerprint
from accel_ckpt.training.backends.base import is_of_fsdp
from accel_ckpt.training.backends.deepspeed.expert_groups import regrouped
from accel_ckpt.training.backends.inventory import OPTION
from accel_ckpt.training.backends.live_model import LiveModel, index_on_all_ranks
from accel_ckpt.training.backends.proof import Digests
from accel_ckpt.training.config import Config
from accel_ckpt.training.load import recovered, reshard
from accel_ckpt.training.load.base_model import compare_base
from accel_ckpt.training.load.live_names import adapter_renaming, under_live_names, with_adapters_files
from accel_ckpt.training.load.match import match_models
from accel_ckpt.training.load.own_logic import may_adapt
from accel_ckpt.training.load.plan import LoadOptions, LoadPlan, ModelLoadPlan
from accel_ckpt.training.load.repair import gather
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.view import Groups, ModelView, clean_names

_SAME_JOB = "Nothing was loaded. Build the models as the job that saved them did."


def plan_load(
    checkpoint: VerifiedCheckpoint, models: list[LiveModel], options: LoadOptions, config: Config
) -> LoadPlan:
    """A collective."""
    cluster, plan = checkpoint.nodes.cluster, LoadPlan(checkpoint, models, options)
    index_on_all_ranks(*models)
    names, renamed, sources = cluster.on_first("load_state", lambda: _decide(plan, config))
    for model in models:
        if model.name in sources:
            model.kept.update(sources[model.name].kept)
    if any(source.change for source in sources.values()):
        gather(checkpoint.nodes, checkpoint.folder, everything=True)
    plan = replace(plan, names=names, renamed=renamed, sources=sources)
    if options.compares_base:
        _compare_bases(plan, config)
    return plan


def _compare_bases(plan: LoadPlan, config: Config) -> None:
    """A collective. A trained model's own save code may have left frozen weights out too."""
    for model in plan.models:
        record = _record(model, plan)
        if record and (record.skipped or record.trained):
            compare_base(plan, model, record, config)


def _record(model: LiveModel, plan: LoadPlan) -> ModelRecord | None:
    records = plan.checkpoint.manifest.models if plan.checkpoint.manifest else []
    return next((record for record in records if record.name == plan.names.get(model.name)), None)


def _decide(
    plan: LoadPlan, config: Config
) -> tuple[dict[str, str], dict[str, dict[str, str]], dict[str, ModelLoadPlan]]:
    """On rank 0: the plan's `names`, `renamed` and `sources`."""
    checkpoint = plan.checkpoint.open()
    plan = replace(plan, names=match_models(checkpoint, plan.models, plan.options, config))
    matched = [(m, checkpoint.models.get(plan.names[m.name])) for m in plan.models if m.name in plan.names]
    plan = replace(plan, renamed={model.name: _adapter_renaming(model, saved, plan) for model, saved in matched})
    for model, saved in matched:
        _require_its_state(model, saved, plan)
    sources = {}
    for model, saved in matched:
        if plan.options.weights_alone and (saved or plan.names_in_rest(model.name)):
            sources[model.name] = _compare_weights(model, saved, plan)
        elif saved and model.name not in plan.checkpoint.bad_frozen:
            sources[model.name] = _compare(model, saved, plan)
    return plan.names, plan.renamed, sources


def _require_its_state(model: LiveModel, saved: SavedModel | None, plan: LoadPlan) -> None:
    """Raises if the manifest shows that the checkpoint lacks what this model needs."""
    checkpoint, options = plan.checkpoint, plan.options
    record = _record(model, plan)
    if record is None:
        return
    if record.name != model.name and record.name in checkpoint.bad_frozen:
        raise DamageError(*checkpoint.bad_frozen[record.name])
    if options.with_optimizer and model.has_optimizer and not record.trained:
        raise _was_frozen(checkpoint.path, model.name)
    if not (saved or record.skipped or options.has_hooks or plan.names_in_rest(model.name)):
        raise CheckpointError(
            f"{checkpoint.path} has no weights for '{model.name}': a save hook removed that model from `weights`. "
            'Register the load hook that goes with it, or load the folder that the hook wrote with only="weights".'
        )


def _adapter_renaming(model: LiveModel, saved: SavedModel | None, plan: LoadPlan) -> dict[str, str]:
    adapters = model.adapter_names()
    # Without strictness, stock leaves an adapter of another name as it is. Only ZeRO's masters go by position.
    is_followed = plan.options.strict or (plan.options.with_optimizer and model.backend.needs_all_ranks)
    if len(adapters) != 1 or not is_followed:
        return {}
    names = plan.names_in_rest(model.name)
    if plan.digests:
        names |= {key.name for key in plan.digests.values if key.model == model.name}
    elif saved and (view := readable_view(model, saved)):
        names |= view.weights.keys()
    return adapter_renaming(adapters.pop(), model.tensors, names)


def readable_view(model: LiveModel, saved: SavedModel, with_optimizer: bool = False) -> ModelView | None:
    try:
        return model.backend.view(saved, with_optimizer)
    except (UnsupportedError, DamageError):  # Its checksums hold, so its own library may read it, given the same job.
        return None


def view_by_name(model: LiveModel, saved: SavedModel | None, plan: LoadPlan) -> ModelView:
    """What a load by name reads, under the live names."""
    if plan.options.weights_alone or saved is None:
        return _weights_by_name(model, saved, plan)
    view = model.backend.view(saved, with_optimizer=True)
    renaming = plan.renamed.get(model.name, {})
    # Trainer files the weights under their library's names, and the optimizer under the model's.
    if not saved.zero_shards and (live := under_live_names(model, view)) is not view:
        if saved.optimizer and live.weights.keys() - view.weights.keys():
            as_saved = live.renamed({name: was for was, name in renaming.items()})
            optimizer = read_optimizer(saved.optimizer, as_saved, saved.listed[1] or model.group_names())
            view = replace(live, optimizer=optimizer).with_clean_names()
        else:
            view = replace(live, optimizer=view.optimizer)
    view = view.renamed(renaming)
    if view.optimizer and model.has_optimizer:
        backend = model.backend
        view.optimizer = regrouped(view.optimizer, backend.trained_names(), backend.torch_optimizer.param_groups)
        view.optimizer = recovered.usable_part(model, view.optimizer, plan.checkpoint)
    return view


def _weights_by_name(model: LiveModel, saved: SavedModel | None, plan: LoadPlan) -> ModelView:
    view = ModelView("rest", {})
    if saved:
        view = under_live_names(model, with_adapters_files(saved).renamed(plan.renamed[model.name]))
    for name, value in plan.weights_in_rest(model).items():
        view.weights[name] = LiveTensor(value)
    left_out = read_fingerprint(plan.checkpoint.open().folder / MODEL_INFO / plan.names[model.name])
    return replace(view, missing=[*view.missing, *left_out], optimizer=None)


def _compare_weights(model: LiveModel, saved: SavedModel | None, plan: LoadPlan) -> ModelLoadPlan:
    """Plans a load of this model's weights alone, or raises if they do not fit."""
    path, view = plan.checkpoint.path, view_by_name(model, saved, plan)
    source = ModelLoadPlan(saved.location.name if saved else "", change=view.format)
    if fault := emptied_by_zero3(path, view):
        raise UnsupportedError(f"{fault} Use the checkpoint's shards, which hold the weights.")
    if differences := _differences(model, view, source, plan):
        raise CheckpointError(
            f"{path} is not of this job's '{model.name}': {'; '.join(differences)}. Nothing was loaded. "
            "Build the same model, or pass strict=False to load only the names that both have."
        )
    if unfit := reshard.cannot_fill(model, view):
        raise UnsupportedError(
            f"In '{model.name}', {first_few(unfit)} are quantized, resized or split in an unknown way, so they "
            f"cannot be loaded one by one. Nothing was loaded. Build the model from {path} with from_pretrained."
        )
    left_out = {*view.missing, *model.backend.overlapping_names()}
    absent = [n for n in model.tensors if not model.find(view, n) and left_out.isdisjoint(model.names_of(n))]
    if absent:
        logger.warning(f"{path} does not hold {first_few(absent)}. They keep the values that this job gave them.")
    return source


def _compare(model: LiveModel, saved: SavedModel, plan: LoadPlan) -> ModelLoadPlan:
    """Plans this model's load, by its library's own loader or by name. Raises if neither can do it."""
    backend, checkpoint, options = model.backend, plan.checkpoint, plan.options
    record = _record(model, plan)
    path = ITSELF if str(saved.location) == str(checkpoint.folder) else saved.location.name
    source = ModelLoadPlan(path, record.skipped if record else options.frozen_is_optional)
    replaced = checkpoint.replaced.get(saved.name)
    if replaced and backend.is_replicated:
        source = replace(source, copy=replaced.copy or replaced.file)
    view = readable_view(model, saved)
    if obstacle := backend.layout_obstacle(saved, is_readable=view is not None):
        raise _cannot_load(model, saved, obstacle)
    if view is None:
        if checkpoint.world != plan.world:
            raise _cannot_load(model, saved, f"its layout loads only on its own {checkpoint.world} ranks")
        return source
    rewritten_from = checkpoint.remains.rewritten.get(source.path) if checkpoint.remains else None
    is_native = not rewritten_from and backend.can_load_native(saved, plan.world)
    engine = saved.zero_shards.model_state if saved.zero_shards else recovered.engine_state(checkpoint, saved.name)
    had_schedule = bool(engine.get("lr_scheduler"))
    has_schedule = backend.scheduler is not None
    if options.with_schedule and had_schedule != has_schedule and (options.has_schedulers or not had_schedule):
        is_native = False  # DeepSpeed cannot load a schedule that has moved into its engine or out of it.
    if plan.renamed[model.name] and backend.needs_all_ranks:
        is_native = False  # Shards have the adapter's name in them. A plain model is PEFT's or a hook's to load.
    if not is_native:
        view = view_by_name(model, saved, plan)
    if backend.needs_all_ranks and options.with_optimizer and model.has_optimizer and view.trained is False:
        raise _was_frozen(checkpoint.folder, model.name)
    if source.lacks_frozen:  # Stock does not even say whether it has left any out.
        frozen = model.frozen_names()
        kept = frozenset(
            name for name in frozen if model.find(view, name) or model.names_of(name) & plan.names_in_rest(model.name)
        )
        source = replace(source, lacks_frozen=bool(checkpoint.manifest) or kept != frozen, kept=kept)
    if differences := _differences(model, view, source, plan):
        is_sharded = saved.zero_shards or not is_native
        accepts_exported = options.accepts_exported or source.copy
        if accepts_exported and not is_sharded and _is_exported(model, view):
            source = replace(source, is_exported=True)
        elif is_sharded or not options.has_hooks:
            raise CheckpointError(
                f"{saved.location} is not of this job's '{model.name}': {'; '.join(differences)}. {_SAME_JOB}"
            )
    if is_native:
        reason = options.with_optimizer and _other_optimizer(model, saved, view, plan)
    else:
        is_lost = checkpoint.remains and saved.optimizer is None
        reason = options.with_optimizer and not is_lost and reshard.obstacle(model, view)
        source = replace(source, change=_saved_layout(saved, view, rewritten_from), has_schedule=had_schedule)
    if reason:
        raise _cannot_load(model, saved, reason)
    return source


def _saved_layout(saved: SavedModel, view: ModelView, rewritten_from: str | None) -> str:
    """For messages."""
    if files := saved.zero_shards:
        return f"{view.format} ({files.layout})" if files.layout.is_split else view.format
    if is_of_fsdp(saved):
        return "FSDP"
    return rewritten_from or "a plain model"


def _cannot_load(model: LiveModel, saved: SavedModel, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{saved.location} cannot be loaded into this job's '{model.name}': {reason}. Nothing was loaded. Build the "
        'job as the one that saved it, or take the weights alone with load_state(..., only="weights").'
    )


def _differences(model: LiveModel, view: ModelView, source: ModelLoadPlan, plan: LoadPlan) -> list[str]:
    """How the saved weights differ from the model's, in words.

    It lists only what certainly cannot load: a module with load code of its own may rename or resize what it is given.
    """
    index, in_rest, is_strict = model.index, plan.names_in_rest(model.name), plan.options.strict
    if index.shapes == {name: tensor.shape for name, tensor in view.weights.items()} and not view.missing:
        return []
    elsewhere = {*view.missing, *in_rest, *(model.frozen_names() if source.lacks_frozen else ())}
    elsewhere |= {name for name, saved in model.state_names.items() if name != saved and name in view.weights}
    ignored = {alias for name in elsewhere for alias in model.names_of(name)} | model.backend.overlapping_names()
    mismatched = {name for name in index.shapes.keys() ^ view.weights.keys() if name not in ignored}
    mismatched |= {
        name for name, tensor in view.weights.items() if index.shapes.get(name, tensor.shape) != tensor.shape
    }
    flexible = model.tensors.keys() - index.shapes.keys()
    if plan.options.weights_alone:  # No module's load code runs, and frozen weights may keep their values.
        flexible |= {name for name in mismatched if name.endswith("_extra_state")}
        learning = model.tensors.keys() - model.frozen_names()
        ignored |= index.shapes.keys() - {alias for name in learning for alias in model.names_of(name)}
    else:
        flexible |= {name for name in mismatched if may_adapt(model, name)}
    flexible |= {n for n, t in view.weights.items() if (t.shape, index.shapes.get(n)) == ((1,), ())}  # As torch allows.
    if plan.options.accepts_exported and model.backend.is_replicated:  # Trainer leaves a new buffer as it is.
        ignored |= {name for name, tensor in model.tensors.items() if not isinstance(tensor, torch.nn.Parameter)}
    fixed = ParameterIndex({name: shape for name, shape in index.shapes.items() if name not in flexible}, index.ties)
    held = replace(view, weights={name: tensor for name, tensor in view.weights.items() if name not in flexible})
    allow_extra = not is_strict or (bool(in_rest) and plan.options.accepts_exported)
    return fixed.differences(held, frozenset(ignored if is_strict else index.shapes), allow_extra)


def _other_optimizer(model: LiveModel, saved: SavedModel, view: ModelView, plan: LoadPlan) -> str | None:
    """Why the saved optimizer does not fit. The library loads it by position, and would not notice that."""
    live, listed = model.backend.groups_by_position(), saved.listed[1]
    if not live:
        return None
    was = [[plan.live_name(model.name, name) for name in group] for group in _cleaned(listed)]
    if listed and plan.options.strict and was != _cleaned(live):
        return "its optimizer has other parameter groups, or lists their parameters in another order"
    if saved.optimizer and listed and plan.digests:  # The digests are read anyway, unlike the long pickle.
        return reshard.other_kind(model, _betas_by_group(model, plan.digests))
    if saved.optimizer and (listed or len(plan.models) == 1):  # Stock does not say whose an optimizer is.
        whole = readable_view(model, saved, with_optimizer=True)
        if whole is None:
            return None
        view = whole
        if view.optimizer is None and not listed:
            return "its optimizer has other parameter groups"
    return reshard.other_kind(model, reshard.betas_by_group(view.optimizer)) if view.optimizer else None


def _betas_by_group(model: LiveModel, digests: Digests) -> set[bool]:
    """As `reshard.betas_by_group`, from the options that `Inventory` names."""
    options = [key.name for key in digests.values if key.role == OPTION and key.model == model.name]
    groups = {option.partition(" of ")[2].partition("[")[0] for option in options}
    return {f"betas of {group}[0]" in options for group in groups}


def _cleaned(groups: Groups) -> list[list[str]]:
    clean = clean_names(name for group in groups for name in group if name)
    return [[clean.get(name, "") for name in group] for group in groups]


def _is_exported(model: LiveModel, view: ModelView) -> bool:
    """Whether the saved weights have the names that `save_pretrained` gives them."""
    try:
        export = save_rules.plan_of(model.bare, model.index)
    except UnsupportedError:  # A quantized model, whose own loader must judge.
        return True
    if len(export.outputs) == 1:  # Trainer loads a lone adapter's file into the active one, whatever its name.
        export = replace(export, outputs={"": next(iter(export.outputs.values()))})
    return export.has_been_applied_to(view)


def _was_frozen(folder: object, name: str) -> CheckpointError:
    """The reverse is allowed: a job may freeze a model that was trained, or only evaluate it."""
    return CheckpointError(
        f"'{name}' is frozen in {folder}, but trained in this job. Nothing was loaded. "
        "Prepare the models in the same order as the job that saved them, or name them with `models=`."
    )
