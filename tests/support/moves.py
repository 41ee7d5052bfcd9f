"""Saves a split job, and checks what other jobs make of the checkpoint."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

from accel_ckpt import CheckpointCallback, CheckpointError, CheckpointManager
from tests.support import ranks
from tests.support.arguments import new_arguments
from tests.support.jobs import assert_same_tensors
from tests.support.splits import SplitJob, WholeState, new_transformer, settings_of
from tests.support.trainers import RecordingTrainer


def _run(function, layout, *arguments):
    """A layout is a backend, a number of ranks and the options of its job."""
    backend, world, options = layout
    return ranks.run_ranks(function, world, backend, options, *arguments, deadline=40)[0]


def _save(backend, options, folder, is_stock, settings):
    job = SplitJob(backend, **options)
    job.train(2)
    manager = CheckpointManager(job.accelerator, **settings)
    (job.accelerator if is_stock else manager).save_state(folder)
    state, losses = job.state(), job.train(2, first=2)
    manager.wait()
    assert not [line for line in ranks.logged if line.startswith("WARNING")]
    return state, losses, job.state()


def _resume(backend, options, folder):
    job = SplitJob(backend, seed=1, **options)
    CheckpointManager(job.accelerator).load_state(folder)
    if job.accelerator.is_main_process:
        (proof,) = (line for line in ranks.logged if "Proved" in line)
        assert "cannot be digested" not in proof and "no name for" not in proof, proof
        assert not [line for line in ranks.logged if "not as they were saved" in line]
    return job.state(), job.train(2, first=2), job.state()


def _take_weights(backend, options, folder, is_refused):
    job = SplitJob(backend, seed=1, **options)
    manager, before = CheckpointManager(job.accelerator), job.state(["master"])
    if is_refused:
        with pytest.raises(CheckpointError, match=r'Nothing was loaded.*only="weights"'):
            manager.load_state(folder)
        assert_same_tensors(job.state(["master"])["master"], before["master"])
    manager.load_state(folder, only="weights")
    return job.state(["master"])["master"], job.train(1)


def _train(backend, options, root, seed, resume, has_own_save):
    class OwnSave(RecordingTrainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir, state_dict=state_dict)

    settings = settings_of(**{"kind": "llama"} | options)
    arguments = new_arguments(backend, root, settings, max_steps=4, save_steps=2)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    torch.manual_seed(seed)
    model = new_transformer(options.get("kind", "llama"))
    dataset = [dict.fromkeys(("input_ids", "labels"), torch.arange(6) + index) for index in range(16)]
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    kind = OwnSave if has_own_save else RecordingTrainer
    trainer = kind(model, arguments, train_dataset=dataset, callbacks=[CheckpointCallback()])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(root / "final")
    return trainer.losses, WholeState(trainer.model_wrapped, model, None, shapes, options).state(["master"])["master"]


def train(layout, root, seed=0, resume=None, has_own_save=False):
    """A Trainer's losses and last masters, once the weights that it has written are found to be those."""
    losses, masters = _run(_train, layout, root, seed, resume and str(resume), has_own_save)
    for folder in ("checkpoint-4", "final"):
        assert_holds(root / folder, masters)
    return losses, masters


def assert_holds(folder, masters):
    if (folder / "config.json").exists():
        model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
        assert not any(info.values())
        held = model.state_dict()
    else:
        held = load_file(folder / "model.safetensors")
    for name, master in masters.items():
        assert torch.equal(held[name], master.to(held[name].dtype)), name


class Saved:
    def __init__(self, folder, layout, is_stock=False, **settings):
        self.folder, self.layout = folder, layout
        self.state, self.losses, self.later = _run(_save, layout, folder, is_stock, settings)

    def assert_copy_is_right(self):
        assert_holds(self.folder / "unsharded" / "model", self.state["master"])

    def assert_resumes(self, layout=None):
        state, losses, later = _run(_resume, layout or self.layout, self.folder)
        for role, tensors in self.state.items():
            assert_same_tensors(state[role], tensors)
        assert all(map(math.isfinite, losses))
        if layout is None:
            assert losses == self.losses
            assert_same_tensors(later["master"], self.later["master"])

    def assert_gives_weights(self, layout, is_refused=False):
        masters, losses = _run(_take_weights, layout, self.folder, is_refused)
        assert_same_tensors(masters, self.state["master"])
        assert all(map(math.isfinite, losses))
