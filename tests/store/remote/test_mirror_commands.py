"""`score`, `watch`, `prune` and `RUN@best` on a mirror in a bucket, also beside its job."""

import os
import threading
import time
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from accel_ckpt.commands.prune import storage
from accel_ckpt.location import LocalPath
from accel_ckpt.store.remote.mirror import Mirror, Share
from accel_ckpt.threads import in_threads
from tests.faults import bucket_prunes
from tests.support.command import command
from tests.support.files import DATA, tree
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import run_ranks
from tests.support.runs import sample_run
from tests.support.servers import s3_requests
from tests.support.tagged import Tagged, alone, states


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CKPT_CACHE", str(tmp_path / "cache"))


def four_saves(top):
    job, weights = Tagged(top / "run", mirror=top / "mirror", unsharded=True), {}
    with job.manager:
        for step, loss in enumerate((3.0, 1.0, 2.0, 2.5), 1):
            job.save(step, metrics={"loss": loss})
            job.manager.wait()
            weights[step] = job.job.weights()
    return weights


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    top = tmp_path_factory.mktemp("mirrored")
    return top, alone(four_saves, top)


@pytest.fixture
def mirror(saved, bucket, driver):
    driver.pipe({f"{bucket}/run/{name}": content for name, content in tree(saved[0] / "mirror").items()})
    return f"{bucket}/run"


def names_in(driver, folder):
    return sorted(name.removeprefix(folder.removeprefix("s3://") + "/") for name in driver.find(folder))


def upload(folder, mirror, share=Share(0, 1, "job"), is_last=lambda: True):  # noqa: B008
    """As a rank of a job does it."""
    return Mirror(mirror).upload(LocalPath(folder), share, lambda _: None, is_last)


def test_scores_that_come_at_once_all_count_and_choose_the_best(tmp_path, mirror):
    in_threads(lambda n: accel_ckpt.score(f"{mirror}@3", {f"task{n}": n}), range(3), 3)
    for step, value in ((3, 0.1), (1, 0.5), (3, 0.9)):
        assert command("score", f"{mirror}/checkpoint-{step}", f"accuracy={value}").status == 0
    metrics = {"loss": 2.0, "task0": 0, "task1": 1, "task2": 2, "accuracy": 0.9}
    assert accel_ckpt.ls(mirror)[2].metrics == metrics
    assert [accel_ckpt.inspect(f"{mirror}@{rule}").step for rule in ("best", "max:accuracy")] == [2, 3]
    for copy in (tmp_path / "copy", f"{mirror}-copy"):
        accel_ckpt.copy(f"{mirror}@3", copy)
        assert accel_ckpt.ls(copy)[0].metrics == metrics


def test_prune_follows_the_plan_of_a_folder_and_leaves_the_users_files(saved, mirror, driver):
    rules = {"keep_last": 1, "keep_best": "loss", "keep_resumable": 1}
    driver.pipe({f"{mirror}/checkpoint-1/notes.txt": b"mine", f"{mirror}/checkpoint-1/scheduler.bin": b"changed"})
    before, plan = names_in(driver, mirror), accel_ckpt.prune(mirror, **rules)
    local = accel_ckpt.prune(saved[0] / "run", **rules)
    assert [each.action for each in local.checkpoints] == ["remove", "cut down", "remove", "keep"]
    assert [each.action for each in plan.checkpoints] == [each.action for each in local.checkpoints]
    assert names_in(driver, mirror) == before
    size, done = driver.du(mirror), accel_ckpt.prune(mirror, **rules, yes=True)
    assert done.ok and done.bytes == pytest.approx(size - driver.du(mirror), rel=0.2)
    assert states(mirror) == {"2": "weights only", "4": "complete"}
    assert names_in(driver, f"{mirror}/checkpoint-3") == []
    assert {"notes.txt", "scheduler.bin"} == set(names_in(driver, f"{mirror}/checkpoint-1")) - {".accel_ckpt.removed"}
    assert accel_ckpt.verify(mirror, all=True).ok
    assert accel_ckpt.diff(f"{mirror}@2", saved[0] / "run/checkpoint-2").equal


@pytest.mark.wider
def test_a_cut_in_a_bucket_does_not_count_on_a_stock_teachers_shards(bucket, driver):
    run, teacher = f"{bucket}/run", "pytorch_model_1/mp_rank_00_model_states.pt"
    saved = tree(DATA / "release-0.2/history/run/checkpoint-4")
    for_resuming = ["optimizer.bin", "scheduler.bin", "random_states_0.pkl"]
    stock = ["model.safetensors", teacher, *for_resuming]
    driver.pipe({f"{run}/checkpoint-{step}/{name}": saved[name] for step in (1, 2) for name in stock})
    done = accel_ckpt.prune(run, keep_resumable=1, yes=True)
    assert done.ok and names_in(driver, f"{run}/checkpoint-1") == ["accel_ckpt.json", "model.safetensors", teacher]
    assert done.bytes == sum(len(saved[name]) for name in for_resuming)


