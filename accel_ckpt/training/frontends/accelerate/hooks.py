"""Runs the user's save and load hooks with the arguments that Accelerate gives them.

Under DeepSpeed those differ from DDP's: `models` holds engines, and the list to pop from is empty. Many hooks rely on
that, so it stays. A hook that was written for DDP may pop all the same, and is told what else it has got wrong.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

from accel_ckpt import meter
from accel_ckpt.checkpoint.checks import emptied_by_zero3
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError
from accel_ckpt.formats.state_dict import StateDictReader, read_state_dict
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.cluster.ranks import Cluster, Question, nothing
from accel_ckpt.training.frontends.accelerate.internals import Prepared
from accel_ckpt.training.log import WarnOnce
from accel_ckpt.training.staging.writer import Writer

Hook = Callable[..., None]

_UNWRAP = "call accelerator.unwrap_model on each"
_ADVICE = {
    ("save", "DeepSpeed"): f"`weights` is empty, and `models` holds engines: {_UNWRAP}.",
    ("save", "FSDP"): "`weights` is empty, and `models` holds shards: pop only `if weights`.",
    ("load", "DeepSpeed"): "`models` is empty, since the engines are loaded already: load weights only `if models`.",
    ("load", "FSDP"): "`models` is empty, since the shards are loaded already: load weights only `if models`.",
}


class _EmptyButPoppable(list[Any]):
    """`pop` gives what it would under DDP, where stock raises IndexError. The engines save and load all the same."""

    def __init__(self, engines: list[LiveModel], item_of: Callable[[Any], Any]) -> None:
        self._engines, self._item_of = engines, item_of

    def pop(self, index: SupportsIndex = -1) -> Any:
        return super().pop(index) if self or not self._engines else self._item_of(self._engines.pop(index).bare)


class SaveHooks:
    """The ranks meet between two hooks, and a script may register one on rank 0 alone. So all count to the most."""

    def __init__(self, prepared: Prepared) -> None:
        self.own: list[Hook] = list(prepared.save_hooks)
        self.question = Question(lambda: len(self.own), max, self._fill_up)

    def _fill_up(self, most: int) -> None:
        self.own += [nothing] * (most - len(self.own))


def run_save_hooks(
    hooks: list[Hook],
    prepared: Prepared,
    models: list[LiveModel],
    writer: Writer,
    taken: dict[str, Collection[str]],
    warn: WarnOnce,
) -> list[tuple[LiveModel, dict[str, Any]]]:
    """Returns the state dicts that are left, and notes in `taken` what a hook has removed from them or replaced."""
    plain = [model for model in models if model.backend.is_replicated]
    engines = _engines(models)
    states = [model.module.state_dict() for model in plain]
    owners = {id(state): (model, state) for state, model in zip(states, plain, strict=True)}
    given = {model.name: dict(state) for model, state in owners.values()}
    weights = _EmptyButPoppable(list(engines), lambda module: module.state_dict()) if engines else []
    weights += states
    seen = {model.tag for model in models} | {"run_state"}
    if hooks:
        writer.catch_up()
    for number, hook in enumerate(hooks, 1):
        with writer.guard():  # After a failure the next hook still runs: peers may wait in its collectives.
            call = partial(_call, "save", hook, models, writer.rank, prepared.models, weights, str(writer.staging))
            writer.cluster.run_foreign("a save hook", call, meets_after=number < len(hooks) or not writer.copies_state)
            if engines and writer.rank == 0:
                _warn_of_useless_files(hook, writer.staging, seen, engines, warn)
    left = [owners.get(id(state), (model, state)) for model, state in zip(plain, weights, strict=False)]
    for model in plain if prepared.save_hooks else ():
        state = next((state for owner, state in left if owner is model), None)
        kept = {name: value for name, value in given[model.name].items() if state and state.get(name) is value}
        extra = model.modules_with_extra_state() if state is None else {}
        taken[model.name] = (model.tensors.keys() - model.names_in(kept).keys()) | extra.keys()
    return left


def run_load_hooks(
    prepared: Prepared, models: list[LiveModel], offered: list[LiveModel], folder: Path, cluster: Cluster
) -> list[LiveModel]:
    """Returns those of the `offered` models that no hook has taken, to load them in its own way."""
    held = _EmptyButPoppable(engines, lambda module: module) if (engines := _engines(models)) else []
    held += [model.held for model in offered]
    hooks: list[Hook] = list(prepared.load_hooks)
    most = cluster.agree("load_state", lambda: len(hooks), lambda counts: max(counts))  # As in `SaveHooks`.
    for hook in hooks + [nothing] * (most - len(hooks)):
        cluster.run_foreign("a load hook", partial(_call, "load", hook, models, cluster.rank, held, str(folder)))
    return [model for model in offered if any(model.held is left for left in held)]


def _engines(models: list[LiveModel]) -> list[LiveModel]:
    return [model for model in models if model.is_prepared and is_engine(model.held)]


def _call(kind: str, hook: Hook, models: list[LiveModel], rank: int, *arguments: object) -> None:
    try:
        with meter.in_users_code():
            hook(*arguments)
    except Exception as error:
        message = f"Your {kind} hook `{_name_of(hook)}` raised {type(error).__name__}: {str(error).rstrip('.')}."
        libraries = (model.backend.library for model in models if model.is_prepared)
        if library := next(filter(None, libraries), None):
            message += f" Under {library}, {_ADVICE[kind, library]}"
        raise CheckpointError(f"Rank {rank}: {message}") from error


def _name_of(hook: Hook) -> str:
    function = getattr(hook, "func", hook)  # That of a functools.partial.
    return getattr(function, "__name__", type(function).__name__)


def _warn_of_useless_files(hook: Hook, staging: Path, seen: set[str], engines: list[LiveModel], warn: WarnOnce) -> None:
    """Stock writes such files too, and the shards resume the run, so they are no reason to refuse the save."""
    folder, said = LocalPath(staging), f"Your save hook `{_name_of(hook)}` wrote"
    entries = [name for name in folder.names() if name not in seen]
    files = [name for name in entries if (folder / name).is_file()]
    files += [f"{name}/{below}" for name in entries for below in (folder / name).files(depth=1)]
    children = "|".join(re.escape(name) for model in engines for name, _ in model.bare.named_children())
    for name in (name for name in files if name.endswith(StateDictReader.SUFFIXES) and name not in seen):
        seen.add(name)
        try:
            view = read_state_dict(folder / name)
        except (DamageError, UnsupportedError):  # It holds no weights, or a peer is still writing it.
            continue
        if fault := emptied_by_zero3(name, view):
            advice = "Let every rank enter deepspeed.zero.GatheredParameters around it, or use the unsharded copy."
            warn(f"{said} a file that cannot be loaded. {fault} The checkpoint's shards are whole. {advice}", name)
        elif wrapped := next((key for key in view.weights if re.match(rf"(\w+\.)?module\.({children})\.", key)), None):
            warn(
                f"{said} {name} with names like {wrapped}, which only a DeepSpeed engine loads. "
                f"Under DeepSpeed, `models` holds engines: {_UNWRAP}.",
                name,
            )
