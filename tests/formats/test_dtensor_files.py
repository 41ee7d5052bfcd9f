"""Per-rank DTensor files and transformers' distributed save, against the values that the live model held."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import accel_ckpt
from accel_ckpt.errors import DamageError, Kind, UnsupportedError, UsageError
from accel_ckpt.formats.distributed_safetensors import DistributedSafetensorsReader
from accel_ckpt.formats.meshes import Cut, placement_of
from accel_ckpt.formats.torch_archive.read import read_torch_file
from accel_ckpt.formats.torch_archive.write import PickledCall, write_torch_file
from accel_ckpt.location import LocalPath
from tests.formats.test_formats import read_all
from tests.support.files import DATA
from tests.support.jobs import assert_same_tensors
from tests.support.marks import needs_dcp_options
from tests.support.ranks import run_ranks

SAMPLES = sorted(path.name for pattern in ("verl*", "tpplan*") for path in DATA.glob(pattern))


def copy_of(sample, folder):
    return shutil.copytree(DATA / sample / "checkpoint", folder)


def problems_of(folder):
    return [(problem.file.rpartition("/")[2], problem.kind) for problem in accel_ckpt.verify(folder).problems]


@pytest.mark.parametrize("sample", SAMPLES)
def test_samples_convert_bit_for_bit(tmp_path, sample):
    source, expected = DATA / sample / "checkpoint", load_file(DATA / sample / "weights.safetensors")
    assert_same_tensors(read_all(source), expected)
    output = accel_ckpt.convert(source, tmp_path / "hf").path
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(output).state_dict(), expected)
    moments = {f"{key}.{role}": t for role in ("exp_avg", "exp_avg_sq") for key, t in read_all(source, role).items()}
    assert_same_tensors(moments, load_file(DATA / sample / "optimizer.safetensors"))
    assert accel_ckpt.verify(source).ok and accel_ckpt.diff(source, DATA / sample / "weights.safetensors").equal
    assert accel_ckpt.inspect(source).can_resume[:2] == ("weights", "optimizer")


def test_a_verl_run_gives_its_newest_step_and_each_role(tmp_path):
    copy_of("verl-fsdp2-w3", tmp_path / "global_step_9/actor")
    copy_of("verl-fsdp2-tp2-w4", tmp_path / "global_step_10/actor")
    copy_of("verl-fsdp1-hsdp2x2-w4", tmp_path / "global_step_10/critic")
    assert [(m.name, m.ranks) for m in accel_ckpt.inspect(tmp_path).models] == [("actor", 4), ("critic", 4)]
    output = accel_ckpt.convert(tmp_path, tmp_path.with_suffix(".hf"), model="actor").path
    expected = load_file(DATA / "verl-fsdp2-tp2-w4/weights.safetensors")
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(output).state_dict(), expected)
    assert accel_ckpt.verify(tmp_path).ok


@pytest.mark.parametrize("kind", ["model", "optim"])
def test_a_missing_or_swapped_rank_is_damage(tmp_path, kind):
    folder, names = copy_of("verl-fsdp2-w3", tmp_path / "c"), [f"{kind}_world_size_3_rank_{r}.pt" for r in range(3)]
    (folder / names[2]).rename(tmp_path / "aside")
    assert problems_of(folder) == [(names[2], Kind.MISSING)]
    (folder / names[1]).rename(folder / names[2])
    (tmp_path / "aside").rename(folder / names[1])
    assert problems_of(folder) == [(name, Kind.MIXED_UP) for name in names[1:]]
    if kind == "model":
        with pytest.raises(DamageError, match="swapped"):
            accel_ckpt.convert(folder, tmp_path / "hf")
    else:
        accel_ckpt.convert(folder, tmp_path / "hf")


@pytest.mark.parametrize("sample", ["tpplan2-w2", "tpplan2-fsdp2-w4"])
def test_each_file_of_a_distributed_save_is_missed(tmp_path, sample):
    files = sorted((folder := copy_of(sample, tmp_path / "c")).glob("shard-*"))
    for file in files:
        file.rename(tmp_path / "aside")
        assert problems_of(folder) == [(file.name, Kind.MISSING)]
        (tmp_path / "aside").rename(file)
    shutil.copy(files[0], files[1])
    assert problems_of(folder) == [(files[1].name, Kind.MIXED_UP)]


def test_a_distributed_save_is_converted_only_with_a_config_that_shows_it_is_whole(tmp_path):
    folder = copy_of("tpplan2-w2", tmp_path / "c")
    (tmp_path / "config").mkdir()
    config = (folder / "config.json").rename(tmp_path / "config/config.json")
    accel_ckpt.convert(folder, tmp_path / "whole", config=config)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert_same_tensors(loaded.state_dict(), load_file(DATA / "tpplan2-w2/weights.safetensors"))
    max(folder.glob("shard-*")).unlink()
    with pytest.raises(UsageError, match="Pass --config"):
        accel_ckpt.convert(folder, tmp_path / "short")
    with pytest.raises(UnsupportedError):
        accel_ckpt.convert(folder, tmp_path / "short", config=config)
    assert not (tmp_path / "short").exists()


@needs_dcp_options
def test_groups_that_differ_only_in_a_tensors_value_stay_apart(tmp_path):
    folder = copy_of("tpplan2-w2", tmp_path / "c")
    shutil.rmtree(folder / "optimizer")
    rates = {"lm_head.weight": 0.5, "model.embed_tokens.weight": 0.5, "model.norm.weight": 0.25}
    state = {f"param_groups.{name}.lr": torch.tensor(rate) for name, rate in rates.items()}
    state |= {f"state.{name}.step": torch.tensor(1.0) for name in rates}
    dcp.save({"optimizer": state}, checkpoint_id=folder / "optimizer", no_dist=True)
    groups = DistributedSafetensorsReader(LocalPath(folder)).optimizer().groups
    assert {name: group.options["lr"].read().item() for group in groups for name in group.names} == rates
    assert len(groups) == 2


def write_as_torch_2_6(folder, placement, order=(0, 1)):
    """Its mesh is a tensor of ranks. Written to a stream, the archives do not know their own names."""
    folder.mkdir()
    for rank, held in enumerate(order):
        torch.save([torch.arange(6.0).view(3, 2).chunk(2)[held].clone(), torch.arange(2)], part := folder / "part")
        local, ranks = read_torch_file(LocalPath(part)).value
        mesh = {"mesh": ranks, "_flatten_mesh_list": (0, 1), "_coordinate_on_dim": [held]}
        spec = {
            "mesh": PickledCall("torch.distributed.device_mesh.DeviceMesh", state=mesh),
            "placements": (PickledCall(f"torch.distributed.tensor.placement_types.{placement}", state={"dim": 0}),),
            "tensor_meta": PickledCall("torch.distributed.tensor._dtensor_spec.TensorMeta", ((3, 2),)),
        }
        state = {
            "_local_tensor": local,
            "_spec": PickledCall("torch.distributed.tensor._dtensor_spec.DTensorSpec", state=spec),
        }
        kind = PickledCall("torch.distributed.tensor.DTensor")
        wrapper = PickledCall("torch._utils._rebuild_wrapper_subclass", (kind,), (None, state))
        with (folder / f"model_world_size_2_rank_{rank}.pt").open("wb") as stream:
            write_torch_file(stream, {"weight": wrapper}, lambda _: None)
        part.unlink()
    return folder


def test_older_meshes_are_read_and_say_whose_file_it_is(tmp_path):
    assert_same_tensors(read_all(write_as_torch_2_6(tmp_path / "a", "Shard")), {"weight": torch.arange(6.0).view(3, 2)})
    swapped = write_as_torch_2_6(tmp_path / "b", "Shard", order=(1, 0))
    assert problems_of(swapped) == [("model_world_size_2_rank_0.pt", Kind.MIXED_UP)]


@pytest.mark.parametrize("layout", ["partial sums", "plain shards", "stages", "flat parameters"])
def test_an_unknown_layout_is_not_damage(tmp_path, layout):
    folder = write_as_torch_2_6(tmp_path / "c", "Partial")
    for rank in range(2) if layout != "partial sums" else ():
        name = {"plain shards": "weight", "stages": f"{rank}.weight", "flat parameters": "_flat_param"}[layout]
        torch.save({name: torch.full((2,), rank)}, folder / f"model_world_size_2_rank_{rank}.pt")
    with pytest.raises(UnsupportedError):
        accel_ckpt.convert(folder, tmp_path / "hf")
    assert accel_ckpt.verify(folder).ok


def test_fsdp_cuts_what_tensor_parallelism_has_left():
    rows = torch.arange(17)
    for data, tensor in ((data, tensor) for data in range(4) for tensor in range(2)):
        boxes = placement_of((17,), [Cut(0, 4, data, groups=2), Cut(0, 2, tensor)]).boxes
        held = [row for box in boxes for row in range(box.in_whole[0], box.in_whole[0] + box.shape[0])]
        assert held == [*(part.tolist() for part in rows.chunk(2)[tensor].chunk(4)), []][data]


def save_experts_by_group(folder):
    """Each rank has experts of its own, under one name."""
    dist.init_process_group("gloo")
    world, groups = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1), mesh_dim_names=("ep", "shard"))
    own = torch.full((2, 3), float(rank := dist.get_rank()))
    for kind, experts in (("plain", own), ("sub-mesh", DTensor.from_local(own, groups["shard"], [Shard(0)]))):
        (folder / kind).mkdir(exist_ok=True)
        state = {"dense.weight": DTensor.from_local(own, world, [Shard(0)]), "experts.weight": experts}
        torch.save(state, folder / kind / f"model_world_size_2_rank_{rank}.pt")


def test_experts_that_each_group_holds_under_one_name_are_refused(tmp_path):
    run_ranks(save_experts_by_group, 2, tmp_path, deadline=40)
    for kind in ("plain", "sub-mesh"):
        with pytest.raises(accel_ckpt.CheckpointError, match="differently on each"):
            accel_ckpt.convert(tmp_path / kind, tmp_path / "out")
