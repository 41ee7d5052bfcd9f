"""The names that a function's or a class's code uses, to tell what it may do without running it."""

import inspect
from types import CodeType
from weakref import WeakKeyDictionary

_of_classes: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()


def names_in(function: object) -> set[str]:
    return _names_in_code(getattr(inspect.unwrap(function), "__code__", None))  # type: ignore[arg-type]


def names_in_class(kind: type) -> set[str]:
    """In its own and its inherited methods, but for those of Trainer itself."""
    if kind not in _of_classes:
        bases = [base for base in kind.__mro__ if base.__module__ != "transformers.trainer"]
        methods = [each for base in bases for each in vars(base).values() if inspect.isfunction(each)]
        _of_classes[kind] = set[str]().union(*map(names_in, methods))
    return _of_classes[kind]


def _names_in_code(code: object) -> set[str]:
    if not isinstance(code, CodeType):
        return set()
    return set(code.co_names).union(*map(_names_in_code, code.co_consts))
