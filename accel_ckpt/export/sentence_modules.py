"""The weights of the modules that a SentenceTransformer keeps beside its transformer, such as dense layers."""

import json
import re
from dataclasses import replace

from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.companions import MODULES
from accel_ckpt.dtypes import BY_NAME, is_castable
from accel_ckpt.errors import as_damage
from accel_ckpt.export.plan import ExportPlan
from accel_ckpt.export.write import WeightsFile
from accel_ckpt.formats.names import WEIGHTS_NAMES
from accel_ckpt.formats.state_dict import read_state_dict
from accel_ckpt.formats.text import read_text
from accel_ckpt.location import Location, stays_inside
from accel_ckpt.view import ModelView, Weights, cast

SENTENCE_SETTINGS = re.compile(r"(modules|sentence_\w+_config|config_sentence_transformers)\.json")
TRANSFORMER_PREFIX = r"0\.(?:auto_)?model\."
"""What a live SentenceTransformer puts before the names of its transformer's weights."""


def with_modules(plan: ExportPlan, view: ModelView) -> ExportPlan:
    """The plan that writes each module's weights as tensors: those of the saved model, or else of the module's file.

    That file may be the base's, or empty under ZeRO-3.
    """
    if not isinstance(listing := plan.files.get(MODULES), Location):
        return plan
    with as_damage("a SentenceTransformer's list of modules", listing):
        paths = {str(module["name"]): str(module["path"]) for module in json.loads(read_text(listing))}
    files = dict(plan.files)
    for name, path in paths.items():
        if not stays_inside(path):
            continue
        saved = {f"{path}/{each}": files[f"{path}/{each}"] for each in WEIGHTS_NAMES if f"{path}/{each}" in files}
        file = next(iter(saved.values()), None)
        weights = read_state_dict(file).weights if isinstance(file, Location) else {}
        trained = {n.removeprefix(f"{name}."): view.as_trained(n) for n in view.weights if n.startswith(f"{name}.")}
        if not weights or weights.keys() == trained.keys():
            weights = trained
        checks.require_gathered(file, ModelView("", weights))
        if weights:
            files = {other: content for other, content in files.items() if other not in saved}
            files[f"{path}/model.safetensors"] = WeightsFile(_in_dtype(weights, plan.dtype))
    return replace(plan, files=files)


def _in_dtype(weights: Weights, dtype: str | None) -> Weights:
    return {name: cast(t, BY_NAME[dtype]) if dtype and is_castable(t.dtype) else t for name, t in weights.items()}
