"""Checks of the libraries and of the host's memory."""

import platform
import time
from collections.abc import Sequence
from importlib import import_module, metadata
from importlib.util import find_spec

import torch

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.site import Site
from accel_ckpt.cores import local_ranks
from accel_ckpt.errors import first_few, size_text
from accel_ckpt.training.staging.memory import available_memory
from accel_ckpt.versions import release_numbers

TESTED = {
    "torch": ("2.6", "2.13"),
    "accelerate": ("1.6", "1.16"),
    "deepspeed": ("0.16.4", "0.20"),
    "transformers": ("4.57", "5.27"),
}
"""The oldest and the newest release of each library that the tests run on."""
_SAMPLE_BYTES = 64 << 20


def has_deepspeed() -> bool:
    return find_spec("deepspeed") is not None


def skip_without_transformers() -> Finding | None:
    return None if find_spec("transformers") else Finding("skip", "It needs transformers.", "pip install transformers")


def versions(_: Site) -> Finding:
    found = {name: metadata.version(name) for name in TESTED if find_spec(name)}
    detail = ", ".join(map(" ".join, {"Python": platform.python_version(), **found}.items())) + "."
    old = [name for name in found if release_numbers(found[name]) < release_numbers(TESTED[name][0])]
    new = [name for name in found if release_numbers(found[name])[:2] > release_numbers(TESTED[name][1])]
    absent = [name for name in TESTED if name not in found and name != "deepspeed"]
    for fault, names in (("Not installed", absent), ("Too old", old)):
        if wanted := " ".join(f"'{name}>={TESTED[name][0]}'" for name in names):
            return Finding("fail", f"{detail} {fault}: {first_few(names)}.", f"pip install {wanted}")
    if new:
        tested = ", ".join(f"{name} {TESTED[name][1]}" for name in new)
        remedy = f"It may work all the same. If a check below fails, install {tested}."
        return Finding("warn", f"{detail} Not tested with this {first_few(new)}.", remedy)
    return Finding("pass", detail)


def same_on_all(findings: Sequence[Finding]) -> Sequence[Finding]:
    if others := [rank for rank, finding in enumerate(findings) if finding.detail != findings[0].detail]:
        detail = f"Rank 0 has {findings[0].detail} Rank {others[0]} has {findings[others[0]].detail}"
        return [Finding("fail", detail, "Use the same environment on all nodes.")]
    return findings


def private_names(site: Site) -> Finding:
    if skipped := skip_without_transformers():
        return skipped
    from accelerate import Accelerator

    from accel_ckpt.training.backends.deepspeed.internals import require_library
    from accel_ckpt.training.frontends.accelerate.internals import require_libraries
    from accel_ckpt.training.frontends.trainer.internals import require_hooks

    require_hooks()
    if has_deepspeed():
        import_module("deepspeed")
        require_library()
    site.keep_alone()
    require_libraries(Accelerator(cpu=True))
    libraries = "Accelerate, Trainer and DeepSpeed" if has_deepspeed() else "Accelerate and Trainer"
    return Finding("pass", f"{libraries} have every private name that accel_ckpt uses.")


def memory(site: Site) -> Finding:
    """What each rank may use, and how fast a snapshot fills it while the machine's other ranks do the same."""
    share = available_memory() // local_ranks()
    detail, measured = f"{size_text(share)} of host memory is free for each rank", {"memory": share}
    if share < 4 * _SAMPLE_BYTES:
        return Finding("fail", f"{detail}.", "Raise the job's memory limit, or run fewer ranks on a node.", measured)
    source = torch.ones(_SAMPLE_BYTES, dtype=torch.uint8, device=site.device())
    target, refusal = torch.ones(_SAMPLE_BYTES, dtype=torch.uint8), None
    if source.is_cuda:
        try:
            target = target.pin_memory()
        except RuntimeError as error:
            refusal = str(error).partition("\n")[0]
        torch.cuda.synchronize()
    started, copied = time.monotonic(), 0
    while (seconds := time.monotonic() - started) < 0.3 or not copied:
        copied += target.copy_(source).nbytes
    rates = {**measured, "copy_rate": copied / seconds}
    detail += f". A copy from {source.device} to it runs at {size_text(copied / seconds)}/s."
    if refusal:
        remedy = "Raise the limit on locked memory (`ulimit -l`); until then background saves stall for longer."
        return Finding("warn", f"{detail} It cannot be pinned: {refusal}", remedy, rates)
    return Finding("pass", detail, measured=rates)
