"""Which checkpoints are a run's own, and what becomes of the user's files among them."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.trainer_utils import get_last_checkpoint

import accel_ckpt
from accel_ckpt import CheckpointError
from accel_ckpt.store.transaction import ByMarker
from tests.support import files
from tests.support.jobs import assert_same_tensors
from tests.support.ranks import logged
from tests.support.tagged import Tagged, alone, states
from tests.support.trainers import On, new_trainer


def saved_run(root, tags, **options):
    job = Tagged(root, **options)
    for tag in tags:
        job.save(tag)
    job.manager.close()
    return root


def beside_strangers(top):
    root, other = saved_run(top / "run", [1, 2, 3]), saved_run(top / "other", range(101, 106))
    shutil.copytree(other / "checkpoint-1", root / "baseline")
    shutil.copytree(other / "checkpoint-4", root / "checkpoint-4")
    shutil.copytree(root / "checkpoint-1", root / "checkpoint-100")
    (root / "checkpoint-3").rename(root / "checkpoint-3.20260101")
    (root / "teacher").symlink_to(other / "checkpoint-5")
    strangers = {name: files.tree(root / name) for name in ("baseline", "checkpoint-100", "checkpoint-3.20260101")}
    assert {name for name, state in states(root).items() if state != "not in run"} == {"1", "2"}
    assert accel_ckpt.inspect(root).path == str(root / "checkpoint-2")

    job = Tagged(root, keep_last=1)
    assert job.resumed() == 2
    job.save(13), job.save(14), job.manager.close()
    accel_ckpt.prune(root, keep_last=1, abandoned=True, damaged=True, incomplete=True, yes=True)
    assert {name for name, state in states(root).items() if state != "not in run"} == {"4"}
    assert strangers == {name: files.tree(root / name) for name in strangers}
    (kept,) = root.glob("kept-checkpoint-4.*")
    assert files.tree(kept) == files.tree(other / "checkpoint-4")
    job.manager.load_state(root / "checkpoint-3.20260101")
    assert job.tag == 3


def test_copies_links_and_other_runs_are_listed_but_never_resumed_counted_or_deleted(tmp_path):
    alone(beside_strangers, tmp_path)


def move_the_run(top):
    saved_run(top / "first", [1, 2])
    root = shutil.copytree(top / "first", top / "second", copy_function=shutil.copy)
    job = Tagged(root, keep_last=2)
    assert job.resumed() == 2
    job.save(3)
    assert states(root) == {"2": "complete", "3": "complete"}

    job.save(4, (idiom := root / "tmp-checkpoint-4")), idiom.rename(root / "checkpoint-4"), job.manager.close()
    assert Tagged(root).resumed() == 4
    for folder in root.glob("checkpoint-*"):
        folder.rename(f"{folder}.bak")
    with pytest.raises(CheckpointError, match=r"renamed or copied: checkpoint-3\.bak"):
        Tagged(root).resumed()


def test_a_run_that_was_moved_goes_on_and_one_that_was_renamed_does_not_start_from_zero(tmp_path):
    alone(move_the_run, tmp_path)


def name_the_highest(root):
    accel_ckpt.install()

    def resumed_from(source):
        trainer = new_trainer("single", root, callback=None, max_steps=14, save_strategy="no")
        trainer.train(resume_from_checkpoint=source)
        return 14 - len(trainer.losses)

    new_trainer("single", root, callback=None, max_steps=12).train()
    accel_ckpt.rollback(root, to=8)
    assert [resumed_from(f"{root}/checkpoint-12"), resumed_from(get_last_checkpoint(root))] == [12, 8]
    files.flip_bit(root / "checkpoint-12/optimizer.pt")
    with pytest.raises(CheckpointError, match=r"checkpoint-12/optimizer\.pt fails its checksum"):
        resumed_from(f"{root}/checkpoint-12")


def test_a_named_checkpoint_is_loaded_or_refused_and_the_last_one_means_the_newest_good_one(tmp_path):
    alone(name_the_highest, tmp_path)


def with_links_and_edits(top):
    (top / "tokenizer").mkdir(), (top / "tokenizer/vocab.txt").write_text("the only copy")
    job = Tagged(root := top / "run", unsharded=True, keep_last=1, mirror=top / "mirror")

    def hook(models, weights, folder):
        Path(folder, "tokenizer").symlink_to(top / "tokenizer")
        Path(folder, "vocab.link").symlink_to(top / "tokenizer/vocab.txt")
        Path(folder, "notes.json").write_text("{}")

    job.job.accelerator.register_save_state_pre_hook(hook)
    for name in ("checkpoint-1", "last"):
        folder = job.save(1, root / name)
        job.manager.wait()
        (folder / "unsharded/model").symlink_to(shutil.move(folder / "unsharded/model", top / f"released {name}"))
    released = files.tree(top / "released last")
    (root / "checkpoint-1/notes.json").write_text('{"mine": 1}')
    job.save(2, root / "last"), job.save(3), job.manager.wait(), job.save(5), job.manager.close()

    assert sorted(os.listdir(root / "checkpoint-1")) == ["notes.json", "unsharded"]
    assert not (root / "checkpoint-4").exists() and accel_ckpt.verify(root, all=True).ok
    assert files.tree(top / "released last") == released and os.listdir(top / "released checkpoint-1")
    assert (top / "tokenizer/vocab.txt").read_text() == (top / "mirror/checkpoint-5/vocab.link").read_text()


def test_nothing_is_deleted_through_a_link_or_after_an_edit(tmp_path):
    alone(with_links_and_edits, tmp_path)


def export_during_a_background_save(folder, is_killed):
    job, prepare = Tagged(unsharded=True, background=True), ByMarker.prepare
    job.save(1, folder), job.manager.wait()

    def export_first(*arguments):
        save_file({"average": torch.ones(1)}, folder / "model.safetensors")
        prepare(*arguments)

    with mock.patch.object(ByMarker, "prepare", export_first):
        if is_killed:
            mock.patch("accel_ckpt.store.replacing.move_up", lambda _: os._exit(9)).start()
        job.save(2, folder), job.manager.wait()


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_background_commit_does_not_replace_what_the_script_wrote_after_the_call(tmp_path, is_killed):
    with pytest.raises(AssertionError, match=r"exit codes \[9") if is_killed else nullcontext():
        alone(export_during_a_background_save, tmp_path, is_killed)
    accel_ckpt.score(tmp_path, accuracy=1)  # The next writer completes the save.
    assert list(load_file(tmp_path / "model.safetensors")) == ["average"]
    assert load_file(tmp_path / "unsharded/model/model.safetensors")["seen"][0] == 2


def edit_and_strip(root):
    def add_a_score(state, _):
        state.log_history.append({"step": state.global_step, "bleu": 1.0, "sample": "w" * 110_000_000})
        state.save_to_json(f"{root}/checkpoint-{state.global_step}/trainer_state.json")

    new_trainer("single", root, others=[On(on_save=add_a_score)], max_steps=4).train()
    (root / "checkpoint-4/tokenizer_config.json").unlink()
    resumed = new_trainer("single", root, seed=1, max_steps=6, save_strategy="no")
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.log_history[-2]["bleu"] == 1 and len(resumed.losses) == 2
    assert len([line for line in logged if "tokenizer_config.json, trainer_state.json" in line]) == 1

    (root / "checkpoint-4/optimizer.pt").unlink()
    with pytest.raises(CheckpointError, match=r"(?s)optimizer\.pt is missing.*weights are intact.*delete accel_ckpt"):
        new_trainer("single", root, max_steps=6).train(resume_from_checkpoint=True)
    assert accel_ckpt.ls(root)[0].model and accel_ckpt.convert(root, root.with_name("model")).tensors

    (root / "checkpoint-4/accel_ckpt.json").unlink()
    ends = []
    for callback in (None, ()):
        trainer = new_trainer("single", root, seed=1, callback=callback, max_steps=6, save_strategy="no")
        trainer.train(resume_from_checkpoint=True)
        ends.append(trainer.model.state_dict())
    assert_same_tensors(*ends)


@pytest.mark.wider
def test_edited_text_is_used_however_long_and_a_lost_optimizer_leaves_a_way_on(tmp_path):
    alone(edit_and_strip, tmp_path / "run")


def saved_with_a_note(folder):
    job = Tagged()
    job.job.accelerator.register_save_state_pre_hook(lambda *given: Path(given[2], "note.json").write_text("[1]"))
    job.save(1, folder)


@pytest.mark.parametrize(
    ("name", "text", "is_sound"),
    [
        ("note.json", "[2, 3]", True),
        ("note.json", "[2", False),
        ("note.json", "", False),
        ("run_state/digests.json", json.dumps({"values": []}), False),
    ],
)
def test_text_must_still_parse_and_our_own_records_are_sealed(tmp_path, name, text, is_sound):
    alone(saved_with_a_note, tmp_path)
    (tmp_path / name).write_text(text)
    assert accel_ckpt.verify(tmp_path).ok == is_sound == (accel_ckpt.ls(tmp_path)[0].state == "complete")
    assert bool(accel_ckpt.inspect(tmp_path).problems) != is_sound
