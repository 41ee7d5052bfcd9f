"""The manager's options as text: the `ACCEL_CKPT_*` variables, and the flags of `accel-ckpt run` that set them."""

from collections.abc import Callable, Mapping
from typing import Any

from accel_ckpt.catalog.rules import parse_best
from accel_ckpt.dtypes import parse_dtype
from accel_ckpt.errors import UsageError, escape
from accel_ckpt.store.remote.addresses import is_url, local_path

_TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _one_of(*words: str, or_truth: bool = False) -> Callable[[str], object]:
    choices = {word: word for word in words} | (_TRUTHS if or_truth else {})

    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(f"give {' or '.join(['true', 'false'] * or_truth + list(words))}")
        return choices[text.lower()]

    return parse


def _positive(kind: type[int] | type[float]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if not (text.replace(".", "", int(kind is float)).isdecimal() and kind(text) > 0):
            raise ValueError(f"give a positive {'whole ' * (kind is int)}number")
        return kind(text)

    return parse


def _address(text: str) -> str:
    """Absolute, since the command may change its working directory."""
    return text if is_url(text) else str(local_path(text).absolute())


def _unsharded(text: str) -> object:
    return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else parse_dtype(text).name


PARSERS: dict[str, Callable[[str], object]] = {
    "root": _address,
    "resume": _one_of(or_truth=True),
    "hyperparameters": _one_of("checkpoint", "script"),
    "background": _one_of("overlap", or_truth=True),
    "every_steps": _positive(int),
    "every_minutes": _positive(float),
    "keep_last": _positive(int),
    "keep_every": _positive(int),
    "keep_best": parse_best,
    "keep_resumable": _positive(int),
    "mirror": _address,
    "frozen": _one_of("save", "skip"),
    "unsharded": _unsharded,
    "convert_on": _one_of("rank0", "all"),
    "storage": _one_of("shared", "local"),
    "timeout": _positive(float),
}


def variable(option: str) -> str:
    return f"ACCEL_CKPT_{option.upper()}"


def parse(option: str, text: str, given_as: str) -> object:
    try:
        return PARSERS[option](text.strip())
    except ValueError as error:
        raise UsageError(f"{given_as} cannot be '{escape(text)}': {str(error).rstrip('.')}.") from None


def from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    texts = {option: environment.get(variable(option)) for option in PARSERS}
    return {option: parse(option, text, variable(option)) for option, text in texts.items() if text}


def as_variables(flags: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Checks them, and the variables that they do not override."""
    for option, text in flags.items():
        parse(option, text, "--" + option.replace("_", "-"))
    variables = {variable(option): text for option, text in flags.items()}
    options = from_environment({**environment, **variables})
    return variables | {variable(option): options[option] for option in ("root", "mirror") if option in options}
