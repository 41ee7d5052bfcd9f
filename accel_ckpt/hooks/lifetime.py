"""Hooks that outlast a block of code."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager


class Hook:
    """Keeps a context entered for as long as anything refers to this object, so a dropped owner leaves no trace.

    The context must not refer to that owner.
    """

    def __init__(self, context: AbstractContextManager[object]) -> None:
        context.__enter__()
        weakref.finalize(self, context.__exit__, None, None, None)  # At exit too, while modules are still whole.


_shared: weakref.WeakValueDictionary[Hashable, Hook] = weakref.WeakValueDictionary()


def shared(place: Callable[..., AbstractContextManager[object]], *arguments: Hashable) -> Hook:
    """One hook for all who ask with the same arguments. It goes with the last of them."""
    hook = _shared.get((place, arguments))
    if hook is None:
        hook = _shared[place, arguments] = Hook(place(*arguments))
    return hook
