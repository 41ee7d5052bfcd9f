"""Whether a sound checkpoint is of this job's models, and how each must be loaded. Nothing live changes here."""

from dataclasses import dataclass, replace

from accel_ckpt.checkpoint.saved import Groups, SavedCheckpoint, SavedModel
from accel_ckpt.errors import CheckpointError, DamageError, Problem, UnsupportedError, first_few
from accel_ckpt.export.hf import save_rules
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.training.backends.deepspeed import engines
from accel_ckpt.training.backends.models import LiveModel, is_fsdp1, unwrap
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.config import Options
from accel_ckpt.training.load import reshard
from accel_ckpt.training.load.repair import gather
from accel_ckpt.training.load.verify import VerifiedCheckpoint, differing_from_fingerprint, open_saved
from accel_ckpt.training.log import logger
from accel_ckpt.view import ModelView, clean_names

_SAME_JOB = "Nothing was loaded. Build the models as the job that saved them did."


@dataclass(frozen=True)
class ModelLoadPlan:
    """Where a live model's state lies."""

    name: str
    """The checkpoint's name for it."""
    path: str
    lacks_frozen: bool = False
    change: str | None = None
    """The saved layout, in words, if it is not the live one and the state must be read by name."""
    is_exported: bool = False
    """Whether it has the names of `save_pretrained` where those differ from the model's own."""


@dataclass(frozen=True)
class LoadOptions:
    models: list[LiveModel]
    options: Options
    strict: bool = True
    has_hooks: bool = False
    with_optimizer: bool = True


def match(verified: VerifiedCheckpoint, expected: LoadOptions, ranks: Cluster) -> dict[str, ModelLoadPlan]:
    for model in filter(is_fsdp1, expected.models):
        _ = model.index  # There it takes a collective, which rank 0 could not run alone.
    sources = ranks.on_first("load_state", lambda: _match(verified, expected, ranks.world))
    if any(source.change for source in sources.values()):
        gather(verified.nodes, verified.folder, everything=True)
    skipped = {record.name for record in verified.manifest.models if record.skipped} if verified.manifest else set()
    for model in expected.models:
        if model.name in skipped and (differing := differing_from_fingerprint(verified.folder, model, ranks)):
            message = (
                f"{verified.folder} was saved without the frozen weights of '{model.name}', and this job has others"
            )
            # Trainer leaves a base out unasked, and merging an adapter for generation changes the base's last bits.
            if (
                model.trained
                and expected.strict
                and ("trainer_state.json" not in verified.names or expected.options.skips(model))
            ):
                raise CheckpointError(
                    f"{message}: {first_few(differing)}. Nothing was loaded. Start from the same base model."
                )
            if ranks.rank == 0:
                logger.warning(f"{message}: {first_few(differing)}.")
    return sources


def _match(verified: VerifiedCheckpoint, expected: LoadOptions, world: int) -> dict[str, ModelLoadPlan]:
    checkpoint = open_saved(verified.folder)
    manifest = checkpoint.manifest
    saved = _by_name(checkpoint, manifest, expected) if manifest else _by_position(checkpoint, expected)
    skipped = {record.name for record in manifest.models if record.skipped} if manifest else set()
    sources = {}
    for model in expected.models:
        if (found := saved.get(model.name)) and model.name not in verified.bad_frozen:
            # A plain Trainer leaves an adapter's base out too, and does not say so.
            lacks_frozen = model.name in skipped or (not manifest and "trainer_state.json" in verified.names)
            source = ModelLoadPlan(found.name, found.location.name, lacks_frozen)
            sources[model.name] = _compare(model, found, source, verified, expected, world)
    return sources


def _by_name(checkpoint: SavedCheckpoint, manifest: Manifest, expected: LoadOptions) -> dict[str, SavedModel]:
    records, live = {m.name: m for m in manifest.models}, {m.name: m for m in expected.models}
    unclaimed = [name for name, record in records.items() if name not in live and record.path]
    unsaved = [n for n, m in live.items() if n not in records and (m.trained or not expected.options.skips(m))]
    if unclaimed or unsaved:
        raise CheckpointError(
            f"{checkpoint.folder} holds the models {first_few(records, 20)}, but this job has {first_few(live, 20)}. "
            'Nothing was loaded. Give the same names in `models=`, or frozen="skip" for a frozen model that is new.'
        )
    for name in (name for name in live if name in records):
        # An evaluation job prepares no optimizer and may switch gradients off; only engines cannot load that way.
        if records[name].trained != live[name].trained and any(m.engine or m.optimizer for m in expected.models):
            raise _role_mismatch(checkpoint.folder, name, records[name].trained)
        if not (records[name].path or records[name].skipped or expected.has_hooks):
            raise CheckpointError(
                f"{checkpoint.folder} has no weights for '{name}': a save hook took them. "
                "Register the load hook that goes with it."
            )
    return {name: model for name, model in checkpoint.models.items() if name in live}


