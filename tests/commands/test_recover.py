"""Getting the weights out of broken checkpoints, and never calling a wrong one proved."""

import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from tests.support import files, jobs
from tests.support.command import command
from tests.support.files import DATA, shard, splice, tree
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_dcp_options
from tests.support.ranks import run_ranks
from tests.support.trainers import new_trainer

W8, FROZEN_3, FROZEN_2 = "ds0.16.4-zero3-w8", "ds0.14.5-zero3-w3-two-groups-frozen", "ds0.20.3-zero2-w3-frozen"


def expected_weights(name):
    weights = load_file(DATA / name / "weights.safetensors")
    return weights | ({"head.weight": weights["embed.weight"]} if name.startswith("ds") else {})


def recovered(source, folder, **options):
    before = tree(source)
    report = accel_ckpt.recover(source, folder / "recovered", **options)
    assert tree(source) == before
    checkpoint = accel_ckpt.open_checkpoint(report.path)
    weights = {name: jobs.as_torch(checkpoint.read(name)) for name in checkpoint.tensors()}
    return report, {name: found.standing for name, found in report.tensors["model"].items()}, weights


def moment_at(file):
    return files.records(file)[1][0]


@pytest.mark.parametrize(
    ("harm", "is_whole", "standings"),
    [
        (lambda f: splice(shard(f, 3), moment_at(shard(f, 3)) + 20, moment_at(shard(f, 3)) + 320), False, {"proved"}),
        (lambda f: splice(shard(f, 0), shard(f, 0).stat().st_size - 700, None), True, {"proved"}),
        (lambda f: splice(shard(f, 5), 0, 0, b"junk in front"), True, {"proved"}),
        (lambda f: splice(shard(f, 2), 0, 900, bytes(900)), False, {"proved", "inferred"}),
        (lambda f: shard(f, 4, "model").unlink(), True, {"proved"}),
        (lambda f: shard(f, 0, "model").write_text("<html>"), True, {"proved", "inferred"}),
    ],
)
def test_damage_that_costs_no_weights(tmp_path, harm, is_whole, standings):
    harm(source := files.sample(W8, tmp_path))
    report, found, weights = recovered(source, tmp_path)
    assert_same_tensors(weights, expected_weights(W8))
    assert (report.is_whole, set(found.values())) == (is_whole, standings)
    assert accel_ckpt.verify(report.path).ok
    for file in (tmp_path / "recovered").rglob("*.pt"):
        assert "ds_version" in torch.load(file, weights_only=False, mmap=True)


def test_a_lost_shard_at_stage_2_comes_from_the_16_bit_weights(tmp_path):
    shard(source := files.sample(FROZEN_2, tmp_path), 0).unlink()
    outcome = command("recover", source, tmp_path / "out")
    assert (outcome.status, "are lower precision, not proved" in outcome.err) == (0, True)
    report = json.loads((tmp_path / "out/accel_ckpt.recovery.json").read_text())["tensors"]["model"]
    assert (report["embed.weight"]["standing"], report["blocks.1.3.weight"]["standing"]) == (
        "lower precision",
        "proved",
    )
    weights = load_file(f"{accel_ckpt.convert(tmp_path / 'out', tmp_path / 'converted').path}/model.safetensors")
    for name, tensor in expected_weights(FROZEN_2).items():
        assert torch.equal(weights[name], tensor if report[name]["standing"] == "proved" else tensor.bfloat16())


def two_saves(root):
    job = Job("zero3")
    manager = CheckpointManager(job.accelerator, root)
    for _ in range(2):
        job.train(1)
        manager.save_state()
    return job.weights(), job.train(2)


def resume(folder):
    job = Job("zero3", seed=1)
    CheckpointManager(job.accelerator).load_state(folder)
    return job.train(2)


