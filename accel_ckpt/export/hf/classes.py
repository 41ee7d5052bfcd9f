"""Telling which library a model is from."""

from typing import Any


def is_a(model: object, library: str, name: str) -> bool:
    """By name, so that a library is never imported only to learn that it is not in use."""
    return any(cls.__name__ == name and cls.__module__.startswith(library) for cls in type(model).__mro__)


def own_class(model: object) -> Any:
    """FSDP2 replaces a module's class by one that it derives from it and from `FSDPModule`."""
    kind = type(model)
    return kind.__bases__[-1] if kind.__name__.startswith("FSDP") and is_a(model, "torch", "FSDPModule") else kind
