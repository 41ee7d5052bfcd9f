"""Restoring an engine, or any model whose saved layout is not its live one. The manager and the callback share it."""

from typing import Any

import torch

from accel_ckpt.checkpoint.finite import ADVICE
from accel_ckpt.checkpoint.saved import SavedModel
from accel_ckpt.errors import first_few
from accel_ckpt.training.backends.deepspeed import engines
from accel_ckpt.training.backends.deepspeed import internals as ds
from accel_ckpt.training.backends.models import LiveModel
from accel_ckpt.training.load import reshard
from accel_ckpt.training.load.plan import ModelLoadPlan, view_for
from accel_ckpt.training.load.verify import VerifiedCheckpoint, open_saved
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import schedules


def restore_model(
    model: LiveModel, verified: VerifiedCheckpoint, source: ModelLoadPlan, scaler: Any = None, **options: Any
) -> None:
    """A collective. `options` are those of DeepSpeed's `load_checkpoint`."""
    if source.change:
        saved = open_saved(verified.folder).models[source.name]
        reshard.restore(model, view_for(model, saved), wants_optimizer(options))
        if model.trained and not options.get("load_module_only"):
            _carry_counters(model, saved, verified, scaler, options.get("load_lr_scheduler_states", True))
    elif model.engine and model.trained:
        lenient = {"load_module_strict": False} if source.lacks_frozen else {}
        engines.load_trained(model, verified.folder, source.path, **{**options, **lenient})
    else:
        engines.load_frozen(model, verified.folder / source.path)


def wants_optimizer(options: dict[str, Any]) -> bool:
    return bool(options.get("load_optimizer_states", True) and not options.get("load_module_only"))


def _carry_counters(
    model: LiveModel, saved: SavedModel, verified: VerifiedCheckpoint, scaler: Any, with_scheduler: bool
) -> None:
    """What rank 0's files hold beside tensors. They are mapped, so their tensors are never read."""
    state: dict[str, Any] = {
        "global_steps": verified.manifest.optimizer_steps if verified.manifest else _counted(model)
    }
    optimizer_state: dict[str, Any] = {}
    if files := saved.zero:
        state = engines.read_state(files.model_file(0))
        optimizer_state = state.get("optimizer") or {}
        if files.has_optimizer_shards:
            optimizer_state = engines.read_state(files.optimizer_file(0))["optimizer_state_dict"]
    elif "scaler.pt" in verified.names:
        optimizer_state = {"dynamic_loss_scale": True, "cur_scale": torch.load(verified.folder / "scaler.pt")["scale"]}
    if model.engine:
        ds.restore_counters(model.engine, state, optimizer_state)
        if with_scheduler and (scheduler := model.engine.lr_scheduler) is not None:
            if state.get("lr_scheduler"):
                scheduler.load_state_dict(state["lr_scheduler"])
            else:
                schedules.fast_forward(scheduler, model.engine.global_steps)
    elif scaler is not None and (scale := ds.dynamic_loss_scale(optimizer_state)):
        scaler.load_state_dict({**scaler.state_dict(), "scale": scale})


def _counted(model: LiveModel) -> int:
    return int(next((state["step"] for state in model.torch_optimizer.state.values() if "step" in state), 0))


def report_changes(
    verified: VerifiedCheckpoint, sources: dict[str, ModelLoadPlan], models: list[LiveModel], global_batch: int | None
) -> None:
    """On rank 0."""
    world = verified.nodes.ranks.world
    changes = [f"{verified.world} ranks to {world}"] * (verified.world != world)
    for model in models:
        was = sources[model.name].change if model.name in sources else None
        if was and was != (now := engines.layout_name(model)):
            changes.append(f"'{model.name}' from {was} to {now}")
        elif was and verified.world == world:
            changes.append(f"'{model.name}' to other partitions")
    if changes:
        logger.info(f"Resharded {verified.folder} while loading: {', '.join(changes)}.")
    before = verified.manifest.global_batch if verified.manifest else _stock_global_batch(verified)
    if before and global_batch and before != global_batch:
        logger.warning(
            f"The global batch size was {before} and is now {global_batch}, which changes the training. "
            "To keep it, adjust the batch size or the gradient accumulation."
        )


def _stock_global_batch(verified: VerifiedCheckpoint) -> int | None:
    states = (model.zero.model_state for model in open_saved(verified.folder).models.values() if model.zero)
    return next((s["global_samples"] // s["global_steps"] for s in states if s.get("global_steps")), None)


def warn_of_divergence(models: list[LiveModel], verified: VerifiedCheckpoint) -> None:
    """Each rank looks at its own part of what was loaded."""
    for model in models:
        parts = {name: ds.local_part(p) for name, p in model.module.named_parameters() if p.requires_grad}
        parts = {name: part for name, part in parts.items() if part.numel() and part.is_floating_point()}
        if bad := [name for name, part in parts.items() if not all(end.isfinite() for end in part.aminmax())]:
            logger.warning(f"{verified.folder} holds NaN or Inf in {first_few(bad)}.\n{ADVICE}")
