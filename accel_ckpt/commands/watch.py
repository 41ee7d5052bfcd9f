"""`watch`: runs a command once on each checkpoint of a run."""

import logging
import os
import re
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.catalog.watchers import WATCHED, Presence, key_of
from accel_ckpt.commands.convert import convert
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, first_few, reporting_os_errors
from accel_ckpt.location import LocalPath, Location, relative_to
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MADE_FROM
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.locks import WriterLock
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote import transfer
from accel_ckpt.store.remote.addresses import Address, address_below, is_url, local_path, locate
from accel_ckpt.store.remote.base import TransferError
from accel_ckpt.store.remote.buckets import is_bucket
from accel_ckpt.store.remote.scratch import cache_folder, scratch_folder
from accel_ckpt.store.transaction import is_being_written

_PLACEHOLDER = re.compile(r"\{(model|checkpoint|step)\}")
_POLL_SECONDS = 0.5
_SERVER_POLL_SECONDS = 15.0
_EXIT_SECONDS = 10.0
_HELD = 200
"""How many waiting checkpoints are kept from pruning. Each takes an open file."""
_REMOVED = "It was removed before its turn. Raise save_total_limit, or start the job with `accel-ckpt run`."


@dataclass(frozen=True)
class Watched:
    """One run of `watch`'s command.

    Attributes:
        path: The checkpoint.
        step: Its step.
        status: The command's exit status. None if the checkpoint could not be given to it.
        error: Why not.
        notes: Which of several models the command was given, and what its folder lacks.
    """

    path: str
    step: int
    status: int | None
    error: str | None = None
    notes: tuple[str, ...] = ()


def watch(
    run: Address,
    command: Sequence[str],
    *,
    model: str | None = None,
    config: Address | None = None,
    once: bool = False,
    report: Callable[[Watched], object] | None = None,
    stdout: IO[Any] | None = None,
) -> list[Watched]:
    """Runs a command on each checkpoint of a run, oldest first, and waits for new ones until it is interrupted.

    It remembers where this command has succeeded, so a new start goes on with the others. Checkpoints are kept from
    pruning until their turn has ended. One that has only shards, or lies on a server, is converted for the length
    of the command.

    Args:
        run: The run's folder or its mirror, as a path or a URL.
        command: The program and its arguments. No shell reads them. In each, `{model}` becomes the folder that
            `from_pretrained` loads, `{checkpoint}` the checkpoint's folder, and `{step}` its step.
        model: The name of the model that `{model}` stands for. It is needed if several were trained.
        config: The model's folder, config file or name on the Hub, if the checkpoints have no config.
        once: Return when no checkpoint is waiting.
        report: Called after each checkpoint.
        stdout: An open file for the command's output. By default it has ours.

    Returns:
        A `Watched` for each checkpoint that had its turn.

    Raises:
        CheckpointError: The program cannot be started, `model` is needed or unknown, or another `watch` runs the same
            command on this run.

    Example:
        >>> accel_ckpt.watch("run", ["python", "evaluate.py", "{model}"], once=True)
    """
    words = list(map(str, command)) if isinstance(command, Iterable) and not isinstance(command, str) else []
    if not any(map(_PLACEHOLDER.search, words)):
        raise UsageError("Give the command as a list of words, with {model}, {checkpoint} or {step} among them.")
    if (model or config) and not any("{model}" in word for word in words):
        raise UsageError("--model and --config say what {model} stands for, and the command has no {model}.")
    kind, run = (_OfAServer, run) if is_url(run) else (_OfADisk, local_path(run).absolute())
    top, results = locate(run), []
    if once or (isinstance(top, LocalPath) and not top.parent.is_dir()):  # Else the job may have yet to make it.
        Catalog.read(top)
    with reporting_os_errors("watch", top), ExitStack() as stack:
        watcher = kind(run, _Command(words, model, config, once, stdout), stack)
        while (waiting := watcher.look()) or not once:
            if waiting and watcher.is_ready(waiting[0]):
                results.append(watcher.take_turn(waiting[0]))
                if report:
                    report(results[-1])
            else:
                time.sleep(watcher.pause)
    return results


