"""`prune` and `keep_resumable`, against the weights that the jobs really had."""

import json
import os
import shutil
import time
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.store.transaction import ByMarker
from tests.faults import prunes
from tests.faults.injection import Injector
from tests.support import files, runs
from tests.support.command import command
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_fault_injection, wider_cases
from tests.support.ranks import run_ranks


def states(run):
    return {entry.step: entry.state for entry in accel_ckpt.ls(run)}


def actions(pruning):
    return [each.action for each in pruning.checkpoints]


def size_of(folder):
    return sum(map(len, files.tree(folder).values()))


def make_old(folder):
    an_hour_ago = time.time() - 3600
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (an_hour_ago, an_hour_ago))


def test_without_yes_it_only_shows_the_plan(run):
    before = files.tree(run.top)
    shown = command("prune", run.top, "--keep-resumable", "1")
    assert (shown.status, shown.out.count("cut down"), files.tree(run.top)) == (0, 3, before)
    assert "Add --yes" in shown.out


def test_older_checkpoints_are_cut_down_to_the_weights_that_the_job_had(run, tmp_path):
    (run.at(1) / "notes.txt").write_text("mine")
    before, newest, listed = size_of(run.top), files.tree(run.at(4)), accel_ckpt.ls(run.top)
    done = accel_ckpt.prune(run.top, keep_resumable=1, yes=True)
    assert done.ok and actions(done) == ["cut down"] * 3 + ["keep"]
    assert done.bytes == pytest.approx(before - size_of(run.top), rel=0.1)
    assert files.tree(run.at(4)) == newest and (run.at(1) / "notes.txt").read_text() == "mine"
    after = accel_ckpt.ls(run.top)
    assert [entry.state for entry in after[:3]] == ["weights only"] * 3 and after[3].is_resumed
    assert [(e.step, e.metrics, e.created, e.is_best) for e in after] == [
        (e.step, e.metrics, e.created, e.is_best) for e in listed
    ]
    for entry in after[:3]:
        assert not [name for name in files.tree(entry.path) if "optim" in name or "rank" in name]
        assert_same_tensors(load_file(f"{entry.model}/model.safetensors"), run.weights[entry.step])
    assert accel_ckpt.verify(run.top, all=True).ok and accel_ckpt.inspect(run.at(2)).can_resume == ("weights",)
    accel_ckpt.copy(run.at(2), tmp_path / "copy")
    assert states(tmp_path / "copy") == {2: "weights only"}
    accel_ckpt.convert(tmp_path / "copy", tmp_path / "model")
    assert_same_tensors(load_file(tmp_path / "model/model.safetensors"), run.weights[2])
    files.flip_bit(next(run.at(2).rglob("model.safetensors")))
    assert not accel_ckpt.verify(run.at(2)).ok
    with pytest.raises(CheckpointError, match="cut down to its weights"):
        accel_ckpt.rollback(run.top, to=1)


def test_removal_spares_what_the_rules_name_and_the_users_files(run):
    (run.at(1) / "notes.txt").write_text("mine")
    shutil.copytree(run.at(1), run.at(1).with_name("backup-1"))
    accel_ckpt.score(run.at(2), accuracy=0.9)
    accel_ckpt.score(run.at(3), accuracy=0.8)
    plan = accel_ckpt.prune(run.top, keep_last=1, keep_best="max:accuracy").checkpoints
    assert [each.reason for each in plan if each.path == str(run.at(1))] == ["has no accuracy yet"]
    accel_ckpt.score(run.at(1), accuracy=0.1)
    done = command("prune", run.top, "--keep-last", "1", "--keep-best", "max:accuracy", "--yes")
    assert done.status == 0 and "notes.txt" in done.err
    assert os.listdir(run.at(1)) == ["notes.txt"] and not run.at(3).exists()
    assert {entry.name for entry in accel_ckpt.ls(run.top)} == {"backup-1", run.at(2).name, run.at(4).name}


@pytest.mark.parametrize("harm", [files.flip_bit, *wider_cases([files.cut_short, os.remove])])
def test_it_never_takes_the_last_one_that_can_be_resumed(run, harm):
    harm(max(run.at(4).rglob("*optim*.pt"), key=os.path.getsize))
    whole = files.tree(run.at(3))
    accel_ckpt.prune(run.top, keep_last=1, keep_resumable=1, yes=True)
    assert files.tree(run.at(3)) == whole and run.at(4).exists() and not run.at(1).exists()


def test_a_checkpoint_with_a_bad_shard_is_left_as_it_is(samples, tmp_path):
    run = samples("stock ZeRO-3").copied_to(tmp_path / "run")
    shard = files.shard(run.at(2), 1)
    for offset, size in files.records(shard):
        files.flip_bit(shard, offset) if size > 8 else None  # Not the step counts, which a quick look reads.
    before = files.tree(run.at(2))
    done = command("prune", run.top, "--keep-resumable", "1", "--yes", "--json")
    assert done.status == 1 and files.tree(run.at(2)) == before and states(run.top)[1] == "weights only"
    assert json.loads(done.out)["checkpoints"][1]["action"] == "keep"


