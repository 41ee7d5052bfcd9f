"""Whether a verified checkpoint is of this job's models, and how each must be loaded. Nothing live changes here."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel, read_optimizer
from accel_ckpt.errors import CheckpointError, DamageError, Problem, UnsupportedError, first_few
from accel_ckpt.export.hf import save_rules
from accel_ckpt.export.plan import ParameterIndex
from accel_ckpt.location import LocalPath
from accel_ckpt.store.manifest import Manifest
from accel_ckpt.store.model_info import DIGESTS, REST
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.deepspeed.expert_groups import regrouped
from accel_ckpt.training.backends.inventory import UNSAVED_SLOTS, Key
from accel_ckpt.training.backends.live_model import LiveModel, index_on_all_ranks
from accel_ckpt.training.config import Config
from accel_ckpt.training.load import reshard
from accel_ckpt.training.load.frozen import other_base, saved_without_frozen
from accel_ckpt.training.load.live_names import under_live_names
from accel_ckpt.training.load.own_logic import may_adapt
from accel_ckpt.training.load.repair import gather
from accel_ckpt.training.load.verify import VerifiedCheckpoint, open_saved
from accel_ckpt.training.log import logger
from accel_ckpt.view import Groups, ModelView, clean_names

_SAME_JOB = "Nothing was loaded. Build the models as the job that saved them did."


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    has_hooks: bool = False
    """Whether the user's own code takes part in loading the models."""
    has_optimizer_hooks: bool = False
    has_schedulers: bool = False
    """Whether the job has schedulers outside its engines."""
    with_optimizer: bool = True
    with_schedule: bool = True
    frozen_is_optional: bool = False
    """Whether the library that saved it leaves frozen weights and frozen models out unasked, as Trainer does."""
    compares_base: bool = True
    """False if the user's own loader has run since the frozen weights were compared with their fingerprint."""
    accepts_exported: bool = False
    """Whether the frontend can load weights that have the names of `save_pretrained`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The user's, for the frontend's `read`."""


@dataclass(frozen=True)
class ModelLoadPlan:
    name: str
    """The checkpoint's name for the model."""
    path: str
    lacks_frozen: bool = False
    kept: frozenset[str] = frozenset()
    """The frozen weights that it has all the same."""
    change: str | None = None
    """The saved layout, in words, if it is not the live one and the state must be read by name."""
    has_schedule: bool = False
    """Whether a learning-rate schedule lies in its DeepSpeed files."""
    is_exported: bool = False
    """Whether it has the names of `save_pretrained` where those differ from the model's own."""
    copy: str | None = None
    """The weights file to read by name, where the user has saved the model's own again."""


@dataclass(frozen=True)
class LoadPlan:
    checkpoint: VerifiedCheckpoint
    models: list[LiveModel]
    options: LoadOptions
    sources: dict[str, ModelLoadPlan] = field(default_factory=dict)
    """By the live model's name, for those whose state the library's files have."""
    skip_steps: int = 0
    """The optimizer steps whose data is passed over after the load."""

    @property
    def world(self) -> int:
        return self.checkpoint.nodes.cluster.world

    @cached_property
    def digests(self) -> proof.Digests | None:
        """Stock tools and the first release record none."""
        is_recorded = self.checkpoint.has(DIGESTS)
        return proof.Digests.read(LocalPath(self.checkpoint.folder / DIGESTS)) if is_recorded else None

    @cached_property
    def rest(self) -> dict[Key, Any]:
        """What the library's files leave out, as this rank had it."""
        names = [
            REST,
            *[proof.own_rest(self.checkpoint.nodes.cluster.rank)] * (self.checkpoint.world == self.world),
        ]
        files = [self.checkpoint.folder / name for name in names if self.checkpoint.has(name)]
        return {key: value for file in files for key, value in proof.read_rest(file).items()}

    def with_models_afresh(self) -> "LoadPlan":
        """Without what was noted about the models' tensors, which a load may replace."""
        return replace(self, models=[replace(model) for model in self.models])

    def names_in_rest(self, model: str) -> set[str]:
        return (
            {key.name for key in self.digests.in_rest if key.model == model and key.role != UNSAVED_SLOTS}
            if self.digests
            else set()
        )

    def model(self, name: str) -> LiveModel | None:
        return next((model for model in self.models if model.name == name), None)

    def loads(self, name: str) -> bool:
        """Whether the model gets any state from this load. What belongs to no model does."""
        return not name or (self.model(name) is not None and name not in self.checkpoint.bad_frozen)

    def is_resharded(self, name: str) -> bool:
        return name in self.sources and bool(self.sources[name].change)


