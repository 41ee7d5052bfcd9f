"""Checks that train a tiny model: on each back end, through a conversion, and by way of the mirror."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_ckpt.checkup.findings import Finding
from accel_ckpt.checkup.site import TIMEOUT, Site
from accel_ckpt.checkup.stack import has_deepspeed, skip_without_transformers
from accel_ckpt.errors import first_few, size_text
from accel_ckpt.training.cluster.nodes import find_nodes
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.versions import fsdp2_runs_on_cpu

BACK_ENDS = ("DDP", "ZeRO-2", "ZeRO-3", "FSDP1", "FSDP2")
MODES: list[Any] = [False, True, "overlap"]
"""The values of `background`."""
REMEDY = "Do not rely on this until it passes. Fix any failure above; if there is none, report this output."
_WIDTH, _LAYERS = 256, 4
_MODEL_BYTES = 4 * _WIDTH * (_WIDTH + 1) * _LAYERS
_WORKSPACE_BYTES = 64 << 20
"""What a save may take on the device, whatever the model's size."""


class TinyJob:
    def __init__(self, site: Site, back_end: str) -> None:
        self.accelerator = _accelerator(site, back_end)
        torch.manual_seed(0)
        self._module = nn.Sequential(*(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(_LAYERS)))
        optimizer = torch.optim.AdamW(self._module.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick / 10))
        self._model, self._optimizer, self._schedule = self.accelerator.prepare(self._module, optimizer, schedule)
        torch.manual_seed(1 + site.ranks.rank)
        self.train()

    def train(self) -> list[float]:
        """The batches come from the device's generator, so equal losses also show that its state is restored."""
        losses = []
        for _ in range(3):
            batch = torch.randn(2, _WIDTH, device=self.accelerator.device)
            loss = nn.functional.mse_loss(self._model(batch), batch)
            self.accelerator.backward(loss)
            self._optimizer.step()
            self._schedule.step()
            self._optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def manager(self, root: Path, **options: Any) -> Any:
        from accel_ckpt.training.frontends.manager import CheckpointManager

        return CheckpointManager(self.accelerator, root, timeout=TIMEOUT, **options)

    def weights(self) -> dict[str, torch.Tensor]:
        """Under ZeRO-3 or FSDP2, as that library itself gathers them."""
        named: dict[str, Any] = dict(self._module.named_parameters())
        if self.accelerator.distributed_type == "DEEPSPEED":
            from deepspeed.utils import safe_get_full_fp32_param

            return {name: safe_get_full_fp32_param(parameter).cpu() for name, parameter in named.items()}
        return {name: parameter.full_tensor().cpu() for name, parameter in named.items()}


def _accelerator(site: Site, back_end: str) -> Any:
    from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin

    is_zero = back_end.startswith("ZeRO")
    if is_zero:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    state = site.start_ranks(uses_deepspeed=is_zero)
    if is_zero:
        sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 100_000)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 1,
            "zero_optimization": {"stage": int(back_end[-1]), "stage3_param_persistence_threshold": 0, **sizes},
        }
        return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
    if back_end == "DDP":
        return Accelerator(cpu=state.device.type == "cpu")
    state.distributed_type = DistributedType.MULTI_GPU  # Accelerate offers FSDP to no CPU ranks, where FSDP2 works.
    settings = {"use_orig_params": True} if back_end == "FSDP1" else {}
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=int(back_end[-1]), state_dict_type="SHARDED_STATE_DICT", **settings
    )
    return Accelerator(fsdp_plugin=plugin)


def _reason_to_skip(name: str, site: Site) -> Finding | None:
    if name.startswith("ZeRO") and not has_deepspeed():
        return Finding("skip", "DeepSpeed is not installed.", "If the job uses it: pip install deepspeed")
    if name != "DDP" and (skipped := skip_without_transformers()):
        return skipped
    if site.device().type != "cuda" and (name == "FSDP1" or (name == "FSDP2" and not fsdp2_runs_on_cpu())):
        return Finding("skip", f"{name} needs a GPU.", "If the job uses it, run doctor on the GPU nodes.")
    return None


