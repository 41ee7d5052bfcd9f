"""Subclasses that save elsewhere, or choose what to resume, do what they do with a plain Trainer."""

import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers.trainer_utils import get_last_checkpoint

from tests.support import files
from tests.support.ranks import run_ranks
from tests.support.trainers import On, RecordingTrainer, new_trainer


class WithAnAverage(RecordingTrainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        head = self.model.lm_head.weight
        trained, head.data = head.data, torch.ones_like(head)
        self.save_model(os.path.join(output_dir, "average"))
        head.data = trained


class UnderOtherNames(RecordingTrainer):
    def _save_checkpoint(self, model, trial):
        self.save_model(os.path.join(self.args.output_dir, f"step_{self.state.global_step}"))


class NotAtAll(RecordingTrainer):
    def _save_checkpoint(self, model, trial):
        pass


def train(kind, root, callback):
    with mock.patch("tests.support.trainers.RecordingTrainer", kind):
        new_trainer("ddp", root, callback=callback, max_steps=4, save_steps=2, save_total_limit=1).train()


@pytest.mark.parametrize(("kind", "count"), [(WithAnAverage, 2), (UnderOtherNames, 2), (NotAtAll, 0)])
def test_what_a_subclass_saves_elsewhere_goes_there(tmp_path, kind, count):
    found = []
    for name, callback in {"stock": None, "blocking": {}, "background": {"background": True}}.items():
        run_ranks(train, 2, kind, root := tmp_path / name, callback)
        heads = {str(f.relative_to(root)): load_file(f)["lm_head.weight"].tolist() for f in root.rglob("*.safetensors")}
        found.append((files.names(root), heads))
    assert found == [found[0]] * 3
    assert len(found[0][1]) == count


class FindsItsCheckpoint(RecordingTrainer):
    def train(self, *arguments, **options):
        options.setdefault("resume_from_checkpoint", get_last_checkpoint(self.args.output_dir))
        return super().train(*arguments, **options)


class ReadsItsOwnState(RecordingTrainer):
    def train(self, resume_from_checkpoint=None):
        assert not resume_from_checkpoint or os.path.isdir(resume_from_checkpoint)
        return super().train(resume_from_checkpoint)


class TriesAgain(RecordingTrainer):
    def train(self, resume_from_checkpoint=None):
        try:
            return super().train(resume_from_checkpoint)
        except ConnectionError:
            self.losses.clear()
            return super().train(resume_from_checkpoint=True)


def unbroken_and_resumed(kind, root):
    def fail_once(state, _):
        if state.global_step == 6 and failures:
            raise failures.pop()

    failures = []
    unbroken = new_trainer("single", root, max_steps=8)
    unbroken.train()
    shutil.rmtree(root / "checkpoint-8")
    failures += [ConnectionError()] * (kind is TriesAgain)
    with mock.patch("tests.support.trainers.RecordingTrainer", kind):
        resumed = new_trainer("single", root, max_steps=8, others=[On(on_step_end=fail_once)])
    resumed.train() if kind is FindsItsCheckpoint else resumed.train(True)
    return unbroken.losses[len(unbroken.losses) // 2 :], resumed.losses


@pytest.mark.parametrize("kind", [FindsItsCheckpoint, ReadsItsOwnState, TriesAgain])
def test_a_subclass_that_chooses_its_checkpoint_resumes_exactly(tmp_path, kind):
    [(unbroken, resumed)] = run_ranks(unbroken_and_resumed, 1, kind, tmp_path)
    assert resumed == unbroken
