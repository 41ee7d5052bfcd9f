"""What Trainer's `save_model` writes along with the weights, and must not fail on."""

from collections.abc import Callable
from typing import Any

from accel_ckpt.export.hf.side_files import tolerating_side_files
from accel_ckpt.training.log import WarnOnce


def tokenizer_of(trainer: Any) -> Any:
    """The one that Trainer saves."""
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None)


def save_model_tolerantly(trainer: Any, save_model: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    """For the script's own call. It warns again, as the first warning may be days old."""
    with tolerating_side_files(WarnOnce(), [tokenizer_of(trainer)], trainer.args):
        return save_model(*given, **named)
