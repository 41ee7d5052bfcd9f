"""Calls a function with a module once that is imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def when_imported(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_asking_the_others = name, then, False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or self._is_asking_the_others:
            return None
        self._is_asking_the_others = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_asking_the_others = False
        if spec:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # A zip file's loader serves all its modules.
                    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
                    self._then(module)

            spec.loader.exec_module = run_and_tell
        return spec  # type: ignore[no-any-return]