def back_end(name: str, site: Site) -> Finding:
    if skipped := _reason_to_skip(name, site):
        return skipped
    job = TinyJob(site, name)
    on_gpu = site.device().type == "cuda"
    peaks = []
    for mode in MODES:
        with job.manager(site.folder / f"{name}-{mode}", background=mode) as checkpoints:
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated() if on_gpu else 0
            saved = checkpoints.save_state()
            if on_gpu:
                peaks.append(torch.cuda.max_memory_allocated() - before)
            unbroken = job.train()
            checkpoints.load_state(saved)
            if (resumed := job.train()) != unbroken:
                return Finding("fail", f"With background={mode!r}, {_unequal(resumed, unbroken)}", REMEDY)
    detail = f"Saved, trained on and reloaded with equal losses, with background={first_few(map(repr, MODES))}."
    return Finding("pass", detail, measured={f"peak {name}": max(peaks)} if peaks else {})


def _unequal(resumed: list[float], unbroken: list[float]) -> str:
    return f"the losses after a reload are {resumed}, not {unbroken}."


def device_memory(ranks: Sequence[dict[str, Any]]) -> Finding:
    """From what `back_end` has measured on each rank."""
    peaks = {name: [rank[f"peak {name}"] for rank in ranks if f"peak {name}" in rank] for name in BACK_ENDS}
    if not (highest := {name: max(found) for name, found in peaks.items() if found}):
        return Finding("skip", "No save ran on a GPU.", "Run doctor on the GPU nodes.")
    listed = ", ".join(f"{name} {size_text(peak)}" for name, peak in highest.items())
    detail = f"At its peak, the save of a model of {size_text(_MODEL_BYTES)} took: {listed}."
    if max(highest.values()) > _WORKSPACE_BYTES:
        return Finding("fail", detail, "A job that fills its GPUs may run out of memory in a save. Report this output.")
    return Finding("pass", detail)


def conversion(site: Site) -> Finding:
    from safetensors.torch import load_file

    from accel_ckpt.commands.convert import convert

    name = "ZeRO-3" if has_deepspeed() else "FSDP2"
    if skipped := _reason_to_skip(name, site):
        return skipped
    job = TinyJob(site, name)
    with job.manager(site.folder / "conversion") as checkpoints:
        saved = checkpoints.save_state()
    live, outputs = job.weights(), {"the unsharded copy": saved / "unsharded" / "model"}
    is_split = find_nodes("doctor", saved, Cluster.of_job(TIMEOUT)).is_split
    if site.ranks.rank:
        return Finding("pass", "Rank 0 compares.")
    if not is_split:  # The command needs all ranks' files in one folder.
        outputs["the output of `convert`"] = Path(convert(saved, site.folder / "converted").path)
    for what, folder in outputs.items():
        written = load_file(folder / "model.safetensors")
        if wrong := [key for key, tensor in live.items() if key not in written or not written[key].equal(tensor)]:
            return Finding("fail", f"In {what}, {first_few(wrong)} differ from the live weights.", REMEDY)
    return Finding("pass", f"All {len(live)} tensors of a {name} model are exact in {' and in '.join(outputs)}.")


def mirror(site: Site) -> Finding:
    if site.mirror is None:
        return Finding("skip", "No mirror was named.", "If the job has one, give --mirror URL.")
    job = TinyJob(site, "DDP")
    with job.manager(site.folder / "mirrored", mirror=site.mirror) as checkpoints:
        checkpoints.save_state()
    unbroken = job.train()
    with job.manager(site.folder / "fetched", mirror=site.mirror) as checkpoints:
        if checkpoints.resume() is None:
            return Finding("fail", "The upload ended, but a resume does not find it.", "Allow the job to list it.")
    if (resumed := job.train()) != unbroken:
        return Finding("fail", f"From the mirror, {_unequal(resumed, unbroken)}", REMEDY)
    return Finding("pass", "Uploaded, then resumed into an empty folder with equal losses.")
