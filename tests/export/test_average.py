"""`average`, against the mean that torch takes of the live weights."""

import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from accel_ckpt import CheckpointError, CheckpointManager, convert, prune
from tests.export.test_merge import adapted, tensors_in
from tests.support import files, jobs
from tests.support.ranks import run_ranks
from tests.support.trainers import On, new_trainer


def mean(states):
    return {name: torch.stack([state[name].float() for state in states]).mean(0) for name in states[0]}


def averaged(source, count, **options):
    output = source.parent / "mean"
    notes = convert(source, output, average=count, force=True, **options).notes
    return load_file(next(output.glob("*model.safetensors"))), " ".join(notes)


def stock_run(folder, *states):
    """Accelerate's folders, without a config."""
    for step, state in enumerate(states):
        (checkpoint := folder / f"run/checkpoint_{step + 8}").mkdir(parents=True)
        torch.save(state, checkpoint / "pytorch_model.bin")
        torch.save({}, checkpoint / "random_states_0.pkl")
    return folder / "run"


def train_and_save(folder, backend):
    """Steps 1 and 2, then 3 and 4 on a line that is left, then 3 again, which is saved under two names."""
    job, states = jobs.Job(backend), []
    manager = CheckpointManager(job.accelerator)
    for name in ("step-1", "step-2", "step-3", "step-4", "again-3"):
        if name == "again-3":
            manager.load_state(folder / "step-2")
            torch.manual_seed(5)
        job.train(1)
        job.module.seen += 1
        manager.save_state(folder / name)
        states.append(job.weights() | (jobs.masters(job.model) if backend == "zero3" else {}))
    manager.save_state(folder / "final")
    return states


@pytest.mark.parametrize("backend", ["zero3", pytest.param("ddp", marks=pytest.mark.wider)])
def test_our_checkpoints_are_averaged_along_their_line(tmp_path, backend):
    states = run_ranks(train_and_save, 2, run := tmp_path / "run", backend)[0]
    for state in states:
        state["head.weight"] = state["embed.weight"]
    written, notes = averaged(run, 3, dtype="float32")
    assert "the mean of step-1, step-2, final." in notes
    torch.testing.assert_close(written, mean([*states[:2], states[4]]) | {"seen": states[4]["seen"]})
    assert torch.equal(written["tower.weight"], states[0]["tower.weight"].float())
    rounded, notes = averaged(run / "step-4", 2)
    assert "the mean of step-3, step-4." in notes
    dtype = states[0]["tower.weight"].dtype
    assert torch.equal(rounded["head.weight"], mean(states[2:4])["embed.weight"].to(dtype))
    with pytest.raises(ValueError, match="has 3 up to this one: step-1, step-2, final"):
        averaged(run, 4)
    prune(run, keep_resumable=1, yes=True)
    convert(f"{run}@2", tmp_path / "cut", average=2)
    expected = mean(states[:2])["embed.weight"].to(dtype)
    torch.testing.assert_close(tensors_in(tmp_path / "cut")["head.weight"], expected, atol=1e-4, rtol=2**-7)


def train_with_trainer(folder, backend, kind, callback, seed):
    states = []
    keep = On(on_save=lambda *_: states.append(jobs.full_weights(trainer.model)))
    trainer = new_trainer(backend, folder, kind, seed, callback=callback, others=[keep], max_steps=2, save_steps=1)
    trainer.train()
    return states


@pytest.mark.parametrize("kind", [pytest.param("tied", marks=pytest.mark.wider), "mixtral"])
def test_formats_with_different_names_are_averaged_by_those_of_the_output(tmp_path, kind):
    run, states = tmp_path / "run", []
    for seed, (backend, world, callback) in enumerate([("single", 1, ()), ("zero3", 2, None), ("single", 1, None)]):
        states += run_ranks(train_with_trainer, world, tmp_path / str(seed), backend, kind, callback, seed)[0]
        for step in (1, 2):
            shutil.copytree(tmp_path / f"{seed}/checkpoint-{step}", run / f"checkpoint-{2 * seed + step}")
    for last, count in ((2, 2), (4, 2), (6, 2), (4, 4), (6, 5)):
        notes = convert(run / f"checkpoint-{last}", output := tmp_path / f"{last}-{count}", average=count).notes
        assert f"the mean of checkpoint-{last - count + 1}," in " ".join(notes)
        model = jobs.new_model(kind)
        model.load_state_dict(mean(states[last - count : last]))
        model.to(torch.bfloat16 if last == 4 else torch.float32).save_pretrained(tmp_path / "theirs")
        # The shards hold master weights, of which the live ones are roundings.
        tolerance = {} if count == 2 and last != 4 else {"atol": 5e-4, "rtol": 2**-7}
        torch.testing.assert_close(tensors_in(output), tensors_in(tmp_path / "theirs"), **tolerance)
        assert not any(type(model).from_pretrained(output, output_loading_info=True)[1].values())
    prune(run, keep_resumable=3, yes=True)
    assert not list(run.glob("checkpoint-3/global_step*"))
    convert(run / "checkpoint-6", tmp_path / "cut", average=5)
    torch.testing.assert_close(tensors_in(tmp_path / "cut"), tensors_in(tmp_path / "6-5"), **tolerance)
    code = "import sys, accel_ckpt; accel_ckpt.convert(*sys.argv[1:], average=2); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, run / "checkpoint-6", tmp_path / "light"], check=True, timeout=60)
    files.cut_short(run / "checkpoint-5/model.safetensors")
    with pytest.raises(CheckpointError, match=r"checkpoint-5/model\.safetensors is cut short"):
        convert(run / "checkpoint-6", tmp_path / "out", average=2)


