"""What a save and a load must agree on: whose an optimizer is, and which loaders have files."""

from typing import Any

import torch

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.store.folder import RUN_STATE
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.frontends.accelerate.internals import Prepared, has_saved_sampler, prepared_by


def owner_of(optimizer: Any, models: list[LiveModel]) -> LiveModel | None:
    return next((model for model in models if model.backend.is_served_by(optimizer)), None)


def owners_name(optimizer: Any, models: list[LiveModel]) -> str | None:
    owner = owner_of(optimizer, models)
    return owner.name if owner else None


def sampler_files(prepared: Prepared) -> dict[str, Any]:
    """The loaders whose sampler is saved, by the name of its file."""
    loaders = enumerate(prepared.loaders)
    return {f"sampler{suffix(index)}.bin": loader for index, loader in loaders if has_saved_sampler(loader)}


def stateful_loaders(prepared: Prepared) -> list[tuple[int, Any]]:
    return [pair for pair in enumerate(prepared.loaders) if getattr(pair[1], "use_stateful_dataloader", False)]


def own_loader_state(index: int, rank: int) -> str:
    return f"{RUN_STATE}/loader_{index}_rank_{rank}.pt"


def shufflers_between_epochs(accelerator: Any) -> dict[int, torch.Generator]:
    """On several ranks `prepare` gives a sampler a generator of its own, which stock starts again at a resume."""
    running, shufflers = accelerator.gradient_state.dataloader_references, {}
    for index, loader in enumerate(prepared_by(accelerator).loaders):
        generator = getattr(loader, "synchronized_generator", None)
        if generator is not None and loader not in running:
            shufflers[index] = generator
    return shufflers
