"""Models whose parameters are DTensors, against `full_tensor()` and against runs that went on."""

import itertools
import os
import re

import accelerate
import pytest
import torch
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from transformers.distributed import DistributedConfig

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointManager
from accel_ckpt.export.hf.torch_tensors import LiveTensor
from accel_ckpt.training.backends.dtensors import fill_own_part, span_of_dtensor
from accel_ckpt.training.load.reshard import fill
from tests.support import jobs
from tests.support.arguments import new_arguments
from tests.support.jobs import assert_same_tensors
from tests.support.ranks import logged, run_ranks

SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4}
PACKED = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}
BY_TRANSFORMERS = {
    "packed2": {"tp_size": 2, "tp_plan": PACKED},
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "ep2": {"tp_size": 2, "ep_size": 2},
    "fsdp2": {"fsdp_size": 2},
    "tp2-fsdp2": {"tp_size": 2, "fsdp_size": 2},
}
BY_ACCELERATE = {
    "hsdp": {"dp_replicate_size": 2, "dp_shard_size": 2},
    "cp": {"dp_shard_size": 2, "cp_size": 2},
    "plugin-tp": {"dp_shard_size": 2, "tp_size": 2},
}
needs_distributed_config = pytest.mark.skipif(
    not hasattr(DistributedConfig, "fsdp_size"), reason="transformers is too old"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """With a Llama whose head is tied, a Mixtral, and a Phi-3, whose gate and up are one weight."""
    folder = tmp_path_factory.mktemp("layouts")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)).save_pretrained(
        folder / "llama"
    )
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, num_experts_per_tok=4)
    transformers.MixtralForCausalLM(config).save_pretrained(folder / "mixtral")
    tokens = {"pad_token_id": 0, "eos_token_id": 1}
    transformers.Phi3ForCausalLM(transformers.Phi3Config(**SIZES, **tokens)).save_pretrained(folder / "phi")
    return folder


def load_model(folder, layout):
    options = {"experts_implementation": "eager"}
    if layout in BY_TRANSFORMERS:
        options["distributed_config"] = DistributedConfig(**BY_TRANSFORMERS[layout])
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def state_of(module, optimizer, part="full_tensor"):
    state = dict(module.named_parameters())
    state |= {f"{slot} {name}": value for name, p in state.items() for slot, value in optimizer.state[p].items()}
    return {name: getattr(tensor, part, tensor.detach)().detach().clone() for name, tensor in state.items()}


class Job:
    def __init__(self, base, layout):
        AcceleratorState._reset_state()
        GradientState._reset_state()
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        if layout == "none":
            os.environ["LOCAL_RANK"] = "0"
            self.accelerator = jobs.new_accelerator("single")
        else:
            jobs.allow_fsdp_on_cpu("fsdp")
            self.accelerator = Accelerator(**self._options(layout))
        self.module = load_model(base, layout)
        if layout == "plugin-tp":
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
            parallelize_module(self.module.model.layers[0].mlp, self.accelerator.torch_device_mesh["tp"], plan)
            self.accelerator._prepare_tp = lambda *objects: objects  # It imports what transformers 5 has dropped.
        optimizer = torch.optim.AdamW(jobs.two_groups(self.module), lr=0.01, foreach=False)
        if "fsdp_size" in BY_TRANSFORMERS.get(layout, ()):  # As Trainer prepares it.
            self.model = self.accelerator.prepare_model(self.module, device_placement=False, evaluation_mode=True)
            self.optimizer = self.accelerator.prepare(optimizer)
        else:
            self.model, self.optimizer = self.accelerator.prepare(self.module, optimizer)

    @staticmethod
    def _options(layout):
        if layout in BY_ACCELERATE:
            plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
            return {"fsdp_plugin": plugin, "parallelism_config": accelerate.ParallelismConfig(**BY_ACCELERATE[layout])}
        sizes = BY_TRANSFORMERS[layout]
        parallelism = accelerate.ParallelismConfig(tp_size=sizes.get("tp_size"), dp_shard_size=sizes.get("fsdp_size"))
        return {"parallelism_config": parallelism} if "tp_size" in sizes else {}

    def train(self):
        tokens = torch.arange(12).view(2, 6)
        self.accelerator.backward(self.model(input_ids=tokens, labels=tokens).loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self, part="full_tensor"):
        return state_of(self.module, self.optimizer, part)


def assert_proved(count):
    if os.environ["RANK"] != "0":
        return
    line = next(line for line in reversed(logged) if "Proved" in line)
    assert int(re.search(r"Proved (\d+) tensors", line)[1]) >= count and "Not compared" not in line, line
    logged.clear()


def save(root, kind, layout, **options):
    """Returns this rank's shards at the save and one step later."""
    job, folder = Job(root / kind, layout), root / f"{kind}-{layout}"
    job.train()
    saved, shards = job.state(), [job.state("to_local")]
    with CheckpointManager(job.accelerator, **options) as manager:
        manager.save_state(folder)
        job.train()
    if job.accelerator.is_main_process:
        torch.save(saved, f"{folder}.pt")
        copy = load_model(folder / "unsharded/model", "none")
        assert_same_tensors(dict(copy.named_parameters()), {n: t for n, t in saved.items() if " " not in n})
    return [*shards, job.state("to_local")]


