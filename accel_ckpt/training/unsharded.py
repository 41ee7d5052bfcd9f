"""The loadable copy of a model that rank 0 makes from a committed checkpoint's own files."""

import json
from dataclasses import dataclass
from pathlib import Path

from ..dtypes import DType
from ..errors import CheckpointError, UnsupportedError
from ..location import LocalPath
from ..operations import libraries
from ..operations.blueprint import Blueprint, Catalog, config_with_dtype
from ..operations.export import Advance
from ..operations.saved import PARAMETERS, SavedCheckpoint
from ..store import commit, disk
from ..store.folder import CONVERTING, MODEL_INFO, UNSHARDED
from .log import WarnOnce, logger
from .models import LiveModel, unwrap
from .options import Options
from .writer import Writer


@dataclass(frozen=True)
class CopyPlan:
    """All that a conversion needs from the live model, so that it can run while training goes on."""

    model: str
    target: str
    blueprint: Blueprint
    files: dict[str, bytes]
    dtype: DType | None


class Copier:
    """Works on rank 0. Nothing that goes wrong here costs a checkpoint: it warns and goes on."""

    def __init__(self, options: Options) -> None:
        self._options, self._warn_once = options, WarnOnce()
        self._blueprints: dict[str, Blueprint] = {}

    def describe(self, model: LiveModel, catalog: Catalog, writer: Writer) -> None:
        """Saves the model's config and parameter names, so that the command line can convert it later."""
        listing = json.dumps({"ties": catalog.ties, "groups": model.group_names()}).encode()
        for name, content in {PARAMETERS: listing, **(self._config_files(model) or {})}.items():
            writer.save_bytes(f"{MODEL_INFO}/{model.name}/{name}", content)

    def plan(self, model: LiveModel, catalog: Catalog, target: str | None = None) -> CopyPlan | None:
        if (config := self._config_files(model)) is None:
            return None
        try:
            if model.name not in self._blueprints or self._blueprints[model.name].catalog != catalog:
                self._blueprints[model.name] = libraries.blueprint_of(unwrap(model.held), catalog)
            tokenizer = self._options.tokenizer
            files = libraries.files_written_by(tokenizer.save_pretrained) if tokenizer is not None else {}
        except Exception as error:
            self._no_copy(model.name, error)
            return None
        files |= {name: content for name, content in config.items() if not name.startswith("base/")}
        if (dtype := self._options.copy_dtype(model)) is not None and "config.json" in files:
            files["config.json"] = config_with_dtype(json.loads(files["config.json"]), dtype)
        target = f"{UNSHARDED}/{model.name}" if target is None else target
        return CopyPlan(model.name, target, self._blueprints[model.name], files, dtype)

    def _config_files(self, model: LiveModel) -> dict[str, bytes] | None:
        try:
            return libraries.config_files(unwrap(model.held))
        except Exception as error:
            self._no_copy(model.name, error)
            return None

    def convert(self, folder: Path, checkpoint: SavedCheckpoint, plans: list[CopyPlan], advance: Advance) -> None:
        assert checkpoint.manifest
        try:
            staging = commit.stage_copy(folder)
            for plan in plans:
                try:
                    write_copy(checkpoint, plan, staging / plan.target, advance)
                except UnsupportedError as error:
                    self._no_copy(plan.model, error)
                    disk.remove_files(staging, [n for n in LocalPath(staging).files() if n.startswith(plan.target)])
            commit.commit_copy(folder, checkpoint.manifest)
        except Exception as error:
            logger.warning(f"{folder} is saved and can be resumed, but has no unsharded copy. {_reason(error)}")
            disk.remove_tree(folder / CONVERTING)

    def _no_copy(self, model: str, error: Exception) -> None:
        message = f"Checkpoints can be resumed, but have no unsharded copy of '{model}'. {_reason(error)}"
        self._warn_once(message, topic=model)


def write_copy(checkpoint: SavedCheckpoint, plan: CopyPlan, target: Path, advance: Advance) -> None:
    if plan.model not in checkpoint.models:
        raise UnsupportedError("A save hook took its weights.")
    view = checkpoint.models[plan.model].view()
    try:
        folders = plan.blueprint.arrange(view, plan.dtype, checkpoint.folder)
    except CheckpointError as error:
        raise UnsupportedError(str(error)) from error
    plan.blueprint.write(target, folders, plan.files, advance)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
