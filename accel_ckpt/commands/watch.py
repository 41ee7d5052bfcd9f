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

from accel_ckpt.checkpoint.find import find_checkpoint
from accel_ckpt.checkpoint.member import Member
from accel_ckpt.checkpoint.survey import Survey, survey_of
from accel_ckpt.commands.convert import convert
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, reporting_os_errors
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.folder import CONVERTING, MADE_FROM
from accel_ckpt.store.jobs import folder_of_job
from accel_ckpt.store.lineage import records_folder
from accel_ckpt.store.locks import ReadLease, exclusively
from accel_ckpt.store.remote.addresses import Address, local_path

_PLACEHOLDER = re.compile(r"\{(model|checkpoint|step)\}")
_POLL_SECONDS = 0.5
_COPY_SECONDS = 10.0
"""A job begins the unsharded copy within this of the commit, or makes none."""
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
        survey_of(LocalPath(top))
    with reporting_os_errors("watch", top), ExitStack() as stack:
        watcher = _Watcher(top, words, stdout, stack)
        while (waiting := watcher.look()) or not once:
            if waiting and watcher.is_ready(waiting[0]):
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
        self._leases: dict[str, ReadLease] = {}
        self._first_seen: dict[str, float] = {}
        self.pause = _POLL_SECONDS
        stack.callback(self._leases.clear)

    def look(self) -> list[Member]:
        """Those that wait for their turn."""
        started, survey = time.monotonic(), Survey(LocalPath(self._top))
        if survey.line and not self._home:
            self._settle_in(Path(str(records_folder(survey.folder, [member.entry for member in survey.line]))))
        waiting = {key: member for member in survey.line if (key := _key(member)) not in self._over}
        if (
            survey.line
            and survey.line[-1].is_plain_stock
            and _key(survey.line[-1]) in waiting
            and survey.line[-1].problems
        ):
            del waiting[_key(survey.line[-1])]  # Other ranks may still be writing it.
        for key in [key for key, lease in self._leases.items() if lease.is_refused or key not in waiting]:
            del self._leases[key]
        for key in list(waiting)[:_HELD]:
            self._leases[key] = self._leases.get(key) or ReadLease(waiting[key].folder)
            self._first_seen.setdefault(key, started)
        self.pause = max(_POLL_SECONDS, 4 * (time.monotonic() - started))
        return list(waiting.values())

    def _settle_in(self, folder: Path) -> None:
        digest = xxhash.xxh3_64_hexdigest(os.fsencode("\0".join(self._command)))
        disk.make_folder(home := folder / f".accel_ckpt.watched.{digest}")
        if not self._stack.enter_context(exclusively(home)):
            raise CheckpointError(f"Another `watch` runs this command on {escape(self._top)}. Stop it first.")
        self._home, self._over = home, set(os.listdir(home))

    def is_ready(self, member: Member) -> bool:
        if self._leases[key := _key(member)].is_refused:  # `prune` is at work on it.
            return False
        is_new = time.monotonic() - self._first_seen[key] < _COPY_SECONDS
        may_get_a_copy = member.entry.manifest and not member.model and (is_new or CONVERTING in member.names)
        return not (may_get_a_copy and folder_of_job(self._top))

    def take_turn(self, member: Member) -> Watched:
        assert self._home
        with ExitStack() as stack:
            try:
                values = {"checkpoint": str(member.folder), "step": str(member.step)}
                if any("{model}" in word for word in self._command):
                    values["model"] = stack.enter_context(_model_of(member, self._home / "model"))
            except CheckpointError as error:
                reason = str(error) if member.folder.is_dir() else _REMOVED
                result = Watched(str(member.folder), member.step, None, reason)
            else:
                words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self._command]
                result = Watched(str(member.folder), member.step, self._run(words))
            if result.status == 0:
                disk.write_new(self._home / _key(member), b"")
        self._over.add(_key(member))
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


def _key(member: Member) -> str:
    """A file's name. It stays the same through a cut, and changes if the folder is saved again."""
    if member.entry.manifest:
        return xxhash.xxh3_64_hexdigest(member.entry.key.encode(errors="surrogatepass"))
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"{member.name} {member.created and int(member.created.timestamp())}"))


@contextmanager
def _model_of(member: Member, scratch: Path) -> Iterator[str]:
    if member.problems:
        raise DamageError(*member.problems)
    if member.model:
        yield str(member.model)
        return
    disk.remove_tree(scratch)  # Left by a `watch` that was killed.
    try:
        found = find_checkpoint(member.folder)
        trained = (
            model.name for model in (found.manifest.models if found.manifest else ()) if model.trained and model.path
        )
        convert(str(member.folder), scratch, model=next(trained, next(iter(found.main_models), None)))
        disk.write_new(scratch / MADE_FROM, os.fsencode(str(member.folder)))
        yield str(scratch)
    finally:
        disk.remove_tree(scratch)