def resumed(root, kind, layout, source):
    job = Job(root / kind, layout)
    CheckpointManager(job.accelerator).load_state(root / f"{kind}-{source}")
    assert_proved(3 * len(list(job.module.parameters())))
    return job


def save_and_resume(root, world, saves, moves):
    for kind, layout, *in_background in saves:
        saved, after = save(root, kind, layout, background=bool(in_background))
        job = resumed(root, kind, layout, layout)
        assert_same_tensors(job.state("to_local"), saved)
        job.train()
        assert_same_tensors(job.state("to_local"), after)
    for kind, source, layout in moves:
        job = resumed(root, kind, layout, source)
        assert_same_tensors(job.state(), torch.load(root / f"{kind}-{source}.pt"))
        job.train()
        assert {int(state["step"]) for state in job.optimizer.state.values()} == {2}
    assert int(os.environ["WORLD_SIZE"]) == world


def run(root, world, saves, moves):
    run_ranks(save_and_resume, world, root, world, saves, moves, deadline=40)


@needs_distributed_config
def test_models_that_transformers_splits_resume_exactly_at_any_degree(root):
    saves = [("llama", "tp2"), ("phi", "packed2", "background"), ("mixtral", "ep2")]
    run(root, 2, saves, [("phi", "packed2", "fsdp2")])
    run(root, 4, [("llama", "tp2-fsdp2", "background")], [("llama", "tp2", "tp4")])
    run(root, 1, [], [("llama", "tp2-fsdp2", "none"), ("mixtral", "ep2", "none"), ("phi", "packed2", "none")])


@needs_distributed_config
def test_accelerates_meshes_resume_exactly(root):
    run(root, 4, [("llama", "hsdp"), ("llama", "cp"), ("llama", "plugin-tp")], [])


def assert_filled_like(sharded, whole):
    expected = sharded.to_local().detach()
    span = span_of_dtensor(sharded)._replace(holder=torch.zeros(expected.shape))
    fill(span, LiveTensor(whole))
    assert span.whole_numel == whole.numel() and torch.equal(span.holder, expected), sharded.placements
    fill_own_part(blank := torch.zeros_like(sharded.detach()), whole)
    assert torch.equal(blank.to_local(), expected), sharded.placements


def compare_with_torch():
    mesh, tensor = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), torch.arange(7 * 9 * 2.0).view(7, 9, 2)
    kinds = [Replicate(), Shard(0), Shard(1), Shard(2), _StridedShard(1, split_factor=3)]
    for placements in itertools.product(kinds, repeat=2):
        assert_filled_like(distribute_tensor(tensor, mesh, placements, src_data_rank=None), tensor)
    # FSDP over a packed weight, which `full_tensor()` itself gathers in the wrong order, and over uneven rows.
    for rows, placement in (
        (16, _StridedShard(0, split_factor=2)),
        (24, _StridedShard(0, split_factor=3)),
        (9, Shard(0)),
    ):
        tensor, layer = torch.arange(rows * 2.0).view(rows, 2), torch.nn.Linear(2, rows, bias=False)
        layer.weight = torch.nn.Parameter(distribute_tensor(tensor, mesh["tp"], [placement], src_data_rank=None))
        assert_filled_like(fully_shard(layer, mesh=mesh["dp"]).weight, tensor)
    return mesh.size()


@pytest.mark.needs("torch", "2.7", "its distribute_tensor cannot cut without sending")
def test_a_ranks_boxes_are_those_that_torch_gives_it():
    assert run_ranks(compare_with_torch, 4, deadline=40) == [4] * 4


def train_with_trainer(root, layout, folder, only_model, resume_from=None):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    arguments = new_arguments(
        "ddp", root / folder, max_steps=3, save_steps=2, save_only_model=True, optim="adamw_torch"
    )
    jobs.allow_fsdp_on_cpu("fsdp")
    dataset = [{"input_ids": torch.arange(6) + index, "labels": torch.arange(6) + index} for index in range(16)]
    model = load_model(root / "llama", layout)
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[CheckpointCallback()])
    arguments.save_only_model = only_model  # Trainer insists on it only while it is built.
    trainer.train(resume_from_checkpoint=resume_from and str(root / resume_from))
    trainer.save_model(str(root / folder / "final"))
    return state_of(model, trainer.optimizer)


def trainer_runs(root, layout):
    unbroken = train_with_trainer(root, layout, f"{layout}-a", False)
    assert_same_tensors(train_with_trainer(root, layout, f"{layout}-b", False, f"{layout}-a/checkpoint-2"), unbroken)
    assert_proved(33)
    assert_same_tensors(train_with_trainer(root, layout, f"{layout}-c", True), unbroken)
    return {name: tensor for name, tensor in unbroken.items() if " " not in name}


@needs_distributed_config
@pytest.mark.parametrize("layout", ["tp2", pytest.param("fsdp2", marks=pytest.mark.wider)])
def test_trainer_saves_whole_weights_and_resumes_exactly(root, layout):
    weights = run_ranks(trainer_runs, 2, root, layout, deadline=40)[0]
    for folder in ("a/final", "a/checkpoint-3", "c/checkpoint-3"):
        assert_same_tensors(load_file(root / f"{layout}-{folder}/model.safetensors"), weights)
    assert accel_ckpt.verify(root / f"{layout}-c/checkpoint-3").ok
