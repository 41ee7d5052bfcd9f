"""Carries out a model's part of a load plan: by the library's own loader, or by parameter name."""

from typing import Any

import torch

from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.export.hf.torch_tensors import LiveTensor, to_torch
from accel_ckpt.training.backends.deepspeed import internals as ds
from accel_ckpt.training.backends.filling import fill
from accel_ckpt.training.backends.inventory import EXTRA_STATE, Key, restore_lone_parameters, restore_slots
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import catch_up
from accel_ckpt.training.load import recovered, reshard
from accel_ckpt.training.load.compare import view_by_name
from accel_ckpt.training.load.from_copy import load_from_copy
from accel_ckpt.training.load.own_logic import only_copies
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.load.verify import VerifiedCheckpoint, open_saved
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import steps
from accel_ckpt.training.state.digests import Sharing
from accel_ckpt.training.state.values import of_value
from accel_ckpt.view import ModelView


def load_model(model: LiveModel, plan: LoadPlan, **options: Any) -> None:
    """A collective. `options` are those of the library's own loader."""
    checkpoint, source = plan.checkpoint, plan.sources[model.name]
    if model.backend.needs_all_ranks or model.backend.is_partitioned:
        catch_up()
    if source.copy:
        load_from_copy(model, checkpoint.folder / source.copy, source.is_exported)
        return
    if not source.change:
        if options.get("map_location", "cpu") != "cpu" and not options.get("assign") and only_copies(model):
            options["map_location"] = "cpu"  # The weights then need no second copy on the device.
        model.backend.load_native(checkpoint.folder / source.path, source.lacks_frozen, **options)
        return
    saved = plan.saved_model(model)
    view = view_by_name(model, saved, plan)
    reshard.restore(model, view, plan.options.with_optimizer)
    _load_extra_state_by_name(model, view, plan)
    if saved and model.trained and not (plan.options.weights_alone or options.get("load_module_only")):
        _carry_counters(model, saved, checkpoint, options.get("load_lr_scheduler_states", True))


def _load_extra_state_by_name(model: LiveModel, view: ModelView, plan: LoadPlan) -> None:
    """Extra state that lies in the rest is left to `load_rest`."""
    in_rest = plan.names_in_rest(model.name)
    for name, module in model.modules_with_extra_state().items():
        if name in in_rest:
            continue
        if name in view.weights:
            model.backend.load_extra_state(module, to_torch(view.weights[name].numpy()).to(plan.options.device))
        elif plan.checkpoint.nodes.cluster.rank == 0:
            logger.warning(
                f"{name} of '{model.name}' is a module's extra state, not a weight, "
                "and keeps the value that this job gave it."
            )


def load_rest(plan: LoadPlan, lone_parameters: dict[str, torch.Tensor]) -> None:
    """After the libraries' loaders: what their files leave out, and what they cannot find under its saved name."""
    for model in plan.models:
        if not plan.loads(model.name):
            continue
        _load_renamed(model, plan)
        _load_extra_state(model, plan)
        for name, value in plan.weights_in_rest(model).items():
            _assign(model, name, value)
        if plan.options.with_optimizer and model.backend.is_replicated:
            restore_slots(model, plan.rest)
    restore_lone_parameters(lone_parameters, plan.rest)


def _load_extra_state(model: LiveModel, plan: LoadPlan) -> None:
    placed = plan.rest if plan.options.device == "cpu" else None
    for name, module in model.modules_with_extra_state().items():
        key = Key(model.name, EXTRA_STATE, name)
        # Setting it twice may add it up.
        if key in plan.rest and of_value(module.get_extra_state()) != of_value(plan.rest[key]):
            placed = placed or plan.read_rest(plan.options.device)  # Only unpickling finds every tensor in an object.
            model.backend.load_extra_state(module, placed[key])


