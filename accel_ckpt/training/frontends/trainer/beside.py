"""A subclass's save may read the step from its folder's name, or look above that folder for the run's `args.json`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel_ckpt.store.folder import STAGING
from accel_ckpt.store.transaction import HIDDEN
from accel_ckpt.training.frontends.trainer.internals import is_overridden
from accel_ckpt.training.log import WarnOnce


def saving_beside_the_checkpoints(trainer: Any) -> Callable[..., None]:
    """The trainer's `save_model`, which gives a subclass's code a link in the run's folder to the staging folder.

    The link's name ends in the checkpoint's. With that very name, it would pass for a checkpoint after a crash.
    """
    stock: Callable[..., None] = trainer.save_model
    if not (is_overridden(trainer, "_save") or is_overridden(trainer, "save_model")):
        return stock
    warn_once = WarnOnce()

    def save_model(output_dir: str, **options: Any) -> None:
        staging = Path(output_dir)
        folder = _staged_for(staging)
        if folder is None:
            return stock(output_dir, **options)
        prefix = f".accel_ckpt.saving.{trainer.args.process_index}."
        link = folder.with_name(prefix + folder.name)
        try:
            for left_by_a_crash in filter(Path.is_symlink, folder.parent.glob(f"{prefix}*")):
                left_by_a_crash.unlink()
            link.symlink_to(staging.relative_to(folder.parent))
        except OSError as error:
            warn_once(f"{type(trainer).__name__}'s save is given a staging folder for {folder.name}: {error}", "link")
            return stock(output_dir, **options)
        try:
            return stock(str(link), **options)
        finally:
            link.unlink()

    return save_model


def _staged_for(staging: Path) -> Path | None:
    """The checkpoint that it is to become."""
    if staging.name == STAGING:
        return staging.parent
    if HIDDEN.fullmatch(staging.name):
        return staging.with_name(staging.name[1:].rsplit(".", 2)[0])
    return None
