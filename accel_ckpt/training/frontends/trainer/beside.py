"""A subclass's save may look in the folder above its own, for the run's `args.json`. A staging folder lies deeper."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel_ckpt.store.folder import STAGING
from accel_ckpt.training.frontends.trainer.internals import is_overridden
from accel_ckpt.training.log import WarnOnce


def saving_beside_the_checkpoints(trainer: Any) -> Callable[..., None]:
    """The trainer's `save_model`, which gives a subclass's code a link in the run's folder to the staging folder."""
    stock: Callable[..., None] = trainer.save_model
    if not (is_overridden(trainer, "_save") or is_overridden(trainer, "save_model")):
        return stock
    warn_once = WarnOnce()

    def save_model(output_dir: str, **options: Any) -> None:
        staging = Path(output_dir)
        if staging.name != STAGING:
            return stock(output_dir, **options)
        link = staging.parent.with_name(f".accel_ckpt.saving.{trainer.args.process_index}")
        try:
            link.unlink(missing_ok=True)  # A crash has left it.
            link.symlink_to(Path(staging.parent.name, STAGING))
        except OSError as error:
            warn_once(
                f"{type(trainer).__name__}'s save will not find the run's files above its folder: {error}", "link"
            )
            return stock(output_dir, **options)
        try:
            return stock(str(link), **options)
        finally:
            link.unlink()

    return save_model
