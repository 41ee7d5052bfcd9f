"""DeepSpeed jobs that split their model are copied whole, resume exactly, and move to other layouts."""

import deepspeed
import pytest

from tests.support.moves import Saved, train

recent = pytest.mark.skipif(deepspeed.__version__.startswith("0.16"), reason="DeepSpeed 0.16 has no AutoEP and no Muon")


def test_autotp(tmp_path):
    saved = Saved(tmp_path / "split", ("zero1", 2, {"tp": 2}))
    saved.assert_copy_is_right()
    saved.assert_resumes()
    saved.assert_resumes(("zero3", 2, {}))
    plain = Saved(tmp_path / "plain", ("ddp", 1, {}))
    plain.assert_resumes(("zero2", 2, {"tp": 2}))
    plain.assert_gives_weights(("zero2", 2, {"tp": 2}))


@recent
def test_autoep(tmp_path):
    saved = Saved(tmp_path, ("zero2", 2, {"kind": "mixtral", "ep": 2}))
    saved.assert_copy_is_right()
    saved.assert_resumes(("zero2", 2, {"kind": "mixtral", "ep": 1}))
    saved.assert_resumes(("zero3", 1, {"kind": "mixtral"}))
    saved.assert_gives_weights(("zero3", 2, {"kind": "mixtral", "ep": 2}))


@recent
def test_a_trainer_writes_every_expert_and_resumes(tmp_path):
    layout = ("zero2", 2, {"kind": "mixtral", "ep": 2})
    losses, _ = train(layout, tmp_path / "first")
    resumed, _ = train(layout, tmp_path / "second", 1, tmp_path / "first" / "checkpoint-2", has_own_save=True)
    assert resumed == losses[2:]


def test_moe(tmp_path):
    saved = Saved(tmp_path, ("zero2", 2, {"kind": "moe", "ep": 2}))
    saved.assert_copy_is_right()
    saved.assert_resumes(("zero1", 2, {"kind": "moe", "ep": 1}))
    saved.assert_gives_weights(saved.layout)


def test_a_pipeline_resumes_with_its_own_cut_and_gives_weights_to_another(tmp_path):
    saved = Saved(tmp_path, ("zero1", 2, {"kind": "pipeline", "cut": (2, "uniform")}))
    saved.assert_copy_is_right()
    saved.assert_resumes()
    saved.assert_gives_weights(("zero1", 2, {"kind": "pipeline", "cut": (2, "type:linear")}), is_refused=True)


def test_hpz_forgets_its_copies_of_frozen_weights(tmp_path):
    Saved(tmp_path, ("zero3", 2, {"zero": {"zero_hpz_partition_size": 2}})).assert_resumes()


@recent
def test_muon_moves_between_stages(tmp_path):
    saved = Saved(tmp_path / "second", ("zero2", 2, {"muon": True}))
    in_memory = {"muon": True, "zero": {"save_muon_momentum_buffer_in_memory": True}}
    saved.assert_resumes(("zero3", 1, in_memory))
    saved = Saved(tmp_path / "third", ("zero3", 2, in_memory))
    saved.assert_resumes()
    saved.assert_resumes(("zero1", 2, {"muon": True}))


@pytest.mark.skipif(not hasattr(deepspeed.zero, "MiCS_Init"), reason="this DeepSpeed has no MiCS")
def test_mics_resumes_with_its_own_shard_size_and_gives_weights_to_another(tmp_path):
    saved = Saved(tmp_path, ("zero3", 4, {"zero": {"mics_shard_size": 2}}))
    saved.assert_copy_is_right()
    saved.assert_resumes()
    saved.assert_gives_weights(("zero3", 2, {"zero": {"mics_shard_size": 2}}), is_refused=True)
