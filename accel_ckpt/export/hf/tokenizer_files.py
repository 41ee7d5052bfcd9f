"""A tokenizer's or processor's files, serialised again only when it has changed."""

from collections.abc import Mapping
from typing import Any

from accel_ckpt.export.hf.save_rules import files_written_by

_VOCABULARY = 10_000
"""A container of more entries is a vocabulary, which changes only by growing."""
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class TokenizerFiles:
    def __init__(self) -> None:
        self._state: object = None
        self._files: dict[str, bytes] = {}

    def of(self, tokenizer: Any) -> dict[str, bytes]:
        """What its `save_pretrained` would write now. One that is not transformers' own is called each time."""
        if not is_stock(tokenizer):
            return files_written_by(tokenizer.save_pretrained)
        if self._state != (id(tokenizer), _state_of(tokenizer, set())):
            self._files = files_written_by(tokenizer.save_pretrained)
            self._state = id(tokenizer), _state_of(tokenizer, set())  # Saving may set attributes.
        return self._files


def is_stock(tokenizer: Any) -> bool:
    return str(getattr(getattr(tokenizer, "save_pretrained", None), "__module__", "")).startswith("transformers.")


def _state_of(value: Any, entered: set[int]) -> object:
    """A comparable snapshot of all but the vocabulary: added tokens, templates, settings, and a processor's parts."""
    if value is None or isinstance(value, str | bytes | int):
        return value
    if isinstance(value, Mapping | list | tuple | set):
        if len(value) > _VOCABULARY:
            return id(value), len(value)
        return [_state_of(item, entered) for item in (value.items() if isinstance(value, Mapping) else value)]
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    if ("tokenizers", "Tokenizer") in kinds:
        stages = [stage and stage.__getstate__() for stage in (getattr(value, name) for name in _STAGES)]
        model = [getattr(value.model, name) for name in dir(value.model) if not name.startswith("_")]
        added = sorted((index, repr(token)) for index, token in value.get_added_tokens_decoder().items())
        settings = value.padding, value.truncation, [option for option in model if not callable(option)]
        return id(value), value.get_vocab_size(with_added_tokens=False), added, stages, settings
    if any(library == "transformers" for library, _ in kinds) and hasattr(value, "__dict__"):
        if id(value) in entered:
            return id(value)
        entered.add(id(value))
        return type(value), _state_of(vars(value), entered)
    return repr(value)
