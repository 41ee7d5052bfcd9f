"""Jobs that know nothing of accel_ckpt, and meet a trouble or a long pause."""

import hashlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import jobs, ranks
from tests.support.trainers import On, new_trainer

HANG_AFTER = 2
PAUSE = 1.75 * HANG_AFTER
_trained = []


def is_first_time(root, name):
    mark = root.with_name(name)
    was_there = mark.exists()
    mark.touch()
    return not was_there


def wait_for_ever():
    time.sleep(1000)


def train(root, troubles, backend="ddp", **arguments):
    """`troubles` says by step what happens to the last rank there. It happens once, or "always"."""

    def strike(state, _):
        trouble = troubles.get(state.global_step, "")
        if dist.get_rank() < dist.get_world_size() - 1 or not trouble:
            return
        if not (is_first_time(root, f"{trouble} {state.global_step}") or trouble.startswith("always")):
            return
        if trouble == "hang":
            wait_for_ever()
        elif trouble == "nan":
            trainer.model.lm_head.weight.data.fill_(torch.nan)
        elif trouble == "reboot":
            shutil.rmtree(os.environ["ACCEL_CKPT_AUTOSAVE"])
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            os.kill(os.getpid(), signal.Signals[trouble.removeprefix("always ")])

    trainer = new_trainer(backend, root, callback=None, others=[On(on_step_begin=strike)], **arguments)
    assert dist.get_world_size() == 2
    trainer.train()
    _trained.append(trainer)
    weights = jobs.full_weights(trainer.model)
    digest = hashlib.sha256(b"".join(weights[name].float().numpy().tobytes() for name in sorted(weights)))
    return digest.hexdigest(), len(trainer.losses)


def autosave_at_every_chance():
    """Each save ends before the next step, so that a test knows which ones a kill leaves."""
    from accel_ckpt.training.autosave.pace import Pace
    from accel_ckpt.training.save.background import Background

    Pace.is_due = lambda *_: True
    Background.shut_the_gate = Background.wait


def autosaving_often(root, troubles):
    """It makes no checkpoint before its end."""
    autosave_at_every_chance()
    return train(root, troubles, save_steps=100)


def slowly(count):
    """Longer than a hang in all, in short pieces."""
    for number in range(count):
        time.sleep(PAUSE / count)
        yield number


def with_pauses(root, phases):
    """Rank 0 does the slow work, and the other waits for it."""

    def generate():
        pieces = slowly(14)

        def pause(_, scores):
            next(pieces, None)
            return scores

        prompt = torch.ones(1, 1, dtype=torch.long)
        trainer.model.generate(prompt, min_new_tokens=14, max_new_tokens=14, logits_processor=[pause])

    def call_modules():
        class Slow(torch.nn.Module):
            def forward(self, pieces):
                return next(pieces, None)

        pieces = slowly(14)
        while Slow()(pieces) is not None:
            pass

    def write():
        for _ in slowly(14):
            root.with_name("own save").write_bytes(bytes(2 << 20))

    def in_training(state, _):
        for phase, work in {"generation": generate, "modules": call_modules, "writing": write}.items():
            if state.global_step == 2 and phase in phases:
                if dist.get_rank() == 0:
                    work()
                dist.barrier()
        if state.global_step == 3 and "evaluation" in phases:
            pieces, collate = slowly(8), trainer.data_collator
            trainer.data_collator = lambda rows: (next(pieces, None), collate(rows))[1]
            trainer.evaluate(trainer.train_dataset * 6)
            assert next(pieces, None) is None
        if state.global_step == 3 and "suspension" in phases:
            root.with_name(f"pid {dist.get_rank()}").write_text(str(os.getpid()))
            while not root.with_name("resumed").exists():
                time.sleep(0.01)

    trainer = new_trainer("ddp", root, callback=None, others=[On(on_step_end=in_training)], max_steps=4)
    assert dist.get_world_size() == 2
    time.sleep(PAUSE * ("start" in phases))
    trainer.train()
    time.sleep(PAUSE * ("end" in phases))
    trainer.save_model()
    _trained.append(trainer)
    return trainer.state.global_step


def with_a_slow_disk(root, is_stuck):
    """Its last save takes long on rank 0, or stops there for good at the first start."""
    pwrite, writes = os.pwrite, []

    def write(descriptor, *rest):
        if "checkpoint-4" in os.readlink(f"/proc/self/fd/{descriptor}"):
            if is_stuck and is_first_time(root, "stuck"):
                wait_for_ever()
            writes.append(None)
            time.sleep(PAUSE / 5 * (len(writes) <= 5 and not is_stuck))
        return pwrite(descriptor, *rest)

    if os.environ["RANK"] == "0":
        os.pwrite = write
    trainer = new_trainer("ddp", root, callback=None, max_steps=4)
    assert dist.get_world_size() == 2
    trainer.train()
    _trained.append(trainer)
    return len(writes)


def never_loading(root):
    return _saving_and_failing_once(jobs.Job("ddp"), root)


def resuming_by_a_manager(root):
    from accel_ckpt import CheckpointManager

    job = jobs.Job("ddp")
    with CheckpointManager(job.accelerator, root / "own") as manager:
        manager.resume()
        for _ in manager.batches(torch.utils.data.DataLoader(range(2))):
            job.train(1)
            manager.save_state()
    return _saving_and_failing_once(job, root)


def _saving_and_failing_once(job, root):
    """Returns its warnings."""
    job.train(1)
    job.accelerator.save_state(root / "step_1")
    has_to_fail = is_first_time(root, f"failure {job.rank}")
    dist.barrier()
    if has_to_fail:
        raise ValueError(f"Its warnings so far: {ranks.logged}")
    return [line for line in ranks.logged if line.startswith("WARNING")]


def own_loop(root):
    """It hangs once, and does something long after `end_training`."""
    job = jobs.Job("ddp")
    if start := max((int(folder.name.split("-")[1]) for folder in root.glob("checkpoint-*")), default=0):
        job.accelerator.load_state(root / f"checkpoint-{start}")
    for step in range(start + 1, 5):
        if step == 4 and job.rank == 0 and is_first_time(root, "hang"):
            wait_for_ever()
        job.train(1)
        if step % 2 == 0:
            job.accelerator.save_state(root / f"checkpoint-{step}")
    _trained.append(job)
    job.accelerator.end_training()
    time.sleep(PAUSE)
    return start


if __name__ == "__main__":
    given = dict(each.split("=") for each in sys.argv[2:])
    backend = given.pop("backend", "ddp")
    if backend.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler; gloo does not.
    autosave_at_every_chance()
    troubles = {int(step): trouble for step, trouble in given.items()}
    print("RESULT", *train(Path(sys.argv[1]), troubles, backend), flush=True)
    dist.barrier()
    os._exit(0)  # gloo's destructor can deadlock, also without accel_ckpt.
