"""Options as text: the `ACCEL_CKPT_*` variables, and the flags of `accel-ckpt run` that set them."""

from collections.abc import Mapping
from typing import Any

from accel_ckpt.errors import UsageError, escape
from accel_ckpt.training.config import TEXTS

_ADDRESSES = ("root", "mirror", "autosave")


def variable(option: str) -> str:
    return f"ACCEL_CKPT_{option.upper()}"


def parse(option: str, text: str, given_as: str) -> object:
    try:
        return TEXTS[option].read(text.strip())
    except ValueError as error:
        raise UsageError(f"{given_as} cannot be '{escape(text)}': {str(error).rstrip('.')}.") from None


def from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    texts = {option: environment.get(variable(option)) for option in TEXTS}
    return {option: parse(option, text, variable(option)) for option, text in texts.items() if text}


def as_variables(flags: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Checks them, and the variables that they do not override."""
    for option, text in flags.items():
        parse(option, text, "--" + option.replace("_", "-"))
    variables = {variable(option): text for option, text in flags.items()}
    options = from_environment({**environment, **variables})
    return variables | {variable(option): options[option] for option in _ADDRESSES if option in options}
