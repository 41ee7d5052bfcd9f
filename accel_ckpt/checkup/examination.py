"""The list of `doctor`'s checks, and their order."""

import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.checkup import forecast, grace, network, stack, storage, trials
from accel_ckpt.checkup.findings import Check, Checkup, Finding, merge
from accel_ckpt.checkup.forking import run_check
from accel_ckpt.checkup.ranks import Ranks
from accel_ckpt.checkup.site import Site
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.training.log import logger


class Step(NamedTuple):
    name: str
    work: Callable[[Site], Finding]
    remedy: str
    """The advice to give if `work` raises, dies or stalls."""
    needs: tuple[str, ...] = ()
    """It is skipped if one of these steps has failed, since it would only fail in the same way, and as slowly."""
    is_joint: bool = False
    """Whether the ranks wait for each other in it."""
    compare: Callable[[Sequence[Finding]], Sequence[Finding]] = list


_joint = partial(Step, needs=("network", "folder"), is_joint=True)
_REINSTALL = "Install versions of the libraries that the docs list."
STEPS = [
    Step("versions", stack.versions, _REINSTALL, compare=stack.same_on_all),
    Step("private names", stack.private_names, _REINSTALL),
    Step("memory", stack.memory, "Check the job's memory limit, and that each rank has a free GPU."),
    Step("SIGTERM grace", lambda _: grace.grace(), "Look the time up in the scheduler's settings."),
    Step("network", network.network, network.REMEDY, is_joint=True),
    Step("folder", storage.folder, storage.REMEDY),
    _joint("shared folder", storage.sharing, storage.REMEDY),
    _joint("throughput", storage.throughput, storage.REMEDY),
    *(_joint(name, partial(trials.back_end, name), trials.REMEDY) for name in trials.BACK_ENDS),
    _joint("conversion", trials.conversion, trials.REMEDY),
    _joint("mirror", trials.mirror, "Check the mirror's address, and every node's credentials for it."),
]


def examine(ranks: Ranks, top: Path, mirror: Address | None, count: int | None) -> Checkup:
    name = ranks.gather(f"accel_ckpt-doctor-{uuid.uuid4().hex[:12]}")[0]
    mirror_folder = f"{os.fspath(mirror).rstrip('/')}/{name}" if mirror else None
    checks = _run_steps(Site(ranks, top / name, mirror_folder), count)
    if ranks.why_alone:
        detail = f"The ranks did not all meet, so this one went on alone. {ranks.why_alone}"
        checks.insert(0, Check("launch", "fail", detail, f"See the other ranks' logs. {network.REMEDY}"))
    return Checkup(tuple(checks))


def _run_steps(site: Site, count: int | None) -> list[Check]:
    ranks = site.ranks
    checks: list[Check] = []
    measured: dict[str, Any] = {}
    at_start = run_check(ranks, partial(storage.absent_folders, site), storage.REMEDY)[ranks.rank]
    try:
        for step in STEPS:
            if failed := [check.name for check in checks if check.name in step.needs and check.result == "fail"]:
                checks.append(Check(step.name, "skip", f"It needs the {failed[0]}.", f"Fix the {failed[0]} first."))
                continue
            if ranks.rank == 0:
                logger.info(f"Checking: {step.name}")
            findings = run_check(ranks, partial(step.work, site), step.remedy, step.is_joint)
            measured |= findings[ranks.rank].measured
            checks.append(merge(step.name, step.compare(findings)))
        by_rank = ranks.gather(measured)
        checks.append(merge("device memory", [trials.device_memory(by_rank)]))
        if count:
            checks += [merge(name, [finding]) for name, finding in forecast.forecast(count, by_rank)]
        return [*checks, _clear_up(site, at_start)]
    except BaseException:  # An interrupt reaches the ranks at different points, so each clears up by itself.
        _clear_up(Site(Ranks(), site.folder, site.mirror), at_start)
        raise


def _clear_up(site: Site, at_start: Finding) -> Check:
    places = " and ".join(without_secrets(place) for place in (site.folder, site.mirror) if place)
    remedy = f"Remove {places}, if still there."
    first = merge("clean-up", run_check(site.ranks, partial(storage.remove_files, site), remedy))
    absent = at_start.measured.get("absent", [])
    last = merge("clean-up", run_check(site.ranks, partial(storage.remove_rest, site, absent), remedy))
    return first if first.result == "fail" else last
