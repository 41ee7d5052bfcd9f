"""One cell: a job is saved after three steps, and a differently initialised one resumes it for three more."""

import itertools
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch

from accel_ckpt import CheckpointCallback, CheckpointManager
from tests.matrix.setups import SETUPS, row
from tests.support import engines, jobs
from tests.support.arguments import new_arguments
from tests.support.ranks import RanksFailed, logged, run_ranks
from tests.support.trainers import On

SAVED_AT, STEPS = 3, 6
EXACT, REFUSED, UNTRAINABLE, WRONG, FAILS = "exact", "refused", "does not train", "wrong", "fails"


@dataclass(frozen=True)
class Cell:
    setup: str
    backend: str
    frontend: str

    def __str__(self):
        return f"{self.setup}, {self.backend}, {self.frontend}"


def every_cell():
    cells = []
    for name, setup in SETUPS.items():
        cells += [Cell(name, *pair) for pair in itertools.product(setup.backends, setup.frontends)]
        if "manager" in setup.frontends and not setup.registered:  # An engine has no registered objects.
            cells += [Cell(name, backend, "engine") for backend in setup.backends if backend.startswith("zero")]
    return cells


def build(setup, is_resuming):
    """A resumed job has the same frozen base, and other values wherever a checkpoint must supply them."""
    if "fp16" in setup.deepspeed:
        from deepspeed.accelerator import get_accelerator

        type(get_accelerator()).is_fp16_supported = lambda _: True
        type(get_accelerator()).supported_dtypes = lambda _: [torch.float, torch.bfloat16, torch.half]
    torch._dynamo.config.disable = True  # The wrapper matters, not the tracing.
    jobs.seed_everything(0)
    model = setup.model()
    for name, parameter in model.named_parameters() if is_resuming else ():
        if parameter.requires_grad or ".ref." in name or ".original_module." in name:
            parameter.data.add_(torch.randn_like(parameter))
    return model.train()


def decaying(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick / 10))


def draw_as_an_evaluation_does():
    list(torch.utils.data.DataLoader(list(map(row, range(2)))))


def with_the_manager(setup, backend, root, is_ours, is_resuming, steps):
    compiled = {"dynamo_backend": "eager"} if setup.is_compiled else {}
    accelerator = jobs.new_accelerator(backend, setup.deepspeed if backend.startswith("zero") else None, **compiled)
    model, dataset = build(setup, is_resuming), setup.dataset()
    optimizer = setup.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.02)
    scheduler = (setup.scheduler or decaying)(optimizer)
    options = {"shuffle": isinstance(dataset, list), "collate_fn": setup.collator, "num_workers": setup.workers}
    loader = torch.utils.data.DataLoader(dataset, 2, **options)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    if factor := setup.registered and setup.registered():
        accelerator.register_for_checkpointing(factor)
    getattr(optimizer, "train", lambda: None)()
    jobs.seed_everything(100 + accelerator.process_index + 10 * is_resuming)

    def take_step(batch):
        accelerator.backward(loss := model(**batch)["loss"] * (factor(batch) if factor else 1))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    return own_loop(setup, accelerator if is_ours else None, accelerator, loader, take_step, root, is_resuming, steps)


def own_loop(setup, managed, stock, loader, take_step, root, is_resuming, steps):
    """`managed` is given to a manager. If it is None, `stock` saves and loads."""
    is_ours = managed is not None
    saver, losses, saves_if_due = stock, [], is_ours and setup.steps_per_batch > 1
    if saves_if_due:  # In the middle of a batch.
        saver = CheckpointManager(managed, root, every_steps=SAVED_AT * setup.steps_per_batch - 1)
    elif is_ours:
        saver = CheckpointManager(managed)
    if is_resuming:
        saver.load_state(None if saves_if_due else root)
    batches = saver.batches(loader, None) if is_ours else (batch for _ in itertools.count() for batch in loader)
    batches = itertools.islice(batches, setup.batches_per_step - 1, None, setup.batches_per_step)
    for count, batch in enumerate(itertools.islice(batches, steps - SAVED_AT * is_resuming), 1):
        for _ in range(setup.steps_per_batch):
            losses.append(take_step(batch))
            if saves_if_due:
                saver.save_if_due()
        if root and count == SAVED_AT and not (is_resuming or saves_if_due):
            saver.save_state(root)
        if setup.evaluates and count == SAVED_AT and not is_resuming:
            draw_as_an_evaluation_does()
    if setup.evaluates:
        next(batches)  # The job ends only after its evaluation, at the next batch.
    return losses


