"""`inspect`: what a checkpoint is, from its headers alone."""

from collections import Counter
from dataclasses import dataclass, field

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.catalog.listing import read_entry
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.dtypes import name_of
from accel_ckpt.errors import DamageError, Problem, UnsupportedError
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.zero.parallel import signs_in
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.view import LazyTensor, ModelView

_RESUMABLE = {
    "scheduler": ("scheduler",),
    "random state": ("random_states_", "rng_state"),
    "registered objects": ("custom_checkpoint_",),
    "trainer state": (TRAINER_STATE,),
}


@dataclass(frozen=True)
class ModelSummary:
    """One model of a checkpoint. If it cannot be read, only `name` and `format` are filled in.

    Attributes:
        name: What `model=` takes in other calls.
        format: Such as "ZeRO-3", "DCP" or "safetensors"; or "damaged", "unsupported" or "not saved".
        trained: Whether it had an optimizer. None where the files cannot tell.
        ranks: How many ranks wrote it.
        tensors: How many named tensors it has.
        parameters: Their elements. Tied ones count once; buffers are left out where the format marks them.
        frozen_parameters: Those of them that were not trained, where the format tells.
        dtype: The one that most of its parameters trained in.
        optimizer_slots: Its optimizer's state for each element, such as "exp_avg".
        step: The step that its own files record, if any.
        layout: How DeepSpeed had split or offloaded it, such as "tensor-parallel 2". Empty for plain ZeRO.
    """

    name: str
    format: str
    trained: bool | None = None
    ranks: int | None = None
    tensors: int = 0
    parameters: int = 0
    frozen_parameters: int = 0
    dtype: str | None = None
    optimizer_slots: tuple[str, ...] = ()
    step: int | None = None
    layout: str = ""


@dataclass(frozen=True)
class Inspection:
    """What a checkpoint holds.

    Attributes:
        path: The checkpoint that was chosen.
        has_manifest: False for one that was saved without accel_ckpt.
        step: The training step, if anything records it.
        world_size: How many ranks saved it.
        models: A `ModelSummary` for each. Those that save hooks wrote, such as "unet_ema", follow the job's own.
        can_resume: The parts of a training state that it holds, such as "optimizer". Empty if it is damaged.
        metrics: Those that were saved with it, or logged by Trainer at its step, and its scores.
        versions: Of the libraries that saved it.
        problems: The damage that sizes and headers show, and any NaN or Inf that its save found. `verify`
            reads the rest.
        notes: What was chosen, and what could not be read.
    """

    path: str
    has_manifest: bool
    step: int | None
    world_size: int
    models: tuple[ModelSummary, ...]
    can_resume: tuple[str, ...]
    metrics: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()


def inspect(source: Address, *, tag: str | None = None) -> Inspection:
    """Says what a checkpoint holds. It reads headers alone, so it is quick at any size.

    Args:
        source: A checkpoint's folder, a run's folder (its newest checkpoint is taken) or a weights file, as a path
            or a URL.
        tag: The DeepSpeed tag to take, in a folder that has several. By default the newest.

    Returns:
        An `Inspection`. Damage to a model's files is reported in its `problems`, not raised.

    Raises:
        CheckpointError: There is no checkpoint at `source`, or its manifest cannot be read.

    Example:
        >>> found = accel_ckpt.inspect("run")
        >>> found.step, found.models[0].format
        (200, 'ZeRO-3')
    """
    checkpoint = find_checkpoint(source, tag)
    manifest, notes = checkpoint.manifest, list(checkpoint.notes)
    problems = checks.with_way_on(checkpoint, checks.check_quickly(checkpoint))
    notes += checks.changes_in(checkpoint)
    notes += filter(None, [checks.absent_ranks(checkpoint)])
    models = [_summarize(model, problems, notes) for model in checkpoint.all_models.values()]
    if manifest:
        unsaved = [model for model in manifest.models if not model.path and model.name not in checkpoint.by_hooks]
        models += [ModelSummary(model.name, "not saved", model.trained) for model in unsaved]
    entry = read_entry(checkpoint.folder)
    step: int | None
    if manifest:
        step, world_size = manifest.step, manifest.world_size
    else:
        steps = (model.step for model in models if model.trained is not False and model.step is not None)
        step = next(steps, entry.known_step if entry else None)
        recorded = checks.stock_world_size(checkpoint) if checkpoint.is_whole_folder and not problems else 1
        world_size = max([recorded, *(model.ranks or 1 for model in models)])
    return Inspection(
        path=str(checkpoint.path),
        has_manifest=manifest is not None,
        step=step,
        world_size=world_size,
        models=tuple(models),
        can_resume=() if problems else _resumable(checkpoint, models),
        metrics=entry.metrics if entry else {},
        versions=dict(manifest.versions) if manifest else {},
        problems=(*checks.first_for_each_file(problems), *checks.recorded_divergence(checkpoint)),
        notes=tuple(notes),
    )


def _summarize(model: SavedModel, problems: list[Problem], notes: list[str]) -> ModelSummary:
    try:
        view = model.view(with_optimizer=True)
        slots = _slots_of(model, view)
    except UnsupportedError as error:
        notes.append(str(error))
        signs = signs_in(model.location.names())
        return ModelSummary(model.name, f"DeepSpeed {signs[0]}" if signs else "unsupported")
    except DamageError as error:
        problems += error.problems
        return ModelSummary(model.name, "damaged")
    notes += filter(None, [checks.emptied_by_zero3(model.location, view)])
    layout = str(model.zero_shards.layout) if model.zero_shards else ""
    if layout:
        notes.append(f"The layout of '{model.name}' is: {layout}.")
    counted = view.weights.keys() - view.aliases().keys() - view.buffers
    by_dtype: Counter[str] = Counter()
    for name in counted:
        by_dtype[name_of(view.as_trained(name).dtype)] += view.weights[name].numel
    return ModelSummary(
        name=model.name,
        format=view.format,
        trained=view.trained,
        ranks=view.ranks,
        tensors=len(view.weights),
        parameters=by_dtype.total(),
        frozen_parameters=sum(view.weights[name].numel for name in counted & view.frozen),
        dtype=by_dtype.most_common(1)[0][0] if by_dtype else None,
        optimizer_slots=tuple(sorted(map(str, slots))),
        step=view.step,
        layout=layout,
    )


def _slots_of(model: SavedModel, view: ModelView) -> set[str]:
    """An optimizer's own file tells them even where its parameters cannot be matched with the model's names."""
    if view.optimizer and view.optimizer.slots:
        return {slot for named in view.optimizer.slots.values() for slot in named}
    if not (model.optimizer and model.optimizer.is_file()):
        return set()
    states = read_torch_file(model.optimizer).value.get("state", {}).values()
    entries = (entry for state in states if isinstance(state, dict) for entry in state.items())
    return {slot for slot, value in entries if isinstance(value, LazyTensor) and value.numel > 1}


def _resumable(checkpoint: SavedCheckpoint, models: list[ModelSummary]) -> tuple[str, ...]:
    if checkpoint.manifest and checkpoint.manifest.weights_only:
        return ("weights",)
    names = checkpoint.folder.names() if checkpoint.is_whole_folder else []
    optimizer = any(m.optimizer_slots or m.trained for m in models) or any(n.startswith("optimizer") for n in names)
    parts = ["weights"] if models else []
    if optimizer:
        parts.append("optimizer")
    parts += [part for part, prefixes in _RESUMABLE.items() if any(name.startswith(prefixes) for name in names)]
    return tuple(parts)
