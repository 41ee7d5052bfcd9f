"""The names in a run's folder, and the two ways in which a checkpoint is renamed: set aside, or kept as a copy."""

import os
import re
import uuid
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from accel_ckpt.store import disk
from accel_ckpt.store.folder import COPY_MANIFEST, SCORES
from accel_ckpt.store.own_files import listed_files
from accel_ckpt.store.transaction import begin

if TYPE_CHECKING:
    from accel_ckpt.store.manifest import Manifest

NAMED_AUTOMATICALLY = re.compile(r"checkpoint[-_]\d+")
DAMAGED = "damaged"
"""Where a resume sets damaged checkpoints aside."""
SAVE_FILE = "SAVE"
"""A file of this name in the run's folder asks the job for a checkpoint."""
_DISPLACED = re.compile(
    r"(?P<kept>kept-(?=.+\.[0-9a-f]{8}))?(?P<name>.*?)(\.(?P<id>[0-9a-f]{8}))?(\.mirror)?", re.DOTALL
)


def base_name(name: str, save_id: str | None = None) -> str:
    """The name without the `kept-` and `.<id>` that we add to a displaced checkpoint.

    With `save_id`, a suffix such as a date, which only looks like an id, is left on.
    """
    match = _DISPLACED.fullmatch(name)
    assert match
    is_ours = save_id is None or match["kept"] or match["id"] in (None, save_id[:8])
    return match["name"] if is_ours else name


def number_in(name: str) -> int:
    numbers = re.findall(r"\d{1,18}", name)
    return int(numbers[-1]) if numbers else -1


def move_aside(folder: Path, beside: Path) -> Path:
    """Moves a checkpoint into the folder for damaged ones in `beside`, and returns its new path."""
    aside = beside / DAMAGED
    disk.make_folder(aside)
    names = (folder.name + (f".{number}" if number else "") for number in count())
    target = next(aside / name for name in names if not os.path.lexists(aside / name))
    disk.move_folder(folder, target)
    return target


def keep_a_copy(folder: Path, manifest: "Manifest | None", hide_in: Path) -> Path:
    """Copies a checkpoint that is about to be replaced, with hard links where possible.

    The copy's name begins with `kept-`, since scripts read a number from every `checkpoint*`.
    """
    if manifest:
        save_id, names = manifest.id, {*listed_files(folder), COPY_MANIFEST, SCORES}
    else:
        save_id, names = uuid.uuid4().hex, set(disk.payload_files(folder))
    target = folder.with_name(f"kept-{folder.name}.{save_id[:8]}")
    with begin(target, hide_in, is_checkpoint=manifest is not None) as transaction:
        for name in sorted(name for name in names if (folder / name).is_file()):
            disk.link_or_copy(folder / name, transaction.staging / name)
        if manifest:
            transaction.prepare(manifest)
            transaction.commit()
        else:
            transaction.publish()
    return target
