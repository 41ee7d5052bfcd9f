"""A run's history: divergence, going back, a shared mirror, and other jobs at work in the same folders."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from transformers.trainer_utils import get_last_checkpoint

import accel_ckpt
from accel_ckpt import Best, CheckpointError, CheckpointManager
from accel_ckpt.store.manifest import value_digest
from accel_ckpt.store.remote.mirror import Mirror
from accel_ckpt.store.transaction import ByMarker
from tests.support import files
from tests.support.command import command
from tests.support.data import indices_of, job_with_loader
from tests.support.jobs import Job, assert_same_tensors
from tests.support.marks import needs_data_skipping
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.tagged import Tagged, alone, states
from tests.support.trainers import new_trainer


def diverge(root, backend, background):
    job = Job(backend)
    with CheckpointManager(job.accelerator, root, keep_last=2, background=background) as manager:
        for step in range(1, 6):
            job.train(1)
            if step >= 3 and job.rank == job.world - 1:  # In one rank's moments alone.
                inner = job.optimizer
                while hasattr(inner, "optimizer"):
                    inner = inner.optimizer
                moments = max((state["exp_avg"] for state in inner.state.values()), key=torch.numel)
                (moments.to_local() if hasattr(moments, "to_local") else moments).view(-1)[0] = float("nan")
            manager.save_state()
            if step == 2:
                good = job.weights()
        step = manager.resume().step
    assert_same_tensors(job.weights(), good)
    return step, logged


@pytest.mark.parametrize(
    ("backend", "background"), [("zero3", True), pytest.param("fsdp", False, marks=pytest.mark.wider)]
)
def test_the_last_finite_checkpoint_is_kept_and_resumed(tmp_path, backend, background):
    step, log = run_ranks(diverge, 2, tmp_path, backend, background, deadline=40)[0]
    assert (step, states(tmp_path)) == (2, {"2": "complete", "4": "not finite", "5": "not finite"})
    assert len([line for line in log if "is not finite: there is NaN or Inf in the" in line]) == 3
    assert any("PASSING OVER checkpoint-5, checkpoint-4" in line for line in log)
    assert accel_ckpt.open_checkpoint(tmp_path).path == str(tmp_path / "checkpoint-2")


def kinds_of_divergence(top):
    rolling = Tagged()
    for tag, poison in ((1, None), (2, None), (3, float("nan")), (4, None)):
        rolling.save(tag, top / "rolling/latest", poison=poison)
    (kept,) = (top / "rolling").glob("kept-latest.*")
    assert accel_ckpt.open_checkpoint(kept).read("seen")[0] == 2

    rolling.job.accelerator.save_state(top / "of stock/latest")
    (stock_files := files.tree(top / "of stock/latest")) and rolling.save(5, top / "of stock/latest")
    assert [files.tree(kept) for kept in (top / "of stock").glob("kept-*")] == [stock_files]

    for name, poison in (("inf", float("inf")), ("nan", float("nan"))):
        Tagged(top / name).save(7, poison=poison)
    assert Tagged(top / "inf").resumed() == 7
    with pytest.raises(CheckpointError, match="had diverged in checkpoint-1"):
        Tagged(top / "nan").resumed()

    for tag in (1, 2):  # As a parameter that is never used may be.
        built_so = Tagged(top / "built so")
        built_so.job.module.register_parameter("unused", torch.nn.Parameter(torch.full([2], float("nan"))))
        assert built_so.resumed() == (tag - 1 or None)
        built_so.save(tag)
    assert set(states(top / "built so").values()) == {"complete"}

    stock = Tagged()
    for tag in (1, 2):
        stock.save(tag, top / "unused", poison=tag == 2 and float("nan"))
        stock.job.accelerator.save_state(top / f"stock/checkpoint-{tag}")
    assert Tagged(top / "stock").resumed() == 1


def test_divergence_in_a_rolling_folder_from_the_start_and_in_a_stock_run(tmp_path):
    alone(kinds_of_divergence, tmp_path)


def go_back(top):
    first = Tagged(root := top / "run")
    for tag, loss in enumerate([0.9, 0.8, 0.1, 0.5, 0.6], 1):
        first.save(tag, metrics={"loss": loss})
    second = Tagged(root, keep_last=2, keep_best=Best("loss"))
    second.manager.load_state(root / "checkpoint-2")
    second.save(103, metrics={"loss": 0.85})
    best = next(name for name in states(root) if "." in name)
    assert states(root) == {"2": "complete", best: "abandoned", "4": "abandoned", "5": "abandoned", "3": "complete"}
    assert accel_ckpt.verify(root / best).ok
    assert any("--abandoned" in line for line in logged)
    saved = [files.manifest_of(root / f"checkpoint-{step}") for step in (2, 3)]
    assert (saved[1]["lineage"]["parent"], saved[1]["lineage"]["run"]) == (saved[0]["id"], saved[0]["lineage"]["run"])
    (root / "checkpoint-3/accel_ckpt.json").write_text("{")
    assert [Tagged(root).resumed(), Tagged(root).resumed()] == [2, 2]
    shutil.rmtree(root / "checkpoint-2")
    with pytest.raises(CheckpointError, match="only checkpoints that the run has abandoned"):
        Tagged(root).resumed()
    Tagged().manager.load_state(root / "checkpoint-5")
    assert any("WHICH THE RUN HAD ABANDONED" in line for line in logged)

    lasting = Tagged(top / "two managers", keep_last=2)
    for tag in range(3):
        lasting.save(tag), lasting.job.train(1)
        CheckpointManager(lasting.job.accelerator, top / "two managers", keep_last=2).save_state()
    assert states(top / "two managers") == {"5": "complete", "6": "complete"}

    stock = Tagged()
    for tag in (1, 2, 4, 5):
        stock.job.train(1)
        stock.job.module.seen.fill_(tag)
        stock.job.accelerator.save_state(top / f"stock/checkpoint-{tag}")
    later = Tagged()  # Without a root, as the README's first example.
    later.manager.load_state(top / "stock/checkpoint-2")
    later.save(103, top / "stock/checkpoint-3")
    assert states(top / "stock") == {"1": "stock", "2": "stock", "4": "abandoned", "5": "abandoned", "3": "complete"}


def test_saving_after_an_older_checkpoint_starts_a_new_line(tmp_path):
    alone(go_back, tmp_path)


def as_the_first_release_wrote(folder):
    manifest = {key: value for key, value in files.manifest_of(folder).items() if key not in ("lineage", "health")}
    del manifest["checksum"]
    checksum = value_digest(manifest)
    (folder / "accel_ckpt.json").write_text(json.dumps(manifest | {"checksum": checksum}))


def roll_back(top):
    root, options = top / "run", {"mirror": top / "mirror"}
    first = Tagged(root)
    for tag in (1, 2, 3):
        as_the_first_release_wrote(first.save(tag))
    first.manager.close()
    second = Tagged(root, **options)
    assert second.resumed() == 3
    second.save(4), second.save(5), second.manager.close()
    assert set(states(root).values()) == {"complete"}
    before = files.tree(root)
    assert command("rollback", root, "--to", "9").status == 2
    assert "checkpoint-4, checkpoint-5" in command("rollback", root, "--to", "3").out
    assert files.tree(root).items() > before.items()
    assert Tagged(root, **options).resumed() == 3
    shutil.rmtree(root)
    assert Tagged(root, **options).resumed() == 3
    accel_ckpt.rollback(top / "mirror", to=5)
    assert Tagged(root, **options).resumed() == 5


def test_a_rollback_deletes_nothing_and_holds_against_the_mirror(tmp_path):
    alone(roll_back, tmp_path)


def with_automatic_names(project):
    job = Job("single", project_config=ProjectConfiguration(str(project), automatic_checkpoint_naming=True))
    manager = CheckpointManager(job.accelerator)
    for _ in range(3):
        job.train(1)
        manager.save_state()
    manager.close()
    accel_ckpt.rollback(project, to=1)
    assert (manager.resume().step, manager.save_state().name) == (1, "checkpoint_3")
    assert all(name.startswith("checkpoint_") for name in os.listdir(project / "checkpoints"))


def test_a_rollback_leaves_accelerates_folder_to_checkpoints(tmp_path):
    alone(with_automatic_names, tmp_path)


def samples_seen(root, frontend, last_step):
    if frontend == "callback":
        (trainer := new_trainer("ddp", root, stop_at=last_step, save_steps=1)).train(resume_from_checkpoint=True)
        return trainer.seen
    (job, loader), seen = job_with_loader("ddp", "seedable"), []
    with CheckpointManager(job.accelerator, root, every_steps=1) as manager:
        start = progress.step if (progress := manager.resume()) else 0
        for _, batch in zip(range(start, last_step), manager.batches(loader), strict=False):
            job.step(batch)
            seen += indices_of(batch)
            manager.save_if_due()
    return seen


@pytest.mark.parametrize("frontend", ["manager", pytest.param("callback", marks=needs_data_skipping)])
def test_a_rollback_can_skip_data(tmp_path, frontend):
    seen = run_ranks(samples_seen, 2, tmp_path, frontend, 5, deadline=40)[1]
    assert command("rollback", tmp_path, "--to", "1", "--skip-steps", "2").status == 0
    after = [run_ranks(samples_seen, 2, tmp_path, frontend, step, deadline=40)[1] for step in (2, 3)]
    each = len(seen) // 5
    assert after == [seen[3 * each : 4 * each], seen[4 * each :]]


def share_a_mirror(top):
    roots, options = [top / "a/run", top / "b/run"], {"mirror": top / "mirror"}
    jobs = [Tagged(root, **options) for root in roots]
    assert [job.resumed() for job in jobs] == [None, None]
    for step in (1, 2):
        for number, job in enumerate(jobs, 1):
            job.save(100 * number + step)
    for job in jobs:
        job.manager.close()
    assert [Tagged(root, **options).resumed() for root in roots] == [102, 202]
    files.flip_bit(roots[0] / "checkpoint-2/optimizer.bin")
    shutil.rmtree(roots[1])
    assert [Tagged(root, **options).resumed() for root in roots] == [102, 202]
    assert sorted(states(roots[0]).items()) == [("1", "complete"), ("2", "complete")]
    assert (roots[0] / "damaged/checkpoint-2").is_dir()
    with pytest.raises(CheckpointError, match="holds several runs"):
        Tagged(top / "c", **options).resumed()


def test_runs_that_share_a_mirror_keep_to_their_own(tmp_path):
    alone(share_a_mirror, tmp_path)


def mirror_slowly(top):
    order, upload, may_go = [], Mirror.upload, threading.Event()

    def held_up(mirror, folder, *rest):
        order.append(folder.name[-1])
        may_go.wait(20)
        upload(mirror, folder, *rest)

    with mock.patch.object(Mirror, "upload", held_up):
        job = Tagged(top / "run", mirror=top / "mirror")
        for tag in (1, 2, 3, 4):
            job.save(tag)
        may_go.set()
        job.manager.close()
    assert order == ["1", "4", "3", "2"]

    (top / "file").touch()
    job = Tagged(top / "other", mirror=top / "file/mirror")
    job.save(1), job.manager.wait(), job.save(2)
    with pytest.raises(CheckpointError, match="checkpoint-2 is saved, but did not reach the mirror"):
        job.manager.close()
    job.manager.close()


def test_the_newest_is_mirrored_first_and_a_missing_last_one_is_an_error(tmp_path):
    alone(mirror_slowly, tmp_path)


def wait_on_all_ranks(top):
    job, upload = Job("ddp"), Mirror.upload
    mock.patch.object(Mirror, "upload", lambda *arguments: time.sleep(0.5) or upload(*arguments)).start()
    manager = CheckpointManager(job.accelerator, top / "run", mirror=top / "mirror")
    manager.save_state()
    manager.wait()
    return (top / "mirror/checkpoint-0/accel_ckpt.json").is_file()


def test_every_rank_waits_for_the_upload(tmp_path):
    assert run_ranks(wait_on_all_ranks, 2, tmp_path, deadline=40) == [True, True]


def race(top):
    os.chdir(top)
    (top / "elsewhere").mkdir()
    job, prepare = Tagged("run", background=True, mirror="mirror"), ByMarker.prepare
    with mock.patch.object(ByMarker, "prepare", lambda *given: os.chdir("elsewhere") or prepare(*given)):
        assert job.save(1) == Path("run/checkpoint-1") or Path.cwd() != top
        job.manager.close()
    assert (os.listdir(), accel_ckpt.verify(top / "run").ok, accel_ckpt.verify(top / "mirror").ok) == ([], True, True)

    saver, loader, latest = Tagged(), Tagged(), top / "latest"
    saver.save(1, latest)
    tensors = accel_ckpt.open_checkpoint(latest).tensors()
    loader.job.module.register_load_state_dict_post_hook(lambda *_: saver.save(2, latest) and None)
    for read in (lambda: loader.manager.load_state(latest), tensors["seen"].numpy):
        with pytest.raises(CheckpointError, match="was saved again or removed while it was being read"):
            read()

    def clean_up(models, weights, folder):
        saver.job.scheduler.state_dict = lambda: os.remove(f"{folder}/optimizer.bin") or {}

    saver.job.accelerator.register_save_state_pre_hook(clean_up)
    with pytest.raises(CheckpointError, match=r"optimizer\.bin"):
        saver.save(3, latest)
    assert accel_ckpt.verify(latest).ok


def test_a_chdir_a_second_save_or_a_cleaner_never_gives_a_wrong_checkpoint(tmp_path):
    alone(race, tmp_path)


def save_side_by_side(top):
    """Each rank is a job of its own."""
    rank = int(os.environ["RANK"])
    os.environ.update(WORLD_SIZE="1", RANK="0")
    job = Tagged()
    (top / str(rank)).touch()
    while not (top / str(1 - rank)).exists():
        time.sleep(0.001)
    for number in range(12):
        job.save(rank, top / f"out/step-{number // 3}")


def test_two_jobs_that_save_to_one_folder_take_turns(tmp_path):
    run_ranks(save_side_by_side, 2, tmp_path, deadline=40)
    assert [accel_ckpt.verify(folder).ok for folder in (tmp_path / "out").iterdir()] == [True] * 4


def killed_in_mid_save(root, background):
    job = Tagged(background=background)
    job.save(1, root / "checkpoint-1")
    job.job.accelerator.register_save_state_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    job.save(2, root / "checkpoint-2")


def start_from_the_highest(root):
    job, starts = Tagged(), 0
    while starts := starts + 1:
        with contextlib.suppress(CheckpointError):
            job.manager.load_state(get_last_checkpoint(root))
            break
        assert starts < 3
    job.save(3, root / "checkpoint-3")
    return starts, sorted(os.listdir(root))


@pytest.mark.parametrize(("background", "starts"), [(False, 1), (True, 2)])
def test_a_script_that_takes_the_highest_folder_restarts_after_a_kill(tmp_path, background, starts):
    with pytest.raises(RanksFailed):
        alone(killed_in_mid_save, tmp_path, background)
    assert alone(start_from_the_highest, tmp_path) == (starts, ["checkpoint-1", "checkpoint-3"])


def lose_the_best(top, steps):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 2, "max_steps": steps}
    trainer = new_trainer("single", top / "run", callback={"mirror": top / "mirror"}, **options)
    trainer.train(resume_from_checkpoint=True)
    return trainer.state.best_model_checkpoint


def test_trainers_best_checkpoint_comes_back_from_the_mirror(tmp_path):
    alone(lose_the_best, tmp_path, 2)
    files.cut_short(tmp_path / "run/checkpoint-2/optimizer.pt")
    assert alone(lose_the_best, tmp_path, 8) == str(tmp_path / "run/checkpoint-2")
    assert accel_ckpt.verify(tmp_path / "run/checkpoint-2").ok


def among_odd_entries(root):
    job = Tagged(root)
    job.save(1, root / "x\x1b[31m-2")
    (root / "loop").symlink_to("loop")
    job.resumed(), job.save(2)
    return logged


def test_odd_entries_in_the_runs_folder_are_no_obstacle_and_stay_text(tmp_path):
    log = "".join(alone(among_odd_entries, tmp_path))
    assert "\x1b" not in log
    assert "x\\x1b[31m-2" in log
