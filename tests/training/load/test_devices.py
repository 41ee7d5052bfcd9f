"""State is handed over on the device that stock chooses. The meta device stands in for an accelerator."""

from contextlib import suppress
from unittest.mock import patch

import torch
from accelerate import DistributedType, PartialState

from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.training.backends.base import placed_like
from tests.support import jobs
from tests.support.ranks import run_ranks

META = torch.device("meta")


def places_of_state(root):
    accelerator, seen = jobs.new_accelerator("ddp"), {}

    class Noting(torch.nn.Linear):
        def get_extra_state(self):
            return torch.ones(2)

        def set_extra_state(self, state):
            seen["extra state"] = state.device.type

        def load_state_dict(self, state, strict=True):
            seen["weights"] = state["weight"].device.type
            self.set_extra_state(state["_extra_state"])

    class Optimizer(torch.optim.AdamW):
        def load_state_dict(self, state):
            seen.update({slot: value.device.type for slot, value in state["state"].get(0, {}).items()})

    class Average:
        def state_dict(self):
            return {"mean": torch.ones(2)}

        def load_state_dict(self, state):
            seen["registered"] = state["mean"].device.type

    model = Noting(2, 2)
    optimizer = accelerator.prepare(Optimizer(model.parameters()))
    accelerator.prepare_model(model, evaluation_mode=True)
    accelerator.register_for_checkpointing(Average())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    manager = CheckpointManager(accelerator)
    folder = manager.save_state(root, safe_serialization=False)
    runtime = manager._frontend.runtime

    def places(load, kind, **options):
        seen.clear()
        state = {"device": META, "distributed_type": kind}
        with (
            patch.dict(PartialState._shared_state, state),
            patch.dict(accelerator.state.__dict__, state),
            patch.object(type(manager._frontend), "runtime", runtime),
            suppress(CheckpointError),  # The proof finds that nothing was loaded.
        ):
            load(folder, **options)
        return dict(seen)

    for kind, options, device in (
        (DistributedType.MULTI_GPU, {}, "meta"),
        (DistributedType.MULTI_GPU, {"map_location": "cpu"}, "cpu"),
        (DistributedType.MULTI_CPU, {}, "cpu"),
        (DistributedType.MULTI_CPU, {"map_location": "on_device"}, "meta"),
    ):
        expected = places(accelerator.load_state, kind, **options)
        assert (expected["weights"], expected["step"], expected["registered"]) == (device, device, "cpu")
        assert places(manager.load_state, kind, **options) == expected


def test_models_optimizers_and_registered_objects(tmp_path):
    run_ranks(places_of_state, 2, tmp_path, deadline=40)


def test_what_is_loaded_in_place_under_stock_keeps_its_device():
    live = {"lr": torch.ones((), device=META), "betas": (torch.ones((), device=META), 0.9), "eps": 1.0}
    placed = placed_like(live, {"lr": torch.ones(()), "betas": (torch.ones(()), 0.5), "new": torch.ones(())})
    assert [placed["lr"].device, placed["betas"][0].device, placed["new"].device.type] == [META, META, "cpu"]
    assert placed["betas"][1] == 0.5
