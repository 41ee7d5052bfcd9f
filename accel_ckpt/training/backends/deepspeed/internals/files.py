"""DeepSpeed's own save and load, run on our terms."""

import copy
import glob
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from accel_ckpt.formats.torch_archive.read import is_legacy
from accel_ckpt.hooks.attributes import patched
from accel_ckpt.location import LocalPath
from accel_ckpt.training.backends.deepspeed.internals.parameters import ENGINE_MODULE
from accel_ckpt.training.cluster.ranks import catch_up
from accel_ckpt.training.passes import reading

_COUNTS = [
    "skipped_steps",
    "global_steps",
    "dp_world_size",
    "mp_world_size",
    "data_sampler",
    "random_ltd",
    "sparse_tensor_module_names",  # Older releases of DeepSpeed save it.
]


def _in_own_format(engine: Any) -> AbstractContextManager[None]:
    """`load_universal` stays in the config after its one use, and changes the files that DeepSpeed reads and writes."""
    return patched(engine, load_universal_checkpoint=lambda: False)


@contextmanager
def saving_through(
    engine: Any, save: Callable[[Any, str], None], guard: Callable[[], Any], meet: Callable[[], None]
) -> Iterator[None]:
    """Sends an engine's files to `save`. If the block raises on one rank, the others are not left waiting."""
    original, copy_scripts = engine.checkpoint_engine, engine._copy_recovery_script

    def copy_scripts_guarded(folder: str) -> None:
        with guard():
            copy_scripts(folder)

    saving = _CheckpointEngine(original, save=lambda state_dict, path: save(state_dict, path))
    with (
        patched(engine, checkpoint_engine=saving, _copy_recovery_script=copy_scripts_guarded),
        _in_own_format(engine),
        _with_one_writer(engine),
        _without_waiting(engine, meet),
    ):
        yield


def _with_one_writer(engine: Any) -> AbstractContextManager[None]:
    """With `checkpoint.writer`, the replicas share the writing of a file. We write it whole, so only the first does."""
    rank = sys.modules[ENGINE_MODULE].groups._get_sequence_data_parallel_rank()
    if engine.use_node_local_storage():
        rank = engine.local_rank
    is_writer = rank == 0 or (engine.zero_optimization_partition_weights() and engine.save_non_zero_checkpoint)
    return patched(engine, save_non_zero_checkpoint=is_writer)


@contextmanager
def _without_waiting(engine: Any, meet: Callable[[], None]) -> Iterator[None]:
    """A save's barriers guard folders and `latest`, which are ours. Its epilogue is a collective, so it always runs."""
    comm, optimizer = sys.modules[ENGINE_MODULE].dist, engine.optimizer
    with ExitStack() as stack:
        if epilogue := getattr(optimizer, "checkpoint_event_epilogue", None):
            stack.callback(_meet_and_then, meet, epilogue)
            stack.enter_context(patched(optimizer, checkpoint_event_epilogue=lambda: None))
        stack.enter_context(patched(comm, barrier=lambda *_, **__: None))
        yield


def _meet_and_then(meet: Callable[[], None], collective: Callable[[], None]) -> None:
    meet()
    collective()


def model_file_entries(engine: Any) -> dict[str, Any]:
    """The module's state dict, less the experts, which DeepSpeed files elsewhere."""
    state: dict[str, Any] = engine.module.state_dict()
    return engine._get_non_moe_state_dict(state) if engine.has_moe_layers else state


def model_file(engine: Any, folder: Path) -> str:
    """The one that this rank loads."""
    return str(engine._get_ckpt_name(str(folder.parent), folder.name))


def read_state(file: object) -> dict[str, Any]:
    """Executes the file's pickle, as DeepSpeed's own load does."""
    state: dict[str, Any] = torch.load(str(file), "cpu", weights_only=False, mmap=not is_legacy(LocalPath(str(file))))
    return state


