"""An object's attributes as a mapping, also where its class has `__slots__`."""

from collections.abc import Iterator, MutableMapping
from types import MemberDescriptorType
from typing import Any


def attributes_of(holder: object) -> MutableMapping[str, Any]:
    """Writing to it changes the object, without running the object's code."""
    members: dict[str, MemberDescriptorType] = {}
    for kind in type(holder).__mro__:
        if "__slots__" in vars(kind):
            members |= {name: each for name, each in vars(kind).items() if type(each) is MemberDescriptorType}
    others = vars(holder) if type(holder).__dictoffset__ else {}
    return _Slots(holder, members, others) if members else others


class _Slots(MutableMapping[str, Any]):
    def __init__(self, holder: object, members: dict[str, MemberDescriptorType], others: dict[str, Any]) -> None:
        self._holder, self._members, self._others = holder, members, others

    def __getitem__(self, name: str) -> Any:
        if name not in self._members:
            return self._others[name]
        try:
            return self._members[name].__get__(self._holder)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._members:
            self._members[name].__set__(self._holder, value)
        else:
            self._others[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._members:
            self._members[name].__delete__(self._holder)
        else:
            del self._others[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in (*self._members, *self._others) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
