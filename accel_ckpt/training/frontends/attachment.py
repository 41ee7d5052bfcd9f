"""What we keep for one Accelerator or Trainer. It lies on that object, so that both go together."""

from typing import Any

_NAME = "_accel_ckpt"


class _Attachment:
    def __init__(self, owner: object, value: Any) -> None:
        self.owner, self.value = owner, value

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of the owner has none."""
        return type(None), ()


def attach(owner: object, value: Any) -> None:
    vars(owner)[_NAME] = _Attachment(owner, value)


def attached_to(owner: object) -> Any:
    """None also for a shallow copy, which finds the original's."""
    found = vars(owner).get(_NAME)
    return found.value if found and found.owner is owner else None
