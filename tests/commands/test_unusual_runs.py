"""The everyday commands on runs that people have named, linked, stripped and saved over in their own ways."""

import os
import shutil
import time

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import accel_ckpt
from accel_ckpt import CheckpointError, CheckpointManager
from tests.commands.test_prune import actions, make_old, states
from tests.support import files, runs
from tests.support.jobs import Job, assert_same_tensors
from tests.support.ranks import run_ranks

ZERO = files.DATA / "ds0.16.4-zero3-w8/checkpoint"
ZERO_2 = files.DATA / "ds0.20.3-zero2-w3-frozen/checkpoint"


def by_accelerate(root, seed=0, hook=False):
    job, weights = Job("single", seed, "llama"), {}
    if hook:
        job.accelerator.register_save_state_pre_hook(lambda models, _, out: models[0].save_pretrained(f"{out}/ema"))
    for step in (1, 2, 3):
        job.train(1)
        job.accelerator.save_state(f"{root}/step_{step}")
        weights[step] = job.weights()
    return weights


@pytest.fixture(scope="module")
def accelerates(tmp_path_factory):
    top = tmp_path_factory.mktemp("accelerate") / "run"
    weights = run_ranks(by_accelerate, 1, top, hook=True)[0]
    return runs.SampleRun(top, {step: f"step_{step}" for step in weights}, weights)


@pytest.fixture
def stock(accelerates, tmp_path):
    return accelerates.copied_to(tmp_path / "run")


@pytest.mark.parametrize(
    ("backend", "world"), [("single", 1), pytest.param("fsdp", 2, marks=pytest.mark.wider), ("zero3", 2)]
)
def test_a_rounded_copy_does_not_stand_in_for_the_weights(tmp_path, backend, world):
    root = tmp_path / "run"
    weights = run_ranks(runs.by_manager, world, root, backend, "llama", 2, unsharded="float16", keep_resumable=1)[0]
    assert states(root)[1] == "weights only" and accel_ckpt.verify(root, all=True).ok
    accel_ckpt.convert(f"{root}@1", tmp_path / "model")
    assert_same_tensors(load_file(tmp_path / "model/model.safetensors"), weights[1])


@pytest.mark.parametrize(
    ("sample", "below"),
    [
        ("ds0.16.4-zero3-w8/checkpoint", ""),
        ("parallel/ds0.20.3-offload-nvme-zero3-w2/checkpoint", ""),
        ("parallel/ds0.20.3-pipe2-zero1-w4/checkpoint", ""),
        ("dcp-olmo-core-w3/step2", ""),
        ("tpplan2-w2/checkpoint", ""),
        ("verl-fsdp2-w3/checkpoint", "actor"),
    ],
)
def test_all_of_a_save_goes_and_the_users_files_stay_in_every_folder(tmp_path, sample, below):
    for step in (1, 2, 3):
        shutil.copytree(files.DATA / sample, tmp_path / f"step{step}" / below)
    make_old(tmp_path)  # A checkout writes the files in any order.
    mine = [folder / "notes.txt" for folder in tmp_path.rglob("*") if folder.is_dir()]
    for file in mine:
        file.write_text("mine")
    assert actions(accel_ckpt.prune(tmp_path, keep_last=2, keep_resumable=1, yes=True)) == [
        "remove",
        "cut down",
        "keep",
    ]
    assert all(file.exists() for file in mine)
    assert {os.path.basename(name) for name in files.tree(tmp_path / "step1")} - {".accel_ckpt.removed"} == {
        "notes.txt"
    }
    assert not [name for name in files.tree(tmp_path / "step2") if name.endswith((".pt", ".distcp", ".swp"))]
    assert accel_ckpt.diff(tmp_path / "step2", tmp_path / "step3").equal
    assert list(states(tmp_path).values()) == ["weights only", "stock"] and accel_ckpt.verify(tmp_path, all=True).ok


