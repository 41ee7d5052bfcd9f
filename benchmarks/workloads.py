"""The checkpoints that the benchmarks read. Run as a script, so that the measuring process stays small."""

import io
import re
import sys
from pathlib import Path

import torch
import transformers

from accel_ckpt import CheckpointManager
from tests.support.jobs import Job
from tests.support.ranks import run_ranks

SIZES = {
    "400M": {"hidden_size": 1024, "intermediate_size": 3200, "num_hidden_layers": 24, "num_attention_heads": 16},
    "40M": {"hidden_size": 384, "intermediate_size": 1152, "num_hidden_layers": 8, "num_attention_heads": 6},
    "4B": {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 34, "num_attention_heads": 24},
}
BUCKETS = {"zero": {"reduce_bucket_size": 20_000_000, "stage3_prefetch_bucket_size": 20_000_000}}


def llama(size, device="cpu"):
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES[size]))


def trained_job(size, backend="zero3"):
    torch.manual_seed(0)
    job = Job(backend, model=llama(size), config=BUCKETS if backend.startswith("zero") else None)
    job.train(1)
    return job


def stock_checkpoint(folder, backend):
    job = trained_job("400M", backend)
    job.accelerator.save_state(folder)
    if job.rank == 0:
        job.module.config.save_pretrained(folder.parent / "config")


def our_checkpoint(folder):
    CheckpointManager(trained_job("400M").accelerator, convert_on="all").save_state(folder)


def shapes_of(size):
    return {name: parameter.shape for name, parameter in llama(size, "meta").named_parameters()}


def synthetic_checkpoint(folder, shapes, world, part=0, **recorded):
    """ZeRO-3's files with zeros for masters and no moments: shapes that this machine could not train."""
    flat = torch.zeros(sum(-(-shape.numel() // world) for shape in shapes.values()))
    model = {
        "module": dict.fromkeys(shapes, torch.empty(0).bfloat16()),
        "param_shapes": [shapes],
        "dp_world_size": world,
        **recorded,
    }
    optimizer = {"zero_stage": 3, "partition_count": world, "fp32_flat_groups": [flat]}
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(world):
        torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_{part:02d}_model_states.pt")
        torch.save(
            {"optimizer_state_dict": optimizer}, folder / f"zero_pp_rank_{rank}_mp_rank_{part:02d}_optim_states.pt"
        )


def lora_checkpoint(folder, world, trained=10, frozen=700):
    """ZeRO-3's files, in which every rank has a fragment of each frozen tensor. They are alike, so links will do."""
    shape = torch.Size([world, 4])
    shapes = {f"layers.{index}.lora_A.weight": shape for index in range(trained)}
    base = {f"layers.{index}.weight": shape for index in range(frozen)}
    model = {
        "module": {name: torch.empty(0).bfloat16() for name in shapes | base},
        "param_shapes": [shapes],
        "frozen_param_shapes": base,
        "frozen_param_fragments": {name: torch.full([4], index).bfloat16() for index, name in enumerate(base)},
        "dp_world_size": world,
    }
    optimizer = {"zero_stage": 3, "partition_count": world, "fp32_flat_groups": [torch.zeros(4 * trained)]}
    folder.mkdir(parents=True)
    for kind, state in (("model", model), ("optim", {"optimizer_state_dict": optimizer})):
        first, *others = (folder / f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in range(world))
        torch.save(state, content := io.BytesIO())  # Or the archive would bear the first file's name.
        first.write_bytes(content.getvalue())
        for other in others:
            other.hardlink_to(first)


def autotp_checkpoint(folder, shapes, degree):
    """The same, as AutoTP splits a Llama, with DeepSpeed's own affine maps."""
    from deepspeed.checkpoint.affine import contiguous_split_map, replicated_map

    maps = {name: replicated_map(shape, degree) for name, shape in shapes.items()}
    for name in filter(re.compile(r"_proj\.").search, shapes):
        axis = int(name.endswith(("o_proj.weight", "down_proj.weight")))
        maps[name] = contiguous_split_map(shapes[name], [shapes[name][axis] // degree] * degree, axis)
    entries = {f"^{re.escape(name)}$": affine_map.to_dict() for name, affine_map in maps.items()}
    info = {"affine_map": {"version": 1, "params": entries}}
    for part in range(degree):
        local = {name: torch.Size(affine_map.shard_shapes[part]) for name, affine_map in maps.items()}
        synthetic_checkpoint(folder, local, 1, part, mp_world_size=degree, universal_checkpoint_info=info)


if __name__ == "__main__":
    target, kind, *shape = Path(sys.argv[1]), *sys.argv[2:]
    if kind == "synthetic":
        synthetic_checkpoint(target, shapes_of(shape[0]), int(shape[1]))
    elif kind == "autotp":
        autotp_checkpoint(target, shapes_of(shape[0]), int(shape[1]))
    elif kind == "lora":
        lora_checkpoint(target, int(shape[0]))
    elif kind == "ours":
        run_ranks(our_checkpoint, 2, target, deadline=900)
    else:
        run_ranks(stock_checkpoint, 2, target, kind, deadline=900)
