"""A rank that resumes on a GPU of another index. A stand-in takes the place of `torch.cuda`, so no GPU is used."""

from types import SimpleNamespace

import pytest
import torch

from accel_ckpt.training.frontends.trainer.position import TrainerPosition
from accel_ckpt.training.state import rng

SEED = 42


class Node:
    """A state is a seed and an offset, as CUDA's is."""

    def __init__(self, offsets):
        self.offsets = offsets

    def device_count(self):
        return len(self.offsets)

    def get_rng_state(self, index):
        return torch.tensor([SEED, self.offsets[index]]).view(torch.uint8)

    def get_rng_state_all(self):
        return list(map(self.get_rng_state, range(len(self.offsets))))

    def set_rng_state(self, state, index):
        self.offsets[index] = state.view(torch.int64)[1].item()


@pytest.mark.parametrize(
    ("offsets", "was", "count", "now", "is_stock"),
    [
        ([0, 0, 0, 0, 0, 4000, 0, 0], 5, 4, 1, True),
        ([0, 0, 0, 4000], 3, 1, 0, True),
        ([4000], 0, 8, 6, True),
        ([9000, 4000], 1, 2, 1, True),
        ([9000, 0, 4000], 2, 2, 0, False),
    ],
)
def test_a_rank_gets_its_own_generator(monkeypatch, offsets, was, count, now, is_stock):
    node = Node(offsets)
    monkeypatch.setattr(torch, "get_device_module", lambda _: node)
    states = rng.capture(torch.device("cuda", was))
    assert len(states["torch_cuda_manual_seed"]) == len(offsets)  # As Accelerate reads it.
    if is_stock:
        del states["device_index"]
    node = Node([0] * count)
    rng.restore(states, torch.device("cuda", now))
    assert node.offsets[now] == 4000


def test_also_from_trainers_file(monkeypatch, tmp_path):
    torch.save({"cuda": Node([0, 0, 4000, 0]).get_rng_state_all()}, tmp_path / "rng_state_2.pth")
    node = Node([0, 0])
    monkeypatch.setattr(torch, "get_device_module", lambda _: node)
    position = TrainerPosition.__new__(TrainerPosition)
    position._trainer = SimpleNamespace(args=SimpleNamespace(device=torch.device("cuda", 0)))
    position._topology, position._has_position = SimpleNamespace(rank=2), False
    position._load_device_state(tmp_path)
    assert node.offsets[0] == 4000