def plan_load(
    checkpoint: VerifiedCheckpoint, models: list[LiveModel], options: LoadOptions, config: Config
) -> LoadPlan:
    """A collective."""
    cluster, plan = checkpoint.nodes.cluster, LoadPlan(checkpoint, models, options)
    index_on_all_ranks(*models)
    sources = cluster.on_first("load_state", lambda: _match(plan, config))
    for model in (model for model in models if model.name in sources):
        model.kept.update(sources[model.name].kept)
    if any(source.change for source in sources.values()):
        gather(checkpoint.nodes, checkpoint.folder, everything=True)
    skipped = saved_without_frozen(checkpoint.manifest)
    # A trained model's own save code may have left frozen weights out too.
    trained = {record.name for record in checkpoint.manifest.models if record.trained} if checkpoint.manifest else set()
    for model in (model for model in models if model.name in skipped | trained and options.compares_base):
        if message := other_base(checkpoint.folder, model, cluster):
            # Merging an adapter for generation changes the base's last bits, so only those who asked are refused.
            is_asked = model.name in skipped and (config.skips(model) or not options.frozen_is_optional)
            if model.trained and options.strict and is_asked:
                raise CheckpointError(f"{message} Nothing was loaded. Start from the same base model.")
            if cluster.rank == 0:
                logger.warning(message)
    return replace(plan, sources=sources)


def _match(plan: LoadPlan, config: Config) -> dict[str, ModelLoadPlan]:
    checkpoint = open_saved(plan.checkpoint.folder)
    manifest = checkpoint.manifest
    saved = _by_name(checkpoint, manifest, plan, config) if manifest else _by_position(checkpoint, plan, config)
    sources = {}
    for model in plan.models:
        if (found := saved.get(model.name)) and model.name not in plan.checkpoint.bad_frozen:
            lacks_frozen = model.name in saved_without_frozen(manifest) or (
                not manifest and plan.options.frozen_is_optional
            )
            source = ModelLoadPlan(found.name, found.location.name, lacks_frozen)
            if (replaced := plan.checkpoint.replaced.get(found.name)) and model.backend.is_replicated:
                source = replace(source, copy=replaced.copy or replaced.file)
            sources[model.name] = _compare(model, found, source, plan)
    return sources


def _by_name(checkpoint: SavedCheckpoint, manifest: Manifest, plan: LoadPlan, config: Config) -> dict[str, SavedModel]:
    records, live = {m.name: m for m in manifest.models}, {m.name: m for m in plan.models}
    unclaimed = [name for name, record in records.items() if name not in live and record.path]
    unsaved = [n for n, m in live.items() if n not in records and (m.trained or not config.skips(m))]
    if unclaimed or unsaved:
        raise CheckpointError(
            f"{checkpoint.folder} holds the models {first_few(records, 20)}, but this job has {first_few(live, 20)}. "
            'Nothing was loaded. Give the same names in `models=`, or frozen="skip" for a frozen model that is new.'
        )
    for name in (name for name in live if name in records):
        # An evaluation job prepares no optimizer, and may switch gradients off.
        if records[name].trained != live[name].trained and any(model.has_optimizer for model in plan.models):
            raise _role_mismatch(checkpoint.folder, name, records[name].trained)
        if not (records[name].path or records[name].skipped or plan.options.has_hooks or plan.names_in_rest(name)):
            raise CheckpointError(
                f"{checkpoint.folder} has no weights for '{name}': a save hook removed that model from `weights`. "
                "Register the load hook that goes with it."
            )
    return {name: model for name, model in checkpoint.models.items() if name in live}