def test_a_score_does_not_make_a_checkpoint_new_to_watch(tmp_path):
    shutil.copytree(files.DATA / "verl-fsdp2-w3/checkpoint", tmp_path / "global_step_1/actor")
    make_old(tmp_path)
    assert len(accel_ckpt.watch(tmp_path, ["true", "{step}"], once=True)) == 1
    accel_ckpt.score(f"{tmp_path}@1", accuracy=1)
    assert accel_ckpt.watch(tmp_path, ["true", "{step}"], once=True) == []


def test_a_stock_job_that_saves_again_drops_the_old_scores(stock, tmp_path):
    def scores():
        return {entry.step: entry.metrics for entry in accel_ckpt.ls(stock.top)}

    for step in (1, 2):
        accel_ckpt.score(stock.at(step), accuracy=step)
    accel_ckpt.copy(stock.at(2), tmp_path / "copy")
    for folder in (stock.at(2), tmp_path / "copy"):
        shutil.copytree(stock.at(3), folder, dirs_exist_ok=True)  # As a second save does, it overwrites each file.
    assert scores() == {1: {"accuracy": 1}, 2: {}, 3: {}}
    assert accel_ckpt.inspect(tmp_path / "copy").metrics == {}
    assert accel_ckpt.inspect(f"{stock.top}@max:accuracy").step == 1

    assert accel_ckpt.prune(stock.top, keep_resumable=1, yes=True).ok
    assert states(stock.top) == {1: "weights only", 2: "weights only", 3: "stock"}
    assert scores() == {1: {"accuracy": 1}, 2: {}, 3: {}}


def test_a_model_that_the_user_put_into_a_checkpoint_is_not_taken_for_a_hooks(stock):
    make_old(stock.top)
    for step in (1, 2):
        (stock.at(step) / "merged").mkdir()
        save_file({"weight": torch.ones(1)}, stock.at(step) / "merged/model.safetensors")
    accel_ckpt.prune(stock.top, keep_last=2, keep_resumable=1, yes=True)
    accel_ckpt.prune(stock.top, keep_last=1, yes=True)
    assert list(files.tree(stock.at(1))) == list(files.tree(stock.at(2))) == ["merged/model.safetensors"]


@pytest.mark.parametrize("is_cut_first", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ["pytorch_model.bin", "tokenizer.json"],
        ["model.safetensors", "config.json", "training_args.bin"],  # As `save_model` writes them.
    ],
)
def test_what_is_exported_a_moment_after_a_stock_save_stays(plain, names, is_cut_first):
    folder, weights = plain.at(1), {"mine": torch.ones(1)}
    a_moment_later = (folder / "trainer_state.json").stat().st_mtime + 0.01
    (torch.save if names[0].endswith(".bin") else save_file)(weights, folder / names[0])
    (folder / names[1]).write_text("{}")
    for name in names:
        os.utime(folder / name, (a_moment_later, a_moment_later))
    mine = {name: (folder / name).read_bytes() for name in names[:2]}
    if is_cut_first:
        assert accel_ckpt.prune(plain.top, keep_resumable=1, yes=True).ok and accel_ckpt.verify(folder).ok
    assert accel_ckpt.prune(plain.top, keep_last=1, yes=True).ok
    assert files.tree(folder) == mine and not plain.at(3).exists()


def test_files_that_only_resemble_a_saves_and_later_exports_stay(stock):
    alike = ["tokenizer_notes.md", "vocab_counts.csv", "train.py", "zero_to_hero.py", "README.md"]
    for name in alike:
        (stock.at(1) / name).write_text("mine")
    make_old(stock.top)
    (stock.at(1) / "config.json").write_text("{}")
    accel_ckpt.prune(stock.top, keep_last=1, yes=True)
    assert set(files.tree(stock.at(1))) == {*alike, "config.json"} and not stock.at(2).exists()


@pytest.mark.parametrize("link", ["best.safetensors", "serve/model.safetensors", "step_3/teacher.safetensors"])
def test_so_does_a_checkpoint_that_a_link_leads_into(stock, link):
    (stock.top / link).parent.mkdir(exist_ok=True)
    (stock.top / link).symlink_to(stock.at(1) / "model.safetensors")
    accel_ckpt.prune(stock.top, keep_last=1, yes=True)
    assert (stock.top / link).exists() and not stock.at(2).exists()


