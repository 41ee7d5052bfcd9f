"""How long a rank lives after SIGTERM, as far as its launcher and its scheduler show it."""

import os
import re
import shutil
import subprocess

import psutil

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.site import Site

USUAL_SECONDS = 30
"""The default of torchrun, of SLURM and of Kubernetes."""
_LEAST_SECONDS = 10
REMEDY = (
    "Allow more time after SIGTERM, in each that applies: --shutdown-timeout for torchrun, "
    "`#SBATCH --signal` ahead of SLURM's time limit, terminationGracePeriodSeconds in Kubernetes."
)


def grace(_: Site) -> Finding:
    limits = dict(filter(None, (_torchrun(), _slurm(), _kubernetes())))
    if not limits:
        return Finding("skip", "No launcher or scheduler is visible.", "Start doctor the way that the job is started.")
    seconds = min(limits.values())
    detail = f"{seconds} s from SIGTERM to SIGKILL: " + "; ".join(f"{by} {n} s" for by, n in limits.items()) + "."
    if seconds < _LEAST_SECONDS:
        return Finding("fail", f"{detail} That is too short to end a step and save.", REMEDY, {"grace": seconds})
    if seconds < USUAL_SECONDS:
        return Finding("warn", detail, REMEDY, {"grace": seconds})
    return Finding("pass", detail, measured={"grace": seconds})


def _torchrun() -> tuple[str, int] | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    from torch.distributed.launcher.api import LaunchConfig

    for launcher in psutil.Process().parents()[:2]:  # The rank's own process, and what started that.
        if given := re.search(r" --shutdown[-_]timeout[= ](\d+)", " ".join(launcher.cmdline())):
            return "torchrun", int(given[1])
    # It reads the variable as the launcher did, in those releases of torch that have one.
    return "torchrun", getattr(LaunchConfig(1, 1, 1), "shutdown_timeout", USUAL_SECONDS)


def _slurm() -> tuple[str, int] | None:
    """A notice by --signal comes before the time limit only, so a job that has one is still preempted by KillWait."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    if not shutil.which("scontrol"):
        return "SLURM (no scontrol here; assumed)", USUAL_SECONDS
    script = _scontrol("write", "batch_script", job, "-")
    asked = re.search(r"^#SBATCH.*--signal[= ](\S+)", script, re.MULTILINE)
    option = asked[1] if asked else os.environ.get("SBATCH_SIGNAL")
    notice = f"--signal={option} gives notice of the time limit" if option else "no --signal is visible"
    if kill_wait := re.search(r"^KillWait\s*=\s*(\d+)", _scontrol("show", "config"), re.MULTILINE):
        return f"SLURM's KillWait ({notice})", int(kill_wait[1])
    return "SLURM (scontrol shows no KillWait; assumed)", USUAL_SECONDS


def _scontrol(*arguments: str) -> str:
    """Empty where there is nothing to show, as for the script of an interactive job."""
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=20, check=False).stdout


def _kubernetes() -> tuple[str, int] | None:
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return None
    return "Kubernetes (a pod cannot see its own setting; assumed)", USUAL_SECONDS
