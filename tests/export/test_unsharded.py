"""The unsharded copy, against what each library's own save_pretrained writes."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from accel_ckpt import CheckpointManager
from tests.support import jobs
from tests.support.files import tree
from tests.support.jobs import Job
from tests.support.ranks import logged, run_ranks


def save_both_ways(folder, backend, kind, **options):
    job = Job(backend, kind=kind)
    job.train(2)
    tokenizer = transformers.ByT5Tokenizer()
    CheckpointManager(job.accelerator, tokenizer=tokenizer, **options).save_state(folder / "ours")
    weights = job.weights()
    if job.rank == 0:
        whole = jobs.new_model(kind).to(next(iter(weights.values())).dtype)
        whole.load_state_dict(weights)
        whole.save_pretrained(folder / "theirs")
        tokenizer.save_pretrained(folder / "theirs")
    return logged


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        pytest.param("zero3", "llama", marks=pytest.mark.wider),
        ("zero3", "tied"),
        pytest.param("zero3", "mixtral", marks=pytest.mark.wider),
        ("zero3", "lora"),
        pytest.param("zero2", "ia3", marks=pytest.mark.wider),
        pytest.param("zero1", "tied", marks=pytest.mark.wider),
        pytest.param("fsdp", "tied", marks=pytest.mark.wider),
        ("fsdp", "mixtral"),
        pytest.param("ddp", "tied", marks=pytest.mark.wider),
    ],
)
def test_the_copy_is_what_save_pretrained_writes(tmp_path, backend, kind):
    log = run_ranks(save_both_ways, 2, tmp_path, backend, kind)[0]
    assert not [line for line in log if line.startswith("WARNING")]
    ours, theirs = tree(tmp_path / "ours/unsharded/model"), tree(tmp_path / "theirs")
    theirs.pop("README.md", None)
    if "adapter_config.json" in theirs:  # It lists a set, in any order.
        configs = [json.loads(files.pop("adapter_config.json")) for files in (ours, theirs)]
        for config in configs:
            for key in ("target_modules", "feedforward_modules"):
                config[key] = sorted(config.get(key) or [])
            config["base_model_name_or_path"] = config.get("base_model_name_or_path") or None
        assert configs[0] == configs[1]
    assert sorted(ours) == sorted(theirs)
    for name in theirs:
        assert ours[name] == theirs[name], name


def test_a_copy_in_another_dtype_says_so_in_its_config(tmp_path):
    run_ranks(save_both_ways, 2, tmp_path, "zero3", "llama", unsharded="float32")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "ours/unsharded/model").dtype == torch.float32


def wrapped_module(folder):
    accelerator = jobs.new_accelerator("ddp")
    module = jobs.Net()
    module.block = torch.compile(module.block)
    accelerator.prepare(torch.compile(torch.nn.parallel.DistributedDataParallel(module)))
    CheckpointManager(accelerator).save_state(folder)


def test_a_plain_module_gets_clean_names(tmp_path):
    run_ranks(wrapped_module, 2, tmp_path)
    result = jobs.Net().load_state_dict(safetensors.torch.load_file(tmp_path / "unsharded/model/model.safetensors"))
    assert (result.missing_keys, result.unexpected_keys) == ([], [])


class Experts(torch.nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.embed = torch.nn.Embedding(jobs.VOCABULARY, 8)
        self.moe = MoE(8, torch.nn.Linear(8, 8), num_experts=2, ep_size=2, use_rts=False)
        self.head = torch.nn.Linear(8, jobs.VOCABULARY)

    def forward(self, tokens):
        return self.head(self.moe(self.embed(tokens))[0])


def expert_parallel(folder, seed):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    job = Job.__new__(Job)
    job.accelerator = jobs.new_accelerator("zero2")
    torch.manual_seed(seed + job.accelerator.process_index)
    module = Experts()
    optimizer = torch.optim.AdamW(split({"params": list(module.parameters()), "name": "all"}))
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    job.model, job.optimizer, job.scheduler = job.accelerator.prepare(module, optimizer, scheduler)
    manager = CheckpointManager(job.accelerator)
    if seed:
        manager.load_state(folder)
    else:
        for _ in range(2):
            job.train(1)
            manager.save_state(folder)
    return job.train(2), [line for line in logged if line.startswith("WARNING")]


def test_expert_parallelism_resumes_and_its_copy_has_all_experts(tmp_path):
    (losses, warnings), _ = run_ranks(expert_parallel, 2, tmp_path, 0)
    assert not warnings
    (file,) = (tmp_path / "unsharded").rglob("*.safetensors")
    tag, copy = tmp_path / "pytorch_model", safetensors.torch.load_file(file)
    for expert in range(2):
        name = f"moe.deepspeed_moe.experts.deepspeed_experts.{expert}.weight"
        assert torch.equal(copy[name], torch.load(tag / f"layer_0_expert_{expert}_mp_rank_00_model_states.pt")[name])
    assert run_ranks(expert_parallel, 2, tmp_path, 7)[0][0] == losses
