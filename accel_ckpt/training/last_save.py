"""A save after an exception, where the state is still that of a finished step and all ranks have come."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist

from accel_ckpt.errors import CheckpointError
from accel_ckpt.training.backends.base import Backend
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import Cluster, world_size
from accel_ckpt.training.cluster.roll_call import Call, roll_call_of_job
from accel_ckpt.training.log import logger
from accel_ckpt.training.state.digests import is_plain

_MOST_TENSORS, _ELEMENTS = 32, 16
_SAMPLED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_Weight = tuple[Backend, torch.Tensor]


class LastSave:
    """The frontend says when a step has finished. After an exception, samples tell if the weights have changed.

    An evaluation that fails does not swap an average of the weights out again, or unmerge an adapter.
    """

    def __init__(self, cluster: Cluster, models: Callable[[], list[LiveModel]]) -> None:
        self._cluster, self._models = cluster, models
        self._roll_call = roll_call_of_job(cluster.rank) if cluster.world > 1 else None
        self._weights: list[_Weight] | None = None
        self.step: int | None = None
        """The finished step whose state has not been saved, if training has not gone on."""
        self._samples: list[torch.Tensor] = []
        self.is_under_way = False

    def note_finished(self, step: int) -> None:
        """It does not wait for a device."""
        if self._weights is None:
            self._weights = _choose_weights(self._models())
        self.step, self._samples = step, _samples_of(self._weights)

    def release_models(self) -> None:
        """Until the next step. The script must be able to free them."""
        self._weights = None

    def forget(self) -> None:
        self.step, self._samples = None, []

    def after(self, error: BaseException, save: Callable[[], object]) -> None:
        """Calls `save` on all ranks or on none. What goes wrong is logged, since the script's exception must stay."""
        step, self.step = self.step, None
        is_the_scripts = isinstance(error, Exception) and not isinstance(error, CheckpointError)
        if not (step and is_the_scripts and world_size() == self._cluster.world):
            return
        self.is_under_way = True
        try:
            if doubt := self._doubt(step):
                logger.warning(f"Step {step} is not saved after the {type(error).__name__}: {doubt}.")
                return
            if self._cluster.rank == 0:
                logger.warning(f"Saving step {step}, which had finished before the {type(error).__name__}.")
            save()
        except Exception as failure:
            logger.error(f"The save after the {type(error).__name__} failed. {type(failure).__name__}: {failure}")
        finally:
            self.is_under_way = False

    def _doubt(self, step: int) -> str | None:
        cluster, action = self._cluster, f"the last save, of step {step}"
        if self._roll_call:
            with self._roll_call.taken(cluster, Call(action, "", step)) as call:
                if call.state != "together":
                    return "not all ranks have raised there"
            # Before anything waits for a device, on which a collective may be waiting for a rank.
            if not cluster.agree(action, _collectives_begun, _are_alike):
                return "the ranks have stopped in different places"
        return cluster.agree(action, self._own_doubt, lambda found: next(filter(None, found), None))

    def _own_doubt(self) -> str | None:
        before, now = self._samples, _samples_of(_choose_weights(self._models()))
        if not (now and len(now) == len(before) and all(map(torch.equal, now, before))):
            return "the weights are no longer that step's"
        return None


def _choose_weights(models: list[LiveModel]) -> list[_Weight]:
    """One of each kind, such as the last layer's `q_proj`."""
    kinds: dict[tuple[str, str], _Weight] = {}
    for model in models:
        if not model.trained:
            continue
        for name, (span, is_buffer, _) in model.backend.weights().items():
            if span and span.count and not is_buffer and span.holder.dtype in _SAMPLED:
                kinds[model.name, re.sub(r"\d+", "", name)] = model.backend, model.tensors[name]
    return list(kinds.values())[:: len(kinds) // _MOST_TENSORS + 1]


@torch.no_grad()
def _samples_of(weights: list[_Weight]) -> list[torch.Tensor]:
    """A copy on each device."""
    views = defaultdict(list)
    for backend, weight in weights:
        span = backend.span_of(weight)
        if not (span and span.count and is_plain(holder := span.holder)):
            continue
        first, taken = int(holder.storage_offset()) + span.offset, min(span.count, _ELEMENTS)
        if (first + span.count) * holder.element_size() <= holder.untyped_storage().nbytes():  # Else it is offloaded.
            stride = (span.count // taken - 1) | 1  # An odd one does not keep to one column.
            views[holder.device].append(holder.as_strided((taken,), (stride,), first))
    with torch._C._DisableAutocast():  # Under it, `cat` refuses the other 16-bit type.
        return [torch.cat(each) for each in views.values()]


def _collectives_begun() -> dict[str, int]:
    groups = dist.distributed_c10d._world.pg_map
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}  # type: ignore[attr-defined]


def _are_alike(counts: list[dict[str, int]]) -> bool:
    first: dict[str, int] = {}
    return all(first.setdefault(group, count) == count for own in counts for group, count in own.items())
