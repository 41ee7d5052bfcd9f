"""The commands as people type them."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointManager
from accel_ckpt.store import disk, transaction
from tests.support import files, jobs
from tests.support.command import command
from tests.support.files import DATA, tree
from tests.support.jobs import Job
from tests.support.ranks import run_ranks
from tests.support.teachers import Distillation

SAMPLE = "ds0.20.3-zero2-w3-frozen"
SOURCE, WEIGHTS = DATA / SAMPLE / "checkpoint", DATA / SAMPLE / "weights.safetensors"


@pytest.mark.parametrize(
    "typed", ["~/run [é] 1", "run [é] 1/", "run [é] 1/global_step3//", "link", "run [é] 1/latest", "SHARD", "."]
)
@pytest.mark.parametrize(
    "latest", [None, b"global_step99", b"\xef\xbb\xbfglobal_step3\r\n", "global_step3".encode("utf-16")]
)
def test_paths_as_people_type_them(tmp_path, monkeypatch, typed, latest):
    run = shutil.copytree(SOURCE, tmp_path / "run [é] 1")
    (tmp_path / "link").symlink_to(run)
    for stray in ("._latest", "global_step3/._mp_rank_00_model_states.pt", "global_step3/.DS_Store"):
        (run / stray).write_bytes(b"\0\5\x16\7")
    (run / "latest").write_bytes(latest or b"")
    if latest is None and "latest" not in typed:
        (run / "latest").unlink()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(run if typed == "." else tmp_path)
    typed, before = files.shard(run, 1) if typed == "SHARD" else typed, tree(run)
    assert command("convert", typed, "~/out put/", "--dtype", "FP32").status == 0
    assert command("diff", tmp_path / "out put", SOURCE).status == 0
    assert command("verify", typed).status == 0
    assert tree(run) == before


def test_a_run_folder_gives_its_newest_whole_checkpoint_and_says_which(tmp_path):
    for step in (9, 10, 11):
        shutil.copytree(SOURCE, tmp_path / f"run/checkpoint-{step}")
    files.shard(tmp_path / "run/checkpoint-11", 2).unlink()
    outcome = command("convert", tmp_path / "run", tmp_path / "out")
    assert outcome.status == 0
    assert f"Passing over {tmp_path}/run/checkpoint-11" in outcome.err
    assert f"newest complete checkpoint, {tmp_path}/run/checkpoint-10" in outcome.err
    assert command("verify", tmp_path / "run").status == 1


def test_the_flags_of_zero_to_fp32(tmp_path):
    source = files.sample(SAMPLE, tmp_path)
    shutil.copytree(DATA / "ds0.16.4-zero3-w8/checkpoint/global_step3", source / "global_step20")
    assert "newest tag, global_step20" in command("inspect", source).err
    flags = ["--tag", "global_step3", "--safe_serialization", "--max_shard_size", "2KB", "--exclude_frozen_parameters"]
    assert command("convert", source, tmp_path / "out", *flags).status == 0
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 1
    assert index.keys() == load_file(WEIGHTS).keys() - {"tower.weight", "tower.bias"} | {"head.weight"}
    differences = accel_ckpt.diff(tmp_path / "out" / index["scale"], SOURCE).differences
    assert [(d.name, d.detail) for d in differences] == [
        (f"tower.{n}", "only in the second") for n in ("weight", "bias")
    ]


def test_nothing_is_replaced_without_force(tmp_path):
    assert command("convert", SOURCE, tmp_path, "--max-shard-size", "2KB").status == 0
    (tmp_path / "notes.txt").write_text("mine")
    before = tree(tmp_path)
    refused = command("convert", SOURCE, tmp_path)
    assert (refused.status, "--force" in refused.err, tree(tmp_path)) == (1, True, before)
    assert command("convert", SOURCE, tmp_path, "--force").status == 0
    assert sorted(tree(tmp_path)) == ["model.safetensors", "notes.txt"]
    assert "checkpoint's own model.safetensors" in command("convert", tmp_path, tmp_path, "--force").err


def test_free_space_is_checked_first(tmp_path):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(total=10**9, free=100)):
        outcome = command("convert", SOURCE, tmp_path / "out")
    assert (outcome.status, list(tmp_path.iterdir())) == (1, [])
    assert "only 100 bytes are free" in outcome.err


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", SOURCE, "out", "--dtype", "int3"],
        ["convert", SOURCE, "out", "--tag", "nope"],
        ["convert", SOURCE, "out", "--model", "nope"],
        ["convert", SOURCE, "out", "--config", "/no/such"],
        ["convert", SOURCE, "out", "--max_shard_size", "big"],
        ["convert", SOURCE, WEIGHTS],
        ["verify", "no/such"],
        ["verify", ""],
        ["inspect"],
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    outcome = command(*arguments)
    assert (outcome.status, bool(outcome.err)) == (2, True)


@pytest.mark.parametrize("words", [[], ["prune"], ["run"]])
def test_help_gives_a_switch_no_value(words):
    shown = command(*words, "--help").out
    assert "Show this message" in shown and "<bool>" not in shown


def test_inspect():
    report = json.loads(command("inspect", SOURCE, "--json").out)
    weights = load_file(WEIGHTS)
    (model,) = report["models"]
    assert (report["step"], report["world_size"], report["can_resume"]) == (3, 3, ["weights", "optimizer"])
    assert (model["format"], model["dtype"], model["frozen_parameters"]) == ("ZeRO-2", "bfloat16", 13 * 14)
    assert model["parameters"] == sum(t.numel() for name, t in weights.items() if name not in ("seen", "shift"))
    assert "exp_avg, exp_avg_sq" in command("inspect", SOURCE).out


def test_no_torch_is_imported_without_a_config(tmp_path):
    for arguments in (
        ["--help"],
        ["inspect", SOURCE],
        ["verify", DATA / "dcp-torch-w2"],
        ["convert", SOURCE, tmp_path],
    ):
        run = [sys.executable, "-X", "importtime", "-m", "accel_ckpt", *arguments]
        imported = subprocess.run(run, capture_output=True, text=True, check=True, timeout=60).stderr
        assert "| accel_ckpt.cli" in imported
        assert not any(line.endswith((" torch", " transformers")) for line in imported.splitlines())


def test_a_terminal_shows_progress(tmp_path):
    ours, theirs = os.openpty()
    run = [sys.executable, "-m", "accel_ckpt", "convert", SOURCE, tmp_path]
    subprocess.run(run, stderr=theirs, check=True, timeout=60, env={**os.environ, "TERM": "xterm"})
    assert b"Converting" in os.read(ours, 1 << 16)


def test_diff_names_what_differs():
    outcome = command("diff", DATA / "dcp-torch-w2/step1", DATA / "dcp-torch-w2/step2")
    assert outcome.status == 1
    assert "model.norm.weight (exp_avg)" in outcome.out
    assert "16 of 16 values differ, by up to" in outcome.out


def save_transformer(folder, kind, stock):
    job = Job("zero3", kind=kind)
    job.train(1)
    (job.accelerator if stock else CheckpointManager(job.accelerator, unsharded=False)).save_state(folder / "saved")
    weights = job.weights()
    if job.rank == 0:
        whole = jobs.new_model(kind).bfloat16()
        whole.load_state_dict(weights)
        whole.save_pretrained(folder / "expected")
        transformers.ByT5Tokenizer().save_pretrained(folder / "expected")


@pytest.mark.parametrize("kind", [pytest.param("tied", marks=pytest.mark.wider), "mixtral"])
def test_with_a_config_convert_equals_save_pretrained(tmp_path, kind):
    run_ranks(save_transformer, 3, tmp_path, kind, stock=True)
    expected = tree(tmp_path / "expected")
    config = tmp_path / "expected/config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    for source in ("saved", "expected"):
        done = accel_ckpt.convert(tmp_path / source, tmp_path / f"from-{source}", config=tmp_path / "expected")
        assert (tree(done.path), done.notes) == (expected, ())
    assert accel_ckpt.diff(tmp_path / "saved", tmp_path / "expected").equal
    assert "No config.json was found" in command("convert", tmp_path / "saved", tmp_path / "bare").err
    wrong = command("convert", tmp_path / "saved", tmp_path / "no", "--config", DATA / "dcp-torch-w2/model")
    assert wrong.status == 1
    assert "does not hold the whole model" in wrong.err


@pytest.mark.parametrize("kind", ["lora", pytest.param("llama", marks=pytest.mark.wider)])
def test_our_checkpoint_carries_its_own_config(tmp_path, kind):
    run_ranks(save_transformer, 2, tmp_path, kind, stock=False)
    output = accel_ckpt.convert(tmp_path / "saved", tmp_path / "out").path
    stem = "adapter_" * (kind == "lora")
    assert tree(output)[f"{stem}model.safetensors"] == tree(tmp_path / "expected")[f"{stem}model.safetensors"]
    if kind == "lora":
        import peft

        peft.PeftModel.from_pretrained(jobs.new_model("llama"), output)
    else:
        assert transformers.AutoModelForCausalLM.from_pretrained(output, dtype="auto").dtype == torch.bfloat16


def save_two_models(folder):
    job = Distillation("stage 3")
    CheckpointManager(job.accelerator, models=job.models).save_state(folder)
    return job.teacher_weights()


def test_several_models_are_listed(tmp_path):
    teacher = run_ranks(save_two_models, 2, tmp_path / "saved")[0]
    outcome = command("convert", tmp_path / "saved", tmp_path / "out")
    assert outcome.status == 2
    assert "--model: student, teacher" in outcome.err
    assert command("convert", tmp_path / "saved/pytorch_model_1", tmp_path / "out").status == 0
    jobs.assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), teacher)
    assert command("diff", tmp_path / "saved", tmp_path / "out", "--model", "teacher").status == 0
    assert command("diff", tmp_path / "saved", tmp_path / "out", "--model", "student").status == 1
    files.flip_bit(tmp_path / "saved/unsharded/student/model.safetensors")
    assert "which a resume does not need" in command("verify", tmp_path / "saved").out


def test_a_stray_weights_file_does_not_hide_a_runs_checkpoints(tmp_path):
    top = shutil.copytree(DATA / SAMPLE, tmp_path / "top")
    files.cut_short(files.shard(top, 1))
    assert command("verify", top).status == 1
    assert accel_ckpt.inspect(DATA / "dcp-torch-w2").path.endswith("step2")


def test_an_ema_in_a_scripts_own_file_is_a_second_model(tmp_path):
    for name, value in (("a.pt", 1.0), ("b.pt", 2.0)):
        rest = {"optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}, "rng": {"cpu": torch.get_rng_state()}}
        torch.save({"model": {"w": torch.zeros(2)}, "ema": {"w": torch.full([2], value)}, **rest}, tmp_path / name)
    assert "Choose one with --model: model, ema." in command("convert", tmp_path / "a.pt", tmp_path / "out").err
    assert accel_ckpt.open_checkpoint(tmp_path / "b.pt").read("w", model="ema").tolist() == [2, 2]
    assert [found.name for found in accel_ckpt.diff(tmp_path / "a.pt", tmp_path / "b.pt").differences] == ["ema: w"]
    files.splice(tmp_path / "a.pt", -30, None)
    assert list(accel_ckpt.recover(tmp_path / "a.pt", tmp_path / "rescued").tensors["model"]) == ["model.w", "ema.w"]


def test_an_option_that_does_nothing_says_so(tmp_path):
    (rules := tmp_path / "rules.json").write_text('{"no.such.*": null}')
    run = DATA / "dcp-torch-w2"
    options = {"rename": rules, "exclude_frozen_parameters": True, "config": run / "model"}
    notes = " ".join(accel_ckpt.convert(run / "step2", tmp_path / "out", **options).notes)
    for words in ("no tensor matches no.such.*", "marks no parameter as frozen", "No tokenizer"):
        assert words in notes


def test_a_copy_takes_the_users_files_as_they_are_and_names_its_tag(tmp_path):
    source = files.sample("ds0.16.4-zero3-w8", tmp_path)
    (tag,) = [path for path in source.iterdir() if path.is_dir()]
    (source / "train_accel_ckpt.log").write_text("mine")
    (source / "eval.pt").write_bytes(b"in a format of my own")
    (source / "recovery.json").write_text("{}")
    expected = tree(source)
    shutil.copytree(tag, source / "global_step0")
    accel_ckpt.copy(source, tmp_path / "copy")
    assert tree(tmp_path / "copy") == expected


def test_a_copy_goes_on_only_with_an_interrupted_copy_of_the_same_checkpoint(tmp_path):
    def publish_and_stop(*arguments, publish=disk.move_entries, **options):
        publish(*arguments, **options)
        raise KeyboardInterrupt

    with mock.patch.object(disk, "move_entries", publish_and_stop), pytest.raises(KeyboardInterrupt):
        accel_ckpt.copy(SOURCE, tmp_path / "copy")
    with pytest.raises(accel_ckpt.CheckpointError, match="interrupted copy of another checkpoint"):
        accel_ckpt.copy(DATA / "ds0.16.4-zero3-w8/checkpoint", tmp_path / "copy")
    accel_ckpt.copy(SOURCE, tmp_path / "copy")
    assert tree(tmp_path / "copy") == tree(SOURCE)
    with transaction.begin(tmp_path / "saving"), pytest.raises(accel_ckpt.CheckpointError, match="not empty"):
        accel_ckpt.copy(SOURCE, tmp_path / "saving")