def test_our_checkpoint_is_mended_or_taken_from_its_copy_and_steps_are_never_mixed(tmp_path):
    (weights, losses), _ = run_ranks(two_saves, 2, tmp_path / "run")
    source, victim = tmp_path / "run/checkpoint-2", shard(tmp_path / "run/checkpoint-2", 1)
    splice(victim, victim.stat().st_size - 300, None)
    assert accel_ckpt.recover(source, tmp_path / "mended").is_whole
    assert run_ranks(resume, 2, tmp_path / "mended")[0] == losses
    shutil.copy(shard(tmp_path / "run/checkpoint-1", 1), victim)
    _, found, saved = recovered(source, tmp_path)
    assert (found["embed.weight"], found["scale"], found["tower.bias"]) == ("lower precision", "proved", "proved")
    assert_same_tensors({name: tensor.to(weights[name].dtype) for name, tensor in saved.items()}, weights)
    files.flip_bit(source / "unsharded/model/model.safetensors")
    outcome = command("recover", source, tmp_path / "partial")
    assert outcome.status == 1
    assert f"The newest intact checkpoint beside it is {tmp_path}/run/checkpoint-1" in outcome.err
    assert "embed.weight" not in load_file(tmp_path / "partial/model.safetensors")
    assert "it lacks embed.weight" in command("convert", tmp_path / "partial", tmp_path / "converted").err
    assert command("recover", source, source / "inside").status == 2


HARM = st.tuples(
    st.integers(0, 5),
    st.sampled_from(["cut", "lose", "zero", "flip", "add", "delete"]),
    st.floats(0, 1),
    st.integers(1, 3000),
)


@settings(max_examples=200)
@given(st.sampled_from([FROZEN_3, FROZEN_2]), st.lists(HARM, min_size=1, max_size=3))
def test_no_tensor_marked_proved_differs(tmp_path_factory, name, harms):
    source = files.sample(name, folder := tmp_path_factory.mktemp("damage"))
    victims = sorted(source.rglob("*.pt"))
    for which, harm, where, length in harms:
        if (file := victims[which % len(victims)]).exists() and (size := file.stat().st_size):
            at = int(where * (size - 1))
            length = min(length, size - at)
            edits = {
                "cut": (None,),
                "lose": (at + length,),
                "zero": (at + length, bytes(length)),
                "add": (at, b"x" * length),
            }
            file.unlink() if harm == "delete" else files.flip_bit(file, at) if harm == "flip" else splice(
                file, at, *edits[harm]
            )
    try:
        _, found, weights = recovered(source, folder)
    except CheckpointError as error:
        assert "Nothing could be recovered" in str(error) or "holds no" in str(error)
        return
    expected = expected_weights(name)
    assert found.keys() == expected.keys()
    assert weights.keys() == {key for key, standing in found.items() if standing != "lost"}
    for key, tensor in weights.items():
        assert torch.equal(tensor, expected[key].bfloat16() if found[key] == "lower precision" else expected[key]), key


@pytest.mark.parametrize("name", ["dcp-torch-w2", "dcp-olmo-core-w3"])
@pytest.mark.parametrize("route", ["like", "config"])
def test_dcp_samples_without_metadata(tmp_path, name, route):
    run = files.sample(name, tmp_path)
    (run / "step2/.metadata").unlink()
    refused = command("recover", run / "step2", tmp_path / "out")
    assert (refused.status, f"--like {run}/step1," in refused.err, "dotfiles" in refused.err) == (1, True, True)
    report, found, weights = recovered(
        run / "step2", tmp_path, **{route: run / {"like": "step1", "config": "model"}[route]}
    )
    assert_same_tensors(weights, expected_weights(name))
    assert set(found.values()) == {"inferred"}
    if route == "like":
        dcp_to_torch_save(report.path, tmp_path / "stock.pt")
        assert_same_tensors(torch.load(tmp_path / "stock.pt")["model"], weights)
    else:
        assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(report.path).state_dict(), weights)


def test_a_sibling_or_config_that_does_not_fit_is_refused(tmp_path):
    run = files.sample("dcp-torch-w2", tmp_path)
    (run / "step2/.metadata").rename(tmp_path / "kept")
    with pytest.raises(CheckpointError, match="not of the same run"):
        accel_ckpt.recover(run / "step2", tmp_path / "out", like=DATA / "dcp-olmo-core-w3/step1")
    config = json.loads((run / "model/config.json").read_text())
    (run / "model/config.json").write_text(json.dumps(config | {"intermediate_size": 99}))
    with pytest.raises(CheckpointError, match=r"the nearest fails at model\.layers\.0\.mlp\.gate_proj"):
        accel_ckpt.recover(run / "step2", tmp_path / "out", config=run / "model")
    (tmp_path / "kept").rename(run / "step2/.metadata.tmp")
    report, found, _ = recovered(run / "step2", tmp_path)
    assert (report.is_whole, set(found.values())) == (True, {"proved"})