def _by_position(checkpoint: SavedCheckpoint, plan: LoadPlan, config: Config) -> dict[str, SavedModel]:
    saved, live = list(checkpoint.models.values()), [model for model in plan.models if model.is_prepared]
    if len(saved) < len(live):  # People hide their frozen engines from stock save_state, which renumbers the rest.
        live = [model for model in live if model.trained]
    if len(saved) < len(live):
        if plan.options.has_hooks and not any(model.backend.holds_optimizer for model in live):
            return {}
        file = checkpoint.folder / (live[-1].tag if live[-1].backend.holds_optimizer else "model.safetensors")
        cause = f"is missing: the folder holds {len(saved)} models of this job's {len(live)}"
        raise DamageError(Problem(str(file), cause, "The save did not finish. Use another checkpoint."))
    if len(saved) > len(live):
        raise CheckpointError(
            f"{checkpoint.folder} holds {len(saved)} models, but this job has {len(live)}. {_SAME_JOB}"
        )
    matched = {model.name: found for model, found in zip(live, saved, strict=True)}
    if unsaved := [m.name for m in plan.models if m.name not in matched and not config.skips(m)]:
        message = f"{checkpoint.folder} was written by stock tools and has no weights for {first_few(unsaved)}."
        if not plan.options.frozen_is_optional:
            raise CheckpointError(f'{message} Nothing was loaded. Pass frozen="skip" to keep this job\'s own.')
        logger.warning(f"{message} They keep the ones that this job gave them.")
    return matched


def view_by_name(model: LiveModel, saved: SavedModel) -> ModelView:
    """For resharding. Trainer files the weights under their library's names, and the optimizer under the model's."""
    view = model.backend.view(saved, with_optimizer=True)
    if not saved.zero_shards and (renamed := under_live_names(model, view)) is not view:
        if saved.optimizer and renamed.weights.keys() - view.weights.keys():
            optimizer = read_optimizer(saved.optimizer, renamed, saved.listed[1] or model.group_names())
            view = replace(renamed, optimizer=optimizer).with_clean_names()
        else:
            view = replace(renamed, optimizer=view.optimizer)
    if view.optimizer and model.has_optimizer:
        backend = model.backend
        view.optimizer = regrouped(view.optimizer, backend.trained_names(), backend.torch_optimizer.param_groups)
    return view


def _compare(model: LiveModel, saved: SavedModel, source: ModelLoadPlan, plan: LoadPlan) -> ModelLoadPlan:
    backend, checkpoint, options = model.backend, plan.checkpoint, plan.options
    world = plan.world
    try:
        view = None if backend.is_rank_specific else backend.view(saved, with_optimizer=False)
    except (UnsupportedError, DamageError):  # Its checksums hold, so its own library may read it, given the same job.
        view = None
    if obstacle := backend.layout_obstacle(saved, is_readable=view is not None):
        raise _cannot_move(model, saved, obstacle)
    if view is None:
        if checkpoint.world != world:
            raise _cannot_move(model, saved, f"its layout loads only on its own {checkpoint.world} ranks")
        return source
    is_of_fsdp = view.format == "DCP" or "fsdp" in source.path
    is_native = is_of_fsdp == backend.has_fsdp_files and backend.can_load_native(saved, world)
    had_schedule = bool(saved.zero_shards and saved.zero_shards.model_state.get("lr_scheduler"))
    if options.with_schedule and had_schedule != backend.has_schedule and (options.has_schedulers or not had_schedule):
        is_native = False  # DeepSpeed cannot load a schedule that has moved into its engine or out of it.
    if not is_native:
        view = view_by_name(model, saved)
    if backend.needs_all_ranks and view.trained not in (None, model.trained):
        raise _role_mismatch(checkpoint.folder, model.name, not model.trained)
    if source.lacks_frozen:  # Stock does not even say whether it has left any out.
        frozen = model.frozen_names()
        kept = frozenset(
            name for name in frozen if model.find(view, name) or model.names_of(name) & plan.names_in_rest(model.name)
        )
        source = replace(source, lacks_frozen=bool(checkpoint.manifest) or kept != frozen, kept=kept)
    if differences := _differences(model, view, source, plan):
        is_sharded = saved.zero_shards or backend.holds_optimizer or not is_native
        accepts_exported = options.accepts_exported or source.copy
        if accepts_exported and not is_sharded and _is_exported(model, view):
            source = replace(source, is_exported=True)
        elif is_sharded or not options.has_hooks:
            raise CheckpointError(
                f"{saved.location} is not of this job's '{model.name}': {'; '.join(differences)}. {_SAME_JOB}"
            )
    if is_native:
        reason = options.with_optimizer and not backend.has_fsdp_files and _other_optimizer(model, saved, view, plan)
    else:
        reason = options.with_optimizer and reshard.obstacle(model, view)
        was = view.format if saved.zero_shards else "FSDP" if is_of_fsdp else "a plain model"
        files = saved.zero_shards
        source = replace(source, change=f"{was} ({files.layout})" if files and files.layout.is_split else was)
        source = replace(source, has_schedule=had_schedule)
    if reason:
        raise _cannot_move(model, saved, reason)
    return source


