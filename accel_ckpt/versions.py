"""Where the supported versions of the libraries under us behave differently."""

import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from accel_ckpt.errors import CheckpointError


def release_numbers(release: str) -> tuple[int, ...]:
    """(2, 6, 0) for "2.6.0+cu124"."""
    return tuple(map(int, re.findall(r"\d+", release)[:3]))


def _converts_weights() -> bool:
    from transformers import modeling_utils

    return hasattr(modeling_utils, "revert_weight_conversion")


def names_on_disk(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 renames, splits and joins weights as it saves; 4 only renames, for some vision models."""
    from transformers import modeling_utils

    if _converts_weights():
        return dict(modeling_utils.revert_weight_conversion(model, state))
    if not any(word in cls.__name__.lower() for cls in type(model).__mro__[:-1] for word in modeling_utils.VLMS):
        return state

    def rename(name: str) -> str:
        for old, new in model._checkpoint_conversion_mapping.items():
            renamed, count = re.subn(new, re.sub(r"\(.*\)", "", old.lstrip("^")), name)
            if count:
                return renamed
        return name

    return {rename(name): tensor for name, tensor in state.items()}


def pretrained_shard_bytes() -> int:
    return 50 * 10**9 if _converts_weights() else 5 * 10**9


def can_place_trainer(trainer: Any) -> bool:
    """Before transformers 5, Trainer finds its epoch and batch in the middle of a method, out of our reach."""
    return hasattr(trainer, "_init_training_state")


def checkpoint_lister(trainer: Any) -> tuple[Any, str]:
    """The owner and the name of the function that lists the folders which Trainer deletes as `train` ends."""
    from transformers import trainer as module

    return (trainer, "_sorted_checkpoints") if hasattr(trainer, "_sorted_checkpoints") else (module, "sort_checkpoints")


def mend_stateful_loader(loader: Any) -> None:
    """Accelerate 1.6 moves a sharded loader's state back by a batch for each other rank, which repeats batches."""
    if type(loader).__name__ == "DataLoaderShard":
        vars(loader)["adjust_state_dict_for_prefetch"] = _leave_as_it_is


def _leave_as_it_is() -> None:
    """Later releases of Accelerate make no adjustment either."""


def knows_shuffle_buffer() -> bool:
    """Whether `datasets` is the tested release. In another, our hooks on its shuffle might change a run's order."""
    return release_numbers(sys.modules["datasets"].__version__)[:2] == (5, 2)


def fsdp2_runs_on_cpu() -> bool:
    """In torch 2.6, FSDP2 records events on streams, and a CPU's streams cannot do that."""
    return hasattr(sys.modules["torch"].cpu.Stream, "record_event")


def require_names(library: str, owner: Any, names: Iterable[str]) -> None:
    """Raises if a module, class or object of the library lacks one of the names that we rely on."""
    if lacking := [name for name in names if not hasattr(owner, name)]:
        label = owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__
        raise CheckpointError(
            f"{library} {sys.modules[library].__version__} lacks {', '.join(f'{label}.{name}' for name in lacking)}, "
            f"which accel_ckpt uses. Upgrade accel_ckpt, or install a version of {library} that its docs list."
        )


def recent_deepspeed_names(optimizer: Any, names: Iterable[str]) -> list[str]:
    """Which of these attributes to rely on. DeepSpeed 0.16 has none, 0.20.3 all, and a release in between any."""
    has_all = release_numbers(sys.modules["deepspeed"].__version__) >= (0, 20, 3)
    return [name for name in names if has_all or hasattr(optimizer, name)]