def prune_a_full_disk(top, rules):
    """Nothing can be written until a file has been deleted."""
    injector, size = Injector(top), size_of(top)
    injector.begin_save()
    with mock.patch.object(Injector, "is_full", property(lambda _: size_of(top) >= size), create=True):
        return accel_ckpt.prune(top, yes=True, **rules)


@needs_fault_injection
@pytest.mark.parametrize("rules", [{"keep_last": 3, "keep_resumable": 1}, {"keep_resumable": 1}])
def test_it_works_on_a_disk_that_is_full(run, rules):
    done = run_ranks(prune_a_full_disk, 1, run.top, rules)[0]
    has_room = "keep_last" in rules or accel_ckpt.ls(run.top)[0].model
    assert done.ok == bool(has_room) and accel_ckpt.verify(run.top, all=True).ok
    assert list(states(run.top).values())[-3:-1] == ["weights only" if has_room else "stock"] * 2


def test_nothing_goes_while_no_checkpoint_is_intact(plain):
    for step in plain.names:
        files.flip_bit(plain.at(step) / "optimizer.pt")
    assert set(actions(accel_ckpt.prune(plain.top, keep_last=1, damaged=True, yes=True))) == {"keep"}


def test_a_save_that_a_plain_trainer_is_still_writing_does_not_count(plain):
    (plain.at(4) / "trainer_state.json").unlink()
    assert actions(accel_ckpt.prune(plain.top, keep_last=1, incomplete=True, yes=True)) == ["remove"] + ["keep"] * 3
    make_old(plain.at(4))
    accel_ckpt.prune(plain.top, incomplete=True, yes=True)
    assert states(plain.top) == {2: "stock", 3: "stock"}


def test_the_best_stays_whole_while_a_plain_trainer_may_load_its_shards(samples, tmp_path):
    run = samples("plain Trainer, ZeRO-3").copied_to(tmp_path / "run")
    shutil.rmtree(run.at(4))
    assert actions(accel_ckpt.prune(run.top, keep_resumable=1, yes=True)) == ["cut down", "keep", "keep"]
    model = transformers.AutoModelForCausalLM.from_pretrained(run.at(1), dtype="auto")
    assert_same_tensors(model.state_dict(), run.weights[1])


def test_abandoned_and_damaged_ones_go_only_on_request(ours):
    accel_ckpt.rollback(ours.top, to=3)
    files.cut_short(files.shard(ours.at(1), 0))
    assert actions(accel_ckpt.prune(ours.top, damaged=True, yes=True)) == ["keep"] * 4  # Its copy can be read.
    shutil.rmtree(ours.at(1) / "unsharded")
    shutil.copytree(ours.at(1), ours.top / "damaged/checkpoint-1")
    assert actions(accel_ckpt.prune(ours.top, keep_last=2, yes=True)) == ["keep"] * 5
    accel_ckpt.prune(ours.top, abandoned=True, damaged=True, yes=True)
    assert states(ours.top) == {2: "complete", 3: "complete"} and not ours.at(1).exists()


def test_one_that_is_being_read_and_a_link_are_left(run, tmp_path):
    reader = accel_ckpt.open_checkpoint(run.at(1))
    run.at(3).symlink_to(shutil.move(run.at(3), tmp_path / "moved"))
    done = accel_ckpt.prune(run.top, keep_last=1, keep_resumable=1, yes=True)
    assert [actions(done)[0], actions(done)[2]] == ["keep"] * 2 and reader.models
    assert accel_ckpt.verify(run.at(1)).ok and accel_ckpt.verify(tmp_path / "moved").ok


@pytest.mark.parametrize("rule", ["keep_last", "keep_resumable"])
def test_one_that_is_moved_and_linked_just_before_its_turn_is_left(ours, tmp_path, rule):
    before, lock = files.tree(ours.at(1)), ByMarker.lock

    def move_first(transaction):
        if transaction.folder == ours.at(1) and not ours.at(1).is_symlink():
            ours.at(1).symlink_to(shutil.move(ours.at(1), tmp_path / "moved"))
        lock(transaction)

    with mock.patch.object(ByMarker, "lock", move_first):
        accel_ckpt.prune(ours.top, **{rule: 1}, yes=True)
    assert files.tree(tmp_path / "moved") == before
    assert not list(ours.at(3).rglob("*optim_states.pt"))


def test_deepspeeds_own_tags(tmp_path):
    for step in (1, 2, 3):
        shutil.copytree(files.DATA / "ds0.16.4-zero3-w8/checkpoint/global_step3", tmp_path / f"global_step{step}")
    (tmp_path / "latest").write_text("global_step2")
    assert actions(accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True)) == ["cut down", "keep", "keep"]
    assert accel_ckpt.diff(f"{tmp_path}@1", tmp_path).equal


