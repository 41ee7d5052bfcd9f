"""Loads weights alone, by name, from anything that our readers open. Each rank reads only what it holds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.catalog.find import find_checkpoint
from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import CheckpointError, DamageError, UnsupportedError, first_few
from accel_ckpt.export.hf.torch_tensors import LiveTensor, to_torch
from accel_ckpt.export.plan import ADAPTER_STEM, OUTSIDE_ADAPTER, ParameterIndex
from accel_ckpt.store.folder import MODEL_INFO
from accel_ckpt.store.model_info import REST, read_fingerprint
from accel_ckpt.store.remote.addresses import Address, is_url
from accel_ckpt.store.remote.transfer import folder_for
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.inventory import BUFFER, EXTRA_STATE, WEIGHT, Key, restore_lone_parameters
from accel_ckpt.training.backends.live_model import LiveModel, index_on_all_ranks
from accel_ckpt.training.cluster.nodes import find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.load import reshard
from accel_ckpt.training.load.frozen import other_base, saved_without_frozen
from accel_ckpt.training.load.live_names import under_live_names
from accel_ckpt.training.load.repair import gather
from accel_ckpt.training.load.stock_digests import measure_stored
from accel_ckpt.training.log import logger
from accel_ckpt.training.state import digests
from accel_ckpt.view import ModelView

RunHooks = Callable[[list[LiveModel], Path], list[LiveModel]]
"""Offers models to the user's load hooks, and returns those that none has taken."""
_ACTION = "load_state"


def load_weights(
    source: Address,
    models: list[LiveModel],
    cluster: Cluster,
    strict: bool = True,
    run_hooks: RunHooks | None = None,
    lone_parameters: dict[str, torch.Tensor] | None = None,
) -> None:
    """A collective. Nothing changes until the files, the names and the shapes are found good on every rank."""
    index_on_all_ranks(*models)
    _gather_from_nodes(source, cluster)
    load = _WeightsLoad(source, models, cluster, strict, run_hooks)
    cluster.agree(_ACTION, load.open, _require_one_save)
    cluster.agree(_ACTION, load.compare)
    load.warn_of_other_base()
    cluster.agree(_ACTION, lambda: load.read(lone_parameters or {}))
    cluster.agree(_ACTION, load.prove)


def _gather_from_nodes(source: Address, cluster: Cluster) -> None:
    def split_folder() -> Path | None:
        found = None if is_url(source) else find_checkpoint(source)
        return Path(str(found.folder)) if found and found.manifest and found.manifest.nodes else None

    if folder := cluster.on_first(_ACTION, split_folder):
        gather(find_nodes(_ACTION, folder, cluster), folder, everything=True)


def _require_one_save(found: list[tuple[str, object]]) -> None:
    if len({save for _, save in found}) > 1:
        raise CheckpointError(f"The ranks found different saves at {found[0][0]}. Name one checkpoint's folder.")


