"""Switches off trackers, and all that would write to the Hub. Downloads go on."""

import inspect
import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from accel_ckpt.hooks.imports import when_imported
from accel_ckpt.rehearsal.inside.patches import stand_in
from accel_ckpt.rehearsal.inside.shadow import Shadow

_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_SUMMARY_WRITERS = ("torch.utils.tensorboard.writer:FileWriter", "tensorboardX.writer:FileWriter")
_HUB = "huggingface_hub.hf_api"
_HUB_READS = re.compile(
    r"(get|list|search|fetch|read|inspect|parse|resolve|verify|download)_.*|.*_(info|exists|download|check)"
    r"|whoami|run_as_future|_.*"
)
"""Any other method of the Hub's client counts as a write, also one that a later release adds."""


def switch_off(shadow: Shadow, folder: str) -> None:
    def write_summaries(_: object, stock: Callable[..., None], logs: Any, /, *given: Any, **named: Any) -> None:
        stock(shadow.adopt(str(logs).replace("://", "/")), *given, **named)

    os.environ.update(_VARIABLES, MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db")
    stand_in("mlflow:set_tracking_uri", lambda *_, **__: None)
    stand_in("wandb:init", lambda stock, /, *given, **named: stock(*given, **named | {"mode": "disabled"}))
    for writer in _SUMMARY_WRITERS:
        stand_in(f"{writer}.__init__", write_summaries)
    stand_in("accelerate.accelerator:Accelerator.init_trackers", lambda *_, **__: None)
    stand_in("transformers.trainer_callback:CallbackHandler.add_callback", _add_unless_a_tracker)
    stand_in("transformers.trainer:Trainer.push_to_hub", lambda *_, **__: None)
    when_imported(_HUB, _switch_off_writes)


def _switch_off_writes(hub: ModuleType) -> None:
    for name, method in list(vars(hub.HfApi).items()):
        if inspect.isfunction(method) and not _HUB_READS.fullmatch(name):
            stand_in(f"{_HUB}:{name}", partial(_pretend, name))
            stand_in(f"{_HUB}:HfApi.{name}", partial(_pretend, name))


def _add_unless_a_tracker(_: object, stock: Callable[..., None], callback: Any) -> None:
    kind = callback
    if not isinstance(kind, type):
        kind = type(callback)
    if not any(each.__module__.startswith("transformers.integrations") for each in kind.__mro__):
        stock(callback)


def _pretend(name: str, /, *given: Any, **named: Any) -> Any:
    """Scripts go on with the name of the repository that they have made."""
    if name == "create_repo":
        repository = named.get("repo_id") or given[-1]  # It takes nothing else by position.
        if "/" not in repository:
            repository = f"rehearsal/{repository}"
        hub = import_module(_HUB)
        return hub.RepoUrl(f"{hub.constants.ENDPOINT}/{repository}")
    if named.get("run_as_future"):
        future = Future[None]()
        future.set_result(None)
        return future
    return None
