"""The command line against the stock converters, cp and cat. Whole processes, with the source in the page cache."""

import os
import shutil
import subprocess
import sys

from .measure import ACCEL_CKPT, BIN, report, side_by_side


def workload(work, name, *recipe):
    if not (work / name).exists():
        subprocess.run([sys.executable, "-m", "benchmarks.workloads", work / name, *(recipe or [name])], check=True)
    return work / name


def convert(work, ram):
    source, out = workload(work, "zero3"), ram / "out"
    subprocess.run([ACCEL_CKPT, "convert", source, work / "fp32", "--dtype", "float32", "--force"], check=True)

    def ours(target, *flags):
        return [ACCEL_CKPT, "convert", source, target, *flags]

    commands = {
        "accel-ckpt convert": ours(out, "--dtype", "float32"),
        "cp": ["cp", "-r", work / "fp32", out],
        "zero_to_fp32.py": [sys.executable, source / "zero_to_fp32.py", source, out, "--safe_serialization"],
        "accel-ckpt convert --config": ours(out, "--dtype", "float32", "--config", work / "config"),
    }
    side_by_side({"cp": commands["cp"]}, out, 2)  # Warms the page cache and the RAM disk's pages.
    report("ZeRO-3 to float32, RAM disk", side_by_side(commands, out))
    commands = {"accel-ckpt convert": ours(work / "out", "--dtype", "float32")}
    commands["cp"] = ["cp", "-r", "--reflink=never", work / "fp32", work / "out"]
    report("ZeRO-3 to float32, disk, both flushed", side_by_side(commands, work / "out", flush=True))
    commands = {"accel-ckpt convert": ours(out, "--dtype", "bfloat16")}
    commands["zero_to_torch.py"] = [sys.executable, source / "zero_to_torch.py", source, out, "--dtype", "bfloat16"]
    report("ZeRO-3 to bfloat16, RAM disk", side_by_side(commands, out))
    commands = {"accel-ckpt verify": [ACCEL_CKPT, "verify", source]}
    commands["cat"] = ["sh", "-c", 'cat "$0"/pytorch_model/* > /dev/null', source]
    report("verify", side_by_side(commands, out))
    shutil.rmtree(work / "fp32")
    tensor_parallel(work, ram)


def tensor_parallel(work, ram):
    """Both hold only masters, in two files. AutoTP has cut a third of them through their rows."""
    sources = {"AutoTP": workload(work, "autotp", "autotp", "400M", "2")}
    sources["plain ZeRO-3"] = workload(work, "400M-2", "synthetic", "400M", "2")
    commands = {
        f"accel-ckpt convert, {name}": [ACCEL_CKPT, "convert", source, ram / "out", "--dtype", "float32"]
        for name, source in sources.items()
    }
    report("AutoTP to float32, RAM disk", side_by_side(commands, ram / "out"))
    for source in sources.values():
        shutil.rmtree(source)


def dcp(work, ram):
    source, out = workload(work, "fsdp") / "pytorch_model_fsdp_0", ram / "out"
    commands = {"accel-ckpt convert": [ACCEL_CKPT, "convert", source, out]}
    commands["merge_fsdp_weights"] = [BIN / "accelerate", "merge-weights", source, out]
    report("DCP to float32, RAM disk", side_by_side(commands, out))
    shutil.rmtree(work / "fsdp")


def memory(work, ram):
    for size, world in (("400M", "256"), ("4B", "2")):
        source = workload(work, f"{size}-{world}", "synthetic", size, world)
        commands = {"accel-ckpt convert": [ACCEL_CKPT, "convert", source, work / "out"]}
        report(f"{size} on {world} ranks, ulimit -n 256", side_by_side(commands, work / "out", 1, open_files=256))
        shutil.rmtree(source)
    source = workload(work, "lora-1024", "lora", "1024")
    commands = {"accel-ckpt convert": [ACCEL_CKPT, "convert", source, work / "out"]}
    report("LoRA with 700 frozen tensors on 1,024 ranks", side_by_side(commands, work / "out", 1, open_files=256))
    shutil.rmtree(source)


