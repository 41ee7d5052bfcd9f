"""The callback, against a plain Trainer's unbroken run."""

import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointError
from tests.support import files, jobs
from tests.support.jobs import assert_same_tensors, full_weights
from tests.support.marks import needs_data_position, needs_same_best, needs_trainer_on_cpu_ranks
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On, new_trainer


def checkpoints_in(root):
    return sorted(int(path.name.partition("-")[2]) for path in root.glob("checkpoint-*"))


def train(backend, root, kind="llama", resume=None, final=None, **options):
    trainer = new_trainer(backend, root, kind, **options)
    trainer.train(resume_from_checkpoint=resume)
    if final:
        trainer.save_model(final)
    return trainer.losses, full_weights(trainer.model), logged


def pretrained_weights(folder, kind):
    assert len(transformers.ByT5Tokenizer.from_pretrained(folder)) == 259
    if kind != "lora":
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").state_dict()
    import peft

    torch.manual_seed(0)
    dtype = next(iter(load_file(folder / "adapter_model.safetensors").values())).dtype
    return peft.PeftModel.from_pretrained(jobs.new_model("llama"), folder).to(dtype).state_dict()


@pytest.mark.parametrize(
    ("backend", "kind", "background"),
    [
        pytest.param("zero3", "tied", False, marks=pytest.mark.wider),
        ("zero3", "mixtral", True),
        pytest.param("zero3", "lora", False, marks=pytest.mark.wider),
        pytest.param("zero2", "llama", False, marks=pytest.mark.wider),
        pytest.param("fsdp", "tied", True, marks=needs_trainer_on_cpu_ranks),
        pytest.param("fsdp", "lora", False, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param("ddp", "mixtral", False, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param("ddp", "lora", True, marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param("single", "tied", True, marks=pytest.mark.wider),
    ],
)
def test_one_command_starts_and_resumes_with_an_unbroken_runs_losses(tmp_path, backend, kind, background):
    world, root, ours = 1 if backend == "single" else 2, tmp_path / "run [1]", {"background": background}
    steps = 12 // world
    options = {"gradient_accumulation_steps": 2, "save_steps": steps // 2 + 1}
    stop = options["save_steps"]
    plain = run_ranks(train, world, backend, tmp_path / "plain", kind, callback=None, save_strategy="no", **options)
    first = run_ranks(train, world, backend, root, kind, True, stop_at=stop, callback=ours, **options)
    assert "holds no checkpoint yet" in first[0][2][0]
    assert_same_tensors(pretrained_weights(root / f"checkpoint-{stop}", kind), first[0][1])
    assert accel_ckpt.verify(root).ok
    second = run_ranks(train, world, backend, root, kind, True, tmp_path / "final", seed=1, callback=ours, **options)
    for (expected, *_), (before, *_), (after, _, log) in zip(plain, first, second, strict=True):
        assert (before + after, [line for line in log if line.startswith("WARNING")]) == (expected, [])
    assert_same_tensors(pretrained_weights(tmp_path / "final", kind), plain[0][1])
    assert not [name for name in files.tree(tmp_path / "final") if "/" in name]
    if kind == "lora":
        names = accel_ckpt.open_checkpoint(root).tensors()
        assert [name for name in names if "lora" in name]
        assert not [name for name in names if "base_layer" in name or "embed" in name]


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("zero3", "llama"),
        pytest.param("zero2", "lora", marks=pytest.mark.wider),
        pytest.param("fsdp", "llama", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
        pytest.param("ddp", "llama", marks=[pytest.mark.wider, needs_trainer_on_cpu_ranks]),
    ],
)
def test_a_plain_trainer_resumes_from_ours_and_we_from_its(tmp_path, backend, kind):
    expected = run_ranks(train, 2, backend, tmp_path / "a", kind, callback=None)[1][0]
    for step in (8, 12):
        shutil.rmtree(tmp_path / f"a/checkpoint-{step}")
    ours = run_ranks(train, 2, backend, tmp_path / "a", kind, True, seed=1, stop_at=8)[1][0]
    plain = run_ranks(train, 2, backend, tmp_path / "a", kind, True, seed=2, callback=None)[1][0]
    assert ours + plain == expected[4:]


def test_resume_passes_over_a_damaged_or_half_written_checkpoint(tmp_path):
    expected = run_ranks(train, 2, "zero3", tmp_path)[0][0]
    files.flip_bit(files.shard(tmp_path / "checkpoint-8", 1))
    for name in ("accel_ckpt.json", "trainer_state.json"):
        (tmp_path / "checkpoint-12" / name).unlink()
    (tmp_path / "checkpoint-4/model.safetensors").unlink()
    assert run_ranks(train, 2, "zero3", tmp_path, resume=True, seed=1)[0][0] == expected[4:]
    assert checkpoints_in(tmp_path / "damaged") == [8, 12]
    assert (tmp_path / "checkpoint-4/model.safetensors").is_file()


def best_of_three(backend, root, background):
    seen, weights = [], {}

    def on_save(state, control):
        callback.wait()
        folder = root / f"checkpoint-{state.global_step}"
        seen.append((checkpoints_in(root), (folder / "model.safetensors").is_file(), state.best_model_checkpoint))
        weights[state.global_step] = full_weights(trainer.model)

    options = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    trainer = new_trainer(backend, root, "mixtral", callback=None, others=[On(on_save=on_save)], **options)
    trainer.add_callback(callback := CheckpointCallback(trainer, background=background))
    trainer.train()
    assert_same_tensors(full_weights(trainer.model), weights[3])
    return seen


@pytest.mark.parametrize(
    ("backend", "background"), [pytest.param("zero3", False, marks=pytest.mark.wider), ("ddp", True)]
)
def test_total_limit_best_model_and_on_save_keep_their_meaning(tmp_path, backend, background):
    best = str(tmp_path / "checkpoint-3")
    assert run_ranks(best_of_three, 2, backend, tmp_path, background)[0] == [
        (kept, True, best) for kept in ([3], [3, 6], [3, 9], [3, 12])
    ]
    assert json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["best_model_checkpoint"] == best
    assert torch.load(tmp_path / "checkpoint-3/training_args.bin", weights_only=False).save_total_limit == 2
    assert "eval_loss" in accel_ckpt.ls(tmp_path)[0].metrics


def test_save_only_model_commits_weights_and_no_shards(tmp_path):
    _, weights, _ = run_ranks(train, 2, "zero3", tmp_path, "tied", save_only_model=True, stop_at=4)[0]
    assert_same_tensors(pretrained_weights(tmp_path / "checkpoint-4", "tied"), weights)
    names = files.manifest_of(tmp_path / "checkpoint-4")["files"]
    assert "model.safetensors" in names
    assert not [name for name in files.tree(tmp_path) if name.endswith("_states.pt")]


def push(root):
    pushed = []

    def upload(_, folder_path, **options):
        pushed.append((Path(folder_path).name, sorted(load_file(f"{folder_path}/model.safetensors"))))
        return mock.Mock(done=lambda: True)

    mock.patch("huggingface_hub.HfApi.upload_folder", upload).start()
    mock.patch("transformers.trainer.upload_folder", lambda **options: upload(None, **options), create=True).start()
    mock.patch("transformers.Trainer.init_hf_repo", lambda self: setattr(self, "push_in_progress", None)).start()
    trainer = new_trainer("zero3", root, stop_at=4, push_to_hub=True, hub_strategy="checkpoint")
    trainer.train()
    return pushed, sorted(trainer.model.state_dict())


def test_a_push_finds_the_weights_in_place(tmp_path):
    (pushed, names), (others, _) = run_ranks(push, 2, tmp_path)
    assert (pushed, others) == ([(tmp_path.name, names), ("checkpoint-4", names)], [])


def terminated(root, jit, **options):
    def terminate(state, control):
        if state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)

    options |= {"enable_jit_checkpoint": True} if jit else {}
    trainer = new_trainer("zero2", root, others=[On(on_step_begin=terminate)], **options)
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "jit_manager"):
            callback.jit_manager.kill_wait = 0
    trainer.train()


@pytest.mark.parametrize("jit", [True, pytest.param(False, marks=pytest.mark.wider)])
def test_sigterm_saves_a_whole_step(tmp_path, jit):
    if jit and not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"):
        pytest.skip("this Trainer has no SIGTERM save of its own")
    expected = run_ranks(train, 2, "zero2", tmp_path / "plain", callback=None, save_strategy="no")[0][0]
    if jit:
        run_ranks(terminated, 2, tmp_path, jit)
    else:
        with pytest.raises(RanksFailed, match=r"exit codes \[143, 143\]"):
            run_ranks(terminated, 2, tmp_path, jit, grace=20)
    assert checkpoints_in(tmp_path) == [3]
    assert run_ranks(train, 2, "zero2", tmp_path, resume=True, seed=1)[0][0] == expected[3:]


def with_a_reference(root, seed):
    import deepspeed

    trainer = new_trainer("zero3", root, seed=seed, stop_at=4 + seed, callback=None)
    torch.manual_seed(seed + 7)
    reference = deepspeed.initialize(model=jobs.Net(), config=jobs.deepspeed_config(3))[0]
    trainer.add_callback(CheckpointCallback(trainer, models={"reference": reference}))
    trainer.train(resume_from_checkpoint=True)
    return full_weights(reference.module)


def test_an_engine_built_outside_accelerate_is_saved(tmp_path):
    saved = run_ranks(with_a_reference, 2, tmp_path, 0)[0]
    assert_same_tensors(run_ranks(with_a_reference, 2, tmp_path, 1)[0], saved)


def test_a_missing_hook_fails_at_construction(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    with pytest.raises(CheckpointError, match=r"lacks Trainer\._save_rng_state\(output_dir\)"):
        CheckpointCallback()


def samples_and_rates(backend, root, stop_at):
    trainer = new_trainer(backend, root, stop_at=stop_at, save_steps=2, count=40)
    trainer.train(resume_from_checkpoint=True)
    return trainer.seen, trainer.rates, logged


@needs_data_position
def test_on_other_ranks_the_data_goes_on_by_samples_and_the_rate_from_its_place(tmp_path):
    legs = [("zero3", 2, 4), ("zero2", 3, 6), ("single", 1, None)]
    runs = [run_ranks(samples_and_rates, world, backend, tmp_path, stop) for backend, world, stop in legs]
    seen = [sample for leg in runs[:2] for rank in leg for sample in rank[0]] + runs[2][0][0]
    assert sorted(seen[:40]) == sorted(seen[40:]) == list(range(40))
    rates = [rate for leg in runs for rate in leg[0][1]]
    assert rates[:5] == pytest.approx([0.01 * (1 - step / 20) for step in range(5)])
    assert rates == sorted(rates, reverse=True)
    assert 0 < rates[-1] < 0.001
    assert any("global batch size was 4 and is now 6" in line for line in runs[1][0][2])


def test_keep_every_deletes_nothing_without_a_total_limit(tmp_path):
    run_ranks(train, 1, "single", tmp_path, stop_at=12, callback={"keep_every": 8})
    assert checkpoints_in(tmp_path) == [4, 8, 12]


def rates_with_the_schedule_in_the_engine(backend, root, stop_at):
    config = jobs.deepspeed_config
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
    jobs.deepspeed_config = lambda *arguments, **options: config(*arguments, optimizer=optimizer, **options)
    trainer = new_trainer(backend, root, stop_at=stop_at, max_steps=10, save_steps=2)
    if backend == "single":
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=0.01)
    trainer.train(resume_from_checkpoint=True)
    return trainer.rates


def test_the_schedule_goes_on_between_an_engine_and_a_plain_job(tmp_path):
    legs = [("zero2", 2), ("single", 4), ("zero3", 6)]
    rates = [
        rate
        for backend, stop in legs
        for rate in run_ranks(rates_with_the_schedule_in_the_engine, 1, backend, tmp_path, stop)[0]
    ]
    assert rates == pytest.approx([0.01 * (1 - step / 10) for step in range(6)])


def rates_of(root, batch, epochs):
    trainer = new_trainer("single", root, per_device_train_batch_size=batch, num_train_epochs=epochs)
    trainer.train(resume_from_checkpoint=True)
    return trainer.rates


@needs_data_position
def test_data_goes_on_by_samples_in_a_run_that_is_extended_and_so_does_the_schedule(tmp_path):
    run_ranks(rates_of, 1, tmp_path, 4, 1)
    (rates,) = run_ranks(rates_of, 1, tmp_path, 8, 4)
    assert rates[1:] == pytest.approx([0.01 * (1 - epoch / 4) for epoch in (1 + step / 3 for step in range(1, 9))])


def with_mixed_types(root, seed):
    trainer = new_trainer("single", root, "mixtral", seed=seed, max_steps=4)
    trainer.model.bfloat16().lm_head.float().register_forward_pre_hook(lambda _, given: given[0].float())
    if seed:
        trainer.add_callback(On(on_train_begin=mock.Mock(side_effect=InterruptedError)))
    with suppress(InterruptedError):
        trainer.train(resume_from_checkpoint=True)
    return full_weights(trainer.model), logged


def test_a_resume_rounds_no_weight_of_a_model_in_two_types(tmp_path):
    (saved, _), (loaded, log) = (run_ranks(with_mixed_types, 1, tmp_path, seed)[0] for seed in (0, 1))
    assert_same_tensors(loaded, saved)
    assert "Resumed at step 4 " in log[-1]


def test_the_closing_save_replaces_only_the_models_own_weights(tmp_path):
    for name in ("ema_model.safetensors", "model-00001-of-00002.safetensors"):
        (tmp_path / name).write_text("earlier")
    run_ranks(train, 1, "zero3", tmp_path, final=tmp_path, stop_at=1)
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == [
        "ema_model.safetensors",
        "model.safetensors",
    ]


def test_the_limit_takes_an_earlier_runs_checkpoints_and_not_the_new_one(tmp_path):
    run_ranks(train, 1, "single", tmp_path, callback=None, save_total_limit=2)
    run_ranks(train, 1, "single", tmp_path, stop_at=4, save_total_limit=2)
    assert checkpoints_in(tmp_path) == [4, 24]


def first_is_best(steps):
    options = {"eval_strategy": "steps", "eval_steps": steps, "save_steps": steps}
    return options | {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}


@needs_same_best
@pytest.mark.parametrize(("callback", "kept"), [({}, [2]), ({"keep_every": 4}, [2, 4, 8, 10])])
def test_the_closing_deletion_spares_what_retention_keeps(tmp_path, callback, kept):
    run_ranks(train, 1, "single", tmp_path, stop_at=10, save_total_limit=1, callback=callback, **first_is_best(2))
    assert checkpoints_in(tmp_path) == kept


@pytest.mark.needs("transformers", "5", "its Trainer has no SIGTERM save")
def test_the_closing_deletion_spares_trainers_own_sigterm_save(tmp_path):
    run_ranks(terminated, 2, tmp_path, True, save_total_limit=1, **first_is_best(2))
    assert checkpoints_in(tmp_path) == [2, 3]


@needs_same_best
def test_the_best_model_comes_back_from_the_mirror_too(tmp_path):
    root, options = tmp_path / "run", {"callback": {"mirror": tmp_path / "mirror"}, **first_is_best(2)}
    best = run_ranks(train, 1, "single", root, stop_at=6, **options)[0][1]
    shutil.rmtree(root)
    assert_same_tensors(run_ranks(train, 1, "single", root, resume=True, seed=1, stop_at=8, **options)[0][1], best)


def samples_seen(root, backend, order, **options):
    if order == "unseeded":
        options["accelerator_config"] = {"use_seedable_sampler": False}
    elif hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        options["train_sampling_strategy"] = "group_by_length"
    else:
        options["group_by_length"] = True
    trainer = new_trainer(backend, root, **options)
    trainer.train(resume_from_checkpoint=options.get("callback", ()) is not None)
    return list(zip(trainer.seen[::2], trainer.seen[1::2], trainer.losses, strict=True))


@pytest.mark.parametrize(
    ("backend", "order"),
    [
        pytest.param("zero2", "unseeded", marks=pytest.mark.wider),
        pytest.param("zero2", "by length", marks=pytest.mark.wider),
        ("single", "unseeded"),
    ],
)
def test_an_order_drawn_at_random_comes_again(tmp_path, backend, order):
    world = 1 if backend == "single" else 2
    epoch = 12 // world
    expected = run_ranks(samples_seen, world, tmp_path / "plain", backend, order, callback=None, save_strategy="no")
    legs = [
        run_ranks(samples_seen, world, tmp_path, backend, order, stop_at=stop, save_steps=2, seed=seed)
        for seed, stop in enumerate([epoch, epoch + 2, None])
    ]
    assert [[step for leg in legs for step in leg[rank]] for rank in range(world)] == expected


def unable_to_remove(root):
    mock.patch(
        "accel_ckpt.store.transaction.ByMarker.delete", side_effect=PermissionError(13, "Permission denied")
    ).start()
    return train("single", root, stop_at=4, save_total_limit=1, **first_is_best(2))[2]


def test_a_closing_deletion_that_fails_is_a_warning(tmp_path):
    (log,) = run_ranks(unable_to_remove, 1, tmp_path)
    assert ("could not be removed" in log[-1], checkpoints_in(tmp_path)) == (True, [2, 4])