def save_in_each_way(folder):
    from torch.distributed.checkpoint import filesystem, state_dict

    job = Job("fsdp", kind="tied")
    job.train(2)
    model, optimizer = state_dict.get_state_dict(job.model, job.optimizer.optimizer)

    def save(name, state, threads=1, **options):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / name, thread_count=threads), **options)

    save("threads", {"model": model, "optim": optimizer}, 3)
    save("optimizer first", {"optim": optimizer, "model": model})
    save("per rank", {"model": model}, use_collectives=False)
    for name, note in (("short", "a"), ("long", "a" * 500)):
        save(name, {"note": note, "model": model})
    by_size = lambda loader: loader.items.sort(key=lambda item: item[0])  # noqa: E731  As the CUDA loader does.
    with mock.patch.object(filesystem._SerialCpuLoader, "start_loading", by_size):
        save("cuda order", {"model": model, "optim": optimizer})
    job.module.config.save_pretrained(folder / "config")
    return job.weights()


@needs_dcp_options
def test_each_of_torchs_writers_is_replayed(tmp_path):
    expected = run_ranks(save_in_each_way, 3, tmp_path)[0]
    routes = dict.fromkeys(["threads", "optimizer first", "cuda order"], ("config", "config"))
    for name, (option, value) in (routes | {"long": ("like", "short"), "per rank": ("like", "short")}).items():
        (tmp_path / name / ".metadata").unlink(missing_ok=True)
        (folder := tmp_path / f"from {name}").mkdir()
        assert_same_tensors(recovered(tmp_path / name, folder, **{option: tmp_path / value})[2], expected)


def test_plans_that_disagree_are_named_and_not_guessed(tmp_path):
    state = {"wide": torch.ones(4, 2), "narrow": torch.ones(3)}
    moments = {name: {"step": torch.tensor(1.0), "exp_avg": t * 2, "exp_avg_sq": t * 3} for name, t in state.items()}
    dcp.save(
        {"model": state, "optim": moments}, storage_writer=dcp.FileSystemWriter(tmp_path / "saved", thread_count=2)
    )
    (tmp_path / "saved/.metadata").unlink()
    torch.save(state, tmp_path / "skeleton.pt")
    outcome = command("recover", tmp_path / "saved", tmp_path / "out", "--config", tmp_path / "skeleton.pt")
    assert (outcome.status, "disagree" in outcome.out, "wide, narrow" in outcome.err) == (1, True, True)


