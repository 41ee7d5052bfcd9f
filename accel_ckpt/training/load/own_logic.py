"""Whether a module or an optimizer has save or load code of its own. Only running that can tell what fits it."""

from collections.abc import Iterator
from typing import Any

import torch

from accel_ckpt.training.backends.inventory import Key, has_own_loader
from accel_ckpt.training.backends.live_model import LiveModel

_LOADING = ("load_state_dict", "_load_from_state_dict")
_SAVING = ("state_dict", "_save_to_state_dict")
_SHARDING = ("torch.distributed.", "deepspeed.", "accelerate.")


def may_adapt(model: LiveModel, name: str) -> bool:
    """Whether a saved tensor may load though its name or its shape is not the live one's."""
    excused = ("torch.nn.modules.module", *_SHARDING)
    modules = list(_modules_above(model, name))
    return name.endswith("_extra_state") or any(_has_own(m, _LOADING + _SAVING, excused) for m in modules)


def loads_in_its_own_way(model: LiveModel, key: Key) -> bool:
    """Whether the user's code, and not torch's, has the last word on this value."""
    if key.is_of_the_model:
        return any(_has_own(module, _LOADING, ("torch.", *_SHARDING)) for module in _modules_above(model, key.name))
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    optimizer = model.backend.torch_optimizer if model.has_optimizer else None
    return any(getattr(optimizer, name, None) for name in hooks) or (key.is_slot and has_own_loader(optimizer))


def only_copies(model: LiveModel) -> bool:
    """Whether its load only copies each tensor into place, so that it does not matter where they lie."""
    has_own = any(_has_own(module, _LOADING, ("torch.", *_SHARDING)) for module in model.bare.modules())
    return not (has_own or model.modules_with_extra_state())


def _modules_above(model: LiveModel, name: str) -> Iterator[torch.nn.Module]:
    module: Any = model.bare
    for part in name.split("."):
        if not isinstance(module, torch.nn.Module):
            return
        yield module
        module = getattr(module, part, None)


def _has_own(module: torch.nn.Module, methods: tuple[str, ...], excused: tuple[str, ...]) -> bool:
    """Whether it has a load hook, or one of these methods, from outside the `excused` packages."""
    origins = [kind.__module__ for kind in type(module).__mro__ if not vars(kind).keys().isdisjoint(methods)]
    for wrapped in (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()):
        hook = getattr(wrapped, "hook", wrapped)
        function = getattr(hook, "func", hook)  # That of a functools.partial.
        origins.append(getattr(function, "__module__", None) or "")
    return any(not origin.startswith(excused) for origin in origins)
