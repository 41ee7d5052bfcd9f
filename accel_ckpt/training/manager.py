"""CheckpointManager: `save_state` and `load_state` that lose nothing."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..location import LocalPath
from ..operations.libraries import catalog_of
from ..store import commit
from ..store.folder import State, state_of
from ..store.run import list_run, number_in
from . import fsdp, loading
from .accelerate_internals import prepared_by
from .accelerate_layout import AccelerateLayout
from .models import LiveModel, find_models
from .options import Frozen, Options, Unsharded
from .ranks import Ranks
from .saving import Saver, SaveRequest
from .steps import StepCounter

PathLike = str | os.PathLike[str]


class CheckpointManager:
    def __init__(
        self,
        accelerator: Any,
        *,
        models: Mapping[str, Any] | None = None,
        frozen: Frozen = "save",
        unsharded: Unsharded = True,
        tokenizer: Any = None,
        timeout: float = 1800,
    ) -> None:
        if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
            raise UsageError(f"accel_ckpt does not support {accelerator.distributed_type}. Use accelerator.save_state.")
        self._accelerator = accelerator
        self._options = Options({} if models is None else models, frozen, unsharded, tokenizer, timeout)
        self._ranks = Ranks(timeout)
        self._saver = Saver(self._options)

    def _models(self) -> list[LiveModel]:
        models = find_models(prepared_by(self._accelerator), self._options.models)
        self._options.check_names(models)
        return models

    def save_state(
        self,
        output_dir: PathLike | None = None,
        safe_serialization: bool = True,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        alone: bool = False,
        **save_model_func_kwargs: Any,
    ) -> Path:
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        if alone and accelerator.distributed_type in ("DEEPSPEED", "FSDP"):
            raise UsageError("Under DeepSpeed and FSDP each rank holds a part of the state: `alone=True` cannot work.")
        models, run = self._models(), self._automatic_folder()
        steps = StepCounter(models).steps
        if run:
            folder = run / f"checkpoint_{project.iteration}"
        elif output_dir is None:
            raise UsageError("save_state needs a folder, or a project with automatic checkpoint naming.")
        else:
            folder = Path(output_dir).expanduser()
        layout = AccelerateLayout(accelerator, models, self._options)

        def refuse_taken() -> None:
            if run and state_of(LocalPath(folder)) in (State.COMPLETE, State.STOCK):
                raise UsageError(f"Checkpoint directory {folder} already exists. Call load_state() first to go on.")

        def prune() -> None:
            if run and project.total_limit is not None:
                numbered = [p for p in run.iterdir() if re.search(r"\d", p.name) and p.is_dir() and p != folder]
                numbered.sort(key=lambda path: number_in(path.name))
                for old in numbered[: max(len(numbered) + 1 - project.total_limit, 0)]:
                    commit.remove(old, everything=True)

        request = SaveRequest(
            folder=folder,
            models=models,
            catalogs={model.name: catalog_of(model.module) for model in models},
            write=partial(layout.write, safe_serialization=safe_serialization, engine_options=save_model_func_kwargs),
            facts={
                "step": steps if step is None else step,
                "optimizer_steps": steps,
                "world_size": accelerator.num_processes,
                "metrics": {name: float(value) for name, value in (metrics or {}).items()},
                "alone": alone,
            },
            run=run,
            subfolders=fsdp.folders_for(accelerator, models, len(layout.prepared.optimizers)),
            before=refuse_taken,
            prune=prune,
        )
        self._saver.save(request, Ranks(self._options.timeout, alone=True) if alone else self._ranks)
        project.iteration += 1
        return folder

    def _automatic_folder(self) -> Path | None:
        project = self._accelerator.project_configuration
        return Path(project.project_dir, "checkpoints") if project.automatic_checkpoint_naming else None

    def load_state(
        self,
        input_dir: PathLike | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        models, run, project = self._models(), self._automatic_folder(), self._accelerator.project_configuration

        def usable() -> list[str]:
            entries = list_run(LocalPath(run)) if run else []
            return [entry.folder.name for entry in entries if entry.state is not State.INCOMPLETE]

        names = self._ranks.on_first("load_state", usable)
        if input_dir is not None:
            folder = Path(input_dir).expanduser()
        elif run and names:
            folder = run / names[-1]
        else:
            raise UsageError("load_state needs a folder: there is no automatically named checkpoint.")
        layout = AccelerateLayout(self._accelerator, models, self._options)
        strict = load_model_func_kwargs.get("strict", True) and load_model_func_kwargs.get("load_module_strict", True)
        catalogs = {model.name: catalog_of(model.module) for model in models}
        request = loading.LoadRequest(
            models, catalogs, self._options, layout.needs, strict, bool(layout.prepared.load_hooks)
        )
        checked = loading.check(folder, request, self._ranks)
        self._ranks.agree("load_state", lambda: layout.read(checked, load_kwargs or {}, load_model_func_kwargs))
        StepCounter(models).restore(checked.manifest.optimizer_steps if checked.manifest else None)
        project.iteration = max(project.iteration, *(number_in(name) + 1 for name in names), 0)
