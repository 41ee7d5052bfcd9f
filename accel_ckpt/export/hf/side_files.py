"""The files that a library saves beside a model's weights. One that it cannot write must not stop the save."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_ckpt.checkpoint.companions import ADAPTER_CONFIG, CONFIG
from accel_ckpt.export.hf.classes import own_class
from accel_ckpt.formats.names import GENERATION_CONFIG, TRAINING_ARGUMENTS
from accel_ckpt.hooks.attributes import intercepted, patched
from accel_ckpt.location import LocalPath

Warn = Callable[[str], None]
REFUSED_GENERATION_CONFIG = "generation_config.refused.json"


@contextmanager
def tolerating_side_files(warn: Warn, tokenizers: Iterable[Any] = (), arguments: Any = None) -> Iterator[None]:
    """In the block, a config that its library refuses to save is written all the same.

    A tokenizer, a model's code, a model card or Trainer's `arguments` that cannot be saved are left out.
    """
    with ExitStack() as stack:

        def guard(kind: type, name: str, handle: Callable[..., Any]) -> None:
            owner = next(each for each in kind.__mro__ if name in vars(each))
            stack.enter_context(intercepted(owner, name, handle))

        if modeling := sys.modules.get("transformers.modeling_utils"):
            import transformers

            guard(transformers.PretrainedConfig, "save_pretrained", partial(_save_config, warn, _write_config))
            guard(transformers.GenerationConfig, "save_pretrained", partial(_save_config, warn, _write_generation))
            stack.enter_context(
                patched(modeling, custom_object_save=partial(_save_code, warn, modeling.custom_object_save))
            )
        if peft := sys.modules.get("peft"):
            guard(peft.PeftConfig, "save_pretrained", partial(_save_config, warn, _write_adapter))
            guard(peft.PeftModel, "create_or_update_model_card", partial(_save_or_omit, warn, "The model card"))
        for tokenizer in tokenizers:
            save = partial(_save_or_omit, warn, f"The {type(tokenizer).__name__}")
            if "save_pretrained" in getattr(tokenizer, "__dict__", ()):
                stack.enter_context(patched(tokenizer, save_pretrained=partial(save, None, tokenizer.save_pretrained)))
            elif hasattr(type(tokenizer), "save_pretrained"):
                guard(type(tokenizer), "save_pretrained", save)
        if arguments is not None:
            stack.enter_context(patched(torch, save=partial(_save_arguments, warn, arguments, torch.save)))
        yield


def _attempt(save: Callable[[str], Any], folder: Any) -> tuple[Any, str]:
    """Returns the result of `save`, or the reason why the library cannot save this anywhere.

    If the same save works in another folder, the disk is at fault, and the error is raised.
    """
    try:
        return save(folder), ""
    except Exception as error:  # The libraries raise anything, and a full disk comes out of Rust as a plain one.
        with tempfile.TemporaryDirectory() as elsewhere:
            try:
                save(elsewhere)
            except Exception as again:
                if type(again) is type(error):
                    for name in LocalPath(elsewhere).files():
                        if not name.endswith(".py"):  # Code is whole or absent, and the model may share it.
                            Path(folder, name).unlink(missing_ok=True)
                    return None, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        raise


def _save_or_omit(warn: Warn, what: str, _: Any, stock: Callable[..., Any], *given: Any, **named: Any) -> Any:
    folder = given[0] if given else named.pop("save_directory", None) or named.pop("output_dir")
    result, fault = _attempt(lambda place: stock(place, *given[1:], **named), folder)
    if fault:
        warn(f"{what} cannot be saved, so checkpoints lack it. They can still be resumed. {fault}")
    return result


def _save_code(warn: Warn, stock: Callable[..., Any], model: Any, folder: str, **named: Any) -> Any:
    """Under FSDP2, transformers would copy torch's code and name torch's class."""
    return _save_or_omit(
        warn, "The model's code", None, partial(stock, object.__new__(own_class(model))), folder, **named
    )


def _save_arguments(warn: Warn, arguments: Any, stock: Callable[..., Any], *given: Any, **named: Any) -> Any:
    if not (len(given) == 2 and given[0] is arguments and str(given[1]).endswith(TRAINING_ARGUMENTS)):
        return stock(*given, **named)
    folder, name = os.path.split(given[1])
    return _save_or_omit(warn, name, None, lambda place: stock(arguments, os.path.join(place, name), **named), folder)


def _save_config(
    warn: Warn, write: Callable[[Any, Path], str], config: Any, stock: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    folder = given[0] if given else named.pop("save_directory")
    result, fault = _attempt(lambda place: stock(place, *given[1:], **named), folder)
    if not fault:
        return result
    kind = type(config).__name__
    Path(folder).mkdir(parents=True, exist_ok=True)
    name = _save_or_omit(warn, f"The {kind}", None, lambda place: write(config, Path(place)), folder)
    if name:
        warn(f"Its library will not save this {kind}, so it is written unchecked, as {name}. {fault}")
    return None


def _write_config(config: Any, folder: Path) -> str:
    return _write(config.to_diff_dict(), folder / CONFIG)


def _write_adapter(config: Any, folder: Path) -> str:
    return _write(config.to_dict(), folder / ADAPTER_CONFIG)


def _write_generation(config: Any, folder: Path) -> str:
    """Settings that even a load would refuse go under another name, so that the model still loads."""
    values = {key: value for key, value in config.to_diff_dict().items() if key != "compile_config"}
    try:
        type(config).from_dict(json.loads(json.dumps(values, default=_plain)))
    except (ValueError, TypeError):
        return _write(values, folder / REFUSED_GENERATION_CONFIG)
    return _write(values, folder / GENERATION_CONFIG)


def _write(values: dict[str, Any], file: Path) -> str:
    file.write_text(json.dumps(values, indent=2, default=_plain, skipkeys=True) + "\n")
    return file.name


def _plain(value: Any) -> Any:
    """A form of the value that JSON can hold, or None."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else None