def test_a_final_save_does_not_hide_the_numbered_ones(stock, tmp_path):
    for step, name in enumerate(("checkpoints/checkpoint_0", "checkpoints/checkpoint_1", "final"), 1):
        shutil.copytree(stock.at(step), tmp_path / "project" / name)
    assert sorted(entry.step for entry in accel_ckpt.ls(tmp_path / "project")) == [1, 2, 3]


def test_one_that_a_plain_trainer_saved_again_after_a_rollback_is_not_abandoned(plain):
    make_old(plain.top)
    accel_ckpt.rollback(plain.top, to=2)
    for file in plain.at(3).iterdir():
        os.utime(file, (time.time() + 1,) * 2)
    (plain.at(4) / "trainer_state.json").touch()  # An edit is no save.
    accel_ckpt.prune(plain.top, abandoned=True, yes=True)
    assert plain.at(3).exists() and not plain.at(4).exists()


def test_convert_does_not_replace_a_stock_checkpoints_weights(plain):
    before = files.tree(plain.at(2))
    with pytest.raises(CheckpointError, match="the checkpoint's own model"):
        accel_ckpt.convert(plain.at(4), plain.at(2), force=True)
    assert files.tree(plain.at(2)) == before


def test_one_without_its_optimizer_is_not_the_last_resumable_one(stock):
    (stock.at(3) / "optimizer.bin").unlink()
    assert actions(accel_ckpt.prune(stock.top, keep_resumable=1, yes=True)) == ["cut down", "keep", "keep"]


def test_nor_is_one_whose_optimizer_verl_has_yet_to_write(tmp_path):
    for step in (1, 2):
        shutil.copytree(files.DATA / "verl-fsdp2-w3/checkpoint", tmp_path / f"global_step_{step}/actor")
    for file in tmp_path.glob("global_step_2/actor/optim*"):
        file.unlink()
    assert actions(accel_ckpt.prune(tmp_path, keep_last=1, keep_resumable=1)) == ["keep"] * 2


def test_weights_whose_optimizer_the_user_has_deleted_are_not_damaged(plain):
    (plain.at(2) / "optimizer.pt").unlink()
    make_old(plain.top)
    assert set(actions(accel_ckpt.prune(plain.top, damaged=True, yes=True))) == {"keep"}
    assert [turn.status for turn in accel_ckpt.watch(plain.top, ["test", "-d", "{model}"], once=True)] == [0] * 4


def test_what_a_link_in_the_run_points_to_stays(run):
    (link := run.at(1).with_name("chosen")).symlink_to(run.at(1).name)
    whole = files.tree(run.at(1))
    accel_ckpt.prune(run.top, keep_last=1, yes=True)
    assert files.tree(link) == whole and not run.at(3).exists()


def test_a_folder_of_runs_is_not_taken_for_a_run(plain, tmp_path):
    for name in ("trainer_state.json", "model.safetensors"):  # As `save_state` and `save_model` leave them.
        shutil.copy(plain.at(4) / name, plain.top)
    for seed in (1, 2):
        shutil.copytree(plain.top, tmp_path / f"runs/seed{seed}")
        shutil.copytree(ZERO, tmp_path / f"engines/seed{seed}")
        shutil.copytree(ZERO / "global_step3", tmp_path / f"engines/seed{seed}/global_step4")
    for name in ("runs", "engines"):
        assert actions(accel_ckpt.prune(tmp_path / name, keep_last=1, yes=True)) == ["keep"] * 2


