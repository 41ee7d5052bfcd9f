"""Each tensor of a checkpoint is in what convert writes, or named in a note."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from accel_ckpt import CheckpointError, CheckpointManager, convert
from tests.support import jobs
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import logged, run_ranks
from tests.zoo.architectures import tiny


def converted(folder, model, state, **options):
    model.save_pretrained(folder / "theirs")
    torch.save(state, folder / "weights.pt")
    done = convert(folder / "weights.pt", folder / "out", config=folder / "theirs", **options)
    return load_file(folder / "out/model.safetensors"), " ".join(done.notes)


def below(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(("prefix", "kind"), [("model.", "llama"), ("net.lm.", "mixtral"), ("policy.", "tied")])
def test_a_wrappers_prefix_is_found_and_its_own_weights_are_kept(tmp_path, prefix, kind):
    model, own = jobs.new_model(kind), {"v_head.weight": torch.rand(3), "lm_head.weight": torch.rand(2)}
    weights, notes = converted(tmp_path, model, below(prefix, model) | own)
    extra = {"v_head.weight": own["v_head.weight"], "wrapper.lm_head.weight": own["lm_head.weight"]}
    assert_same_tensors(weights, load_file(tmp_path / "theirs/model.safetensors") | extra)
    assert f"below '{prefix}'" in notes
    assert "v_head.weight" in notes


def test_of_two_models_in_a_wrapper_the_user_chooses(tmp_path):
    student, teacher = jobs.new_model("llama"), jobs.new_model("llama")
    state = below("student.", student) | below("teacher.", teacher)
    with pytest.raises(CheckpointError, match=r"below each of student\., teacher\..*--rename"):
        converted(tmp_path, student, state)
    (tmp_path / "rules.json").write_text(json.dumps({"student.*": "*", "*": None}))
    weights, notes = converted(tmp_path, student, state, rename=tmp_path / "rules.json")
    assert_same_tensors(weights, student.state_dict())
    assert "--rename dropped teacher." in notes


def test_a_weight_that_only_the_config_ties_is_kept(tmp_path):
    state = jobs.new_model("llama").state_dict()
    weights, notes = converted(tmp_path, jobs.new_model("tied"), state)
    assert_same_tensors(weights, state)
    assert "The config ties lm_head.weight" in notes


def test_what_save_pretrained_leaves_out_is_named(tmp_path):
    model = tiny("MarianMTModel")
    weights, notes = converted(tmp_path, model, model.state_dict())
    assert_same_tensors(weights, load_file(tmp_path / "theirs/model.safetensors"))
    assert "leaves out model.encoder.embed_positions.weight" in notes


class Forgetful(jobs.Net):
    def state_dict(self, *arguments, **options):
        return {name: t for name, t in super().state_dict(*arguments, **options).items() if name != "scale"}


def save_forgetful(folder):
    job = Job("single", model=Forgetful())
    job.train(1)
    CheckpointManager(job.accelerator).save_state(folder)
    return job.module.scale.detach()


def test_weights_that_only_the_rest_holds_are_written(tmp_path):
    (scale,) = run_ranks(save_forgetful, 1, tmp_path / "saved")
    assert torch.equal(
        load_file(f"{convert(tmp_path / 'saved', tmp_path / 'out').path}/model.safetensors")["scale"], scale
    )


class WithValueHead(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.pretrained_model, self.v_head = jobs.new_model(kind), torch.nn.Linear(jobs.VOCABULARY, 1)

    def forward(self, tokens):
        logits = self.pretrained_model(tokens).logits
        return logits * self.v_head(logits)

    def state_dict(self, *arguments, **options):
        head = {f"v_head.{name}": t for name, t in self.v_head.state_dict(*arguments, **options).items()}
        return self.pretrained_model.state_dict(*arguments, **options) | head


def save_value_head(folder, backend, kind):
    torch.manual_seed(0)
    job = Job(backend, model=WithValueHead(kind))
    job.train(1)
    CheckpointManager(job.accelerator).save_state(folder / "ours")
    job.accelerator.save_state(folder / "stock")
    return job.weights(), logged


@pytest.mark.parametrize(
    ("backend", "kind"), [("zero3", "tied"), pytest.param("zero2", "llama", marks=pytest.mark.wider)]
)
def test_a_wrapper_whose_state_dict_drops_its_prefix_is_exported(tmp_path, backend, kind):
    live, log = run_ranks(save_value_head, 2, tmp_path, backend, kind)[0]
    assert not [line for line in log if line.startswith("WARNING")]
    assert_same_tensors(load_file(tmp_path / "ours/unsharded/model/model.safetensors"), live)
    jobs.new_model(kind).save_pretrained(tmp_path / "config")
    for source in ("ours", "stock"):
        done = convert(tmp_path / source, tmp_path / f"from-{source}", config=tmp_path / "config")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(done.path, dtype="auto").state_dict()
        head = {name: t for name, t in load_file(f"{done.path}/model.safetensors").items() if "v_head" in name}
        assert_same_tensors(loaded | head, live)
