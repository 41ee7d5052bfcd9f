"""Running the user's command on each waiting checkpoint, with the checkpoint's model in one piece."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import xxhash

from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.commands.convert import convert
from accel_ckpt.commands.watch.queue import LocalQueue, RemoteQueue, WatchQueue
from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape, first_few, reporting_os_errors
from accel_ckpt.location import LocalPath
from accel_ckpt.store import disk
from accel_ckpt.store.folder import MADE_FROM
from accel_ckpt.store.remote.addresses import Address, is_url, local_path, locate

_PLACEHOLDER = re.compile(r"\{(model|checkpoint|step)\}")
_EXIT_SECONDS = 10.0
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
    template = _Command(words, model, config, stdout)
    if (model or config) and not template.needs_model:
        raise UsageError("--model and --config say what {model} stands for, and the command has no {model}.")
    if not is_url(run):
        run = local_path(run).absolute()
    top = locate(run)
    # This raises if there is no such folder. In other cases the job may not have created it yet.
    if once or (isinstance(top, LocalPath) and not top.parent.is_dir()):
        Catalog.read(top)

    results: list[Watched] = []
    with reporting_os_errors("watch", top), ExitStack() as stack:
        digest = template.digest
        queue = RemoteQueue(run, digest, stack, once) if is_url(run) else LocalQueue(run, digest, stack)
        while (waiting := queue.poll()) or not once:
            if waiting and queue.is_ready(waiting[0]):
                results.append(_take_turn(template, waiting[0], queue))
                if report:
                    report(results[-1])
            else:
                time.sleep(queue.pause)
    return results


class _Command(NamedTuple):
    words: list[str]
    model: str | None
    config: Address | None
    stdout: IO[Any] | None

    @property
    def needs_model(self) -> bool:
        return any("{model}" in word for word in self.words)

    @property
    def digest(self) -> str:
        options = [f"--{name}={value}" for name, value in (("model", self.model), ("config", self.config)) if value]
        return xxhash.xxh3_64_hexdigest(os.fsencode("\0".join([*self.words, *options])))


class _ModelChoiceError(UsageError):
    """`model` is missing or unknown. Every checkpoint would fail in the same way, so this ends the watch."""


def _take_turn(command: _Command, entry: Entry, queue: WatchQueue) -> Watched:
    values = {"checkpoint": os.fspath(queue.address_of(entry)), "step": str(entry.step)}
    notes: list[str] = []
    with ExitStack() as stack:
        try:
            if command.needs_model:
                values["model"] = stack.enter_context(_model_folder(command, entry, queue, notes))
        except _ModelChoiceError:
            raise
        except CheckpointError as error:
            is_gone = isinstance(entry.folder, LocalPath) and not entry.path.exists()
            result = Watched(str(entry.folder), entry.step, None, _REMOVED if is_gone else str(error))
        else:
            words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in command.words]
            result = Watched(str(entry.folder), entry.step, _run(words, command.stdout, queue), notes=tuple(notes))
        queue.finish(entry, has_succeeded=result.status == 0)
    return result


def _run(words: list[str], stdout: IO[Any] | None, queue: WatchQueue) -> int:
    try:
        process = subprocess.Popen(words, stdout=stdout)
    except OSError as error:
        raise UsageError(f"Could not start '{escape(words[0])}': {error.strerror}.") from error
    try:
        while True:
            try:
                return process.wait(queue.pause)
            except subprocess.TimeoutExpired:
                queue.while_running()
    finally:
        if process.poll() is None:
            process.terminate()
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def _model_folder(command: _Command, entry: Entry, queue: WatchQueue, notes: list[str]) -> Iterator[str]:
    """The checkpoint's own unsharded copy if that serves, or else a conversion that lasts as long as the block."""
    entry = read_entry(entry.folder) or entry  # Its copy may have arrived since it was listed.
    if not entry.has_intact_weights and entry.problems:
        raise DamageError(*entry.problems)
    name, is_first = _choose_model(entry, command.model, notes)
    if is_first and isinstance(entry.model, LocalPath) and command.config is None:
        yield str(entry.model)
        return
    with queue.scratch() as scratch:
        notes += convert(queue.address_of(entry), scratch, model=name, config=command.config).notes
        disk.write_new(scratch / MADE_FROM, os.fsencode(str(entry.folder)))
        yield str(scratch)


def _choose_model(entry: Entry, wanted: str | None, notes: list[str]) -> tuple[str | None, bool]:
    """The model's name, and whether it is the first trained one, which is what `Entry.model` holds."""
    names, trained = _models_in(entry)
    if wanted is None and len(trained) > 1:
        raise _ModelChoiceError(
            f"{escape(entry.folder)} holds several models. Choose one with --model: {first_few(names, 20)}."
        )
    if wanted is not None and wanted not in names:
        raise _ModelChoiceError(
            f"{escape(entry.folder)} has no model '{escape(wanted)}'. It has: {first_few(names, 20)}."
        )
    first = next(iter(trained), None)
    if wanted is None and first and len(names) > 1:
        notes.append(f"{{model}} is '{escape(first)}', the one that is trained. --model chooses another.")
    return wanted or first, wanted in (None, first)


def _models_in(entry: Entry) -> tuple[list[str], list[str]]:
    """The names of all its models, and of the trained ones."""
    records = entry.any_manifest.models if entry.any_manifest else []
    if entry.manifest and entry.model:
        return [record.name for record in records], [record.name for record in records if record.trained]
    found = find_checkpoint(entry.folder)
    records = [record for record in records if record.path]
    names = list(dict.fromkeys([*(record.name for record in records), *found.all_models]))
    trained = [record.name for record in records if record.trained]
    return names, trained or list(found.main_models)
