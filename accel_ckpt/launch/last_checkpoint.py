"""Tells a script that asks for its newest checkpoint from one that names a checkpoint, which must get that very one.

Both pass Trainer a path. The first has it from `get_last_checkpoint`, though that may be damaged or abandoned.
"""

from contextlib import AbstractContextManager
from functools import wraps
from types import ModuleType
from typing import Any

from accel_ckpt.hooks.attributes import replaced_everywhere

_answers: list[object] = []


def remembering_answers(trainer_utils: ModuleType) -> AbstractContextManager[None]:
    stock = trainer_utils.get_last_checkpoint

    @wraps(stock)
    def get_last_checkpoint(*arguments: Any, **named: Any) -> Any:
        _answers.append(stock(*arguments, **named))
        return _answers[-1]

    return replaced_everywhere("get_last_checkpoint", stock, get_last_checkpoint)


def is_last_checkpoint(path: object) -> bool:
    """By identity, since the user may have typed an equal path."""
    return any(path is answer for answer in _answers)
