"""Tells a script that asks for its newest checkpoint from one that names a checkpoint, which must get that very one.

Both pass Trainer a path. The first has it from `get_last_checkpoint`, though that may be damaged or abandoned.
"""

import sys
from functools import wraps
from types import ModuleType
from typing import Any

_NAME = "get_last_checkpoint"
_answers: list[object] = []


def remember_answers(trainer_utils: ModuleType) -> None:
    stock = getattr(trainer_utils, _NAME)

    @wraps(stock)
    def get_last_checkpoint(*arguments: Any, **named: Any) -> Any:
        _answers.append(answer := stock(*arguments, **named))
        return answer

    for module in list(sys.modules.values()):  # The script may have imported it before `install`.
        if getattr(module, "__dict__", {}).get(_NAME) is stock:
            setattr(module, _NAME, get_last_checkpoint)


def is_last_checkpoint(path: object) -> bool:
    """By identity, since the user may have typed an equal path."""
    return any(path is answer for answer in _answers)
