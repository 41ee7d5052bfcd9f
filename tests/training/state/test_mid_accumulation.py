"""A load says that the gradients of an unfinished step are lost."""

import pytest

from accel_ckpt import CheckpointManager, install
from tests.support import data, engines, jobs
from tests.support.ranks import logged, run_ranks


def warnings_by_batch(root, script):
    """Saves after the third and the fourth batch, with two batches to a step."""
    if script in ("engine", "tags"):
        if script == "tags":
            install()
        engine = owner = engines.new_engine(1, gradient_accumulation_steps=2)
    else:
        job = jobs.Job("single" if script == "plain" else "zero1", accumulate=2)
        engine, owner = job.model, job.accelerator
    if script == "tags":
        save, load = engine.save_checkpoint, engine.load_checkpoint
    else:
        manager = CheckpointManager(owner, unsharded=False)
        save, load = manager.save_state, manager.load_state
    said = {}
    for batch in range(1, 5):
        if script in ("plain", "accumulate"):
            job.train(1)
        else:
            engines.step(engine, data.sample(batch)[None] % 24)
        if batch > 2:
            save(root / f"after-{batch}")
    said["saves"] = sum("Saving in mid-accumulation" in line for line in logged)
    for batch in (3, 4):
        logged.clear()
        load(root / f"after-{batch}")
        said[batch] = sum("not exact" in line and "accumulation" in line for line in logged)
    return said


@pytest.mark.parametrize(
    "script",
    [
        "tags",
        "engine under an Accelerator",
        *(pytest.param(each, marks=pytest.mark.wider) for each in ("plain", "accumulate", "engine")),
    ],
)
def test_the_save_and_the_load_both_say_so(tmp_path, script):
    assert run_ranks(warnings_by_batch, 1, tmp_path, script) == [{"saves": 1, 3: 1, 4: 0}]
