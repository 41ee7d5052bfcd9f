"""Reads pickles as data: nothing that a file names is imported or called."""

import pickle
import struct
from collections.abc import Callable, Mapping
from typing import IO, Any, ClassVar

from accel_ckpt.dtypes import BY_NAME
from accel_ckpt.errors import COPY_AGAIN, CheckpointError, Kind, damaged
from accel_ckpt.formats import limits


class UnknownObject:
    """Stands in for a class or function that is not on the allow-list, and keeps what it was given."""

    origin: ClassVar[str] = ""
    """The module and name that the pickle gave."""
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    """The items that the pickle put into it, if it was a kind of dict or list."""

    def __new__(cls, *arguments: Any, **_: Any) -> "UnknownObject":
        self = super().__new__(cls)
        self.arguments, self.state, self.entries = arguments, None, {}
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append

    def __call__(self, *arguments: Any) -> "UnknownObject":
        return UnknownObject(*arguments)

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes of an ordinary object."""
        if not isinstance(self.state, dict):
            raise TypeError(f"{self.origin} has no fields")
        return self.state


def _numpy_scalar(dtype: UnknownObject, content: bytes) -> Any:
    """A numpy scalar as a Python number. Schedulers that use numpy leave these among an optimizer's options."""
    code = {"f8": "<d", "f4": "<f", "i8": "<q", "i4": "<i", "b1": "?"}.get(dtype.arguments[0])
    return struct.unpack(code, content)[0] if code else UnknownObject(dtype, content)


def _attribute(owner: Any, name: str) -> Any:
    """Stands in for `getattr`, through which protocol 2 names a nested class."""
    is_class = isinstance(owner, type) and issubclass(owner, UnknownObject)
    return _stand_in(f"{owner.origin}.{name}") if is_class else UnknownObject(owner, name)


def short_name(unknown: Any) -> str:
    """The name of an unknown class, function or object, without its module."""
    return str(unknown.origin).rpartition(".")[2]


def _stand_in(origin: str) -> type:
    return type("UnknownObject", (UnknownObject,), {"origin": origin})


ALLOWED: dict[str, Any] = {
    "__builtin__.getattr": _attribute,
    "collections.OrderedDict": lambda pairs=(): dict(pairs),
    "collections.defaultdict": lambda factory=None: {},
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),  # How protocol 2 writes bytes.
    "torch.Size": lambda sizes: tuple(sizes),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    **{f"torch.{name}": dtype for name, dtype in BY_NAME.items()},
}


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler: the C one allocates whatever a file claims, and can be made to overflow its stack."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(
        self, stream: IO[bytes], file: object, allowed: Mapping[str, Any], storage: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(_Bounded(stream, file), encoding="utf-8")
        self._known, self._storage = dict(allowed), storage
        self._nested: dict[int, tuple[int, int, object]] = {}
        """By the id of each nested tuple: its depth, its entries at all levels, and itself, to keep the id taken."""

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if origin not in self._known:
            self._known[origin] = _stand_in(origin)
        return self._known[origin]

    def persistent_load(self, identifier: Any) -> Any:
        if self._storage is None:
            raise ValueError("it refers to tensor data that it cannot have")
        return self._storage(identifier)

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], UnknownObject):  # Other attributes, a dict's `_metadata` say, are not data.
            self.stack[-1].state = state

    def _refuse(self) -> None:
        raise ValueError("it uses a pickle feature that torch never writes")

    def _measure_tuple(self) -> None:
        """Hashing a tuple recurses without a guard, and takes exponential time when tuples are shared.

        Past the limits, the inner tuples are wrapped in objects, which are hashed by their identity.
        """
        made = self.stack[-1]
        inner = [self._nested.get(id(item), (1, len(item), None)) for item in made if type(item) is tuple]
        if inner:
            depths, counts, _ = zip(*inner, strict=True)
            depth = 1 + max(depths)
            entries = len(made) + sum(counts)
            if depth > limits.NESTING or entries > limits.ENTRIES:
                self.stack[-1] = tuple(UnknownObject(item) if type(item) is tuple else item for item in made)
            else:
                self._nested[id(made)] = (depth, entries, made)


def _measured(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_measure(unpickler: _Unpickler) -> None:
        load(unpickler)
        unpickler._measure_tuple()

    return load_and_measure


_dispatch = _Unpickler.dispatch
_dispatch[pickle.BUILD[0]] = _Unpickler._build
for _opcode in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _dispatch[_opcode[0]] = _measured(_dispatch[_opcode[0]])
for _opcode in (pickle.BYTEARRAY8, pickle.EXT1, pickle.EXT2, pickle.EXT4):
    _dispatch[_opcode[0]] = _Unpickler._refuse


class _Bounded:
    """A stream that refuses the huge reads that a pickle may ask for."""

    def __init__(self, stream: IO[bytes], file: object) -> None:
        self._stream, self._file = stream, file

    def read(self, count: int) -> bytes:
        if count > limits.METADATA_BYTES:
            limits.enforce(self._file, "bytes of metadata", count, limits.METADATA_BYTES)
        return self._stream.read(count)

    def readline(self) -> bytes:
        return self._stream.readline(1 << 16)


def unpickle(
    stream: IO[bytes], file: object, allowed: Mapping[str, Any] = ALLOWED, storage: Callable[[Any], Any] | None = None
) -> Any:
    try:
        return _Unpickler(stream, file, allowed, storage).load()
    except CheckpointError:
        raise
    except EOFError as error:
        raise damaged(file, "is cut short: its pickle ends early", COPY_AGAIN, Kind.CUT_SHORT) from error
    except Exception as error:  # The pickle module documents that bad input can raise anything.
        raise damaged(file, f"holds a broken pickle ({type(error).__name__}: {str(error)[:200]})") from error