def test_prune_keeps_the_one_before_a_damaged_newest(mirror, driver):
    content = bytearray(driver.cat_file(file := f"{mirror}/checkpoint-4/model.safetensors"))
    content[len(content) // 2] ^= 1
    driver.pipe(file, bytes(content))
    assert accel_ckpt.prune(mirror, keep_last=1, yes=True).ok
    assert list(states(mirror)) == ["3", "4"]


@pytest.mark.wider
def test_prune_leaves_an_upload_that_may_go_on_and_one_that_it_removes_stays_incomplete(saved, bucket, monkeypatch):
    run, mirror, half = saved[0] / "run", f"{bucket}/run", Share(0, 2, "job")
    upload(run / "checkpoint-1", mirror, half, lambda: False)
    upload(run / "checkpoint-2", mirror)
    prune = partial(accel_ckpt.prune, mirror, incomplete=True, yes=True)
    assert {each.action for each in prune().checkpoints} == {"keep"}
    time.sleep(1.1)  # The server dates its objects to the second.
    upload(run / "checkpoint-3", mirror, half, lambda: False)
    monkeypatch.setattr(storage, "IDLE_SECONDS", -1)
    prune()
    assert states(mirror) == {"2": "complete", "3": "incomplete"}
    for step in (1, 3):
        upload(run / f"checkpoint-{step}", mirror, Share(1, 2, "job"))
    assert states(mirror) == {"1": "incomplete", "2": "complete", "3": "complete"}


@pytest.mark.parametrize("is_folder", [pytest.param(False, marks=pytest.mark.wider), True])
def test_no_command_writes_into_an_upload_that_may_go_on(tmp_path, saved, bucket, is_folder):
    run, mirror = saved[0] / "run", tmp_path / "mirror" if is_folder else f"{bucket}/run"
    upload(run / "checkpoint-1", mirror, Share(0, 2, "job"), lambda: False)
    for write in (accel_ckpt.copy, accel_ckpt.convert, accel_ckpt.recover):
        with pytest.raises(CheckpointError, match="may be uploading"):
            write(run / "checkpoint-2", f"{mirror}/checkpoint-1")
    upload(run / "checkpoint-1", mirror, Share(1, 2, "job"))
    assert accel_ckpt.diff(f"{mirror}/checkpoint-1", run / "checkpoint-1").equal


def test_an_upload_and_a_score_keep_out_of_a_folder_that_is_being_removed(saved, mirror):
    def meanwhile(method, key):
        if method == "delete_object" and key.endswith("checkpoint-1/optimizer.bin"):
            with pytest.raises(CheckpointError):
                accel_ckpt.score(f"{mirror}/checkpoint-1", a=1)
            upload(saved[0] / "run/checkpoint-1", mirror)

    with s3_requests(meanwhile):
        assert accel_ckpt.prune(mirror, keep_last=3, yes=True).ok
    first = accel_ckpt.ls(mirror)[0]
    assert first.name.startswith("checkpoint-1.") and accel_ckpt.verify(first.path).ok


def test_a_score_that_arrives_during_prune_keeps_its_checkpoint(mirror):
    def meanwhile(method, key):
        if method == "put_object" and key.endswith("checkpoint-1/.accel_ckpt.removing"):
            accel_ckpt.score(f"{mirror}@1", loss=0.1)

    with s3_requests(meanwhile):
        accel_ckpt.prune(mirror, keep_last=1, keep_best="loss", yes=True)
    assert list(states(mirror)) == ["1", "2", "4"]


def test_watch_follows_a_mirror_and_holds_off_prune(tmp_path, saved, mirror, driver, monkeypatch):
    def score_and_prune(turn):
        accel_ckpt.score(turn.path, seen=turn.step)
        if turn.step == 1:
            accel_ckpt.prune(mirror, keep_last=1, yes=True)

    script = 'cp "$0/model.safetensors" "$2/$1"; cat "$0/.accel_ckpt.checkpoint" > "$2/made from"'
    words = ["sh", "-c", script, "{model}", "{step}", tmp_path]
    turns = accel_ckpt.watch(mirror, words, once=True, report=score_and_prune)
    assert [(turn.step, turn.status) for turn in turns] == [(step, 0) for step in (1, 2, 3, 4)]
    for step, weights in saved[1].items():
        assert_same_tensors(load_file(tmp_path / str(step)), weights)
    (tmp_path / "model").mkdir()
    (tmp_path / "made from").rename(tmp_path / "model/.accel_ckpt.checkpoint")
    assert accel_ckpt.score(tmp_path / "model", again=1).metrics == {"loss": 2.5, "seen": 4, "again": 1}
    assert os.listdir(tmp_path / "cache/scratch") == []
    monkeypatch.setenv("ACCEL_CKPT_CACHE", str(tmp_path / "another machine"))
    assert accel_ckpt.watch(mirror, words, once=True) == []
    accel_ckpt.prune(mirror, keep_last=1, yes=True)
    assert list(states(mirror)) == ["4"]


def save_two_models(root, is_second_trained):
    job, second = Job("single"), torch.nn.Linear(3, 3)
    job.accelerator.prepare(second, *[torch.optim.SGD(second.parameters(), lr=0.1)] * is_second_trained)
    job.train(1)
    with CheckpointManager(job.accelerator, root) as manager:
        manager.save_state()
    return job.weights(), second.state_dict()


@pytest.mark.parametrize("is_second_trained", [True, False])
def test_watch_does_not_choose_among_models_in_silence(tmp_path, is_second_trained):
    weights = alone(save_two_models, tmp_path / "run", is_second_trained)

    def watch(*options):
        return command("watch", tmp_path / "run", "--once", *options, "--", "cp", "{model}/model.safetensors", tmp_path)

    outcome = watch()
    expected = (2, "Choose one with --model: model, model_1") if is_second_trained else (0, "the one that is trained")
    assert outcome.status == expected[0] and expected[1] in outcome.err
    for name, values in zip(("model", "model_1"), weights, strict=True):
        assert watch("--model", name).status == 0
        assert_same_tensors(load_file(tmp_path / "model.safetensors"), values)
    assert "has no model 'critic'" in watch("--model", "critic").err


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return cache(lambda kind: sample_run(kind, tmp_path_factory.mktemp("sample") / "run"))


def test_watch_gives_a_stock_checkpoint_its_config(tmp_path, samples):
    import transformers

    run, config = samples("stock ZeRO-3").copied_to(tmp_path / "run"), samples("plain Trainer").at(1)
    words = ["cp", "-r", "{model}", tmp_path / "model-{step}"]
    assert command("watch", run.top, "--once", "--config", config, "--", *words).status == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model-4", dtype="auto")
    assert_same_tensors(model.state_dict(), run.weights[4])


def save_to_one_name(top):
    job = Tagged(mirror=top / "mirror")
    with job.manager:
        for tag in (1, 2, 3):
            job.save(tag, top / "run/latest")
            job.manager.wait()


def test_prune_thins_the_saves_of_one_name(tmp_path):
    alone(save_to_one_name, tmp_path)
    assert accel_ckpt.prune(tmp_path / "mirror", keep_last=2, yes=True).ok
    assert [entry.step for entry in accel_ckpt.ls(tmp_path / "mirror")] == [2, 3]
    assert not (tmp_path / "mirror/latest").exists()


def pruned_beside_the_job(root, mirror, environment):
    os.environ.update(environment)
    job, outcomes, has_ended = Job("zero2"), [], threading.Event()

    def keep_pruning():
        while not has_ended.wait(0.2):
            outcomes.append(command("prune", mirror, "--keep-last", 1, "--incomplete", "--yes").status)

    with CheckpointManager(job.accelerator, root, mirror=mirror) as manager:
        for step in range(4):
            job.train(1)
            manager.save_state()
            manager.wait()
            if step == job.rank == 0:
                (pruner := threading.Thread(target=keep_pruning)).start()
    has_ended.set()
    if job.rank == 0:
        pruner.join()
    return job.accelerator.num_processes, set(outcomes)


@pytest.mark.wider
def test_prune_beside_a_job_of_two_ranks(tmp_path, bucket, s3):
    assert run_ranks(pruned_beside_the_job, 2, tmp_path / "run", f"{bucket}/run", s3, deadline=120)[0] == (2, {0})
    assert "1" not in states(f"{bucket}/run")
    assert accel_ckpt.verify(f"{bucket}/run", all=True).ok
    assert accel_ckpt.diff(f"{bucket}/run", tmp_path / "run/checkpoint-4").equal


@pytest.mark.wider
@pytest.mark.parametrize(
    "kind",
    [
        "ours",
        "stock ZeRO-3",
        "plain Trainer",
    ],
)
def test_no_kill_of_prune_in_a_bucket_loses_anything(tmp_path, samples, s3, kind):
    outcomes, points = bucket_prunes.campaign(samples(kind), tmp_path, s3, count=2)
    assert points > 15 and outcomes == {"sound": 2}
