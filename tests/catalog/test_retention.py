"""Nothing that is needed is deleted, and nothing grows without end."""

import os
import shutil

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import accel_ckpt
from accel_ckpt import Best, CheckpointManager
from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.retention import Action, Wishes, retention_plan
from accel_ckpt.catalog.rules import Retention
from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import Form
from accel_ckpt.store.manifest import Manifest
from tests.support import data, files, jobs
from tests.support.jobs import Job
from tests.support.ranks import run_ranks
from tests.support.tagged import Tagged, alone, states
from tests.support.trainers import On, new_trainer


def kept_by(saves, **rules):
    entries = []
    for index, (step, value) in enumerate(saves):
        fields = {"id": str(index), "created": "2026-01-01T00:00:00Z", "world_size": 1, "models": [], "files": {}}
        metrics = {} if value is None else {"m": value}
        manifest = Manifest(sequence=index + 1, step=step, optimizer_steps=step, metrics=metrics, **fields)
        entries.append(Entry(LocalPath(f"run/checkpoint-{step}"), Form.COMPLETE, manifest=manifest))
    plan = retention_plan(Catalog(LocalPath("run"), entries, looks=False), Wishes(Retention(**rules)))
    return {index for index, entry in enumerate(entries) if plan[entry].action is Action.KEEP}


@given(
    st.lists(st.tuples(st.integers(0, 30), st.floats() | st.none()), min_size=1, max_size=12),
    st.integers(1, 3),
    st.sampled_from(["min", "max"]),
)
def test_the_rules_keep_their_union(saves, count, mode):
    rules = {"keep_last": count, "keep_every": 7, "keep_best": Best("m", mode, count)}
    each = {name: kept_by(saves, **{name: rule}) for name, rule in rules.items()}
    assert kept_by(saves, **rules) == set().union(*each.values())
    assert all(len(saves) - 1 in kept for kept in each.values())
    values = sorted((v for _, v in saves if v is not None and v == v), reverse=mode == "max")
    assert all(value in [saves[index][1] for index in each["keep_best"]] for value in values[:count])
    assert kept_by(saves) == set(range(len(saves)))


def score_late(top):
    job = Tagged(root := top / "scored", keep_last=1, keep_best=Best("accuracy", "max"))
    for tag in (1, 2, 3):
        job.save(tag)
    accel_ckpt.score(f"{root}@2", accuracy=0.5)
    job.save(4)
    assert list(states(root)) == ["1", "2", "3", "4"]
    accel_ckpt.score(f"{root}@1", accuracy=0.9), accel_ckpt.score(f"{root}@3", accuracy=0.1)
    job.save(5)
    assert list(states(root)) == ["1", "4", "5"]

    job = Tagged(root := top / "evaluated now and then", keep_last=1, keep_best=Best("loss"))
    for tag in range(1, 9):
        job.save(tag, metrics={"loss": tag} if tag % 3 == 0 else None)
    assert list(states(root)) == ["3", "7", "8"]


def test_keep_best_spares_what_may_yet_get_a_score(tmp_path):
    alone(score_late, tmp_path)


def reload_the_best(root, losses, **arguments):
    job, most = Tagged(root, keep_last=2, keep_best=Best("loss")), 0
    for tag, loss in enumerate(losses, 1):
        job.save(tag, metrics={"loss": loss})
        most = max(most, len(states(root)))
        if tag % 3 == 0:
            job.manager.load_state(f"{root}@best", **arguments)
            assert job.tag == 1 + losses.index(min(losses[:tag]))
    return most


@pytest.mark.parametrize("arguments", [{}, {"only": "weights"}])
@pytest.mark.parametrize("losses", [list(range(12)), [5, 4, 6, 7, 3, 8, 9, 9, 2, 9, 1, 9]])
def test_a_job_that_reloads_its_best_stays_within_its_limits(tmp_path, losses, arguments):
    assert run_ranks(reload_the_best, 1, tmp_path, losses, **arguments, deadline=40) == [3]


def retrain_after_a_rollback(root):
    first = Tagged(root)
    for tag in (1, 2, 3):
        first.save(tag)
    first.manager.close()
    abandoned = files.tree(root / "checkpoint-2")
    accel_ckpt.rollback(root, to=1)
    second = Tagged(root, keep_last=1)
    second.resumed(), second.save(12), second.save(13), second.save(14), second.manager.close()
    assert sorted(states(root).values()) == ["abandoned", "abandoned", "complete"]
    assert files.tree(next(root.glob("kept-checkpoint-2.*"))) == abandoned
    accel_ckpt.rollback(root, to=3)
    assert Tagged(root).resumed() == 3
    accel_ckpt.rollback(root, to=4)
    accel_ckpt.prune(root, abandoned=True, yes=True)
    assert [name for name in os.listdir(root) if name[0] != "."] == ["checkpoint-4"]


def test_what_a_rollback_abandoned_stays_until_it_is_pruned(tmp_path):
    alone(retrain_after_a_rollback, tmp_path)


def keep_last_under_trainer(root):
    def work(state, _):
        if state.global_step == 2:
            (root / "checkpoint-2/predictions.txt").write_text("mine")
        if state.global_step == 3:
            (root / "chosen").symlink_to("checkpoint-3")

    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    options = {"save_steps": 1, "max_steps": 6, "save_total_limit": 1, "load_best_model_at_end": True, **best}
    new_trainer("single", root, callback={"keep_last": 1}, others=[On(on_save=work)], **options).train()


def test_keep_last_means_the_same_under_trainer(tmp_path):
    alone(keep_last_under_trainer, tmp_path)
    assert [name for name, state in states(tmp_path).items() if state == "complete"] == ["1", "3", "6"]
    assert os.listdir(tmp_path / "checkpoint-2") == ["predictions.txt"]


def train_on_a_changed_base(top, backend, method):
    if os.environ["RANK"] == "0":
        torch.manual_seed(0)
        jobs.new_model("llama").save_pretrained(top / "partial")
        shutil.move(top / "partial", top / "base")
    accelerator = jobs.new_accelerator(backend)
    accelerator.wait_for_everyone()
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=method, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(top / "base"), config)
    if method is False:  # As ReLoRA merges an adapter in mid-training.
        model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight.data += 0.25
    job = Job(backend, model=model, accelerator=accelerator)
    with CheckpointManager(accelerator, top / "run", keep_resumable=1) as manager:
        for step in (1, 2):
            job.train(1)
            if step == 1:
                with torch.no_grad():
                    logits = job.model.eval()(data.sample(0)[None]).logits.float()
            manager.save_state()
    return logits


@pytest.mark.parametrize(
    ("backend", "method", "state"),
    [
        ("single", "pissa", "weights only"),
        pytest.param("single", "olora", "weights only", marks=pytest.mark.wider),
        ("single", False, "weights only"),
        ("fsdp", "pissa", "complete"),
        pytest.param("fsdp", True, "weights only", marks=pytest.mark.wider),
    ],
)
def test_a_cut_keeps_a_base_that_training_changed(tmp_path, backend, method, state):
    logits = run_ranks(train_on_a_changed_base, 1 + (backend != "single"), tmp_path, backend, method, deadline=60)[0]
    assert states(tmp_path / "run")["1"] == state
    accel_ckpt.convert(f"{tmp_path}/run@1", tmp_path / "merged", merge_lora=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(data.sample(0)[None]).logits, logits)
