"""What sentence-transformers would save for a live model: its transformer at the top, and a folder for each module."""

from collections.abc import Callable
from typing import Any

from accel_ckpt.export.hf.classes import is_a, own_class
from accel_ckpt.export.hf.skeleton import skeleton_of
from accel_ckpt.export.pieces import Piece
from accel_ckpt.export.plan import ParameterIndex


def transformer_of(model: Any) -> tuple[str, Any] | None:
    """A sentence model's transformer and the prefix of its names. None if any module saves in a way of its own."""
    if not any(is_a(model, "sentence_transformers", name) for name in ("SentenceTransformer", "BaseModel")):
        return None
    (name, first), *others = model.named_children()
    if not is_a(first, "sentence_transformers", "Transformer") or not all(map(_is_plain, dict(others).values())):
        return None
    attribute, inner = next(iter(first.named_children()))
    if not is_a(inner, "transformers", "PreTrainedModel") or getattr(inner, "_hf_peft_config_loaded", False):
        return None
    return f"{name}.{attribute}.", inner


def _is_plain(module: Any) -> bool:
    is_stock = own_class(module).__module__.startswith("sentence_transformers.")
    return is_stock and hasattr(module, "save_torch_weights") and not hasattr(module, "sub_modules")


def outputs_of_modules(model: Any, index: ParameterIndex) -> dict[str, dict[str, str | Piece]]:
    outputs: dict[str, dict[str, str | Piece]] = {}
    for position, (name, module) in list(enumerate(model.named_children()))[1:]:
        own = [weight for weight in index.shapes if weight.startswith(f"{name}.")]
        if own:
            outputs[f"{position}_{own_class(module).__name__}"] = {n.removeprefix(f"{name}."): n for n in own}
    return outputs


def save_configs(model: Any, save_transformers: Callable[[str], None], folder: str) -> None:
    """Runs the library's own save, without the weights."""
    skeleton = skeleton_of(model, {})
    first, *others = skeleton.children()
    vars(next(first.children()))["save_pretrained"] = lambda path, **_: save_transformers(path)
    for module in others:
        vars(module)["save_torch_weights"] = lambda *_, **__: None
    skeleton.save(folder, create_model_card=False)
