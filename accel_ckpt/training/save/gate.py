"""Makes the script wait for a background save before any call that could notice that the save is not finished.

Such calls use the folder, start a process or end this one. They are seen through `hooks/calls.py`.
"""

import importlib
import logging
import mmap
import multiprocessing
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from accel_ckpt.hooks import calls, exit, optimizers
from accel_ckpt.hooks.lifetime import Hook, shared
from accel_ckpt.threads import is_ours
from accel_ckpt.training.log import logger

_LIST = {"os.listdir", "os.scandir"}
_USE = {"open", "os.link", "os.chmod", "os.chown", "os.utime", "os.truncate", "shutil.copyfile"}
_COPY = {"shutil.copytree", "shutil.make_archive"}
_REMOVE = {"os.rename", "os.remove", "os.rmdir", "shutil.move", "shutil.rmtree"}
_SIGNAL = {"os.kill", "os.killpg", "signal.pthread_kill"}
_PROCESS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", calls.ENDS_OR_STARTS}
_EVENTS = {*_LIST, *_USE, *_COPY, *_REMOVE, *_SIGNAL, *_PROCESS, calls.UNKNOWN_PATH, calls.TRAINS}
_HARDWARE_PROBES = ("nvidia-smi", "rocm-smi", "numactl")
"""Programs that do not use the folder. Some scripts and libraries run one at each step."""
_BESIDE_A_TAG = re.compile(r"latest|zero_to_\w+\.py")
"""What the save of a DeepSpeed tag also writes, into the folder above."""
_FINAL = ("_exit", "os.exec")
"""Calls that end the process without its exit functions."""
_LOADER_WORKER = "pt_data_worker"


def why_unguarded(world: int, savers: int) -> str | None:
    """Why this save must block: a gate could not see everyone who may use the folder or end this process."""
    if not exit.CAN_START_THREADS:
        return "Python 3.12.0 to 3.12.2 cannot finish one after the script's end. Upgrade to Python 3.12.3 or later"
    if exit.is_ending():
        return "the script has ended"
    if savers < world:
        return "this rank saves alone, and another may use the folder at once"
    if threading.current_thread() is not threading.main_thread():
        return "it is not made by the main thread"
    is_a_rank = (world > 1 or "RANK" in os.environ) and not multiprocessing.current_process().daemon
    if multiprocessing.parent_process() and not is_a_rank:
        return "this is a process of `multiprocessing`, whose parent may use the folder at once"
    if any(map(_may_be_given_work, multiprocessing.active_children())):
        return "the script has processes of `multiprocessing`, which may use the folder at once"
    return None


def _may_be_given_work(child: multiprocessing.process.BaseProcess) -> bool:
    with suppress(psutil.Error):  # It has ended.
        return bool(psutil.Process(child.pid).name() != _LOADER_WORKER)
    return False


def hooks_of_gates() -> list[Hook]:
    """The hooks that gates need. They stay between saves, being slow to install or unsafe to remove beside training."""
    return [shared(calls.auditing_libraries), shared(optimizers.around_steps, None, _after_a_step)]


