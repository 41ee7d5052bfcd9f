"""`doctor`: the list of checks, and their order."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from accel_ckpt.checkup import forecast, grace, network, stack, storage, trials
from accel_ckpt.checkup.crew import Crew
from accel_ckpt.checkup.findings import Check, Checkup, Finding, merge
from accel_ckpt.checkup.site import Site
from accel_ckpt.errors import UsageError
from accel_ckpt.store.remote.addresses import Address, is_url, local_path
from accel_ckpt.store.remote.base import without_secrets
from accel_ckpt.training.config import Config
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
    Step("SIGTERM grace", grace.grace, "Look the time up in the scheduler's settings."),
    Step("network", network.network, network.REMEDY, is_joint=True),
    Step("folder", storage.folder, storage.REMEDY),
    Step("shared folder", storage.sharing, storage.REMEDY, _BOTH, True),
    Step("throughput", storage.throughput, storage.REMEDY, _BOTH, True),
    *(Step(name, partial(trials.back_end, name), trials.REMEDY, _BOTH, True) for name in trials.BACK_ENDS),
    Step("conversion", trials.conversion, trials.REMEDY, _BOTH, True),
    Step("mirror", trials.mirror, "Check the mirror's address, and every node's credentials for it.", _BOTH, True),
]


def doctor(folder: Address, *, mirror: Address | None = None, params: int | float | str | None = None) -> Checkup:
    """Checks that checkpoints work here: the libraries, memory, network and folder, and a tiny job on each back end.

    Call it in a process that has not begun to train: alone, or on every rank under torchrun. It works in a temporary
    sub-folder, and removes all that it made. A check that raises, crashes or stalls is reported as failed.

    Args:
        folder: Where the job would keep its checkpoints.
        mirror: A folder or a bucket's URL, for a round trip.
        params: A model's number of parameters, such as "70B", for a forecast of what its saves cost.

    Returns:
        A `Checkup`, the same on all ranks.

    Raises:
        CheckpointError: Only if the call is wrong.

    Example:
        >>> for check in accel_ckpt.doctor("/shared/runs", params="70B").checks:
        ...     print(check.result, check.name, check.detail)
    """
    top, count = local_path(folder).absolute(), None if params is None else forecast.parse_count(params)
    if mirror is not None:
        Config(mirror=mirror)  # It refuses what a job would refuse.
        mirror = mirror if is_url(mirror) else local_path(mirror).absolute()
    if dist.is_initialized() or torch.cuda.is_initialized():
        raise UsageError("doctor starts ranks of its own. Call it before the Accelerator is made or a GPU is used.")
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # The other way to look spoils CUDA for a fork.
        (crew := Crew()).join()
        _preload()
        name = crew.gather(f"accel_ckpt-doctor-{uuid.uuid4().hex[:12]}")[0]
        checks = _examine(Site(crew, top / name, f"{os.fspath(mirror).rstrip('/')}/{name}" if mirror else None), count)
    if crew.loss:
        detail = f"The ranks did not all meet, so this one went on alone. {crew.loss}"
        checks.insert(0, Check("launch", "fail", detail, f"See the other ranks' logs. {network.REMEDY}"))
    crew.leave()
    return Checkup(tuple(checks))


def _examine(site: Site, count: int | None) -> list[Check]:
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
    except BaseException:  # An interrupt reaches the ranks at different points, so each clears up by itself.
        _clear_up(Site(Crew(), site.folder, site.mirror), looked)
        raise
    return [*checks, _clear_up(site, looked)]


def _clear_up(site: Site, looked: Finding) -> Check:
    places = " and ".join(without_secrets(place) for place in (site.folder, site.mirror) if place)
    remedy = f"Remove {places}, if still there."
    first = merge("clean-up", site.crew.run(partial(storage.remove_files, site), remedy))
    absent = looked.measured.get("absent", [])
    last = merge("clean-up", site.crew.run(partial(storage.remove_rest, site, absent), remedy))
    return first if first.result == "fail" else last


def _preload() -> None:
    """Spares each check's process the seconds that these take to import."""
    modules = ["accel_ckpt.training.frontends.accelerate.manager", "accel_ckpt.commands.convert", "torch._dynamo"]
    modules += ["torch.distributed.checkpoint.state_dict"]
    if not torch.cuda.is_available():  # Some releases start CUDA as they are imported.
        modules += ["deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer", "transformers.trainer"]
    with _printing_to_stderr():
        for module in modules:
            with suppress(Exception):  # The check that needs the module meets the same error, and reports it.
                import_module(module)


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
