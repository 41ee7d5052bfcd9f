"""Every use of Accelerate's private attributes. They are read, never changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accelerate import data_loader
from accelerate.utils import deepspeed as deepspeed_utils

from accel_ckpt.training.backends.deepspeed import internals as ds
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.versions import require_names

_FIELDS = (
    "_custom_objects",
    "_dataloaders",
    "_load_model_state_pre_hook",
    "_models",
    "_optimizers",
    "_save_model_state_pre_hook",
    "_schedulers",
    "scaler",
    "step",
)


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


def require_libraries(accelerator: Any) -> None:
    """Raises if Accelerate, or DeepSpeed under it, lacks a name that we use."""
    require_names("accelerate", accelerator, _FIELDS)
    require_names("accelerate", deepspeed_utils, ["DeepSpeedSchedulerWrapper"])
    require_names("accelerate", data_loader, ["IterableDatasetShard", "SeedableRandomSampler"])
    if accelerator.distributed_type == "DEEPSPEED":
        ds.require_library()
    for engine in filter(is_engine, accelerator._models):
        ds.require_engine(engine)


def has_saved_sampler(loader: Any) -> bool:
    """Whether stock pickles this loader's sampler."""
    is_stream = isinstance(loader.dataset, data_loader.IterableDatasetShard)
    return is_stream and isinstance(loader.get_sampler(), data_loader.SeedableRandomSampler)


def prepared_by(accelerator: Any) -> Prepared:
    deepspeed = accelerator.distributed_type == "DEEPSPEED"
    return Prepared(
        models=list(accelerator._models),
        optimizers=[] if deepspeed else list(accelerator._optimizers),
        schedulers=[s for s in accelerator._schedulers if not isinstance(s, deepspeed_utils.DeepSpeedSchedulerWrapper)],
        all_schedulers=list(accelerator._schedulers),
        loaders=list(accelerator._dataloaders),
        custom_objects=list(accelerator._custom_objects),
        save_hooks=list(accelerator._save_model_state_pre_hook.values()),
        load_hooks=list(accelerator._load_model_state_pre_hook.values()),
    )
