"""The job that is saving to a run, as another process sees it."""

from pathlib import Path

from accel_ckpt.formats.names import AUTOMATIC_FOLDER
from accel_ckpt.store.locks import is_locked

SAVE_FILE = "SAVE"
"""In the folder of a run's checkpoints, it asks the job for one more."""


def folder_of_job(run: Path) -> Path | None:
    """Where a live job that has locked the run puts its checkpoints. Accelerate's automatic naming goes one down."""
    places = [(run, run), (run, run / AUTOMATIC_FOLDER), *[(run.parent, run)] * (run.name == AUTOMATIC_FOLDER)]
    found = [folder for home, folder in places if folder.is_dir() and is_locked(home, folder)]
    return next((folder for folder in found if folder.name == AUTOMATIC_FOLDER), found[0]) if found else None
