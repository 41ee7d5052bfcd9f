"""The modules that a SentenceTransformer keeps beside its transformer, such as pooling and dense layers."""

import json
import re

from accel_ckpt.checkpoint import checks
from accel_ckpt.checkpoint.contents import weights_file_in
from accel_ckpt.checkpoint.saved import SavedCheckpoint, SavedModel
from accel_ckpt.errors import DamageError, as_damage, escape, first_few
from accel_ckpt.formats.text import read_text
from accel_ckpt.location import Location, stays_inside

MODULES = "modules.json"
SENTENCE_SETTINGS = re.compile(r"(modules|sentence_\w+_config|config_sentence_transformers)\.json")
TRANSFORMER_PREFIX = r"0\.(?:auto_)?model\."
"""Of the transformer's own names, in a live SentenceTransformer."""
_MOST_BYTES = 1 << 30
"""They are held in memory."""


def sentence_modules(
    checkpoint: SavedCheckpoint, model: SavedModel, is_averaged: bool, notes: list[str]
) -> dict[str, bytes]:
    """The files that `SentenceTransformer` needs beside the converted model. All, or else none and a note."""
    top = checkpoint.folder
    if not (top / MODULES).is_file():
        return {}
    with as_damage("a SentenceTransformer's list of modules", top / MODULES):
        paths = {str(module["name"]): module["path"] for module in json.loads(read_text(top / MODULES))}
        paths = {name: path for name, path in paths.items() if path and stays_inside(path)}
    names = list(filter(SENTENCE_SETTINGS.fullmatch, top.names()))
    names += [f"{path}/{name}" for path in paths.values() for name in (top / path).files()]
    trained = {name.partition(".")[0] for name in model.view().weights}
    with_weights = [path for name, path in paths.items() if name in trained or weights_file_in(top / path)]
    if unsaved := [path for path in with_weights if not _has_values(top / path)]:
        reason = f"The weights of {first_few(unsaved)} are only in the shards"
    elif is_averaged and with_weights:
        reason = f"--average does not cover the weights of {first_few(with_weights)}"
    elif sum((top / name).size() for name in names) > _MOST_BYTES:
        reason = f"They are too large to carry along: copy them and {MODULES} from {escape(top)}"
    else:
        recorded = checkpoint.manifest.files.keys() & names if checkpoint.manifest else ()
        if problems := checks.check_files(checkpoint, recorded).problems:
            raise DamageError(*problems)
        return {name: (top / name).read(0, (top / name).size()) for name in names}
    notes.append(
        f"The output lacks the SentenceTransformer's modules ({first_few(paths.values())}), so it would give other "
        f"embeddings. {reason}."
    )
    return {}


def _has_values(folder: Location) -> bool:
    name = weights_file_in(folder)
    return bool(name) and not checks.emptied_by_zero3(name, SavedModel("model", folder / name).view())