def _by_position(checkpoint: SavedCheckpoint, expected: LoadOptions) -> dict[str, SavedModel]:
    saved = list(checkpoint.models.values())
    live = [model for model in expected.models if model.is_prepared]
    if len(saved) < len(live):  # People hide their frozen engines from stock save_state, which renumbers the rest.
        live = [model for model in live if model.trained]
    if len(saved) < len(live) and expected.has_hooks and not any(model.engine for model in live):
        return {}
    if len(saved) < len(live):
        file = checkpoint.folder / (live[-1].tag if live[-1].engine else "model.safetensors")
        cause = f"is missing: the folder holds {len(saved)} models of this job's {len(live)}"
        raise DamageError(Problem(str(file), cause, "The save did not finish. Use another checkpoint."))
    if len(saved) > len(live):
        raise CheckpointError(
            f"{checkpoint.folder} holds {len(saved)} models, but this job has {len(live)}. {_SAME_JOB}"
        )
    matched = {model.name: found for model, found in zip(live, saved, strict=True)}
    if unsaved := [m.name for m in expected.models if m.name not in matched and not expected.options.skips(m)]:
        message = f"{checkpoint.folder} was written by stock tools and has no weights for {first_few(unsaved)}."
        if "trainer_state.json" not in checkpoint.folder.names():
            raise CheckpointError(f'{message} Nothing was loaded. Pass frozen="skip" to keep this job\'s own.')
        logger.warning(f"{message} They keep the ones that this job gave them.")
    return matched


def view_for(model: LiveModel, saved: SavedModel, with_optimizer: bool = True) -> ModelView:
    return saved.view(with_optimizer, groups=model.group_names())


def _compare(
    model: LiveModel,
    saved: SavedModel,
    source: ModelLoadPlan,
    verified: VerifiedCheckpoint,
    expected: LoadOptions,
    world: int,
) -> ModelLoadPlan:
    try:
        view = None if engines.is_rank_specific(model) else view_for(model, saved, with_optimizer=False)
    except UnsupportedError:  # DeepSpeed can load layouts that we cannot read, given the same job.
        view = None
    if view is None:
        if verified.world != world:
            raise CheckpointError(f"{saved.location} has a layout that loads only on its own {verified.world} ranks.")
        return source
    if model.engine and view.trained not in (None, model.trained):
        raise _role_mismatch(verified.folder, model.name, not model.trained)
    absent = set(view.missing) | (model.frozen_names() if source.lacks_frozen else set())
    ignore = frozenset(absent if expected.strict else model.index.shapes)
    if differences := model.index.differences(view, ignore, allow_extra=not expected.strict):
        if "trainer_state.json" not in verified.names or saved.zero or model.engine or not _is_exported(model, view):
            raise CheckpointError(
                f"{saved.location} is not of this job's '{model.name}': {'; '.join(differences)}. {_SAME_JOB}"
            )
        source = replace(source, is_exported=True)
    if (saved.dcp is not None or "fsdp" in source.path) != model.is_fsdp:
        raise CheckpointError(
            f"{saved.location} is {view.format}, and only a job {'without' if model.is_fsdp else 'with'} FSDP can "
            "resume from it. `accel-ckpt convert` gives its weights."
        )
    if model.is_fsdp:
        return source
    if engines.has_layout_of(model, saved, world):
        reason = expected.with_optimizer and _other_optimizer(model, saved, view, expected)
    else:
        reason = expected.with_optimizer and reshard.obstacle(model, view_for(model, saved))
        source = replace(source, change=view.format if saved.zero else "a plain model")
    if reason:
        raise CheckpointError(
            f"{saved.location} cannot be loaded into this job's '{model.name}': {reason}. {_SAME_JOB}"
        )
    return source


def _other_optimizer(model: LiveModel, saved: SavedModel, view: ModelView, expected: LoadOptions) -> str | None:
    """With the layout unchanged, state is loaded by position, and would go to other parameters unnoticed."""
    live, listed = model.group_names(), saved.listed[1]
    if not live:
        return None
    if listed and expected.strict and _cleaned(listed) != _cleaned(live):
        return "its optimizer has other parameter groups, or lists their parameters in another order"
    if saved.optimizer and (listed or len(expected.models) == 1):  # Stock does not say whose an optimizer is.
        try:
            view = view_for(model, saved)
        except UnsupportedError:  # State that only its own optimizer can read.
            return None
        if view.optimizer is None and not listed:
            return "its optimizer has other parameter groups"
    return reshard.other_kind(model, view.optimizer) if view.optimizer else None


def _cleaned(groups: Groups) -> list[list[str]]:
    clean = clean_names(name for group in groups for name in group if name)
    return [[clean.get(name, "") for name in group] for group in groups]


def _is_exported(model: LiveModel, view: ModelView) -> bool:
    try:
        return save_rules.blueprint_of(unwrap(model.held), model.index).has_been_applied_to(view)
    except UnsupportedError:  # A quantized model, whose own loader must judge.
        return True


def _role_mismatch(folder: object, name: str, was_trained: bool) -> CheckpointError:
    was, now = ("trained", "frozen") if was_trained else ("frozen", "trained")
    return CheckpointError(
        f"'{name}' is {was} in {folder}, but {now} in this job. Nothing was loaded. "
        "Prepare the models in the same order as the job that saved them, or name them with `models=`."
    )