def _load_renamed(model: LiveModel, plan: LoadPlan) -> None:
    """A model whose `state_dict` drops a prefix seldom has a `load_state_dict` that puts it back."""
    source = plan.sources.get(model.name)
    if source is None or source.change:
        return
    renamed = [name for name, in_state in model.state_names.items() if name != in_state]
    if not renamed:
        return
    weights, saved = model.backend.weights(), plan.checkpoint.open().models[plan.names[model.name]]
    spans = {name: span for name in renamed if (span := weights[name].span) and span.sharing is Sharing.REPLICA}
    if spans:
        reshard.read_weights(model, model.backend.view(saved, with_optimizer=False), spans)


def _assign(model: LiveModel, name: str, value: torch.Tensor) -> None:
    tensor = model.tensors[name]
    span = model.backend.span_of(tensor)
    if span and span.sharing is Sharing.REPLICA and span.holder.shape == value.shape:  # Of whatever dtype.
        span.elements().copy_(value)
    elif span and span.whole_numel == value.numel():
        fill(span, LiveTensor(value))
    elif not isinstance(tensor, torch.nn.Parameter):  # A buffer that grows, as an observer's does.
        tensor.data = value.to(tensor.device)


def _carry_counters(model: LiveModel, saved: SavedModel, checkpoint: VerifiedCheckpoint, with_scheduler: bool) -> None:
    """Restores the step counts and the loss scale from rank 0's files. Those are mapped, so no tensor is read."""
    optimizer_state: dict[str, Any] = {}
    if files := saved.zero_shards:
        state, optimizer_state = model.backend.read_counters(files)
    elif engine := recovered.engine_state(checkpoint, saved.name):
        state = optimizer_state = engine
    else:
        scaler_file, count = checkpoint.folder / "scaler.pt", steps_taken(checkpoint, model.backend.torch_optimizer)
        state = {"global_steps": steps.kept_by(model.backend.torch_optimizer) if count is None else count}
        if scaler_file.name in checkpoint.names:
            optimizer_state = {"dynamic_loss_scale": True, "cur_scale": torch.load(scaler_file)["scale"]}
    model.backend.restore_counters(state, optimizer_state, with_scheduler)
    scaler = model.runtime.scaler
    if scaler is not None and (scale := ds.dynamic_loss_scale(optimizer_state)):
        scaler.load_state_dict({**scaler.state_dict(), "scale": scale})


def steps_taken(checkpoint: VerifiedCheckpoint, optimizer: Any) -> int | None:
    """The checkpoint's step count, once the optimizer is loaded. None if only the optimizer's own state has it."""
    if checkpoint.manifest:
        return checkpoint.manifest.optimizer_steps
    if checkpoint.remains:
        return max(steps.kept_by(optimizer), checkpoint.remains.step or 0)
    return None


def report_changes(plan: LoadPlan, global_batch: int | None) -> None:
    """On rank 0: logs how this job differs from the one that saved the checkpoint."""
    checkpoint, world = plan.checkpoint, plan.world
    changes = []
    if checkpoint.world != world:
        changes.append(f"{checkpoint.world} ranks to {world}")
    for model in plan.models:
        was = plan.sources[model.name].change if model.name in plan.sources else None
        if was and was != model.backend.layout:
            changes.append(f"'{model.name}' from {was} to {model.backend.layout}")
        elif was and checkpoint.world == world and not checkpoint.remains:
            changes.append(f"'{model.name}' to other partitions")
    if changes:
        logger.info(f"Resharded {checkpoint.folder} while loading: {', '.join(changes)}.")
    if checkpoint.remains and plan.options.with_optimizer:
        recovered.report(checkpoint, plan.models)
    before = checkpoint.manifest.global_batch if checkpoint.manifest else _stock_global_batch(checkpoint)
    if before and global_batch and before != global_batch:
        logger.warning(
            f"The global batch size was {before} and is now {global_batch}, which changes the training. "
            "To keep it, adjust the batch size or the gradient accumulation."
        )


def _stock_global_batch(checkpoint: VerifiedCheckpoint) -> int | None:
    """Only a DeepSpeed engine records it."""
    for model in open_saved(checkpoint.folder).models.values():
        state = model.zero_shards.model_state if model.zero_shards else {}
        if state.get("global_steps"):
            return int(state["global_samples"] // state["global_steps"])
    return None
