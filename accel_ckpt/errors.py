"""The library's errors, and the wording that they share."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import TypeVar

COPY_AGAIN = "Copy it again from where it was written, or use another checkpoint."
USE_TORCH = "Load it with torch, and save the weights that you need as plain tensors."
NOT_INSTALLED = "which is not installed"
T = TypeVar("T")
_NO_PORT = r"(?!\d+(?:[/?#]|\W?(?:\s|$)))"
_UNESCAPED = rf"[^/\s:\[]*:{_NO_PORT}.*"
LOGIN = re.compile(rf"(?<=\w:/)(?P<slash>/?)(?:[^/\s?#]*(?!@{_UNESCAPED}@)|(?P<unescaped>{_UNESCAPED}))@")
"""The `user:password@` of a URL, even after `Path` has reduced its `://` to `:/`.

A password may hold an unescaped `/`. It is told from `host:port/path` in that no number follows the colon.
"""


class CheckpointError(Exception):
    """Base of every error that accel_ckpt raises. Its message names the file, the cause and the next step.

    An error about a wrong call is also a `ValueError`. One about damaged files has `problems`, each with a `file`, a
    `cause`, `advice` and a `kind`.

    Example:
        >>> try:
        ...     accel_ckpt.convert("run", "model")
        ... except accel_ckpt.CheckpointError as error:
        ...     print(error)
    """


class UsageError(CheckpointError, ValueError):
    """The call is wrong, whatever state the checkpoint is in. A ValueError, as Accelerate's own are."""


class UnsupportedError(CheckpointError):
    """The checkpoint may be sound, but its layout or size is beyond our readers."""


class DifferentFoldersError(CheckpointError):
    """The ranks want to save to folders of different names."""

    def __init__(self, *folders: str) -> None:
        super().__init__(*folders)
        self.folders = folders
        """Each rank's folder, in the order of the ranks."""

    def __str__(self) -> str:
        names = sorted({os.path.basename(folder) for folder in self.folders})
        return (
            f"The ranks want to save to different folders: {first_few(names)}. Each would get only a part "
            "of the job's state, so none could be resumed exactly. Give all ranks the same."
        )


class StrEnum(str, Enum):
    """`enum.StrEnum`, which Python 3.10 lacks."""

    __str__ = str.__str__


class Kind(StrEnum):
    """The kind of a `Problem`. Code tests this, since the wording of a cause may change."""

    DAMAGED = "damaged"
    """Any fault that has no kind of its own."""
    MISSING = "missing"
    CUT_SHORT = "cut short"
    MIXED_UP = "mixed up"
    """Sound in itself, but of another save or under another file's name."""
    NOT_FINITE = "not finite"
    """Sound, but the weights in it hold NaN or Inf."""


_USUAL_ADVICE = {
    Kind.CUT_SHORT: "The write or a later copy did not finish. Copy it again, or use another checkpoint.",
    Kind.MIXED_UP: "Copy all the files again from one checkpoint.",
}


@dataclass(frozen=True)
class Problem:
    """One bad file. `str()` of it is the message that the command line prints.

    Attributes:
        file: Its path or URL.
        cause: What is wrong, continuing the sentence that `file` begins.
        advice: The next step.
        kind: "missing", "cut short", "mixed up", "not finite", or else "damaged".
    """

    file: str
    cause: str
    advice: str = COPY_AGAIN
    kind: Kind = Kind.DAMAGED

    def __str__(self) -> str:
        return f"{escape(self.file)} {escape(self.cause)}.\n{self.advice}"


class DamageError(CheckpointError):
    """Bytes on disk are wrong. Unlike an I/O error, trying again will not help."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))

    @property
    def summary(self) -> str:
        """The first problem, without its folder and its advice."""
        return f"{os.path.basename(self.problems[0].file)} {self.problems[0].cause}"


def damaged(file: object, cause: str, advice: str | None = None, kind: Kind = Kind.DAMAGED) -> DamageError:
    return DamageError(Problem(str(file), cause, advice or _USUAL_ADVICE.get(kind, COPY_AGAIN), kind))


def unless_damaged(read: Callable[[], T]) -> T | None:
    """For a file that the caller can do without: None if it is missing or damaged. I/O errors are still raised."""
    try:
        return read()
    except DamageError:
        return None


@contextmanager
def collecting_damage(problems: list[Problem]) -> Iterator[None]:
    """Adds the block's damage to `problems` instead of raising it, so that one error can name every bad file."""
    try:
        yield
    except DamageError as error:
        problems += error.problems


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


@contextmanager
def needing_packages(purpose: str) -> Iterator[None]:
    """Around an import of the training libraries, which a machine that only reads checkpoints may lack."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        if package not in ("torch", "transformers", "accelerate", "peft"):
            raise
        raise UnsupportedError(f"{purpose} needs {package}, {NOT_INSTALLED}: pip install {package}.") from error


def describe_os_error(action: str, path: object, error: OSError) -> str:
    file = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | os.PathLike) else path
    return (
        f"Could not {action} {escape(file)}: {error.strerror or error}. "
        "Check the disk's free space, health and permissions, then try again."
    )


def require_positive(name: str, value: object, kind: type[int] | type[float]) -> None:
    wanted = "whole number" if kind is int else "number"
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real) or not float(value) > 0:
        raise UsageError(f"`{name}` must be a positive {wanted}, not {value!r}.")


def escape(value: object) -> str:
    """Makes a value safe to print in a message: escapes control characters, and drops a URL's login."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in without_login(str(value)))


def without_login(text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        is_login = match["slash"] or ":" in match[0]  # `host:/run@400` has none.
        return match["slash"] if is_login else match[0]

    return LOGIN.sub(replacement, text)


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """Lists names for a message, and only counts those past the limit."""
    listed = [escape(name) for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def size_text(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} byte{'' if count == 1 else 's'}"


def share_text(part: int, whole: int) -> str:
    """Such as "1.2 GB of 3.0 GB", or in exact bytes where rounding would make the two look equal."""
    rounded = size_text(part), size_text(whole)
    return f"{part:,} of {whole:,} bytes" if rounded[0] == rounded[1] else " of ".join(rounded)
