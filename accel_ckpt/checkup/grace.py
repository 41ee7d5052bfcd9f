"""Whether SIGTERM reaches a rank, and how long the rank then lives, as far as its launcher and scheduler show it."""

import os
import re
import shutil
import signal
import subprocess
from typing import NamedTuple

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.launchers import Launcher, launcher_of_this_rank

USUAL_SECONDS = 30
"""The default of torchrun, of SLURM and of Kubernetes."""
_LEAST_SECONDS = 10
REMEDY = "Allow more time after SIGTERM, in the launcher and in the scheduler."
_SLURM_REMEDY = (
    "Ask SLURM for notice of the time limit with `#SBATCH --signal=TERM@300` and srun, or a longer KillWait."
)


class Limit(NamedTuple):
    source: str
    seconds: int
    remedy: str


class Fault(NamedTuple):
    detail: str
    remedy: str


def grace() -> Finding:
    launcher = launcher_of_this_rank()
    limits, faults = [], []
    if launcher and launcher.seconds is not None:
        limits.append(Limit(launcher.name, launcher.seconds, launcher.remedy))
    if launcher and "SIGTERM" not in launcher.passes_on:
        faults.append(Fault(f"SIGTERM to {launcher.name} alone does not reach the ranks.", launcher.remedy))
    if "SLURM_JOB_ID" in os.environ:
        notice = _slurm_notice()
        limits.append(_slurm_limit(notice))
        if notice and not _reaches_the_ranks(notice, launcher):
            remedy = "Use --signal=TERM@SECONDS, or --signal=B:... with a trap that sends SIGTERM to the ranks."
            faults.append(Fault(f"SLURM's --signal={notice} would end the job without a save.", remedy))
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        source = "Kubernetes (a pod cannot see its own setting; assumed)"
        limits.append(Limit(source, USUAL_SECONDS, "Raise the pod's terminationGracePeriodSeconds."))
    return _verdict(limits, faults)


def _verdict(limits: list[Limit], faults: list[Fault]) -> Finding:
    """A signal that is not passed on is only warned of, since the scheduler may signal the ranks themselves."""
    if not limits and not faults:
        return Finding("skip", "No launcher or scheduler is visible.", "Start doctor the way that the job is started.")
    detail = " ".join(fault.detail for fault in faults)
    remedies = [fault.remedy for fault in faults] + [limit.remedy for limit in limits if limit.seconds < USUAL_SECONDS]
    remedy = " ".join(dict.fromkeys(remedies))
    if not limits:
        return Finding("warn", detail, remedy)
    seconds = min(limit.seconds for limit in limits)
    listed = "; ".join(f"{limit.source} {limit.seconds} s" for limit in limits)
    detail = f"{detail} {seconds} s from SIGTERM to SIGKILL: {listed}.".lstrip()
    measured = {"grace": seconds, "grace remedy": " ".join(limit.remedy for limit in limits)}
    if seconds < _LEAST_SECONDS:
        return Finding("fail", f"{detail} That is too short to end a step and save.", remedy, measured)
    return Finding("warn" if remedy else "pass", detail, remedy, measured)


def _slurm_notice() -> str | None:
    """The job's --signal, such as "B:USR1@300"."""
    script = _scontrol("write", "batch_script", os.environ["SLURM_JOB_ID"], "-")
    asked = re.search(r"^#SBATCH.*--signal[= ](\S+)", script, re.MULTILINE)
    return os.environ.get("SBATCH_SIGNAL") or (asked[1] if asked else None)


def _reaches_the_ranks(notice: str, launcher: Launcher | None) -> bool:
    """Whether SLURM's --signal leads to a save. With "B:" it goes to the batch script, whose trap we must trust."""
    flags, _, name = notice.upper().partition("@")[0].rpartition(":")
    if "B" in flags:
        return True
    for saving in (signal.SIGTERM, signal.SIGUSR1):
        if name in (saving.name, saving.name.removeprefix("SIG"), str(saving.value)):
            return launcher is None or saving.name in launcher.passes_on
    return False


def _slurm_limit(notice: str | None) -> Limit:
    """A notice comes before the time limit only, so a job that has one is still preempted by KillWait."""
    kill_wait = re.search(r"^KillWait\s*=\s*(\d+)", _scontrol("show", "config"), re.MULTILINE)
    if not kill_wait:
        return Limit("SLURM (no KillWait is visible; assumed)", USUAL_SECONDS, _SLURM_REMEDY)
    if notice:
        source = f"SLURM's KillWait (--signal={notice} gives notice of the time limit)"
        return Limit(source, int(kill_wait[1]), "For a job that may be preempted, ask for a longer KillWait.")
    return Limit("SLURM's KillWait (no --signal is visible)", int(kill_wait[1]), _SLURM_REMEDY)


def _scontrol(*arguments: str) -> str:
    """Empty where there is nothing to show, as for the script of an interactive job."""
    if not shutil.which("scontrol"):
        return ""
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=20, check=False).stdout
