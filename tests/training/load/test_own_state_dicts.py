"""Models that override `state_dict` or `load_state_dict`, and TorchScript's."""

import pytest
import torch
import transformers

from accel_ckpt import CheckpointCallback, CheckpointManager
from tests.matrix import setups
from tests.support import jobs
from tests.support.arguments import new_arguments
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import run_ranks


class WithoutArguments(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = jobs.new_model("tied")

    def forward(self, tokens):
        return self.inner(tokens).logits

    def state_dict(self):
        return self.inner.state_dict(prefix="inner.")

    def load_state_dict(self, state):
        return super().load_state_dict(state)


class Nested(WithoutArguments):
    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class WithACount(WithoutArguments):
    def state_dict(self):
        return super().state_dict() | {"count": 3}

    def load_state_dict(self, state):
        assert state.pop("count") == 3
        super().load_state_dict(state)


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Embedding(jobs.VOCABULARY, 4), torch.nn.Linear(4, jobs.VOCABULARY)
        self.inner = torch.nn.Sequential(*layers)

    def forward(self, tokens):
        return self.inner(tokens)


def scripted():
    return torch.jit.script(Scripted())


def partly_frozen():
    (model := WithoutArguments()).inner.model.norm.requires_grad_(False)
    return model


def save_or_load(folder, backend, kind, seed):
    torch.manual_seed(seed)
    job = Job(backend, model=kind())
    manager = CheckpointManager(job.accelerator, folder, frozen="skip")
    if seed:
        manager.load_state()
        return job.module.inner.state_dict()
    job.train(1)
    assert (manager.save_state() / "pytorch_model.bin").exists() == (kind in (Nested, WithACount))
    return job.module.inner.state_dict()


# DeepSpeed itself passes arguments to both methods.
@pytest.mark.parametrize(
    ("backend", "kind"),
    [("ddp", WithoutArguments), *(("single", kind) for kind in (Nested, WithACount, scripted, partly_frozen))],
)
def test_the_model_saves_and_loads(tmp_path, backend, kind):
    world = 1 if backend == "single" else 2
    saved, loaded = (run_ranks(save_or_load, world, tmp_path, backend, kind, seed)[0] for seed in (0, 1))
    assert_same_tensors(loaded, saved)


def train_a_model_that_casts(root, is_wrapped, background, resume):
    def state_dict(*arguments, **options):
        return {name: tensor.bfloat16() for name, tensor in stock(*arguments, **options).items()}

    arguments = new_arguments("single", root, max_steps=4, save_steps=2)
    torch.manual_seed(int(bool(resume)))
    model = jobs.new_model("llama")
    model = setups.Wrapper(model) if is_wrapped else model
    stock, model.state_dict = model.state_dict, state_dict
    dataset, callbacks = list(map(setups.row, range(8))), [CheckpointCallback(background=background)]
    trainer = transformers.Trainer(model, arguments, transformers.default_data_collator, dataset, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    return stock()


@pytest.mark.parametrize(("is_wrapped", "background"), [(False, False), (True, False), (False, True)])
def test_a_trainer_resumes_exactly_a_model_whose_state_dict_casts(tmp_path, is_wrapped, background):
    unbroken, resumed = (
        run_ranks(train_a_model_that_casts, 1, tmp_path, is_wrapped, background, resume)[0]
        for resume in (None, str(tmp_path / "checkpoint-2"))
    )
    assert_same_tensors(resumed, unbroken)