class _Command(NamedTuple):
    words: list[str]
    model: str | None
    config: Address | None
    once: bool
    stdout: IO[Any] | None

    @property
    def digest(self) -> str:
        options = [f"--{name}={value}" for name, value in (("model", self.model), ("config", self.config)) if value]
        return xxhash.xxh3_64_hexdigest(os.fsencode("\0".join([*self.words, *options])))


class _Watcher(ABC):
    def __init__(self, run: Address, command: _Command, stack: ExitStack) -> None:
        self._address, self._top, self._command, self._stack = run, locate(run), command, stack
        self._home: Location | None = None
        """It has an empty file for each checkpoint on which the command has succeeded."""
        self._over: set[str] = set()
        self.pause = _POLL_SECONDS

    @abstractmethod
    def look(self) -> list[Entry]:
        """Those that wait for their turn. It keeps them from pruning."""

    @abstractmethod
    def _settle_in(self, folder: Location) -> None:
        """Sets `_home` and `_over`."""

    @abstractmethod
    def _scratch(self) -> AbstractContextManager[Path]:
        """A name for a converted model."""

    def is_ready(self, entry: Entry) -> bool:
        return True

    def _while_running(self) -> None:
        return

    def _waiting(self) -> list[Entry]:
        top = self._top.fresh()
        if not (top.is_dir() or top.is_file()):
            return []
        catalog = Catalog.read(top)
        line = [entry for entry in catalog.on_line if catalog.is_finished(entry) and not entry.error]
        if line and not self._home:
            self._settle_in(catalog.home)
        waiting = [entry for entry in line if key_of(entry) not in self._over]
        if waiting and waiting[-1] is line[-1] and line[-1].is_plain_stock and line[-1].problems:
            waiting.pop()  # Other ranks may still be writing it.
        return waiting

    def _lock(self, folder: Path) -> None:
        disk.make_folder(folder)
        try:
            self._writer_lock = WriterLock(folder)  # Dropping it would release it.
        except Busy:
            raise CheckpointError(f"Another `watch` runs this command on {escape(self._top)}. Stop it first.") from None
        self._stack.callback(self._writer_lock.release)

    def take_turn(self, entry: Entry) -> Watched:
        assert self._home
        address, notes = address_below(self._address, relative_to(self._top, entry.folder)), list[str]()
        with ExitStack() as stack:
            try:
                values = {"checkpoint": os.fspath(address), "step": str(entry.step)}
                if any("{model}" in word for word in self._command.words):
                    values["model"] = stack.enter_context(self._model_of(entry, address, notes))
            except _NoChoice:
                raise
            except CheckpointError as error:
                is_there = not isinstance(entry.folder, LocalPath) or entry.path.exists()
                result = Watched(str(entry.folder), entry.step, None, str(error) if is_there else _REMOVED)
            else:
                words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self._command.words]
                result = Watched(str(entry.folder), entry.step, self._run(words), notes=tuple(notes))
            if result.status == 0:
                transfer.put(self._home / key_of(entry), lambda: [b""])
        self._over.add(key_of(entry))
        return result

    @contextmanager
    def _model_of(self, entry: Entry, address: Address, notes: list[str]) -> Iterator[str]:
        entry = read_entry(entry.folder) or entry  # Its copy may have come since it was listed.
        if not entry.has_intact_weights and entry.problems:
            raise DamageError(*entry.problems)
        name, is_first = _choose_model(entry, self._command.model, notes)
        if is_first and isinstance(entry.model, LocalPath) and self._command.config is None:
            yield str(entry.model)
            return
        with self._scratch() as scratch:
            notes += convert(address, scratch, model=name, config=self._command.config).notes
            disk.write_new(scratch / MADE_FROM, os.fsencode(str(entry.folder)))
            yield str(scratch)

    def _run(self, words: list[str]) -> int:
        try:
            process = subprocess.Popen(words, stdout=self._command.stdout)
        except OSError as error:
            raise UsageError(f"Could not start '{escape(words[0])}': {error.strerror}.") from error
        try:
            while True:
                try:
                    return process.wait(self.pause)
                except subprocess.TimeoutExpired:
                    self._while_running()
        finally:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(_EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()


class _OfADisk(_Watcher):
    def __init__(self, run: Address, command: _Command, stack: ExitStack) -> None:
        super().__init__(run, command, stack)
        self._handles: dict[str, ReadHandle] = {}
        stack.callback(self._handles.clear)

    def look(self) -> list[Entry]:
        started = time.monotonic()
        waiting = {key_of(entry): entry for entry in self._waiting()}
        # A save or a cut replaces the file that a handle holds, so each is taken anew before the old one goes.
        self._handles.update({key: ReadHandle(waiting[key].folder) for key in list(waiting)[:_HELD]})
        for key in self._handles.keys() - waiting.keys():
            del self._handles[key]
        self.pause = max(_POLL_SECONDS, 4 * (time.monotonic() - started))
        return list(waiting.values())

    def is_ready(self, entry: Entry) -> bool:
        return not is_being_written(entry.path)

    def _while_running(self) -> None:
        self.look()  # New checkpoints must be held before the job's next save prunes them.

    def _settle_in(self, folder: Location) -> None:
        self._home = folder / f"{WATCHED}{self._command.digest}"
        self._lock(Path(str(self._home)))
        self._over = set(self._home.names())

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        disk.remove_tree(scratch := Path(str(self._home), "model"))  # Left by a `watch` that was killed.
        try:
            yield scratch
        finally:
            disk.remove_tree(scratch)


class _OfAServer(_Watcher):
    """It remembers in the bucket, so that another machine can go on. For other servers, it does so in the cache."""

    _presence: Presence | None = None

    def look(self) -> list[Entry]:
        while True:
            started = time.monotonic()
            try:
                waiting = self._waiting()
            except TransferError as error:
                if self._command.once or not self._home:  # The address or the credentials may be wrong.
                    raise
                logging.getLogger("accel_ckpt").warning(f"{error} Still watching.")
                time.sleep(self.pause)
            else:
                self.pause = max(_SERVER_POLL_SECONDS, 4 * (time.monotonic() - started))
                return waiting

    def take_turn(self, entry: Entry) -> Watched:
        result = super().take_turn(entry)
        if self._presence:
            self._presence.update(self._over)
        return result

    def _settle_in(self, folder: Location) -> None:
        name = f"{WATCHED}{self._command.digest}"
        self._lock(here := cache_folder() / "watch" / transfer.folder_for(self._address).name / name)
        home = folder.fresh() / name if is_bucket(folder) else LocalPath(here)
        self._over = set(home.names())
        if is_bucket(folder):
            self._presence = Presence(folder, self._command.digest, self._over)
            self._stack.callback(self._presence.end)
        self._home = home

    def _scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder()


class _NoChoice(UsageError):
    """It would be the same for each checkpoint, so it ends the watch."""


def _choose_model(entry: Entry, wanted: str | None, notes: list[str]) -> tuple[str | None, bool]:
    """Also says whether it is the first trained one, which is what `Entry.model` holds."""
    found = None if entry.manifest and entry.model else find_checkpoint(entry.folder)
    saved = entry.manifest or entry.cut_from_stock
    names = [model.name for model in saved.models if model.path or not found] if saved else []
    trained = [model.name for model in saved.models if model.trained and model.name in names] if saved else []
    if found:
        names = list(dict.fromkeys([*names, *found.all_models]))
        trained = trained or list(found.main_models)
    if wanted is None and len(trained) > 1:
        raise _NoChoice(
            f"{escape(entry.folder)} holds several models. Choose one with --model: {first_few(names, 20)}."
        )
    if wanted is not None and wanted not in names:
        raise _NoChoice(f"{escape(entry.folder)} has no model '{escape(wanted)}'. It has: {first_few(names, 20)}.")
    first = next(iter(trained), None)
    if wanted is None and first and len(names) > 1:
        notes.append(f"{{model}} is '{escape(first)}', the one that is trained. --model chooses another.")
    return wanted or first, wanted in (None, first)