def _cannot_move(model: LiveModel, saved: SavedModel, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{saved.location} cannot be loaded into this job's '{model.name}': {reason}. Nothing was loaded. Build the "
        'job as the one that saved it, or take the weights alone with load_state(..., only="weights").'
    )


def _differences(model: LiveModel, view: ModelView, source: ModelLoadPlan, plan: LoadPlan) -> list[str]:
    """Only what certainly cannot load: a module with load code of its own may rename or resize what it is given."""
    index, in_rest, is_strict = model.index, plan.names_in_rest(model.name), plan.options.strict
    elsewhere = {*view.missing, *in_rest, *(model.frozen_names() if source.lacks_frozen else ())}
    elsewhere |= {name for name, saved in model.state_names.items() if name != saved and name in view.weights}
    ignored = {alias for name in elsewhere for alias in model.names_of(name)} | model.backend.overlapping_names()
    suspects = {name for name in index.shapes.keys() ^ view.weights.keys() if name not in ignored}
    suspects |= {name for name, tensor in view.weights.items() if index.shapes.get(name, tensor.shape) != tensor.shape}
    flexible = {name for name in suspects if may_adapt(model, name)} | (model.tensors.keys() - index.shapes.keys())
    flexible |= {n for n, t in view.weights.items() if (t.shape, index.shapes.get(n)) == ((1,), ())}  # As torch allows.
    if plan.options.accepts_exported and model.backend.is_replicated:  # Trainer leaves a new buffer as it is.
        ignored |= {name for name, tensor in model.tensors.items() if not isinstance(tensor, torch.nn.Parameter)}
    firm = ParameterIndex({name: shape for name, shape in index.shapes.items() if name not in flexible}, index.ties)
    held = replace(view, weights={name: tensor for name, tensor in view.weights.items() if name not in flexible})
    allow_extra = not is_strict or (bool(in_rest) and plan.options.accepts_exported)
    return firm.differences(held, frozenset(ignored if is_strict else index.shapes), allow_extra)


def _other_optimizer(model: LiveModel, saved: SavedModel, view: ModelView, plan: LoadPlan) -> str | None:
    """With the layout unchanged, state is loaded by position, and would go to other parameters unnoticed."""
    live, listed = model.group_names(), saved.listed[1]
    if not live:
        return None
    if listed and plan.options.strict and _cleaned(listed) != _cleaned(live):
        return "its optimizer has other parameter groups, or lists their parameters in another order"
    if saved.optimizer and (listed or len(plan.models) == 1):  # Stock does not say whose an optimizer is.
        try:
            view = model.backend.view(saved, with_optimizer=True)
        except (UnsupportedError, DamageError):  # State that only its own optimizer can read.
            return None
        if view.optimizer is None and not listed:
            return "its optimizer has other parameter groups"
    return reshard.other_kind(model, view.optimizer) if view.optimizer else None


def _cleaned(groups: Groups) -> list[list[str]]:
    clean = clean_names(name for group in groups for name in group if name)
    return [[clean.get(name, "") for name in group] for group in groups]


def _is_exported(model: LiveModel, view: ModelView) -> bool:
    try:
        return save_rules.plan_of(model.bare, model.index).has_been_applied_to(view)
    except UnsupportedError:  # A quantized model, whose own loader must judge.
        return True


def _role_mismatch(folder: object, name: str, was_trained: bool) -> CheckpointError:
    was, now = ("trained", "frozen") if was_trained else ("frozen", "trained")
    return CheckpointError(
        f"'{name}' is {was} in {folder}, but {now} in this job. Nothing was loaded. "
        "Prepare the models in the same order as the job that saved them, or name them with `models=`."
    )
