"""What a check finds on one rank, and the report that all ranks' findings make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from accel_ckpt.errors import first_few

Result = Literal["pass", "warn", "fail", "skip"]
_WORST_FIRST: tuple[Result, ...] = ("fail", "warn", "pass", "skip")


@dataclass(frozen=True)
class Check:
    """One line of `doctor`'s report.

    Attributes:
        name: What was checked.
        result: "pass", "warn", "fail" or "skip": the worst of any rank.
        detail: What was seen.
        remedy: The next step. Empty if the check passed.
    """

    name: str
    result: Result
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class Checkup:
    """The outcome of `doctor`, the same on all ranks.

    Attributes:
        checks: Each `Check`, in the order in which they ran.
    """

    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(check.result != "fail" for check in self.checks)


@dataclass(frozen=True)
class Finding:
    result: Result
    detail: str
    remedy: str = ""
    measured: Mapping[str, Any] = field(default_factory=dict)
    """Measurements for later checks, such as the forecast."""
    is_knock_on: bool = False
    """Whether this failure only followed from another rank's, in a check that they ran together."""


def merge(name: str, findings: Sequence[Finding]) -> Check:
    """The worst finding, with its ranks if not all have it."""
    own = {rank: finding for rank, finding in enumerate(findings) if not finding.is_knock_on}
    own = own or dict(enumerate(findings))  # The rank that failed first has been lost since.
    worst = min(own.values(), key=lambda finding: _WORST_FIRST.index(finding.result))
    ranks = [rank for rank, finding in own.items() if finding.result == worst.result]
    is_everywhere = len(ranks) == len(findings) or all(finding.detail == worst.detail for finding in findings)
    detail = worst.detail
    if not (is_everywhere or worst.result == "pass" or detail.startswith("Rank ")):
        detail = f"Rank {first_few(ranks)}: {detail}"
    return Check(name, worst.result, detail, worst.remedy)