@dataclass
class _WeightsLoad:
    source: Address
    models: list[LiveModel]
    cluster: Cluster
    strict: bool
    run_hooks: RunHooks | None

    def open(self) -> tuple[str, object]:
        """Checks this rank's share of the files. An optimizer's own are not needed, and may be damaged."""
        self._saved = saved = find_checkpoint(self.source)
        unneeded = {part.path for part in saved.manifest.optimizers} if saved.manifest else set()
        needed = replace(saved, is_whole_folder=not saved.models)
        names = sorted(name for name in checks.files_to_check(needed) if name.partition("/")[0] not in unneeded)
        problems = checks.check_files(saved, names[self.cluster.rank :: self.cluster.world]).problems
        if problems := problems or [problem for model in saved.models.values() for problem in model.problems()]:
            raise DamageError(*checks.first_for_each_file(problems))
        for note in saved.notes if self.cluster.rank == 0 else ():
            logger.info(note)
        return str(saved.path), saved.manifest.id if saved.manifest else saved.folder.name

    def compare(self) -> None:
        saved = self._saved
        is_local = saved.manifest and not is_url(self.source)  # It is a pickle, which no URL is trusted with.
        self._rest = proof.read_rest(Path(str(saved.folder / REST))) if is_local else {}
        self._names = _match(saved, self.models, has_hooks=bool(self.run_hooks))
        self._views: dict[str, ModelView] = {}
        self._for_hooks: list[LiveModel] = []
        skipped = saved_without_frozen(saved.manifest)
        for model in self.models:
            if (name := self._names.get(model.name)) is None:
                self._warn(f"{saved.path} has no weights for '{model.name}', which keeps its own.")
            elif name in saved.models or self._in_rest(name):
                self._views[model.name] = self._view(model, name)
            elif self.run_hooks and name not in skipped:
                self._for_hooks.append(model)
            elif name not in skipped:
                raise CheckpointError(
                    f"{saved.path} has no weights for '{model.name}': a save hook removed that model from `weights`. "
                    "Register the load hook that goes with it, or name the folder that the hook wrote."
                )

    def _in_rest(self, name: str) -> dict[str, Any]:
        return {k.name: value for k, value in self._rest.items() if k.model == name and k.role in (WEIGHT, BUFFER)}

    def _view(self, model: LiveModel, name: str) -> ModelView:
        saved, path = self._saved.models.get(name), self._saved.path
        view = under_live_names(model, _with_adapters_files(saved)) if saved else ModelView("rest", {})
        if fault := checks.emptied_by_zero3(path, view):
            raise UnsupportedError(f"{fault} Use the checkpoint's shards, which hold the weights.")
        view.weights |= {n: LiveTensor(value) for n, value in self._in_rest(name).items() if n in model.tensors}
        left_out = {*view.missing, *read_fingerprint(self._saved.folder / MODEL_INFO / name)}
        left_out |= model.backend.overlapping_names()
        absent = [n for n in model.tensors if not model.find(view, n) and left_out.isdisjoint(model.names_of(n))]
        excused = model.frozen_names() | (model.tensors.keys() - model.state_names.keys())
        lacking = [n for n in absent if self.strict and n not in excused]
        index = model.index
        held = replace(view, weights={n: t for n, t in view.weights.items() if not n.endswith("_extra_state")})
        shapes = {n: tuple(t.shape) for n, t in model.tensors.items() if n not in model.state_names} | index.shapes
        shapes |= {n: index.shapes[there] for n, there in model.state_names.items() if there in index.shapes}
        differences = ParameterIndex(shapes, index.ties).differences(held, shapes, allow_extra=not self.strict)
        if differences := [f"it lacks {first_few(lacking)}"] * bool(lacking) + differences:
            raise CheckpointError(
                f"{path} is not of this job's '{model.name}': {'; '.join(differences)}. Nothing was loaded. "
                "Build the same model, or pass strict=False to load only the names that both have."
            )
        spans = {n: span for n, span in reshard.spans_to_fill(model).items() if model.find(view, n)}
        if any(s is None or s.sharing is digests.Sharing.OWN for s in spans.values()):
            raise UnsupportedError(
                f"'{model.name}' is quantized or is split in an unknown way, "
                f"so its weights cannot be loaded one by one. Nothing was loaded. "
                f"Build it from {path} with from_pretrained."
            )
        if absent:
            self._warn(f"{path} does not hold {first_few(absent)}. They keep the values that this job gave them.")
        return view

    def warn_of_other_base(self) -> None:
        """A collective."""
        skipped = saved_without_frozen(None if is_url(self.source) else self._saved.manifest)
        for model in (model for model in self.models if model.name in skipped):
            if message := other_base(Path(str(self._saved.folder)), model, self.cluster):
                self._warn(message)

    def read(self, lone_parameters: dict[str, torch.Tensor]) -> None:
        for model in (model for model in self.models if model.name in self._views):
            reshard.restore(model, view := self._views[model.name], with_optimizer=False)
            for name, module in model.modules_with_extra_state().items():
                if (key := Key(self._names[model.name], EXTRA_STATE, name)) in self._rest:
                    module.set_extra_state(self._rest[key])
                elif name in view.weights:
                    module.set_extra_state(to_torch(view.weights[name].numpy()))
                else:
                    self._warn(
                        f"{name} of '{model.name}' is a module's extra state, not a weight, "
                        "and keeps the value that this job gave it."
                    )
        restore_lone_parameters(lone_parameters, self._rest)
        if self._for_hooks and self.run_hooks:
            folder = folder_for(self.source) if is_url(self.source) else Path(str(self._saved.folder))
            if left := [model.name for model in self.run_hooks(self._for_hooks, folder) if model.trained]:
                raise CheckpointError(
                    f"{folder} has no weights for {first_few(left)}, and no load hook loaded that model. "
                    "Register the one that goes with the save hook."
                )

    def prove(self) -> None:
        """Each copy of each weight that this rank holds, masters too, against the same elements in the files."""
        proved = set()
        for model in (replace(model) for model in self.models if model.name in self._views):
            view, weights = self._views[model.name], model.backend.weights().items()
            spans = [*reshard.spans_to_fill(model).items(), *((n, s) for n, w in weights for s in (w.span, w.gathered))]
            found = ((n, s, model.find(view, s.whole_name(n))) for n, s in spans if s)
            places = {(n, id(s.holder)): (s, held) for n, s, held in found if held}
            wrong = {h for s, h in places.values() if digests.measure(s) != measure_stored(view.weights[h], s)}
            if wrong:
                raise CheckpointError(
                    f"After loading {self._saved.path}, these weights of '{model.name}' are not the saved ones: "
                    f"{first_few(sorted(wrong), 10)}. This job must not train on. Build it with from_pretrained."
                )
            proved |= {(model.name, name) for name, _ in places}
        if self.cluster.rank == 0:
            logger.info(f"Loaded the weights alone, and proved {len(proved)} tensors against {self._saved.path}.")

    def _warn(self, message: str) -> None:
        if self.cluster.rank == 0:
            logger.warning(message)


