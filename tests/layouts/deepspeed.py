"""Every move between DeepSpeed's layouts. Too long for `make test`, and NVMe needs a C++ build.

Run it with `python -m tests.layouts.deepspeed`, which takes pytest's options.
"""

import sys

import pytest
from deepspeed.ops.op_builder import AsyncIOBuilder

from tests.support.moves import Saved, train


def job(backend, world, kind="llama", **options):
    return backend, world, {"kind": kind, **options}


MOVES = {
    "autotp": (job("zero1", 2, tp=2), job("zero3", 2), job("ddp", 1), job("zero2", 4, tp=2)),
    "autotp-zero0": (job("zero0", 2, tp=2), job("zero1", 2)),
    "autotp-zero3": (job("zero3", 4, tp=2), job("zero2", 4, tp=4)),
    "autotp-tied-uneven": (job("zero1", 2, "tied", tp=2), job("zero3", 2, "tied")),
    "into-autotp": (job("zero2", 2), job("zero3", 2, tp=2)),
    "autoep": (job("zero2", 4, "mixtral", ep=2), job("zero2", 4, "mixtral", ep=4), job("zero3", 2, "mixtral")),
    "autoep-zero3": (job("zero3", 4, "mixtral", ep=2), job("zero1", 4, "mixtral", ep=4)),
    "into-autoep": (job("ddp", 1, "mixtral"), job("zero2", 2, "mixtral", ep=2), job("zero3", 2, "mixtral", ep=2)),
    "moe": (job("zero2", 2, "moe", ep=2), job("zero1", 2, "moe", ep=1), job("zero2", 4, "moe", ep=4)),
    "moe-zero0": (job("zero0", 2, "moe", ep=2),),
    "pipeline": (job("zero1", 2, "pipeline", cut=(2, "uniform")), job("zero1", 4, "pipeline", cut=(2, "uniform"))),
    "pipeline-zero0": (job("zero0", 2, "pipeline", cut=(2, "uniform")),),
    "hpz": (job("zero3", 4, zero={"zero_hpz_partition_size": 2}), job("zero3", 2)),
    "muon": (job("zero2", 2, muon=True), job("zero3", 2, muon=True), job("zero1", 3, muon=True)),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves(tmp_path, name):
    first, *others = MOVES[name]
    saved = Saved(tmp_path, first)
    saved.assert_copy_is_right()
    saved.assert_resumes()
    saved.assert_gives_weights(first)
    for other in others:
        saved.assert_resumes(other)


@pytest.mark.parametrize("name", ["autotp", "autoep", "moe", "pipeline"])
def test_a_stock_checkpoint_resumes_and_moves(tmp_path, name):
    saved = Saved(tmp_path, MOVES[name][0], is_stock=True)
    saved.assert_resumes()
    saved.assert_resumes(MOVES[name][1])


@pytest.mark.parametrize("is_stock", [False, True])
def test_copies_that_have_drifted_apart_resume(tmp_path, is_stock):
    Saved(tmp_path, job("zero1", 2, tp=2, drifts=True), is_stock).assert_resumes()


@pytest.mark.parametrize("name", ["autotp", "autoep-zero3", "hpz"])
def test_trainer(tmp_path, name):
    first, other, *_ = MOVES[name]
    assert_trainer_resumes(tmp_path, first, other)


def assert_trainer_resumes(root, first, other):
    losses, _ = train(first, root / "first")
    assert train(first, root / "same", 1, root / "first" / "checkpoint-2")[0] == losses[2:]
    assert len(train(other, root / "other", 1, root / "first" / "checkpoint-2")[0]) == 2


@pytest.fixture
def nvme(tmp_path):
    if not (builder := AsyncIOBuilder()).is_compatible():
        pytest.skip("DeepSpeed's async_io op cannot be built here; install libaio-dev and a C++ compiler")
    builder.load()  # Here, because the first build takes longer than the ranks' deadline.
    return str(tmp_path / "swap")


@pytest.mark.parametrize("settings", [{}, {"background": True}, {"is_stock": True}], ids=str)
def test_nvme(tmp_path, nvme, settings):
    saved = Saved(tmp_path / "checkpoint", job("zero3", 2, nvme=nvme), **settings)
    if not settings:
        saved.assert_copy_is_right()
        saved.assert_resumes(job("zero2", 2))
        saved.assert_resumes(job("zero3", 1, nvme=nvme))
        saved.assert_gives_weights(saved.layout)
        Saved(tmp_path / "plain", job("zero1", 2)).assert_resumes(saved.layout)
    saved.assert_resumes()


@pytest.mark.parametrize("has_optimizer_there", [True, False])
def test_parameters_on_nvme(tmp_path, nvme, has_optimizer_there):
    offload = {"device": "nvme", "nvme_path": nvme, "max_in_cpu": 0, "buffer_size": 10_000, "buffer_count": 30}
    zero = {"offload_param": offload, "offload_optimizer": {"device": "cpu"}}
    saved = Saved(tmp_path / "checkpoint", job("zero3", 2, "wide", nvme=has_optimizer_there and nvme, zero=zero))
    saved.assert_copy_is_right()
    saved.assert_resumes()
    saved.assert_resumes(job("zero2", 2, "wide"))


def test_nvme_under_trainer(tmp_path, nvme):
    assert_trainer_resumes(tmp_path, job("zero3", 2, nvme=nvme), job("zero2", 2))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, *sys.argv[1:]]))
