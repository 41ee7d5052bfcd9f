"""fp16, wrapped, schedule-free and 8-bit optimizers, QLoRA, and `load_universal` left on."""

import pytest
import safetensors.torch
import torch

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import jobs
from tests.support.jobs import Job, assert_same_tensors, full_weights
from tests.support.ranks import logged, run_ranks
from tests.support.trainers import new_trainer


def assert_proved():
    assert any(line.startswith("INFO: Proved") for line in logged), logged
    assert not [line for line in logged if "not as they were saved" in line]


def overflowing_job(backend, seed):
    if backend == "ddp":  # Accelerate makes a scaler only on a GPU, though torch has one for the CPU.
        accelerator = jobs.new_accelerator(backend)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        job = Job(backend, seed, accelerator=accelerator)
        job.module.scale.register_hook(lambda gradient: gradient.half().float())
        return job
    from deepspeed.accelerator import get_accelerator

    device = type(get_accelerator())  # DeepSpeed refuses fp16 on most CPUs, where it is only slow.
    device.is_fp16_supported, device.supported_dtypes = lambda _: True, lambda _: [torch.float, torch.half]
    fp16 = {"enabled": True, "initial_scale_power": 20, "hysteresis": 1, "loss_scale_window": 50}
    return Job(backend, seed, config={"bf16": False, "fp16": fp16})


def scale_and_steps(job):
    scale = job.accelerator.scaler.get_scale() if job.accelerator.scaler else job.model.optimizer.loss_scale
    states = job.optimizer.optimizer.state.values()
    return scale, {float(state["step"]) for state in states if state}, getattr(job.model, "skipped_steps", None)


def in_fp16(backend, root, seed):
    job, seen = overflowing_job(backend, seed), []
    manager = CheckpointManager(job.accelerator, background=True)
    for name, steps in (("early", 1), ("late", 9)):
        if seed:
            manager.load_state(root / name)
        else:
            job.train(steps)
            manager.save_state(root / name)
        seen.append(scale_and_steps(job))
    losses = job.train(2)
    manager.wait()
    if seed and not job.rank:
        assert_proved()
    return seen, losses


@pytest.mark.parametrize(
    "backend", [pytest.param("ddp", marks=pytest.mark.wider), pytest.param("zero2", marks=pytest.mark.wider), "zero3"]
)
def test_skipped_steps_and_the_loss_scale_come_back(tmp_path, backend):
    unbroken = run_ranks(in_fp16, 2, backend, tmp_path, 0)
    (early, late), _ = unbroken[0]
    assert early[:2] == (2**19, set())
    assert 0 < max(late[1]) < 10
    assert run_ranks(in_fp16, 2, backend, tmp_path, 1) == unbroken
    assert run_ranks(in_fp16, 1, backend, tmp_path, 1)[0][0] == [early, late]


def in_fp16_without_zero(folder, seed):
    job = overflowing_job("zero2" if seed == 2 else "zero0", seed)
    manager = CheckpointManager(job.accelerator)
    if seed:
        manager.load_state(folder)
    else:
        job.train(12)  # Until a step has not overflowed, the masters are ahead by the one with which DeepSpeed starts.
        manager.save_state(folder)
    return job.weights(), job.train(2)


def test_fp16_without_zero_resumes_and_moves_to_zero(tmp_path):
    ((weights, losses),) = run_ranks(in_fp16_without_zero, 1, tmp_path, 0)
    assert run_ranks(in_fp16_without_zero, 1, tmp_path, 1)[0][1] == losses
    assert_same_tensors(run_ranks(in_fp16_without_zero, 1, tmp_path, 2)[0][0], weights)


class Wrapped(torch.optim.AdamW):
    """As Lookahead's, its state dict has no `param_groups`."""

    def state_dict(self):
        return {"base_optimizer": super().state_dict(), "k": 5}

    def load_state_dict(self, state):
        super().load_state_dict(state["base_optimizer"])


def new_optimizer(kind, parameters):
    if kind == "8-bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(parameters, lr=0.01)
    import schedulefree

    return {"wrapped": Wrapped, "schedule-free": schedulefree.AdamWScheduleFree}[kind](parameters, lr=0.01)


def train_with(kind, backend, root, resume, module=None, options=None):
    """Saves with us and with stock, and goes on from each of the folders that `resume` names."""
    accelerator = jobs.new_accelerator(backend)
    torch.manual_seed(len(resume))
    module = module() if module else jobs.Net(width=160)
    optimizer = new_optimizer(kind, [p for p in module.parameters() if p.requires_grad])
    model, optimizer = accelerator.prepare(module, optimizer)
    manager = CheckpointManager(accelerator, **(options or {}))

    def step():
        accelerator.backward(loss := jobs.loss_of(model, torch.randint(jobs.VOCABULARY, (2, 7))))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def go_on(name=None):
        if name:
            manager.load_state(root / name)
        return [step() for _ in range(3)]

    optimizer.train()
    if resume:
        runs = list(map(go_on, resume))
        if accelerator.is_main_process:
            assert_proved()
        return runs
    go_on()
    optimizer.eval()
    saved = full_weights(module)
    accelerator.save_state(root / "stock")
    manager.save_state(root / "ours")
    optimizer.train()
    losses = go_on()
    manager.wait()
    return saved, losses