def with_an_engine(setup, backend, root, is_ours, is_resuming, steps):
    """No Accelerator divides the data, so each rank's loader shuffles by that rank's generators."""
    engines.start()
    model, dataset = build(setup, is_resuming), setup.dataset()
    model = torch.compile(model, backend="eager") if setup.is_compiled else model
    optimizer = setup.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.02)
    config = jobs.deepspeed_config(int(backend[-1]), **setup.deepspeed)
    scheduler = (setup.scheduler or decaying)(optimizer)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    options = {"shuffle": isinstance(dataset, list), "collate_fn": setup.collator, "num_workers": setup.workers}
    loader = torch.utils.data.DataLoader(dataset, 2, **options)
    getattr(optimizer, "train", lambda: None)()
    jobs.seed_everything(100 + engine.global_rank + 10 * is_resuming)

    def take_step(batch):
        engine.backward(loss := engine(**batch)["loss"])
        engine.step()
        return loss.item()

    stock = SimpleNamespace(save_state=engine.save_checkpoint, load_state=engine.load_checkpoint)
    return own_loop(setup, engine if is_ours else None, stock, loader, take_step, root, is_resuming, steps)


def with_the_callback(setup, backend, root, is_ours, is_resuming, steps):
    options = {"torch_compile": True, "torch_compile_backend": "eager"} if setup.is_compiled else {}
    options |= {"save_steps": SAVED_AT} if root else {"save_strategy": "no"}
    options |= {"dataloader_num_workers": setup.workers, "gradient_accumulation_steps": setup.batches_per_step}
    model, losses = build(setup, is_resuming), []
    arguments = new_arguments(backend, root or "unused", setup.deepspeed, max_steps=STEPS, **options)

    def stop(state, control):
        control.should_training_stop |= state.global_step == steps

    class Recording(setup.trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            if setup.scheduler and self.lr_scheduler is None:
                self.lr_scheduler = setup.scheduler(jobs.innermost(optimizer or self.optimizer))
            return super().create_scheduler(num_training_steps, optimizer)

        def create_optimizer(self, model=None):
            trained = [parameter for parameter in (model or self.model).parameters() if parameter.requires_grad]
            self.optimizer = self.optimizer or setup.optimizer(trained, lr=0.02)
            return self.optimizer

        def training_step(self, *given):
            losses.append((loss := super().training_step(*given)).item())
            return loss

    def evaluate(state, _):
        if setup.evaluates and state.global_step == SAVED_AT:
            draw_as_an_evaluation_does()

    # The reference has no save, but must draw the same numbers.
    evaluation = On(on_save=evaluate) if root else On(on_step_end=evaluate)
    callbacks = [On(on_step_end=stop), evaluation, *([CheckpointCallback()] if is_ours else [])]
    trainer = Recording(model, arguments, setup.collator, setup.dataset(), callbacks=callbacks)
    assert trainer.args.world_size == int(os.environ["WORLD_SIZE"])
    assert (trainer.is_deepspeed_enabled, trainer.is_fsdp_enabled) == ("zero" in backend, "fsdp" in backend)
    trainer.train(resume_from_checkpoint=is_resuming or None)
    return losses


def _job(cell, folder, *arguments):
    os.chdir(folder)
    train = {"manager": with_the_manager, "callback": with_the_callback, "engine": with_an_engine}[cell.frontend]
    return list(map(repr, train(SETUPS[cell.setup], cell.backend, *arguments))), logged


def _run(cell, folder, root, is_ours, is_resuming, steps):
    """Each rank's losses, and rank 0's log."""
    world, deadline = 1 if cell.backend == "single" else 2, SETUPS[cell.setup].deadline
    ranks = run_ranks(
        _job, world, cell, folder, root and str(Path(folder, root)), is_ours, is_resuming, steps, deadline=deadline
    )
    return [losses for losses, _ in ranks], ranks[0][1]


def _is_refused_before_training(cell, folder):
    try:
        _run(cell, folder, "refused", True, False, 1)  # Too few steps for a save.
    except RanksFailed as error:
        return "accel_ckpt.errors.UnsupportedError" in str(error)
    return False


def _resumed(cell, folder, unbroken, is_ours):
    root = "ours" if is_ours else "stock"
    try:
        first, _ = _run(cell, folder, root, is_ours, False, SAVED_AT)
        second, log = _run(cell, folder, root, is_ours, True, STEPS)
    except (RanksFailed, TimeoutError) as error:
        return REFUSED if is_ours and _is_refused_before_training(cell, folder) else FAILS, str(error)
    if [before + after for before, after in zip(first, second, strict=True)] != unbroken:
        return WRONG, f"unbroken {unbroken}, resumed {second}"
    if is_ours and not any(re.search(r"Proved [1-9]\d* tensors", line) for line in log):
        return WRONG, f"nothing was proved: {log}"
    return EXACT, "\n".join(log)


def outcomes(cell, with_stock=True):
    """Ours and stock's, each with its details. The reference is the same job without us and without any save."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            unbroken, _ = _run(cell, folder, None, False, False, STEPS)
        except (RanksFailed, TimeoutError) as error:
            return (UNTRAINABLE, str(error)), (UNTRAINABLE, "")
        return _resumed(cell, folder, unbroken, True), _resumed(cell, folder, unbroken, False) if with_stock else None
