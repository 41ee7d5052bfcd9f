"""Switches off trackers, and all that would write to the Hub. Downloads go on."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import Any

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
_HUB_WRITES = (
    "create_repo create_commit create_branch create_tag create_pull_request upload_file upload_folder "
    "upload_large_folder preupload_lfs_files update_repo_settings super_squash_history move_repo "
    "delete_repo delete_branch delete_tag delete_file delete_folder"
).split()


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
    for name in _HUB_WRITES:
        stand_in(f"{_HUB}:{name}", partial(_pretend, name))
        stand_in(f"{_HUB}:HfApi.{name}", lambda _, /, *given, name=name, **named: _pretend(name, *given, **named))


def _add_unless_a_tracker(_: object, stock: Callable[..., None], callback: Any) -> None:
    kind = callback
    if not isinstance(kind, type):
        kind = type(callback)
    if not any(each.__module__.startswith("transformers.integrations") for each in kind.__mro__):
        stock(callback)


def _pretend(name: str, _: object, /, *given: Any, **named: Any) -> Any:
    """Scripts go on with the name of the repository that they have made."""
    if name == "create_repo":
        repository = named.get("repo_id") or given[0]
        if "/" not in repository:
            repository = f"rehearsal/{repository}"
        hub = import_module(_HUB)
        return hub.RepoUrl(f"{hub.constants.ENDPOINT}/{repository}")
    if named.get("run_as_future"):
        future = Future[None]()
        future.set_result(None)
        return future
    return None