def save_tags(folder):
    job, states = jobs.Job("zero2"), []
    for _ in range(3):
        job.train(1)
        job.model.save_checkpoint(folder)
        states.append(jobs.masters(job.model))
    return states


def test_the_tags_of_a_bare_deepspeed_run_are_averaged(tmp_path):
    states = run_ranks(save_tags, 2, tmp_path / "run")[0]
    for source, expected in ((tmp_path / "run", states[1:]), (tmp_path / "run/global_step2", states[:2])):
        written, _ = averaged(source, 2, dtype="float32")
        torch.testing.assert_close({name: written[name] for name in states[0]}, mean(expected))


def test_the_mean_of_adapters_has_a_note_and_merging_gives_the_mean_of_the_models(tmp_path):
    model, adapters, merged = adapted(tmp_path, "dora"), [], []
    for step in (1, 2, 3):
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data += torch.randn_like(parameter) / 10
        model.save_pretrained(folder := tmp_path / f"run/checkpoint-{step}")
        (folder / "trainer_state.json").write_text("{}")
        adapters.append(load_file(folder / "adapter_model.safetensors"))
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        merged.append(peft.PeftModel.from_pretrained(base, folder).merge_and_unload().state_dict())
    written, notes = averaged(tmp_path / "run", 3)
    torch.testing.assert_close(written, mean(adapters))
    assert "not the mean of the models" in notes
    shutil.rmtree(tmp_path / "mean")
    written, notes = averaged(tmp_path / "run", 3, merge_lora=True)
    torch.testing.assert_close(written, mean(merged))
    assert "not the mean of the models" not in notes
    assert torch.equal(written["lm_head.weight"], merged[0]["lm_head.weight"])


def test_sums_are_float32_and_masks_counts_and_ties_stay(tmp_path):
    def state(value, count):
        weight = torch.tensor([value, 60000.0]).half()
        mask = torch.tensor([-torch.inf, torch.finfo().min, value])
        return {"a": weight, "b": weight, "mask": mask, "count": torch.tensor(count), "double": mask[2:].double() / 3}

    run = stock_run(tmp_path, state(2048.0, 1), state(1.0, 2), last := state(3.0, 2**40 + 1))
    (run / "checkpoint_10/pytorch_model.bin").unlink()
    save_file({name: last[name] for name in last if name != "b"}, run / "checkpoint_10/model.safetensors")
    expected = state(684.0, 2**40 + 1)
    torch.testing.assert_close(averaged(run, 3)[0], {n: expected[n] for n in expected if n != "b"}, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("earlier", "cause"),
    [
        ({"w": torch.ones(3)}, r"checkpoint_8.* cannot be averaged .* its w is \[3\], not \[2\]"),
        ({"w": torch.ones(2), "x": torch.ones(1)}, "it also has x"),
        ({"w": torch.tensor([1, torch.nan])}, "checkpoint_8/pytorch_model.bin holds NaN or Inf in w"),
        ({"w": torch.tensor([1, -torch.inf])}, "checkpoint_8/pytorch_model.bin holds NaN or Inf in w"),
        ({"w": torch.ones(2), "codes": torch.zeros(2, dtype=torch.int8)}, "codes is int8, which cannot be averaged"),
    ],
)
def test_checkpoints_that_have_no_mean_are_refused(tmp_path, earlier, cause):
    codes = {"codes": torch.ones(2, dtype=torch.int8)}
    with pytest.raises(CheckpointError, match=cause):
        averaged(stock_run(tmp_path, codes | earlier, codes | {"w": torch.ones(2)}), 2)
    assert not (tmp_path / "mean").exists()


def test_a_flipped_bit_and_wrong_calls_are_refused(tmp_path):
    run = stock_run(tmp_path, {"w": torch.ones(64)}, {"w": torch.zeros(64)})
    assert convert(run, tmp_path / "one", average=1).tensors == 1
    for source, options, cause in (
        (run, {"average": 0}, "positive whole number"),
        (run, {"average": 2, "to": "universal"}, "only --model"),
        (run / "checkpoint_9/pytorch_model.bin", {"average": 2}, "not one of a run's checkpoint folders"),
    ):
        with pytest.raises(ValueError, match=cause):
            convert(source, tmp_path / "out", **options)
    files.flip_bit(run / "checkpoint_8/pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"checkpoint_8/pytorch_model\.bin fails its checksum"):
        averaged(run, 2)
