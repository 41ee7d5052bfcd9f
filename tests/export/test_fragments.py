"""Frozen parameters under ZeRO-3, of which every rank has a fragment."""

import gc
import zipfile
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from accel_ckpt import CheckpointError, convert
from accel_ckpt.export import write
from accel_ckpt.formats.records import Record

WORLD, FROZEN = 8, 20


def model_file(folder, rank):
    return folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_RECORDS_AT_ONCE", 2 * WORLD)
    weights = {f"layers.{index}.weight": torch.rand(WORLD, 5) for index in range(FROZEN)}
    for rank in range(WORLD):
        state = {"module": {name: torch.empty(0) for name in weights}, "param_shapes": [], "dp_world_size": WORLD}
        state["frozen_param_shapes"] = {name: tensor.shape for name, tensor in weights.items()}
        state["frozen_param_fragments"] = {name: tensor[rank].clone() for name, tensor in weights.items()}
        torch.save(state, model_file(tmp_path, rank))
    return weights


def test_only_a_few_fragments_are_held_at_a_time(tmp_path, frozen):
    held, in_threads = [], write.in_threads

    def counting(*arguments):
        if len(held) < 2:
            gc.collect()
            held.append(sum(issubclass(type(it), Record) and str(tmp_path) in str(it.file) for it in gc.get_objects()))
        in_threads(*arguments)

    with mock.patch.object(write, "in_threads", counting):
        written = load_file(f"{convert(tmp_path, tmp_path / 'out').path}/model.safetensors")
    assert all(torch.equal(written[name], tensor) for name, tensor in frozen.items())
    assert max(held) < WORLD * FROZEN / 2


@pytest.mark.parametrize(("rank", "index"), [(0, 0), (5, 7), (WORLD - 1, FROZEN - 1)])
def test_each_fragment_is_proved_by_its_crc(tmp_path, frozen, rank, index):
    file = model_file(tmp_path, rank)
    content = bytearray(file.read_bytes())
    content[content.index(frozen[f"layers.{index}.weight"][rank].numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with zipfile.ZipFile(file) as archive, pytest.raises(CheckpointError, match=f"checksum in {archive.testzip()}:"):
        convert(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
