"""Keeps the script's own code from changing the real run: what it writes there goes into the temporary folder.

A folder is a run's if the script has given it to a library as such, or if it holds checkpoints. A file that
exists, such as a log, is spared wherever it lies. Reading finds what was written, and else the real file.
"""

import builtins
import errno
import io
import os
import pathlib
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from typing import Any

from accel_ckpt.rehearsal.records import Plan

_OF_A_RUN = re.compile(r"checkpoint[-_]\d+|\.accel_ckpt\..*|accel_ckpt\.json|trainer_state\.json|random_states_0\.pkl")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Shadow:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._own = plan, os.path.dirname(plan.shadow)
        self._adopted: set[str] = set()
        self._made: set[str] = set()
        """What this process has really made."""
        self._common = [os.path.realpath(each) for each in (os.getcwd(), os.path.expanduser("~"), _temporary())]
        """These and their parents are never diverted whole: they hold caches, which programs in C must find."""
        self._thread = threading.local()
        self.has_trained = False

    def adopt(self, path: Any) -> Any:
        """Takes a file or folder for a part of the real run, and returns what stands in for it."""
        with self._looking():
            real = self._real(path)
            if real is None or "://" in os.fsdecode(path):
                return path
            if real not in self._adopted and not self._is_common(real):
                self._adopted.add(real)
                for made in self._made:
                    if _is_within(made, real) or _is_within(real, made):
                        self._plan.tell("made", path=made)
            self._plan.tell("folder", path=real)
            return _like(path, self._place_for(real))

    def for_results(self, path: Any) -> Any:
        """For weights. Those that are saved before training may be its input, but later ones are its results."""
        if self.has_trained:
            return self.adopt(path)
        return self.for_writing(path)

    def for_reading(self, path: Any, follows: bool = True) -> Any:
        if self._is_looking():
            return path
        with self._looking():
            real = self._real(path, follows)
            if real is None or self._is_common(real) or not os.path.lexists(self._plan.shadow + real):
                return path
            if os.path.isdir(real) and not self._is_of_a_run(real):  # It only leads to one.
                return path
            return _like(path, self._plan.shadow + real)

    def for_writing(self, path: Any, copies: bool = False, spares: bool = False, follows: bool = True) -> Any:
        """With `spares`, a file that this process has not made is diverted outside a run too."""
        if self._is_looking():
            return path
        with self._looking():
            real = self._real(path, follows)
            if real is None:
                return path
            is_spared = spares and os.path.isfile(real) and not os.path.islink(real) and real not in self._made
            if not (is_spared or self._is_in_the_shadow(real) or self._is_of_a_run(real)):
                if not os.path.lexists(real):
                    self._made.add(real)
                return path
            place = self._place_for(real)
            if copies and os.path.isfile(real) and not os.path.lexists(place):
                shutil.copyfile(real, place)
            return _like(path, place)

    def divert_files(self) -> None:
        """Only a rehearsal replaces functions of the standard library: an audit hook could refuse, but not divert."""
        handlers: dict[str, Callable[..., Any]] = {
            "open": self._open_descriptor,
            "mkdir": self._make,
            **dict.fromkeys(("stat", "lstat", "access", "listdir", "scandir", "readlink"), self._read),
            **dict.fromkeys(("chmod", "utime", "truncate"), self._change),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            "rename": self._move,
            "replace": self._move,
            "link": self._link,
            "symlink": self._link,
        }
        for name, handler in handlers.items():
            _replace([os], name, handler)
        _replace([builtins, io], "open", self._open)
        _replace([shutil], "rmtree", self._remove_tree)

    def _open(self, stock: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
        if set(mode).isdisjoint("wax+"):
            return stock(self.for_reading(file), mode, *rest, **named)
        is_mapped = "r" in mode and "b" in mode  # `numpy.memmap` opens a dataset so, which is too large to copy.
        return stock(self.for_writing(file, "w" not in mode, spares=not is_mapped), mode, *rest, **named)

    def _open_descriptor(self, stock: Callable[..., Any], path: Any, flags: int, *rest: Any, **named: Any) -> Any:
        if flags & _WRITES:
            return stock(self.for_writing(path, copies=not flags & os.O_TRUNC), flags, *rest, **named)
        return stock(self.for_reading(path), flags, *rest, **named)

    def _make(self, stock: Callable[..., Any], path: Any, *rest: Any, **named: Any) -> Any:
        return stock(self.for_writing(path), *rest, **named)

    def _read(self, stock: Callable[..., Any], path: Any = ".", *rest: Any, **named: Any) -> Any:
        follows = stock.__name__ not in ("lstat", "readlink") and named.get("follow_symlinks", True)
        return stock(self.for_reading(path, follows), *rest, **named)

    def _change(self, stock: Callable[..., Any], path: Any, *rest: Any, **named: Any) -> Any:
        return stock(self.for_writing(path, copies=True), *rest, **named)

    def _remove(self, stock: Callable[..., Any], path: Any, *rest: Any, **named: Any) -> None:
        place = self.for_writing(path, spares=True, follows=False)
        if place is path or os.path.lexists(place) or not os.path.lexists(path):
            stock(place, *rest, **named)

    def _remove_tree(self, stock: Callable[..., Any], path: Any, *rest: Any, **named: Any) -> None:
        self._adopt_if(path, os.path.isdir)
        self._remove(stock, path, *rest, **named)

    def _move(self, stock: Callable[..., Any], src: Any, dst: Any, **named: Any) -> None:
        self._adopt_if(src, _is_above_a_run)
        source = self.for_writing(src, copies=True, spares=True, follows=False)
        if source is not src and os.path.isdir(src):
            os.makedirs(source, exist_ok=True)
            dst = self.adopt(dst)
        target = self.for_writing(dst, spares=True, follows=False)
        try:
            stock(source, target, **named)
        except OSError as error:
            if error.errno != errno.EXDEV or (source is src and target is dst):
                raise
            with self._looking():
                _move_to_another_disk(source, target)

    def _link(self, stock: Callable[..., Any], src: Any, dst: Any, *rest: Any, **named: Any) -> None:
        stock(self.for_reading(src), self.for_writing(dst, follows=False), *rest, **named)

    def _adopt_if(self, path: Any, holds: Callable[[str], bool]) -> None:
        """Takes the path for a part of the real run if `holds` says so, unless this process has made it."""
        if self._is_looking():
            return
        with self._looking():
            real = self._real(path, follows=False)
            if real and real not in self._made and holds(real):
                self._adopted.add(real)

    def _real(self, path: Any, follows: bool = True) -> str | None:
        """None for what needs no care: a descriptor, a stream, a device, or a file of the rehearsal's own."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        real = os.path.abspath(os.fsdecode(path))
        if real.startswith((self._own + os.sep, "/proc/", "/sys/", "/dev/fd/", "/dev/std")):
            return None
        if follows:
            real = os.path.realpath(real)
        else:
            real = os.path.join(os.path.realpath(os.path.dirname(real)), os.path.basename(real))
        if _is_within(real, self._own):
            return None
        return real

    def _is_in_the_shadow(self, real: str) -> bool:
        """Whether the script sees the file there, or the folder that is to hold it."""
        folder = os.path.dirname(real)
        if not os.path.isdir(folder):
            return os.path.isdir(self._plan.shadow + folder)
        return os.path.isfile(self._plan.shadow + real)

    def _is_of_a_run(self, real: str) -> bool:
        while real not in self._adopted:
            if self._is_common(real):
                return False
            if real not in self._made and _holds_checkpoints(real):
                self._adopted.add(real)
                break
            real = os.path.dirname(real)
        return True

    def _is_common(self, real: str) -> bool:
        return any(_is_within(folder, real) for folder in self._common)

    def _place_for(self, real: str) -> str:
        place = self._plan.shadow + real
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place

    def _is_looking(self) -> bool:
        return getattr(self._thread, "is_looking", False)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """Inside it, this thread sees the real files."""
        before, self._thread.is_looking = self._is_looking(), True
        try:
            yield
        finally:
            self._thread.is_looking = before


def _replace(homes: list[Any], name: str, handler: Callable[..., Any]) -> None:
    stock = getattr(homes[0], name)

    def call(*given: Any, **named: Any) -> Any:
        if any(key.endswith("dir_fd") and value is not None for key, value in named.items()):
            return stock(*given, **named)  # That folder was diverted when it was opened.
        return handler(stock, *given, **named)

    # A partial, like the built-in, does not become a method in a class.
    stand_in = update_wrapper(partial(call), stock)
    accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 has bound the functions there.
    for home in (*homes, accessor):
        if getattr(home, name, None) is stock:
            setattr(home, name, stand_in)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if stock in able:
            able.add(stand_in)


def _move_to_another_disk(source: Any, target: Any) -> None:
    """With the outcome of a rename. `shutil.move` alone would put it inside a folder that is in its way."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.abspath(os.fsdecode(target)))) as beside:
        near = shutil.move(os.fsdecode(source), os.path.join(beside, "moved"))
        try:
            os.replace(near, target)
        except OSError:
            shutil.move(near, os.fsdecode(source))
            raise


def _temporary() -> str:
    """`gettempdir` keeps its answer, and the script may yet set TMPDIR."""
    before, folder = tempfile.tempdir, tempfile.gettempdir()
    tempfile.tempdir = before
    return folder


def _holds_checkpoints(folder: str) -> bool:
    for each in (folder, os.path.join(folder, "checkpoints")):
        with suppress(OSError):  # It is no folder, or not ours to list.
            if any(map(_OF_A_RUN.fullmatch, os.listdir(each))):
                return True
    return False


def _is_above_a_run(top: str) -> bool:
    return any(_holds_checkpoints(folder) for folder, *_ in os.walk(top))


def _is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _like(given: Any, path: str) -> Any:
    if isinstance(given, bytes):
        return os.fsencode(path)
    if isinstance(given, pathlib.PurePath):
        return pathlib.Path(path)
    return path