def load_checkpoint(engine: Any, folder: str, tag: str, **options: Any) -> bool:
    """DeepSpeed's own load, less its fault of taking brackets in the path for a glob pattern."""
    find, original = engine._get_all_ckpt_names, engine.checkpoint_engine

    def load(path: str, map_location: object = None) -> Any:
        if not path.endswith("_optim_states.pt") or "zero_pp_rank" not in os.path.basename(path):
            return original.load(path, map_location=map_location)
        # Masters are copied into place, so mapping them saves a pass. The rest is kept, so it is cloned.
        state = read_state(path)
        for key in {"base_optimizer_state", "optimizer_state_dict"} & state["optimizer_state_dict"].keys():
            inner = state["optimizer_state_dict"][key]
            state["optimizer_state_dict"][key] = tree_map_only(torch.Tensor, reading.copy_of, inner)
        return state

    def shard_names(path: str, tag: str, bf16: bool) -> list[str] | None:
        """DeepSpeed wants to see every rank's file, though each rank reads only its own."""
        own = engine._get_zero_ckpt_name(path, tag)
        if os.path.basename(own).startswith("bf16") == bf16 and os.path.exists(own):
            part = int(own.rpartition("mp_rank_")[2].partition("_")[0])
            ranks = range(engine.seq_dp_world_size)
            return [engine._get_rank_zero_ckpt_name(path, tag, part, rank, bf16) for rank in ranks]
        return type(engine)._get_all_zero_checkpoint_names(engine, path, tag, bf16)  # type: ignore[no-any-return]

    def model_names(path: str, tag: str) -> Any:
        return find(glob.escape(path), tag)

    with ExitStack() as stack:
        stack.enter_context(
            patched(engine, _get_all_ckpt_names=model_names, _get_all_zero_checkpoint_names=shard_names)
        )
        if epilogue := getattr(engine.optimizer, "checkpoint_event_epilogue", None):
            after_reading = partial(_meet_and_then, catch_up, epilogue)
            stack.enter_context(patched(engine.optimizer, checkpoint_event_epilogue=after_reading))
        if not (engine.load_universal_checkpoint() and os.path.isdir(os.path.join(folder, tag, "zero"))):
            stack.enter_context(patched(engine, checkpoint_engine=_CheckpointEngine(original, load=load)))
            stack.enter_context(_in_own_format(engine))
        stack.enter_context(reading.through_the_engine())
        return engine.load_checkpoint(folder, tag, **options)[0] is not None


def result_of_load(engine: Any, folder: Path, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of this rank's model file and the client state, as `load_checkpoint` gives them for these options."""
    file = Path(model_file(engine, folder))
    if not file.is_file():  # It was saved by fewer ranks, or at another stage.
        file = min(folder.glob("*mp_rank_00_model_states.pt"))
    taken, is_whole = ["module"], not options["load_module_only"]
    if is_whole:
        taken += _COUNTS
    if options["load_lr_scheduler_states"]:
        taken.append("lr_scheduler")
    is_optimizer_returned = is_whole and engine.optimizer is not None and not engine.zero_optimization()
    if options["load_optimizer_states"] and not is_optimizer_returned:
        taken.append("optimizer")
    state = {key: value for key, value in read_state(file).items() if key not in taken}
    return file.name, copy.deepcopy(state)  # The script must not depend on the mapped file.


class _CheckpointEngine:
    """Stands in for an engine's own, with some methods replaced."""

    def __init__(self, original: Any, **methods: Callable[..., Any]) -> None:
        self._original = original
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def create(self, *_: object, **__: object) -> bool:
        """Folders are made as files are written, and the commit is ours."""
        return True

    makedirs = commit = create

    def is_data_parallel_writer(self, dp_rank: int) -> bool:
        return dp_rank == 0

    def is_decoupled(self) -> bool:
        return False

    def preserves_storage_sharing(self) -> bool:
        return True