def _match(saved: SavedCheckpoint, models: list[LiveModel], has_hooks: bool) -> dict[str, str]:
    """The saved name for each live one: by name, else by position, else a lone model for the lone trained one."""
    names = [record.name for record in saved.manifest.models] if saved.manifest else list(saved.models)
    if saved.manifest and saved.models:  # One model's own file or folder may have been named.
        names = [r.name for r in saved.manifest.models if r.name in saved.models or not r.path]
    live, trained = [model.name for model in models], [model.name for model in models if model.trained]
    if set(trained or live) <= set(names) or (has_hooks and not names):
        return {name: name for name in live if name in names or not names}
    for wanted in (live, trained):
        if len(names) == len(wanted):
            return dict(zip(wanted, names, strict=True))
    raise CheckpointError(
        f"{saved.path} holds the models {first_few(names, 20) or 'none'}, but this job has {first_few(live, 20)}. "
        "Nothing was loaded. Give the same names in `models=`, or name one model's own file or folder."
    )


def _with_adapters_files(saved: SavedModel) -> ModelView:
    """PEFT keeps further adapters in sub-folders, and we keep what trained beside them in a file of its own."""
    view, folder = saved.view(), saved.location.parent
    for name in folder.names() if saved.location.name.startswith(ADAPTER_STEM) else ():
        if name == OUTSIDE_ADAPTER:
            view.weights |= SavedModel(name, folder / name).view().weights
        elif (folder / name).is_dir() and (file := weights_file_in(folder / name)).startswith(ADAPTER_STEM):
            view.weights |= {f"{name}/{n}": t for n, t in SavedModel(name, folder / name / file).view().weights.items()}
    return view
