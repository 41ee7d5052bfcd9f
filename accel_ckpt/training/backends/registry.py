"""Finds the job's models, and gives each its name and its backend."""

from collections.abc import Mapping, Sequence
from typing import Any

from accel_ckpt.checkpoint.saved import suffix
from accel_ckpt.errors import UsageError, first_few
from accel_ckpt.training.backends.base import Backend
from accel_ckpt.training.backends.deepspeed.tag_folder import TagFolderBackend
from accel_ckpt.training.backends.deepspeed.zero import ZeroBackend
from accel_ckpt.training.backends.fsdp.version1 import Fsdp1Backend
from accel_ckpt.training.backends.fsdp.version2 import Fsdp2Backend
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.replicated import ReplicatedBackend
from accel_ckpt.training.backends.self_sharded import SelfShardedBackend
from accel_ckpt.training.backends.wrappers import is_engine, unwrap
from accel_ckpt.training.runtime import Runtime

BACKENDS: list[type[Backend]] = [
    ZeroBackend,
    Fsdp1Backend,
    SelfShardedBackend,
    Fsdp2Backend,
    TagFolderBackend,
    ReplicatedBackend,
]


def find_models(
    runtime: Runtime, prepared: Sequence[Any], optimizers: Sequence[Any], named: Mapping[str, Any]
) -> list[LiveModel]:
    """The `prepared` models in their order, then those that only `named` knows."""
    names = {id(unwrap(model)): name for name, model in named.items()}
    if len(names) < len(named):
        raise UsageError(f"`models` gives one model several names: {first_few(named)}. Give each model once.")
    known = {id(unwrap(model)) for model in prepared}
    every = [*prepared, *(model for model in named.values() if id(unwrap(model)) not in known)]
    # With no optimizer prepared at all, the user steps one of their own, or only evaluates.
    goes_by_gradients = not optimizers and not any(map(is_engine, every))
    models = []
    for position, held in enumerate(every):
        name, is_prepared = names.pop(id(unwrap(held)), f"model{suffix(position)}"), position < len(prepared)
        backend = next(backend for backend in BACKENDS if backend.claims(held, is_prepared, runtime))
        trained, own = backend.find_training(held, optimizers)
        if goes_by_gradients and is_prepared and any(parameter.requires_grad for parameter in held.parameters()):
            trained = True
        models.append(LiveModel(name, position, held, is_prepared, trained, own, runtime, backend))
    if len({model.name for model in models}) < len(models):
        raise UsageError("A name in `models` is also the default name of another model. Name all of them.")
    return models