@pytest.mark.parametrize(
    "names",
    [
        ("step100-loss2.91", "step200-loss2.45", "step300-loss1.07"),
        ("epoch0_step500", "epoch0_step900", "epoch1_step100"),
        ("loss2.91", "loss2.45", "loss1.07"),
        ("2025-01-30", "2025-01-31", "2025-02-01"),
    ],
)
def test_the_last_number_in_a_name_need_not_give_the_order(stock, names):
    for step, name in enumerate(names, 1):
        stock.at(step).rename(stock.top / name)
    assert tuple(entry.name for entry in accel_ckpt.ls(stock.top)) == names
    accel_ckpt.prune(stock.top, keep_last=1, keep_resumable=1, yes=True)
    assert [(entry.name, entry.state) for entry in accel_ckpt.ls(stock.top)] == [(names[-1], "stock")]


def test_the_newest_save_of_a_plain_trainer_that_started_again_stays(plain):
    make_old(plain.top)
    for file in plain.at(1).iterdir():
        file.touch()
    assert actions(accel_ckpt.prune(plain.top, keep_last=1, keep_resumable=1))[::3] == ["keep"] * 2


@pytest.mark.parametrize("kind", ["plain Trainer", "stock ZeRO-3"])
def test_a_stock_save_over_one_that_was_cut_down_counts(samples, tmp_path, kind):
    run = samples(kind).copied_to(tmp_path / "run")
    accel_ckpt.prune(run.top, keep_resumable=1, yes=True)
    shutil.copytree(run.at(4), run.at(1), dirs_exist_ok=True)
    assert accel_ckpt.ls(run.top)[0].state == "stock" and accel_ckpt.verify(run.at(1)).ok
    accel_ckpt.copy(run.at(1), tmp_path / "copy")
    accel_ckpt.convert(tmp_path / "copy", tmp_path / "model")
    assert_same_tensors(load_file(tmp_path / "model/model.safetensors"), run.weights[4])
    accel_ckpt.prune(run.top, keep_last=1, yes=True)
    assert not run.at(1).exists()


@pytest.mark.parametrize("ema", [{"weight": torch.ones(2, 2)}, torch.nn.Linear(2, 2), torch.ones(5000), np.ones(3)])
def test_an_ema_in_deepspeeds_client_state_is_not_dropped(tmp_path, ema):
    for step in (1, 2):
        shutil.copytree(ZERO_2, tmp_path / f"step{step}")
    file = next(tmp_path.glob("step1/*/mp_rank_00_model_states.pt"))
    torch.save(torch.load(file, weights_only=False) | {"ema": ema}, file)
    done = accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True)
    assert "client state (ema)" in done.failures[0] and file.exists()


@pytest.mark.parametrize(
    ("first", "second", "below"),
    [
        ("ds0.20.3-zero2-w3-frozen", "ds0.16.4-zero3-w8", ""),
        ("verl-fsdp2-w3", "verl-fsdp1-orig-params-w3", "actor"),
    ],
)
def test_so_does_one_that_writes_no_random_states(tmp_path, first, second, below):
    for step in (1, 2):
        shutil.copytree(files.DATA / first / "checkpoint", tmp_path / f"step{step}" / below)
    accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True)
    shutil.copytree(new := files.DATA / second / "checkpoint", tmp_path / "step1" / below, dirs_exist_ok=True)
    assert states(tmp_path)[1] == "stock" and accel_ckpt.diff(tmp_path / "step1", new).equal
    make_old(tmp_path)
    assert actions(accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True)) == ["cut down", "keep"]
    assert accel_ckpt.diff(tmp_path / "step1", new).equal and accel_ckpt.verify(tmp_path, all=True).ok


def test_the_model_of_a_cut_does_not_pass_for_that_of_the_shards_saved_over_it(tmp_path):
    def save(sample, step):
        folder = shutil.copytree(sample, tmp_path / f"checkpoint-{step}", dirs_exist_ok=True)
        (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
        return folder

    save(ZERO_2, 1), save(ZERO_2, 2)
    accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True)
    folder = save(ZERO, 1)
    assert accel_ckpt.ls(tmp_path)[0].model is None
    make_old(tmp_path)
    assert accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True).ok
    assert accel_ckpt.diff(folder / "model.safetensors", ZERO).equal