def universal(work, ram):
    source, out = workload(work, "zero3"), work / "out"
    stock = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--input_folder", source / "pytorch_model"]
    commands = {"accel-ckpt convert --to universal": [ACCEL_CKPT, "convert", source, out, "--to", "universal"]}
    commands["ds_to_universal"] = [*stock, "--output_folder", out / "tag"]
    report("ZeRO-3 to universal, disk, both flushed", side_by_side(commands, out, flush=True))


def recover(work, ram):
    """A shard has lost its end, and with it its directory."""
    source, broken = workload(work, "zero3"), work / "broken"
    shutil.copytree(source, broken)
    shard = next(broken.rglob("*rank_1*optim_states.pt"))
    os.truncate(shard, shard.stat().st_size - 500)
    commands = {"accel-ckpt recover": [ACCEL_CKPT, "recover", broken, work / "out"]}
    commands["cp"] = ["cp", "-r", "--reflink=never", broken, work / "out"]
    report("recover, disk, both flushed", side_by_side(commands, work / "out", 1, flush=True))
    shutil.rmtree(broken)


def merge(work, ram):
    script, source, out = [sys.executable, "-m", "benchmarks.merging"], work / "lora-400M", ram / "out"
    subprocess.run([*script, "adapter", source], check=True)
    commands = {"accel-ckpt convert --merge-lora": [ACCEL_CKPT, "convert", source / "adapter", out, "--merge-lora"]}
    commands["PEFT's load, merge and save"] = [*script, "peft", source / "adapter", out]
    commands["cp of the base"] = ["cp", "-r", source / "base", out]
    side_by_side({"cp": commands["cp of the base"]}, out, 2)
    report("LoRA into a bfloat16 base, RAM disk", side_by_side(commands, out))
    shutil.rmtree(source)


def average(work, ram):
    """Against cat of two checkpoints' weights and cp of the third's."""
    plain = 'cat "$0"/checkpoint-[12]/* > /dev/null && cp -r --reflink=never "$0"/checkpoint-3 "$1"'
    for dtype in ("bfloat16", "float32"):
        subprocess.run([sys.executable, "-m", "benchmarks.merging", "run", run := work / "three", dtype], check=True)
        for place, out in (("RAM disk", ram / "out"), ("disk, both flushed", work / "out")):
            commands = {"accel-ckpt convert --average 3": [ACCEL_CKPT, "convert", run, out, "--average", "3"]}
            commands["cat and cp"] = ["sh", "-c", plain, run, out]
            side_by_side({"cp": commands["cat and cp"]}, out, 2)
            report(f"The mean of three in {dtype}, {place}", side_by_side(commands, out, flush=out.parent == work))
        shutil.rmtree(run)


def passes(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.passes", ram / "saved"], check=True)


def training(work, ram):
    for size in ("400M", "40M"):
        subprocess.run([sys.executable, "-m", "benchmarks.training", size, work / "saved"], check=True)


def stalls(work, ram):
    for size in ("400M", "40M"):
        subprocess.run([sys.executable, "-m", "benchmarks.stalls", size, work / "saved"], check=True)


def scale(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.scale", work / "scale"], check=True)


def remote(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.remote", work / "remote"], check=True)


def bucket(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.bucket", work / "bucket"], check=True)


def stored_plan(work, ram):
    """Our own checkpoint with its config."""
    source, out = workload(work, "ours"), ram / "out"
    commands = {"accel-ckpt convert, ours with its config": [ACCEL_CKPT, "convert", source, out]}
    commands["accel-ckpt convert, stock without one"] = [ACCEL_CKPT, "convert", workload(work, "zero3"), out]
    commands["cp"] = ["cp", "-r", source / "unsharded/model", out]
    report("ZeRO-3 to bfloat16 by the stored plan, RAM disk", side_by_side(commands, out))
    commands = {"accel-ckpt verify": [ACCEL_CKPT, "verify", source]}
    commands["cat"] = ["sh", "-c", 'cat "$0"/pytorch_model/* "$0"/unsharded/model/* > /dev/null', source]
    report("verify, ours", side_by_side(commands, out))
    shutil.rmtree(source)


def nodes(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.training", "400M", work / "saved", "two_nodes"], check=True)


def ranks(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.ranks", ram / "ranks"], check=True)


def moves(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.moves", "400M", work / "moves"], check=True)


def streams(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.streams", work / "streams"], check=True)


def restarts(work, ram):
    subprocess.run([sys.executable, "-m", "benchmarks.restarts", work / "restarts"], check=True)
