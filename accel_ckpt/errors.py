"""The library's errors, and the wording that they share."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real

COPY_AGAIN = "Copy it again from where it was written, or use another checkpoint."


class CheckpointError(Exception):
    """Base of every error that accel_ckpt raises."""


class UsageError(CheckpointError, ValueError):
    """The call is wrong, whatever state the checkpoint is in. A ValueError, as Accelerate's own are."""


class UnsupportedError(CheckpointError):
    """The checkpoint may be sound, but its layout or size is beyond our readers."""


@dataclass(frozen=True)
class Problem:
    """One bad file. `cause` continues the sentence that `file` begins."""

    file: str
    cause: str
    advice: str = COPY_AGAIN

    def __str__(self) -> str:
        return f"{escape(self.file)} {escape(self.cause)}.\n{self.advice}"


class DamageError(CheckpointError):
    """Bytes on disk are wrong. Unlike an I/O error, trying again will not help."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def damaged(file: object, cause: str, advice: str = COPY_AGAIN) -> DamageError:
    return DamageError(Problem(str(file), cause, advice))


@contextmanager
def as_damage(what: str, file: object) -> Iterator[None]:
    """Reports a file whose content has the wrong structure as damage, not as a bug of ours."""
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise damaged(file, f"is not {what} ({type(error).__name__}: {str(error)[:200]})") from error


@contextmanager
def reporting_os_errors(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(describe_os_error(action, path, error)) from error


def describe_os_error(action: str, path: object, error: OSError) -> str:
    file = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | os.PathLike) else path
    return (
        f"Could not {action} {escape(file)}: {error.strerror or error}. "
        "Check the disk's free space, health and permissions, then try again."
    )


def require_positive(name: str, value: object, kind: type[int] | type[float]) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real) or not float(value) > 0:
        raise UsageError(f"`{name}` must be a positive {'whole ' if kind is int else ''}number, not {value!r}.")


def escape(value: object) -> str:
    """Escapes what a terminal would act on, so that text from a checkpoint stays text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """The first few of what may be thousands."""
    listed = [escape(name) for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def size_text(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} byte{'' if count == 1 else 's'}"


def share_text(part: int, whole: int) -> str:
    """Exact where rounding would make the two look equal."""
    rounded = size_text(part), size_text(whole)
    return f"{part:,} of {whole:,} bytes" if rounded[0] == rounded[1] else " of ".join(rounded)
