"""Every use of Accelerate's private attributes. They are read, never changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prepared:
    """What an Accelerator would save, in its order."""

    models: list[Any]
    optimizers: list[Any]
    """Those with a file of their own. A DeepSpeed engine saves its optimizer itself."""
    schedulers: list[Any]
    """Those with a file of their own."""
    all_schedulers: list[Any]
    loaders: list[Any]
    custom_objects: list[Any]
    save_hooks: list[Callable[..., None]]
    load_hooks: list[Callable[..., None]]


def prepared_by(accelerator: Any) -> Prepared:
    deepspeed = accelerator.distributed_type == "DEEPSPEED"
    return Prepared(
        models=list(accelerator._models),
        optimizers=[] if deepspeed else list(accelerator._optimizers),
        schedulers=[s for s in accelerator._schedulers if type(s).__name__ != "DeepSpeedSchedulerWrapper"],
        all_schedulers=list(accelerator._schedulers),
        loaders=list(accelerator._dataloaders),
        custom_objects=list(accelerator._custom_objects),
        save_hooks=list(accelerator._save_model_state_pre_hook.values()),
        load_hooks=list(accelerator._load_model_state_pre_hook.values()),
    )
