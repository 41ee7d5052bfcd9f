"""A private name that a library has moved is an error at the start, and an unknown optimizer is left to DeepSpeed."""

from contextlib import contextmanager

import pytest

from accel_ckpt import CheckpointError, CheckpointManager
from tests.support.jobs import Job, assert_same_tensors, new_accelerator
from tests.support.ranks import run_ranks
from tests.support.trainers import new_trainer


@contextmanager
def without(owner, name):
    """The attribute is gone, as after a rename."""
    holder = next(each for each in (owner, *type(owner).__mro__) if name in vars(each))
    value = vars(holder)[name]
    delattr(holder, name)
    yield
    setattr(holder, name, value)


def start_without_each(backend, names):
    import accelerate
    import deepspeed

    job = Job(backend)
    owners = [(job.model.optimizer, name, deepspeed) for name in names]
    owners += [(job.model, "_get_zero_param_shapes", deepspeed), (job.model, "has_moe_layers", deepspeed)]
    owners += [(job.accelerator, "_custom_objects", accelerate)]
    owners += [(job.module.scale, "ds_secondary_tensor", deepspeed)] * (backend == "zero3")
    for owner, name, library in owners:
        with without(owner, name), pytest.raises(CheckpointError) as caught:
            CheckpointManager(job.accelerator)
        assert f"{library.__name__} {library.__version__} lacks {type(owner).__name__}.{name}," in str(caught.value)


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("zero2", ["single_partition_of_fp32_groups", "update_lp_params", "bit16_groups", "_link_all_hp_params"]),
        ("zero3", ["fp32_partitioned_groups_flat", "_set_fp32_optimizer_param_groups", "checkpoint_event_prologue"]),
    ],
)
def test_the_manager_names_what_has_moved(backend, names):
    run_ranks(start_without_each, 1, backend, names)


def prepare_after_the_manager(folder):
    manager = CheckpointManager(accelerator := new_accelerator("zero3"))
    job = Job("zero3", accelerator=accelerator)
    with without(job.model.optimizer, "sub_group_to_group_id"), pytest.raises(CheckpointError, match="sub_group_to"):
        manager.save_state(folder)


def test_an_engine_that_comes_later_is_checked_when_first_seen(tmp_path):
    run_ranks(prepare_after_the_manager, 1, tmp_path / "checkpoint")
    assert not (tmp_path / "checkpoint").exists()


def train_without_a_method(root):
    import deepspeed

    trainer = new_trainer("zero2", root)
    with without(deepspeed.DeepSpeedEngine, "_copy_recovery_script"), pytest.raises(CheckpointError, match="_copy_rec"):
        trainer.train()
    return trainer.losses


def test_the_callback_refuses_before_the_first_step(tmp_path):
    assert run_ranks(train_without_a_method, 1, tmp_path) == [[]]


def with_a_novel_optimizer(backend, folder, seed):
    job = Job(backend, seed=seed)
    job.model.optimizer.__class__ = type("Novel", (type(job.model.optimizer),), {})
    manager = CheckpointManager(job.accelerator)
    if not seed:
        job.train(2)
        manager.save_state(folder)
    elif job.world == 2:
        manager.load_state(folder)
    else:
        before = job.weights()
        with pytest.raises(CheckpointError, match="does not know how Novel spreads its state"):
            manager.load_state(folder)
        assert_same_tensors(job.weights(), before)
    return job.train(2)


@pytest.mark.parametrize("backend", [pytest.param("zero2", marks=pytest.mark.wider), "zero3"])
def test_an_unknown_optimizer_resumes_and_only_resharding_is_refused(tmp_path, backend):
    unbroken = run_ranks(with_a_novel_optimizer, 2, backend, tmp_path, 0)
    assert run_ranks(with_a_novel_optimizer, 2, backend, tmp_path, 1) == unbroken
    run_ranks(with_a_novel_optimizer, 1, backend, tmp_path, 1)
