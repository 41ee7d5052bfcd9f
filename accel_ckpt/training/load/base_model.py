"""Whether the job has the base model that a checkpoint's adapter was trained on, and what follows if it has not."""

from functools import partial

from accel_ckpt.errors import CheckpointError, first_few
from accel_ckpt.location import LocalPath
from accel_ckpt.store.manifest import ModelRecord
from accel_ckpt.store.model_info import BaseSamples, read_base_samples
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.config import Config
from accel_ckpt.training.load.frozen import differing_from_fingerprint
from accel_ckpt.training.load.plan import LoadPlan
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import samples

_UNUSED = ".original_module."
"""PEFT trains a copy of each of `modules_to_save`. The original may be a new head, which is random at each start."""
_ADVICE = (
    "Nothing was loaded. Start from the same base model, with the same quantization, and with the same seed for "
    "frozen layers that are new. To go on with this one on purpose, pass allow_other_base=True to CheckpointManager "
    "or CheckpointCallback, or --allow-other-base to `accel-ckpt run`."
)


def compare_base(plan: LoadPlan, model: LiveModel, record: ModelRecord, config: Config) -> None:
    """A collective. Raises or warns if the job's frozen weights are not those that the save left out."""
    folder, options, cluster = plan.checkpoint.folder, plan.options, plan.checkpoint.nodes.cluster
    differing = differing_from_fingerprint(folder, record.name, model, cluster) or []
    differing = [name for name in differing if _UNUSED not in name]
    if not differing:
        return
    saved = cluster.on_first("load_state", lambda: read_base_samples(LocalPath(folder), record.name))
    was_skipped_on_request = record.skipped and (config.skips(model) or not options.frozen_is_optional)
    message = f"{folder} was saved without the frozen weights of '{model.name}', and this job has others: "
    unexplained = []
    if saved is not None:
        sample, judge = partial(_sample, model, differing), partial(_unexplained, saved, differing)
        unexplained = cluster.reduce("load_state", sample, samples.merge, judge)
    if saved is None:  # Then nothing tells another base from one that training has changed.
        message += f"{first_few(differing)}."
        is_wrong = was_skipped_on_request
    elif unexplained:
        message += f"{first_few(unexplained)}."
        is_wrong = True
    elif saved.has_changed:
        message += f"{first_few(differing)}. Training had changed them, as merging an adapter does."
        is_wrong = was_skipped_on_request  # That job could have saved them.
    else:
        message += f"{first_few(differing)}. They seem to be the same model in another dtype."
        is_wrong = False
    if is_wrong and model.trained and options.requires_base and options.strict and not config.allow_other_base:
        raise CheckpointError(f"{message} {_ADVICE}")
    if cluster.rank == 0:
        logger.warning(message)


def _sample(model: LiveModel, names: list[str]) -> dict[str, samples.Taken]:
    spans = {model.state_names.get(name, name): weight.span for name, weight in model.backend.weights().items()}
    return {name: samples.take(span) for name in names if (span := spans.get(name))}


def _unexplained(saved: BaseSamples, differing: list[str], taken: dict[str, samples.Taken]) -> list[str]:
    """The differing weights whose difference neither training nor another dtype explains."""
    live = samples.in_order(taken)
    pairs = {name: (saved.values[name], live[name]) for name in differing if name in saved.values and name in live}
    is_rounded = any(samples.precision_of(then) != samples.precision_of(now) for then, now in pairs.values())
    if not (is_rounded or saved.has_changed):
        return differing
    return [name for name in differing if name not in pairs or not samples.are_close(*pairs[name])]
