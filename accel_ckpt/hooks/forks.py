"""What a forked child must not take over from its parent."""

import os
from collections.abc import Callable
from functools import cache


@cache
def in_each_child(callback: Callable[[], object]) -> None:
    """Python cannot undo this, so the callback must do nothing while we are idle."""
    os.register_at_fork(after_in_child=callback)
