"""`watch`: runs a command once on each checkpoint of a run."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.commands.convert import convert
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, reporting_os_errors
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MADE_FROM
from accel_ckpt.store.lease import Busy
from accel_ckpt.store.locks import WriterLock
from accel_ckpt.store.reading import ReadHandle
from accel_ckpt.store.remote.addresses import Address, local_path
from accel_ckpt.store.transaction import is_being_written

_PLACEHOLDER = re.compile(r"\{(model|checkpoint|step)\}")
_POLL_SECONDS = 0.5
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
    """

    path: str
    step: int
    status: int | None
    error: str | None = None


def watch(
    run: Address,
    command: Sequence[str],
    *,
    once: bool = False,
    report: Callable[[Watched], object] | None = None,
    stdout: IO[Any] | None = None,
) -> list[Watched]:
    """Runs a command on each checkpoint of a run, oldest first, and waits for new ones until it is interrupted.

    It remembers where this command has succeeded, so a new start goes on with the others. Checkpoints are kept from
    pruning until their turn has ended. One that has only shards is converted for the length of the command.

    Args:
        run: The run's local folder.
        command: The program and its arguments. No shell reads them. In each, `{model}` becomes the folder that
            `from_pretrained` loads, `{checkpoint}` the checkpoint's folder, and `{step}` its step.
        once: Return when no checkpoint is waiting.
        report: Called after each checkpoint.
        stdout: An open file for the command's output. By default it has ours.

    Returns:
        A `Watched` for each checkpoint that had its turn.

    Raises:
        CheckpointError: The program cannot be started, or another `watch` runs the same command on this run.

    Example:
        >>> accel_ckpt.watch("run", ["python", "evaluate.py", "{model}"], once=True)
    """
    words = list(map(str, command)) if isinstance(command, Iterable) and not isinstance(command, str) else []
    if not any(map(_PLACEHOLDER.search, words)):
        raise UsageError("Give the command as a list of words, with {model}, {checkpoint} or {step} among them.")
    top, results = local_path(run).absolute(), []
    if once or not top.parent.is_dir():  # Else the job may have yet to make the folder.
        Catalog.read(LocalPath(top))
    with reporting_os_errors("watch", top), ExitStack() as stack:
        watcher = _Watcher(top, words, stdout, stack)
        while (waiting := watcher.look()) or not once:
            if waiting and not is_being_written(waiting[0].path):
                results.append(watcher.take_turn(waiting[0]))
                if report:
                    report(results[-1])
            else:
                time.sleep(watcher.pause)
    return results


class _Watcher:
    def __init__(self, top: Path, command: list[str], stdout: IO[Any] | None, stack: ExitStack) -> None:
        self._top, self._command, self._stdout, self._stack = top, command, stdout, stack
        self._home: Path | None = None
        """It has an empty file for each checkpoint on which the command has succeeded."""
        self._over: set[str] = set()
        self._handles: dict[str, ReadHandle] = {}
        self.pause = _POLL_SECONDS
        stack.callback(self._handles.clear)

    def look(self) -> list[Entry]:
        """Those that wait for their turn."""
        if not self._top.exists():
            return []
        started, catalog = time.monotonic(), Catalog.read(LocalPath(self._top))
        line = [entry for entry in catalog.on_line if catalog.is_finished(entry) and not entry.error]
        if line and not self._home:
            self._settle_in(Path(str(catalog.home)))
        waiting = {key: entry for entry in line if (key := _key(entry)) not in self._over}
        if line and line[-1].is_plain_stock and _key(line[-1]) in waiting and line[-1].problems:
            del waiting[_key(line[-1])]  # Other ranks may still be writing it.
        # A save or a cut replaces the file that a handle holds, so each is taken anew before the old one goes.
        self._handles.update({key: ReadHandle(waiting[key].folder) for key in list(waiting)[:_HELD]})
        for key in self._handles.keys() - waiting.keys():
            del self._handles[key]
        self.pause = max(_POLL_SECONDS, 4 * (time.monotonic() - started))
        return list(waiting.values())

    def _settle_in(self, folder: Path) -> None:
        digest = xxhash.xxh3_64_hexdigest(os.fsencode("\0".join(self._command)))
        disk.make_folder(home := folder / f".accel_ckpt.watched.{digest}")
        try:
            self._lock = WriterLock(home)
        except Busy:
            raise CheckpointError(f"Another `watch` runs this command on {escape(self._top)}. Stop it first.") from None
        self._stack.callback(self._lock.release)
        self._home, self._over = home, set(os.listdir(home))

    def take_turn(self, entry: Entry) -> Watched:
        assert self._home
        with ExitStack() as stack:
            try:
                values = {"checkpoint": str(entry.folder), "step": str(entry.step)}
                if any("{model}" in word for word in self._command):
                    values["model"] = stack.enter_context(_model_of(entry, self._home / "model"))
            except CheckpointError as error:
                reason = str(error) if entry.path.exists() else _REMOVED
                result = Watched(str(entry.folder), entry.step, None, reason)
            else:
                words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self._command]
                result = Watched(str(entry.folder), entry.step, self._run(words))
            if result.status == 0:
                disk.write_new(self._home / _key(entry), b"")
        self._over.add(_key(entry))
        return result

    def _run(self, words: list[str]) -> int:
        try:
            process = subprocess.Popen(words, stdout=self._stdout)
        except OSError as error:
            raise UsageError(f"Could not start '{escape(words[0])}': {error.strerror}.") from error
        try:
            while True:
                try:
                    return process.wait(self.pause)
                except subprocess.TimeoutExpired:
                    self.look()  # New checkpoints must be held before the job's next save prunes them.
        finally:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(_EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()


def _key(entry: Entry) -> str:
    """A file's name. It stays the same through a cut, and changes if the folder is saved again."""
    if entry.manifest:
        return xxhash.xxh3_64_hexdigest(entry.key.encode(errors="surrogatepass"))
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"{entry.name} {entry.created and int(entry.created.timestamp())}"))


@contextmanager
def _model_of(entry: Entry, scratch: Path) -> Iterator[str]:
    entry = read_entry(entry.folder) or entry  # Its copy may have come since it was listed.
    if not entry.has_intact_weights and entry.problems:
        raise DamageError(*entry.problems)
    if entry.model:
        yield str(entry.model)
        return
    disk.remove_tree(scratch)  # Left by a `watch` that was killed.
    try:
        found = find_checkpoint(entry.folder)
        trained = (
            model.name for model in (found.manifest.models if found.manifest else ()) if model.trained and model.path
        )
        convert(str(entry.folder), scratch, model=next(trained, next(iter(found.main_models), None)))
        disk.write_new(scratch / MADE_FROM, os.fsencode(str(entry.folder)))
        yield str(scratch)
    finally:
        disk.remove_tree(scratch)