def test_olmo_2_is_renamed_and_split_into_a_hugging_face_model(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.Olmo2ForCausalLM(
        transformers.Olmo2Config(vocab_size=37, num_hidden_layers=1, eos_token_id=2, **sizes)
    )
    model.config.save_pretrained(tmp_path / "config")
    layer = model.model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    block = {
        "att_proj": [attention.q_proj, attention.k_proj, attention.v_proj],
        "ff_proj": [mlp.up_proj, mlp.gate_proj],
        "q_norm": [attention.q_norm],
        "k_norm": [attention.k_norm],
        "attn_out": [attention.o_proj],
        "ff_out": [mlp.down_proj],
        "attn_norm": [layer.post_attention_layernorm],
        "ff_norm": [layer.post_feedforward_layernorm],
    }
    parts = {"wte": [model.model.embed_tokens], "ln_f": [model.model.norm], "ff_out": [model.lm_head]}
    parts |= {f"blocks.0.{name}": modules for name, modules in block.items()}
    fused = {
        f"transformer.{name}.weight": torch.cat([m.weight.data for m in modules]) for name, modules in parts.items()
    }
    dcp.save({"model": fused}, checkpoint_id=tmp_path / "step1/model_and_optim")
    rules = DATA.parent.parent / "configs/rename_olmo2.json"
    assert (
        command(
            "convert", tmp_path / "step1", tmp_path / "hf", "--config", tmp_path / "config", "--rename", rules
        ).status
        == 0
    )
    assert_same_tensors(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").state_dict(), model.state_dict()
    )
    for bad, message in (
        ({"a": "b*"}, "must map to"),
        ({"*.weight": "same"}, "two tensors"),
        ({"*ln_f*": {"a": 2, "b": 1}}, "cannot cut"),
    ):
        (tmp_path / "rules.json").write_text(json.dumps(bad))
        assert (
            message in command("convert", tmp_path / "step1", tmp_path / "no", "--rename", tmp_path / "rules.json").err
        )


def test_recovering_the_current_folder(tmp_path, monkeypatch):
    run = files.sample("dcp-torch-w2", tmp_path)
    (run / "step2/.metadata").unlink()
    monkeypatch.chdir(run / "step2")
    assert command("recover", ".", tmp_path / "out", "--like", "../step1").status == 0
    assert accel_ckpt.verify(tmp_path / "out").ok


def save_with_tokenizer(folder, through_trainer):
    if through_trainer:
        new_trainer("zero3", folder, stop_at=2, save_steps=2).train()
    else:
        job, tokenizer = Job("zero3", kind="llama"), transformers.ByT5Tokenizer()
        job.train(2)
        CheckpointManager(job.accelerator, folder, tokenizer=tokenizer, unsharded=False).save_state()


@pytest.mark.parametrize("through_trainer", [pytest.param(False, marks=pytest.mark.wider), True])
def test_the_tokenizer_comes_along_through_recover_and_convert(tmp_path, through_trainer):
    run_ranks(save_with_tokenizer, 2, tmp_path / "run", through_trainer)
    victim = shard(source := tmp_path / "run/checkpoint-2", 1)
    size, moment = victim.stat().st_size, moment_at(victim)
    splice(victim, size - 1, None)
    assert f"is cut short: {size - 1:,} of {size:,} bytes" in command("verify", source).out
    for name, written in (("whole", "a whole checkpoint"), ("weights", "the weights")):
        summary, ending, next_step = command("recover", source, tmp_path / name).out.splitlines()
        assert (summary.startswith("All "), written in ending, "convert" in next_step) == (True, True, True)
        model = accel_ckpt.convert(tmp_path / name, tmp_path / f"model from {name}")
        assert model.notes == ()
        assert isinstance(transformers.AutoTokenizer.from_pretrained(model.path), transformers.ByT5Tokenizer)
        files.flip_bit(victim, moment)


def test_a_model_file_of_another_step_is_doubted_and_never_mixed_with_the_shards(tmp_path):
    source = files.sample(FROZEN_2, tmp_path)
    assert "two saves" not in command("verify", source).text
    (model_file,) = source.rglob("mp_rank_00_model_states.pt")
    torch.save(torch.load(model_file, weights_only=False) | {"global_steps": 1}, model_file)
    assert "is from step 1, but the optimizer has taken 3" in command("verify", source).text
    shard(source, 0).unlink()
    _, found, _ = recovered(source, tmp_path)
    assert found["embed.weight"] == found["blocks.1.3.weight"] == "lower precision"


def plain_run(root, seed):
    job = Job("single", seed=seed)
    manager = CheckpointManager(job.accelerator, root)
    if not manager.resume():
        job.train(2)
        manager.save_state()
    return job.train(2)


def test_a_plain_checkpoint_is_recovered_whole_and_mere_weights_do_not_hide_it(tmp_path):
    losses = run_ranks(plain_run, 1, tmp_path / "run", 0)
    broken = shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "broken")
    files.cut_short(broken / "optimizer.bin")
    assert not accel_ckpt.recover(broken, tmp_path / "run/weights").is_whole
    assert run_ranks(plain_run, 1, tmp_path / "run", 1) == losses
    files.cut_short(tmp_path / "run/checkpoint-2/accel_ckpt.json")
    assert accel_ckpt.recover(tmp_path / "run/checkpoint-2", tmp_path / "new/checkpoint-2").is_whole
    assert run_ranks(plain_run, 1, tmp_path / "new", 1) == losses


def test_what_lies_beside_olmos_shards_belongs_to_the_checkpoint(tmp_path):
    shards = shutil.copytree(DATA / "dcp-olmo-core-w3/step2", (step := tmp_path / "step2") / "model_and_optim")
    (shards / "train").rename(step / "train")
    sound = tree(step)
    accel_ckpt.copy(step, tmp_path / "copy")
    assert tree(tmp_path / "copy") == sound
    with (shards / "__0_0.distcp").open("ab") as file:
        file.write(b"junk")
    assert accel_ckpt.recover(step, tmp_path / "whole").is_whole
    assert accel_ckpt.verify(tmp_path / "whole").ok
    assert (tmp_path / "whole/train/rank0.pt").read_bytes() == sound["train/rank0.pt"]
    files.cut_short(victim := tmp_path / "copy/train/rank0.pt")
    assert [problem.file for problem in accel_ckpt.verify(tmp_path / "copy").problems] == [str(victim)]
    assert not accel_ckpt.recover(tmp_path / "copy", tmp_path / "weights").is_whole
