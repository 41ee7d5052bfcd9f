"""Keeps a resume exact though the script draws random numbers between a save and its next batch, as to evaluate.

A resumed run skips that code. So a rank whose generators have moved by then adds them to the checkpoint.
"""

import pickle
from pathlib import Path
from typing import Any

import xxhash

from accel_ckpt.errors import describe_os_error
from accel_ckpt.store import disk
from accel_ckpt.store.folder import later_draws_file
from accel_ckpt.store.leftovers import committed_id
from accel_ckpt.training.load.verify import VerifiedCheckpoint
from accel_ckpt.training.log import logger
from accel_ckpt.training.mirror import Uploads

_DIGEST_BYTES = 8
_NOT_EXACT = "A run that resumes from it draws other random numbers than this one."


def write(folder: Path, save: str, rank: int, states: dict[str, Any], uploads: Uploads | None) -> None:
    """`save` is the manifest's id. The manifest cannot vouch for the file, so that begins with its own checksum."""
    name, content = later_draws_file(save, rank), pickle.dumps(states)
    try:
        if committed_id(folder) != save:  # The script has moved or replaced it.
            return
        disk.write_atomically(folder / name, [xxhash.xxh3_64_digest(content), content])
    except OSError as error:
        logger.warning(f"{describe_os_error('write', folder / name, error)} {_NOT_EXACT}")
        return
    if uploads:
        uploads.add_file(folder, name)


def read(checkpoint: VerifiedCheckpoint) -> dict[str, Any] | None:
    """This rank's, if the job has as many ranks as the one that saved."""
    cluster, manifest = checkpoint.nodes.cluster, checkpoint.manifest
    if manifest is None or checkpoint.world != cluster.world:
        return None
    file = checkpoint.folder / later_draws_file(manifest.id, cluster.rank)
    if not file.is_file():
        return None
    content = file.read_bytes()
    if xxhash.xxh3_64_digest(content[_DIGEST_BYTES:]) != content[:_DIGEST_BYTES]:
        logger.warning(f"{file} is damaged, so this run draws other random numbers than the one that saved it.")
        return None
    states: dict[str, Any] = pickle.loads(content[_DIGEST_BYTES:])
    return states