@pytest.mark.parametrize(
    ("kind", "backend", "world"),
    [
        ("wrapped", "single", 1),
        pytest.param("wrapped", "zero2", 2, marks=pytest.mark.wider),
        ("schedule-free", "single", 1),
        pytest.param("schedule-free", "zero2", 2, marks=pytest.mark.wider),
        ("8-bit", "zero2", 2),
    ],
)
def test_other_optimizers_resume_and_the_copy_is_the_model(tmp_path, kind, backend, world):
    weights, losses = run_ranks(train_with, world, kind, backend, tmp_path, [])[0]
    ours, stock = run_ranks(train_with, world, kind, backend, tmp_path, ["ours", "stock"])[0]
    assert ours == stock == losses
    assert_same_tensors(safetensors.torch.load_file(tmp_path / "ours/unsharded/model/model.safetensors"), weights)


def refuse_other_ranks(root):
    with pytest.raises(CheckpointError, match="cannot be cut for other ranks"):
        train_with("wrapped", "zero3", root, ["ours"])


def test_state_that_only_its_optimizer_can_read_is_not_resharded(tmp_path):
    run_ranks(train_with, 2, "wrapped", "zero3", tmp_path, [])
    run_ranks(refuse_other_ranks, 1, tmp_path)


def schedule_free_trainer(root):
    arguments = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "max_steps": 4}
    trainer = new_trainer("zero2", root, eval_strategy="steps", eval_steps=4, **arguments)
    trainer.train()
    trainer.save_model(root / "final")
    return full_weights(trainer.model)


def test_trainer_saves_the_model_that_it_evaluated(tmp_path):
    weights = run_ranks(schedule_free_trainer, 2, tmp_path)[0]
    for name in ("checkpoint-4", "final"):
        assert_same_tensors(safetensors.torch.load_file(tmp_path / name / "model.safetensors"), weights)


def with_qlora(backend, root, resume, options, base_seed=0):
    import peft
    import transformers

    def qlora():
        torch.manual_seed(base_seed)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=jobs.VOCABULARY, **sizes))
        base.save_pretrained(root / "base")
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = type(base).from_pretrained(root / "base", quantization_config=nf4, device_map={"": "cpu"})
        model.train()  # Else, on a CPU with AVX-512 BF16, bitsandbytes rounds the scales at the first forward pass.
        torch.manual_seed(len(resume))
        return peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["q_proj", "up_proj"]))

    return train_with("8-bit", backend, root, resume, qlora, options)


def refuse_another_base(backend, root, options):
    with pytest.raises(CheckpointError, match="Start from the same base model"):
        with_qlora(backend, root, ["ours"], options, base_seed=1)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("single", {}),
        pytest.param("single", {"frozen": "skip", "background": True}, marks=pytest.mark.wider),
        pytest.param("zero2", {"frozen": "skip"}, marks=pytest.mark.wider),
        ("zero2", {}),
    ],
)
def test_qlora_resumes_exactly_and_only_on_its_own_base(tmp_path, backend, options):
    ((_, losses),) = run_ranks(with_qlora, 1, backend, tmp_path, [], options)
    assert run_ranks(with_qlora, 1, backend, tmp_path, ["ours"], options) == [[losses]]
    run_ranks(refuse_another_base, 1, backend, tmp_path, options)


def with_load_universal(root, seed):
    job = Job("zero3", seed, config={"checkpoint": {"load_universal": True}})
    manager = CheckpointManager(job.accelerator)
    if seed:
        manager.load_state(root)
    else:
        job.train(2)
        manager.save_state(root)
    assert job.model.load_universal_checkpoint()
    return job.train(2)


def test_the_manager_resumes_with_load_universal_left_on(tmp_path):
    unbroken = run_ranks(with_load_universal, 2, tmp_path, 0)
    assert run_ranks(with_load_universal, 2, tmp_path, 1) == unbroken


def trainer_with_load_universal(root, stop_at):
    trainer = new_trainer("zero2", root, stop_at=stop_at, max_steps=6, save_steps=3)
    trainer.accelerator.state.deepspeed_plugin.deepspeed_config["checkpoint"] = {"load_universal": True}
    trainer.train(resume_from_checkpoint=None if stop_at else str(root / "checkpoint-3"))
    assert trainer.model_wrapped.load_universal_checkpoint()
    return trainer.losses[-3:]


def test_the_callback_resumes_with_load_universal_left_on(tmp_path):
    unbroken = run_ranks(trainer_with_load_universal, 2, tmp_path, 6)
    assert run_ranks(trainer_with_load_universal, 2, tmp_path, None) == unbroken