class Gate:
    """Shut from the return of a save's call until its folder is whole. One at a time, in the whole process."""

    current: "Gate | None" = None

    def __init__(self, folder: Path, wait: Callable[[str, bool], None]) -> None:
        """`wait` is given the reason, and whether the call would end the process without its exit functions."""
        self._folder, self._wait, self._process = Path(os.path.realpath(folder)), wait, os.getpid()
        self._is_open = False
        self._has_ended = mmap.mmap(-1, 1)
        """Shared with the children that are forked meanwhile."""
        self._waits_on_unknown_paths, self._imports = False, set[str]()
        self._in_thread = threading.local()
        self._stack = ExitStack()

    def shut(self) -> None:
        """Call it at the very end of the save's call. If the script cannot be watched, it waits for the save now."""
        if self._is_open or Gate.current is self:
            return
        self._stack.enter_context(calls.listening(_EVENTS, self._on_event))
        Gate.current = self
        if self._is_open:  # The save has ended this instant.
            self.open()
        elif calls.audit_builtins():
            self._waits_on_unknown_paths, self._imports = True, _imports_under_way()
        else:
            self._wait("a profiler is running, or a signal's handler has made the save", False)

    def open(self) -> None:
        """Any thread may call it."""
        self._is_open = True
        self.open_to_children()
        self._stack.close()
        if Gate.current is self:
            Gate.current = None

    def open_to_children(self) -> None:
        """Lets forked children go on. After a failure, this process still waits, and so is told of it."""
        self._has_ended[0] = 1

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._has_ended[0] and os.getpid() != self._process:
            self.open()
        elif event == calls.TRAINS:
            self._waits_on_unknown_paths = False
        elif not (getattr(self._in_thread, "is_in_listener", False) or is_ours(threading.current_thread())):
            self._in_thread.is_in_listener = True  # Our own look at the path makes calls too.
            try:
                if self._could_notice(event, arguments) and not _is_logging():
                    self._wait_for_the_save(event, arguments)
            finally:
                self._in_thread.is_in_listener = False

    def _could_notice(self, event: str, arguments: tuple[Any, ...]) -> bool:
        if event in (calls.UNKNOWN_PATH, *_LIST) and _imports_under_way() - self._imports:
            return False  # An import looks for its module, with a lock that the save may need.
        if event == calls.UNKNOWN_PATH:  # As `os.path.exists`. Right after the save, it may well be the folder's.
            return self._waits_on_unknown_paths
        if event in _PROCESS:
            if arguments[0] == "fork_exec":  # `subprocess` has just named its program. `multiprocessing` has not.
                return not vars(self._in_thread).pop("is_a_probe", False)
            self._in_thread.is_a_probe = os.path.basename(str(arguments[0])) in _HARDWARE_PROBES
            return not self._in_thread.is_a_probe
        if event in _SIGNAL:
            return bool(arguments[1])
        if event == "open" and arguments[2] & os.O_CREAT and arguments[2] & (os.O_TRUNC | os.O_EXCL):
            return False  # The commit keeps what was written after the call.
        names = [each for each in arguments if isinstance(each, str | bytes | os.PathLike)]
        if event in _LIST:
            names = names or ["."]
        elif event == "open":
            names = [name for name in names[:1] if name is arguments[0]]
        return any(self._concerns(event, Path(os.path.realpath(os.fsdecode(name)))) for name in names)

    def _concerns(self, event: str, path: Path) -> bool:
        """Whether the outcome of this call on this path may depend on the save."""
        folder = self._folder
        if path.is_relative_to(folder) or (path.parent == folder.parent and _BESIDE_A_TAG.fullmatch(path.name)):
            return True
        if event in _LIST:  # Retention has yet to run.
            return path == folder.parent
        if event in _REMOVE and path.is_relative_to(folder.parent):  # It may be the last whole checkpoint.
            return path.parent != folder.parent or path.is_dir()
        return event not in _USE and folder.is_relative_to(path)

    def _wait_for_the_save(self, event: str, arguments: tuple[Any, ...]) -> None:
        if os.getpid() != self._process:
            while not self._has_ended[0] and psutil.pid_exists(self._process):
                time.sleep(0.01)
        else:
            call = arguments[0] if event in (calls.UNKNOWN_PATH, calls.ENDS_OR_STARTS) else event
            self._wait(f"its call of `{call}` may need the folder", call in _FINAL)


def training_goes_on() -> None:
    """Call it before a batch is fetched. A data set may look up a file for each sample, which must not wait."""
    if Gate.current:
        Gate.current._waits_on_unknown_paths = False


def _after_a_step(_: object) -> None:
    if not torch.compiler.is_compiling() and Gate.current:
        Gate.current._in_thread.is_a_probe = False
        calls.audit_builtins()


def _imports_under_way() -> set[str]:
    """The modules that this thread is importing."""
    locks = dict(importlib._bootstrap._module_locks)  # type: ignore[attr-defined]
    return {name for name, lock in locks.items() if getattr(lock(), "owner", None) == threading.get_ident()}


def _is_logging() -> bool:
    """Whether this thread holds one of logging's locks. It must not wait then, since the save logs too."""
    handlers = (*logger.handlers, *logging.getLogger().handlers)
    locks: list[Any] = [vars(logging)["_lock"], *(handler.lock for handler in handlers)]
    return any(lock and lock._is_owned() for lock in locks)
