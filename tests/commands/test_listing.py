"""`ls`, `score`, `RUN@...`, `verify --all`, and what all commands share."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import Best, CheckpointManager
from accel_ckpt.catalog.selector import selected
from tests.support import files
from tests.support.command import command
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import run_ranks
from tests.support.runs import LOSSES
from tests.support.trainers import new_trainer


def test_ls_knows_stock_checkpoints_too(run):
    entries = json.loads(command("ls", run.top, "--json").out)
    is_accelerates = "checkpoint_" in run.names[1]
    assert [(entry["step"], entry["is_resumed"]) for entry in entries] == [(step, step == 4) for step in LOSSES]
    assert [entry["is_best"] for entry in entries] == [step == 2 and not is_accelerates for step in LOSSES]
    for entry in entries:
        held = files.tree(entry["path"])
        assert entry["bytes"] == sum(len(held[n]) for n in held if not n.startswith(("unsharded", "accel_ckpt")))
        assert is_accelerates or LOSSES[entry["step"]] in entry["metrics"].values()
        assert bool(entry["model"]) == any(name.endswith("model.safetensors") for name in held)


def train_an_adapter(root, callback):
    new_trainer("single", root, "lora", callback=callback, max_steps=1).train()


@pytest.mark.parametrize("callback", [(), None])
def test_inspect_finds_the_optimizer_of_an_adapter(tmp_path, callback):
    run_ranks(train_an_adapter, 1, tmp_path, callback)
    assert accel_ckpt.inspect(tmp_path).models[0].optimizer_slots == ("exp_avg", "exp_avg_sq")


def test_inspect_and_ls_agree_on_steps_and_metrics(run):
    for entry in accel_ckpt.ls(run.top):
        found = accel_ckpt.inspect(entry.path)
        assert (found.step, found.metrics) == (entry.step, entry.metrics)


def test_ls_fits_100_columns(run):
    run.at(1).rename(run.at(1).with_name("a very long name " * 6 + "1"))
    accel_ckpt.score(run.at(4), {f"metric_number_{number}": 1 / 3 for number in range(20)})
    lines = command("ls", run.top).out.splitlines()
    assert len(lines) == 5 and max(map(len, lines)) <= 100
    assert ["resume" in line for line in lines[1:]] == [False] * 3 + [True]


def test_ls_marks_the_one_before_a_damaged_one(run):
    files.cut_short(max(run.at(4).rglob("*optim*.pt"), key=os.path.getsize))
    assert [entry.step for entry in accel_ckpt.ls(run.top) if entry.is_resumed] == [3]


@pytest.mark.parametrize("style", [{"indent": 2, "sort_keys": True}, {}])
def test_a_long_log_gives_the_metrics_of_its_last_step(plain, style):
    state = json.loads((file := plain.at(4) / "trainer_state.json").read_text())
    early = [{"loss": 9.0, "step": 1}] * 3000
    state["log_history"] = [*early, *({f"eval_{n}": float(n), "step": 4} for n in range(300))]
    file.write_text(json.dumps(state, **style))
    assert accel_ckpt.ls(plain.top)[-1].metrics == {f"eval_{n}": n for n in range(300)}


def test_a_step_or_a_score_chooses_the_checkpoint(run, tmp_path):
    for step, value in ((1, "0.7"), (2, "nan"), (3, "0.9")):
        assert command("score", f"{run.top}@{step}", f"mmlu/acc@5={value}").status == 0
    assert [selected(f"{run.top}@{text}") for text in ("3", "2/", "min:mmlu/acc@5")] == [
        run.at(3),
        run.at(2),
        run.at(1),
    ]
    accel_ckpt.convert(f"{run.top}@max:mmlu/acc@5", tmp_path / "model")
    assert_same_tensors(load_file(tmp_path / "model/model.safetensors"), run.weights[3])
    accel_ckpt.prune(run.top, keep_resumable=1, yes=True)
    accel_ckpt.copy(f"{run.top}@3", tmp_path / "copy")
    assert accel_ckpt.inspect(tmp_path / "copy").metrics["mmlu/acc@5"] == 0.9


def test_what_exists_and_a_hub_revision_keep_their_meaning(ours):
    assert selected(f"{ours.top}@best") == ours.at(2)
    shutil.copytree(ours.at(1), f"{ours.top}@best")
    assert accel_ckpt.inspect(f"{ours.top}@best").step == 1
    for address in ("hf://org/model@400", "hf://datasets/org/set@best", "hf://gpt2@1"):
        assert selected(address) == address


@pytest.mark.parametrize(("text", "said"), [("7", "It has: 4, 3, 2, 1"), ("min:lass", "They have: val")])
def test_a_choice_that_fails_lists_what_there_is(ours, text, said):
    outcome = command("verify", f"{ours.top}@{text}")
    assert outcome.status == 2 and said in outcome.err


def test_score_refuses_what_it_cannot_record(ours):
    for arguments in (
        [ours.top, "a=1"],
        [ours.at(1), "a"],
        [ours.at(1), "a=high"],
        [ours.at(1), "=1"],
        ["gone", "a=1"],
    ):
        assert command("score", *arguments).status == 2
    assert not list(ours.top.rglob("*scores*"))


def test_scores_that_come_at_once_are_all_kept(plain):
    script = "import accel_ckpt, sys; [accel_ckpt.score(sys.argv[1], {sys.argv[2] + str(n): n}) for n in range(20)]"
    writers = [subprocess.Popen([sys.executable, "-c", script, plain.at(1), name]) for name in "xy"]
    assert [writer.wait(60) for writer in writers] == [0, 0]
    assert accel_ckpt.ls(plain.at(1))[0].metrics.keys() >= {f"{name}{n}" for name in "xy" for n in range(20)}


def scored_afterwards(root):
    job = Job("single")
    with CheckpointManager(job.accelerator, root, keep_last=2, keep_best=Best("accuracy", "max")) as manager:
        for accuracy in (0.1, 0.9, 0.2, 0.3, 0.4):
            job.train(1)
            accel_ckpt.score(manager.save_state() / "unsharded/model", accuracy=accuracy)
        manager.save_state()
    return [(entry.step, entry.metrics) for entry in accel_ckpt.ls(root)], files.names(root)


def test_a_jobs_keep_best_sees_scores_and_a_new_save_drops_them(tmp_path):
    listed, names = run_ranks(scored_afterwards, 1, tmp_path)[0]
    assert listed == [(2, {"accuracy": 0.9}), (4, {"accuracy": 0.3}), (5, {})] and len(names) == 3


def test_verify_all_finds_damage_in_an_older_checkpoint(run):
    assert command("verify", run.top, "--all").out.count("is sound") == 4
    files.flip_bit(bad := max(run.at(2).rglob("*optim*.pt"), key=os.path.getsize))
    outcome = command("verify", run.top, "--all", "--json")
    assert outcome.status == 1 and [problem["file"] for problem in json.loads(outcome.out)["problems"]] == [str(bad)]
    assert command("verify", run.top).status == 0


@pytest.mark.parametrize(
    "words",
    [
        "ls X",
        "inspect X",
        "verify X",
        "convert X Y",
        "diff X Y",
        "recover X Y",
        "copy X Y",
        "rollback X --to 1",
        "prune X --keep-last 1",
        "score X a=1",
        "save X",
        "watch X --once {model}",
        "ls",
        "prune X --keep-last many",
    ],
)
def test_errors_are_json_too(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    outcome = command(*words.split(), "--json")
    assert outcome.status == 2 and json.loads(outcome.out)["ok"] is False and json.loads(outcome.out)["error"]


def test_results_are_json(ours, tmp_path):
    for name in ("convert", "copy", "recover"):
        assert json.loads(command(name, ours.top, tmp_path / name, "--json").out)["path"] == str(tmp_path / name)
    assert json.loads(command("score", ours.at(1), "a=inf", "--json").out)["metrics"] == {"val": 3, "a": "Infinity"}


def test_version_and_completion(monkeypatch):
    assert command("--version").out == f"accel-ckpt {version('accel-ckpt')}\n"
    for name, value in {
        "_ACCEL_CKPT_COMPLETE": "complete_bash",
        "COMP_WORDS": "accel-ckpt prune --keep-r",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert command().out.split() == ["--keep-resumable"]


def test_a_damaged_newest_one_leads_on_to_the_others_and_to_recover(ours, tmp_path):
    files.cut_short(files.shard(ours.at(4), 0))
    assert "verify --all" in command("ls", ours.top).err
    assert "accel-ckpt verify" in command("convert", ours.top, tmp_path / "model").err
    assert "accel-ckpt recover" in command("verify", ours.top).out
