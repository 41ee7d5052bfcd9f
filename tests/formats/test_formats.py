"""Every format's reader, against the values that the live model held."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt.dtypes import BY_NAME
from accel_ckpt.export.hf.torch_tensors import LiveTensor, to_torch
from accel_ckpt.view import cast
from tests.support import files, jobs
from tests.support.files import DATA
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_fsdp2_full_state, needs_zero_option
from tests.support.ranks import run_ranks

ZERO_SAMPLES = sorted(path.name for path in DATA.glob("ds*"))
DCP_SAMPLES = ["dcp-torch-w2", "dcp-olmo-core-w3"]


def converted(source, folder, **options):
    accel_ckpt.convert(source, folder / "converted", force=True, **options)
    return load_file(folder / "converted/model.safetensors")


def read_all(source, role="weights"):
    checkpoint = accel_ckpt.open_checkpoint(source)
    return {name: to_torch(checkpoint.read(name, role=role)) for name in checkpoint.tensors(role=role)}


@pytest.mark.parametrize("name", ZERO_SAMPLES)
def test_deepspeed_samples_convert_bit_for_bit(tmp_path, name):
    source, expected = DATA / name / "checkpoint", load_file(DATA / name / "weights.safetensors")
    expected["head.weight"] = expected["embed.weight"]
    assert_same_tensors(read_all(source), expected)
    widened = {key: t.float() if t.is_floating_point() else t for key, t in expected.items()}
    assert_same_tensors(converted(source, tmp_path, dtype="fp32"), widened)
    assert_same_tensors({"w": converted(source, tmp_path)["head.weight"]}, {"w": expected["head.weight"].bfloat16()})
    moments = {f"{key}.{role}": t for role in ("exp_avg", "exp_avg_sq") for key, t in read_all(source, role).items()}
    assert_same_tensors(moments, load_file(DATA / name / "optimizer.safetensors"))
    assert accel_ckpt.verify(source).ok


@pytest.mark.parametrize("name", DCP_SAMPLES)
def test_dcp_samples_convert_bit_for_bit(tmp_path, name):
    expected = load_file(DATA / name / "weights.safetensors")
    assert_same_tensors(converted(DATA / name / "step2", tmp_path), expected)
    output = accel_ckpt.convert(DATA / name, tmp_path / "hf", config=DATA / name / "model").path
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(output).state_dict(), expected)
    assert read_all(DATA / name / "step2", "exp_avg").keys() == expected.keys()
    assert accel_ckpt.verify(DATA / name / "step2").ok


def stock_save(folder, backend, config, optimizer):
    from deepspeed.utils import safe_get_full_optimizer_state

    job = Job(backend, config=config, optimizer=optimizer)
    job.train(2)
    job.accelerator.save_state(folder)
    slot = "momentum_buffer" if optimizer[0] == "SGD" else "exp_avg"
    trained = [(name, p) for name, p in job.module.named_parameters() if p.requires_grad and backend == "zero3"]
    return job.weights(), slot, {name: safe_get_full_optimizer_state(p, slot).clone() for name, p in trained}


@pytest.mark.parametrize(
    ("backend", "world", "config", "optimizer"),
    [
        pytest.param("zero3", 5, {"zero": {"sub_group_size": 50}}, ("SGD", {"momentum": 0.9}), marks=pytest.mark.wider),
        ("zero3", 3, {"bf16": False, "checkpoint": {"checkpoint_serialization": False}}, ("AdamW", {})),
        ("zero2", 3, {"zero": {"round_robin_gradients": True}}, ("AdamW", {})),
        pytest.param(
            "zero2",
            3,
            {"zero": {"parameter_alignment": True}},
            ("AdamW", {}),
            marks=[pytest.mark.wider, needs_zero_option],
        ),
        pytest.param(
            "zero2",
            3,
            {"zero": {"elastic_checkpoint": True}},
            ("AdamW", {}),
            marks=[pytest.mark.wider, needs_zero_option],
        ),
        pytest.param("zero1", 3, {"data_types": {"grad_accum_dtype": "fp32"}}, ("AdamW", {}), marks=pytest.mark.wider),
        pytest.param("zero0", 1, {}, ("AdamW", {}), marks=pytest.mark.wider),
        ("fsdp", 3, None, ("AdamW", {})),
        pytest.param("fsdp-full", 1, None, ("AdamW", {}), marks=[pytest.mark.wider, needs_fsdp2_full_state]),
    ],
)
def test_stock_checkpoints_of_each_variant_give_the_live_weights(tmp_path, backend, world, config, optimizer):
    weights, slot, moments = run_ranks(stock_save, world, tmp_path / "saved", backend, config, optimizer)[0]
    assert_same_tensors(converted(tmp_path / "saved", tmp_path), weights)
    assert accel_ckpt.verify(tmp_path / "saved").ok
    if moments:
        assert_same_tensors(read_all(tmp_path / "saved", slot), moments)


def save_fsdp1_and_tiles(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
    from torch.distributed.tensor import Shard, distribute_tensor

    jobs.new_accelerator("ddp")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    expected = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    wrapped = FullyShardedDataParallel(module, device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
        dcp.save({"app": {"model": wrapped.state_dict()}, "step": torch.tensor(3)}, checkpoint_id=folder / "fsdp1")
    mesh = init_device_mesh("cpu", (2, 2))
    tiles = {n: distribute_tensor(t, mesh, [Shard(0), Shard(t.dim() - 1)]) for n, t in expected.items()}
    dcp.save({"model": tiles, "ema": {n: t * 2 for n, t in expected.items()}}, checkpoint_id=folder / "tiles")
    return expected


def test_dcp_as_fsdp1_and_tensor_parallelism_write_it(tmp_path):
    expected = run_ranks(save_fsdp1_and_tiles, 4, tmp_path)[0]
    assert_same_tensors(converted(tmp_path / "fsdp1", tmp_path), expected)
    assert_same_tensors(converted(tmp_path / "tiles", tmp_path, model="model"), expected)
    tiled = accel_ckpt.open_checkpoint(tmp_path / "tiles").tensors("model")["0.weight"]
    assert tiled.read(7, 23).tolist() == expected["0.weight"].flatten()[7:23].tolist()
    with pytest.raises(accel_ckpt.CheckpointError, match=r"several models\. Choose one with --model: model, ema"):
        converted(tmp_path / "tiles", tmp_path)


def awkward_tensors():
    base = torch.randn(6, 8)
    return {
        "transposed": base.T,
        "sliced": base[1::2, 2:5],
        "expanded": torch.randn(3).expand(2, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.empty(0, 4),
        "parameter": torch.nn.Parameter(torch.randn(2).half()),
        "mask": torch.tensor([True, False]),
        "codes": torch.arange(4, dtype=torch.uint8),
    }


@pytest.mark.parametrize("writer", ["zip", "legacy", "nested", "safetensors", "no crc"])
def test_state_dicts_are_known_by_content(tmp_path, writer):
    state, file = awkward_tensors(), tmp_path / "0a1b2c"
    if writer == "safetensors":
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in state.items()}, file)
    else:
        torch.serialization.set_crc32_options(writer != "no crc")
        saved = (
            {"epoch": 3, "state_dict": {f"module.{n}": t for n, t in state.items()}} if writer == "nested" else state
        )
        torch.save(saved, file, _use_new_zipfile_serialization=writer != "legacy")
        torch.serialization.set_crc32_options(True)
    assert_same_tensors(converted(file, tmp_path), state)


@pytest.mark.parametrize("source", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("target", ["float64", "float32", "bfloat16", "float16"])
def test_casts_equal_torchs_bit_for_bit(source, target):
    bits = np.random.default_rng(0).integers(0, 2**32, 200_000, dtype=np.uint32)
    ties = [(bits & 0xFFFF0000) | 0x8000, (bits & 0xFFFFE000) | 0x1000]
    values = torch.from_numpy(np.concatenate([bits, *ties]).view(np.float32))
    values = torch.cat([values[~values.isnan()], torch.tensor([torch.inf, -torch.inf, -0.0, 65520.0])])
    values = (values.double() * (1 + 2**-40)).to(getattr(torch, source))  # Just past a tie, to show double rounding.
    ours = to_torch(cast(LiveTensor(values), BY_NAME[target]).numpy())
    assert torch.equal(ours.view(torch.uint8), values.to(getattr(torch, target)).view(torch.uint8))


@pytest.mark.parametrize(
    ("extra", "layout"),
    [
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "MoE"),
        ("mp_rank_01_model_states.pt", "tensor-parallel"),
        ("layer_03-model_states.pt", "pipeline-parallel"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_other_deepspeed_layouts_are_named_and_refused(tmp_path, extra, layout):
    source = files.sample("ds0.20.3-zero2-w3-frozen", tmp_path)
    torch.save({}, source / "global_step3" / extra)
    assert layout in accel_ckpt.inspect(source).models[0].format
    with pytest.raises(accel_ckpt.CheckpointError, match=layout):
        accel_ckpt.convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
