"""Telling which library a model is from."""


def is_a(model: object, library: str, name: str) -> bool:
    """By name, so that a library is never imported only to learn that it is not in use."""
    return any(cls.__name__ == name and cls.__module__.startswith(library) for cls in type(model).__mro__)