def test_an_emptied_optimizer_folder_is_no_optimizer(stock):
    (stock.at(3) / "optimizer.bin").unlink()
    (stock.at(3) / "optimizer_0").mkdir()
    assert actions(accel_ckpt.prune(stock.top, keep_resumable=1, yes=True)) == ["cut down", "keep", "keep"]


def test_zero_2_without_its_optimizer_files_still_has_its_weights(tmp_path):
    for step, sample in enumerate((ZERO_2, ZERO, ZERO)):
        shutil.copytree(sample, tmp_path / f"step{step}")
    for file in tmp_path.glob("step[01]/*/*_optim_states.pt"):
        file.unlink()
    make_old(tmp_path)
    assert actions(accel_ckpt.prune(tmp_path, damaged=True, yes=True)) == ["keep", "remove", "keep"]


def test_nor_is_a_folder_of_runs_whose_checkpoints_have_names_of_their_own(stock, tmp_path):
    shutil.copytree(stock.at(3), stock.top, dirs_exist_ok=True)
    for seed in (1, 2):
        shutil.copytree(stock.top, tmp_path / f"runs/seed{seed}")
    assert actions(accel_ckpt.prune(tmp_path / "runs", keep_last=1, yes=True)) == ["keep"] * 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_nor_is_a_lone_matrix_beside_a_model_in_a_distributed_checkpoint(tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "optimizer": {"state": {"weight": {"m": torch.ones(2, 2)}}}}
    for step, extra in enumerate(({"head": {"weight": torch.ones(1, 2)}}, {"rng": torch.get_rng_state()}, {})):
        dcp.save(state | extra, checkpoint_id=tmp_path / f"step{step}")
    done = accel_ckpt.prune(tmp_path, keep_resumable=1, yes=True)
    assert actions(done) == ["keep", "cut down", "keep"] and "(head.weight)" in done.failures[0]


def test_wrong_arguments_delete_nothing(plain):
    with pytest.raises(CheckpointError, match="True or False"):
        accel_ckpt.prune(plain.top, keep_last=1, yes="no")
    with pytest.raises(CheckpointError, match="list of words"):
        accel_ckpt.watch(plain.top, print, once=True)
    with pytest.raises(CheckpointError, match="needs a name"):
        accel_ckpt.score(plain.at(1), 0.5)
    assert len(states(plain.top)) == 4


def test_a_runs_newest_is_not_the_one_with_the_highest_loss_in_its_name(plain):
    for step, loss in zip(plain.names, ("2.91", "2.50", "1.99", "1.07"), strict=True):
        plain.at(step).rename(plain.top / f"step{step}-loss{loss}")
    assert accel_ckpt.inspect(plain.top).step == 4


def save_without_frozen_weights(folder):
    CheckpointManager(Job("single").accelerator, frozen="skip").save_state(folder)


def test_convert_says_that_frozen_weights_were_left_out(tmp_path):
    run_ranks(save_without_frozen_weights, 1, tmp_path / "saved")
    assert "lacks the frozen weights" in " ".join(accel_ckpt.convert(tmp_path / "saved", tmp_path / "model").notes)


def test_a_stock_save_over_one_of_ours_is_a_stock_checkpoint(ours, samples):
    os.utime(ours.at(2) / "accel_ckpt.json", (time.time() - 5,) * 2)
    shutil.copytree(samples("stock ZeRO-3").at(3), ours.at(2), copy_function=shutil.copy, dirs_exist_ok=True)
    assert accel_ckpt.verify(ours.at(2)).ok and accel_ckpt.ls(ours.top)[1].state == "stock"
    assert accel_ckpt.diff(ours.at(2), samples("stock ZeRO-3").at(3)).equal
    assert actions(accel_ckpt.prune(ours.top, damaged=True, yes=True)) == ["keep"] * 4


def test_a_copy_that_is_not_in_place_yet_does_not_make_the_newest_damaged(ours):
    (ours.at(4) / "unsharded/model/model.safetensors").unlink()
    assert actions(accel_ckpt.prune(ours.top, keep_last=1, damaged=True, yes=True)) == ["remove"] * 3 + ["keep"]