@pytest.mark.parametrize("options", [[], ["--keep-last", "0"], ["--keep-best", "misspelt"]])
def test_wrong_rules_are_refused(ours, options):
    assert command("prune", ours.top, *options, "--yes").status == 2
    assert len(states(ours.top)) == 4


@pytest.mark.parametrize("metric", ["accuracy", "eval_f1", "rewards/margins"])
def test_a_metric_that_should_be_high_needs_its_direction(plain, metric):
    accel_ckpt.score(plain.at(1), {metric: 0.9})
    done = command("prune", plain.top, "--keep-best", metric, "--yes")
    assert done.status == 2 and f"max:{metric}" in done.err and len(states(plain.top)) == 4


def go_on(root, backend, kind):
    job = Job(backend, seed=0 if kind == "lora" else 5, kind=kind)
    manager = CheckpointManager(job.accelerator, root)
    with pytest.raises(CheckpointError, match=r'cut down to its weights.*only="weights"'):
        manager.load_state(f"{root}@1")
    manager.load_state(f"{root}@1", only="weights")
    early = job.weights()
    assert manager.resume().step == 3
    resumed = job.weights()
    job.train(1)
    return early, resumed


@pytest.mark.parametrize(
    ("backend", "kind", "options"),
    [
        pytest.param("zero3", "mixtral", {"background": True}, marks=pytest.mark.wider),
        ("zero3", "lora", {"unsharded": False}),
        pytest.param("fsdp", "tied", {"unsharded": False}, marks=pytest.mark.wider),
        pytest.param("ddp", "net", {}, marks=pytest.mark.wider),
    ],
)
def test_a_job_cuts_its_own_down(tmp_path, backend, kind, options):
    root = tmp_path / "run"
    weights = run_ranks(runs.by_manager, 2, root, backend, kind, 3, keep_resumable=1, **options)[0]
    assert states(root) == {1: "weights only", 2: "weights only", 3: "complete"}
    assert accel_ckpt.verify(root, all=True).ok and all(entry.model for entry in accel_ckpt.ls(root)[:2])
    early, resumed = run_ranks(go_on, 2, root, backend, kind)[0]
    assert_same_tensors(early, weights[1])
    assert_same_tensors(resumed, weights[3])
    for step in (1, 3):
        accel_ckpt.convert(f"{root}@{step}", tmp_path / str(step))
    assert os.listdir(tmp_path / "1") == os.listdir(tmp_path / "3")


def resume_from_weights(root):
    with pytest.raises(CheckpointError, match="only checkpoints that were cut down"):
        CheckpointManager(Job("single", kind="llama").accelerator, root).resume()


def test_a_run_of_only_weights_is_not_started_from_zero(ours):
    accel_ckpt.prune(ours.top, keep_resumable=1, yes=True)
    shutil.rmtree(ours.at(4))
    run_ranks(resume_from_weights, 1, ours.top)


def diverge(root):
    job = Job("single")
    with CheckpointManager(job.accelerator, root, keep_resumable=1) as manager:
        for step in range(1, 5):
            job.module.scale.data.fill_(torch.nan if step > 2 else 1)
            job.train(1)
            manager.save_state()
        return manager.resume().step


def test_the_last_one_before_a_divergence_stays_whole(tmp_path):
    assert run_ranks(diverge, 1, tmp_path) == [2]


@pytest.mark.parametrize(
    ("backend", "kind"), [("zero3", "llama"), pytest.param("single", "mixtral", marks=pytest.mark.wider)]
)
def test_trainers_best_stays_whole_until_the_end_and_is_loaded_if_cut_down_later(tmp_path, backend, kind):
    options, world = {"callback": {"keep_resumable": 1}, "load_best_model_at_end": True}, 1 + (backend != "single")
    weights = run_ranks(runs.by_trainer, world, tmp_path, backend, kind, **options)[0]
    assert list(states(tmp_path).values()) == ["weights only", "complete"] * 2
    assert_same_tensors(weights["end"], weights[2])
    assert_same_tensors(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1", dtype="auto").state_dict(),
        weights[1],
    )
    accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True)
    assert states(tmp_path)[2] == "weights only"
    again = run_ranks(runs.by_trainer, world, tmp_path, backend, kind, resume=True, **options)[0]
    assert_same_tensors(again["end"], weights[2])


@needs_fault_injection
@pytest.mark.parametrize(
    ("kind", "mount"),
    [
        ("ours", None),
        pytest.param("stock ZeRO-3", None, marks=pytest.mark.wider),
        pytest.param("plain Trainer, ZeRO-3", "mountpoint-s3", marks=pytest.mark.wider),
    ],
)
def test_no_kill_loses_anything(samples, tmp_path, kind, mount):
    outcomes, points = prunes.campaign(samples(kind), tmp_path, mount, count=6)
    assert points > 40 and outcomes == {"sound": 6}
