"""Telling which library a model is from."""

from typing import Any


def is_a(model: object, library: str, name: str) -> bool:
    """As `isinstance`, but by name, so that a library is never imported only to learn that it is not in use."""
    return any(cls.__name__ == name and cls.__module__.startswith(library) for cls in type(model).__mro__)


def own_class(model: object) -> Any:
    """The model's class before FSDP2 replaced it with one derived from it and from `FSDPModule`."""
    kind = type(model)
    return kind.__bases__[-1] if kind.__name__.startswith("FSDP") and is_a(model, "torch", "FSDPModule") else kind
