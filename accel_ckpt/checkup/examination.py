"""The list of `doctor`'s checks, and their order."""

import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accel_ckpt.checkup import forecast, grace, network, stack, storage, trials
from accel_ckpt.checkup.crew import Crew
from accel_ckpt.checkup.findings import Check, Checkup, Finding, merge
from accel_ckpt.checkup.site import Site
from accel_ckpt.store.remote.addresses import Address
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.training.log import logger


class Step(NamedTuple):
    name: str
    work: Callable[[Site], Finding]
    remedy: str
    """If `work` raises, dies or stalls."""
    needs: tuple[str, ...] = ()
    """If one of these has failed, this would only fail in the same way, and perhaps as slowly."""
    is_joint: bool = False
    compare: Callable[[Sequence[Finding]], Sequence[Finding]] = list


_BOTH = ("network", "folder")
_REINSTALL = "Install versions of the libraries that the docs list."
STEPS = [
    Step("versions", stack.versions, _REINSTALL, compare=stack.same_on_all),
    Step("private names", stack.private_names, _REINSTALL),
    Step("memory", stack.memory, "Check the job's memory limit, and that each rank has a free GPU."),
    Step("SIGTERM grace", lambda _: grace.grace(), "Look the time up in the scheduler's settings."),
    Step("network", network.network, network.REMEDY, is_joint=True),
    Step("folder", storage.folder, storage.REMEDY),
    Step("shared folder", storage.sharing, storage.REMEDY, _BOTH, True),
    Step("throughput", storage.throughput, storage.REMEDY, _BOTH, True),
    *(Step(name, partial(trials.back_end, name), trials.REMEDY, _BOTH, True) for name in trials.BACK_ENDS),
    Step("conversion", trials.conversion, trials.REMEDY, _BOTH, True),
    Step("mirror", trials.mirror, "Check the mirror's address, and every node's credentials for it.", _BOTH, True),
]


def examine(crew: Crew, top: Path, mirror: Address | None, count: int | None) -> Checkup:
    name = crew.gather(f"accel_ckpt-doctor-{uuid.uuid4().hex[:12]}")[0]
    checks = _run_steps(Site(crew, top / name, f"{os.fspath(mirror).rstrip('/')}/{name}" if mirror else None), count)
    if crew.loss:
        detail = f"The ranks did not all meet, so this one went on alone. {crew.loss}"
        checks.insert(0, Check("launch", "fail", detail, f"See the other ranks' logs. {network.REMEDY}"))
    return Checkup(tuple(checks))


def _run_steps(site: Site, count: int | None) -> list[Check]:
    crew, checks = site.crew, list[Check]()
    measured: dict[str, Any] = {}
    looked = crew.run(partial(storage.absent_folders, site), storage.REMEDY)[crew.rank]
    try:
        for step in STEPS:
            if failed := [check.name for check in checks if check.name in step.needs and check.result == "fail"]:
                checks.append(Check(step.name, "skip", f"It needs the {failed[0]}.", f"Mend the {failed[0]} first."))
                continue
            if crew.rank == 0:
                logger.info(f"Checking: {step.name}")
            findings = crew.run(partial(step.work, site), step.remedy, step.is_joint)
            measured |= findings[crew.rank].measured
            checks.append(merge(step.name, step.compare(findings)))
        ranks = crew.gather(measured)
        derived = [("device memory", trials.device_memory(ranks)), *(forecast.forecast(count, ranks) if count else ())]
        checks += [merge(name, [finding]) for name, finding in derived]
        return [*checks, _clear_up(site, looked)]
    except BaseException:  # An interrupt reaches the ranks at different points, so each clears up by itself.
        _clear_up(Site(Crew(), site.folder, site.mirror), looked)
        raise


def _clear_up(site: Site, looked: Finding) -> Check:
    places = " and ".join(without_secrets(place) for place in (site.folder, site.mirror) if place)
    remedy = f"Remove {places}, if still there."
    first = merge("clean-up", site.crew.run(partial(storage.remove_files, site), remedy))
    absent = looked.measured.get("absent", [])
    last = merge("clean-up", site.crew.run(partial(storage.remove_rest, site, absent), remedy))
    return first if first.result == "fail" else last
