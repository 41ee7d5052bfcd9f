"""State that nobody has registered. The matrix has its usual forms; these are the edges."""

import os
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import accel_ckpt
from accel_ckpt import CheckpointCallback, CheckpointError, CheckpointManager
from accel_ckpt.training.found.values import mark_of
from tests.matrix.setups import row
from tests.support import hidden_state, jobs
from tests.support.arguments import new_arguments
from tests.support.ranks import logged, run_ranks


def train(kind, root, resume=None, backend="single", callback=(), more=(), **arguments):
    """Returns the losses, the log, and the Trainer's plain attributes."""
    losses = []

    class Recording(kind):
        def training_step(self, *given):
            losses.append((loss := super().training_step(*given)).item())
            return loss

    args = new_arguments(backend, root, **{"max_steps": 6, "save_steps": 3} | arguments)
    jobs.seed_everything(0)
    model, rows = jobs.tiny_transformer("llama"), list(map(row, range(32)))
    trainer = Recording(model, args, transformers.default_data_collator, rows, callbacks=[each() for each in more])
    if callback is not None:
        trainer.add_callback(CheckpointCallback(**dict(callback)))
    assert trainer.args.world_size == int(os.environ["WORLD_SIZE"])
    trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    return losses, "\n".join(logged), getattr(trainer, "report", dict)()


def alone(*given, **named):
    return run_ranks(train, 1, *given, **named)[0]


def saved_models(folder):
    return [model.name for model in accel_ckpt.inspect(folder).models]


def test_only_a_model_that_has_changed_is_saved_and_stock_still_resumes(tmp_path):
    unbroken, _, _ = alone(hidden_state.WithAMeanTeacher, tmp_path, callback={"frozen": "skip", "background": True})
    assert sorted(saved_models(tmp_path / "checkpoint-3")) == ["MeanTeacher.teacher", "model"]
    stock, _, _ = alone(hidden_state.WithAMeanTeacher, tmp_path / "stock", tmp_path / "checkpoint-3", callback=None)
    resumed, log, _ = alone(hidden_state.WithAMeanTeacher, tmp_path / "ours", tmp_path / "checkpoint-3")
    assert resumed == unbroken[3:] != stock
    assert "WARNING" not in log and "Also restored MeanTeacher.teacher" in log
    again, _, _ = alone(hidden_state.WithAMeanTeacher, tmp_path / "more", tmp_path / "ours/checkpoint-6", max_steps=7)
    assert again == alone(hidden_state.WithAMeanTeacher, tmp_path / "most", tmp_path / "checkpoint-6", max_steps=7)[0]
    accel_ckpt.convert(tmp_path / "checkpoint-3", tmp_path / "out")  # It is no rival of the trained model.


def test_damage_to_a_found_model_makes_a_resume_take_the_checkpoint_before(tmp_path):
    unbroken, _, _ = alone(hidden_state.WithAMeanTeacher, tmp_path)
    [file] = (tmp_path / "checkpoint-6/pytorch_model_1").iterdir()
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(content[:-40])
    assert alone(hidden_state.WithAMeanTeacher, tmp_path, True)[0] == unbroken[3:]


def test_a_job_without_the_found_state_goes_on_and_says_so(tmp_path):
    alone(hidden_state.WithACritic, tmp_path)
    losses, log, _ = alone(transformers.Trainer, tmp_path / "plain", tmp_path / "checkpoint-3")
    assert len(losses) == 3
    assert "not exact: critic of" in log and "centre" in log and "for which this job has no model" not in log


@pytest.mark.parametrize(("world", "batch"), [(2, 2), (1, 4)])
def test_work_that_was_cut_for_other_batches_is_dropped(tmp_path, world, batch):
    alone(hidden_state.WithWorkBetweenSteps, tmp_path)
    given = (
        hidden_state.WithWorkBetweenSteps,
        tmp_path / "other",
        tmp_path / "checkpoint-3",
        "ddp" if world > 1 else "single",
    )
    losses, log, _ = run_ranks(train, world, *given, per_device_train_batch_size=batch)[0]
    assert len(losses) == 3 and "It was made for other batches" in log


class Untidy(transformers.Trainer):
    """Nothing here but `total` is state."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.history, self.by_step, self.view = [], {}, self.model.lm_head.weight.data
        self.head, self.table, self.total = self.model.lm_head, torch.ones(4), torch.zeros(())
        self.alias, self._last_loaded_step, self.broken = self.total, -1, _Unpicklable()

    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        self.history.append(loss.detach())
        self.by_step[self.state.global_step] = loss.detach()
        self.first_tag = getattr(self, "first_tag", [self._last_loaded_step])
        self._last_loaded_step = self.state.global_step
        self.total += 1
        return loss

    def report(self):
        return len(self.history), list(self.by_step), self.total.item(), self.alias is self.total


class _Unpicklable:
    def state_dict(self):
        return {"lock": threading.Lock()}

    def load_state_dict(self, state):
        raise AssertionError


class SetsUpLate(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if not hasattr(self, "mean"):
            self.mean, self.lock = torch.zeros(1), threading.Lock()
        with self.lock:
            self.mean += 1


class StopsAfterFour(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        control.should_training_stop |= self.steps == 4


def test_logs_and_what_belongs_to_the_process_are_left_alone(tmp_path):
    _, log, _ = alone(Untidy, tmp_path, more=[SetsUpLate, StopsAfterFour])
    assert log.count("The state of broken cannot be saved") == log.count("SetsUpLate.mean is not saved") == 1
    rest = torch.load(tmp_path / "checkpoint-3/run_state/rest.pt", weights_only=False)
    saved = [name for (*_, name), entry in rest.items() if entry["kind"] != "left out"]
    assert sorted(saved) == ["alias", "first_tag", "total"]
    _, log, report = alone(Untidy, tmp_path / "next", tmp_path / "checkpoint-3", more=[SetsUpLate, StopsAfterFour])
    assert report == (3, [3, 4, 5], 6, True) and "not exact" not in log


class AveragesOnTheFirstRank(transformers.Trainer):
    average = None

    def compute_loss(self, *arguments, **options):
        if self.args.process_index == 0:
            self.average = torch.ones(1) if self.average is None else self.average + 1
        return super().compute_loss(*arguments, **options)

    def report(self):
        return None if self.average is None else self.average.item()


def test_what_only_one_rank_has_goes_back_to_that_rank(tmp_path):
    run_ranks(train, 2, AveragesOnTheFirstRank, tmp_path, backend="ddp")
    resumed = run_ranks(train, 2, AveragesOnTheFirstRank, tmp_path / "next", tmp_path / "checkpoint-3", "ddp")
    assert [report for *_, report in resumed] == [6, None]


def test_the_scripts_rates_hold_for_found_optimizers_too(tmp_path):
    unbroken, _, _ = alone(hidden_state.Layerwise, tmp_path)
    given = (hidden_state.Layerwise, tmp_path / "next", tmp_path / "checkpoint-3")
    resumed, log, _ = alone(*given, callback={"hyperparameters": "script"})
    assert resumed == unbroken[3:] and "WARNING" not in log


def unprepared_optimizers(folder, is_resuming, twins):
    """One steps a prepared model that would else count as frozen, and the others step tensors of their own."""
    job, other = jobs.Job("single"), jobs.Job("single", accelerator=jobs.Accelerator(cpu=True))
    torch.manual_seed(is_resuming)
    second = job.accelerator.prepare(nn.Linear(2, 1))
    alphas = [nn.Parameter(torch.randn(3)) for _ in range(twins)]
    optimizers = [torch.optim.Adam(group, lr=0.1) for group in (second.parameters(), *([each] for each in alphas))]
    manager = CheckpointManager(job.accelerator, frozen="skip")

    def step():
        (second(torch.ones(2)).square().sum() + sum(each.square().sum() for each in alphas)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        other.train(1)

    before = other.weights()
    if is_resuming:
        manager.load_state(folder)
        jobs.assert_same_tensors(other.weights(), before)
    else:
        job.train(1), step(), step()
        manager.save_state(folder)
    step(), step()
    return [second.weight.tolist(), *(each.tolist() for each in alphas)], "\n".join(logged)


def test_the_manager_saves_optimizers_that_were_never_prepared(tmp_path):
    [(unbroken, _)] = run_ranks(unprepared_optimizers, 1, tmp_path / "a", False, 1)
    [(resumed, log)] = run_ranks(unprepared_optimizers, 1, tmp_path / "a", True, 1)
    assert resumed == unbroken and "WARNING" not in log
    [(_, log)] = run_ranks(unprepared_optimizers, 1, tmp_path / "b", False, 2)
    assert "could not tell them apart" in log


def twins_under(kind, folder, is_prepared, is_resuming):
    """At the save the two parameters are equal and their moments are not, so no value tells which is which."""
    accelerator = jobs.Job("single").accelerator
    twins = nn.ParameterList(torch.ones(2) for _ in range(2))
    optimizer = kind(twins.parameters(), lr=0.0)
    if is_prepared:
        _, optimizer = accelerator.prepare(twins, optimizer)
    manager = CheckpointManager(accelerator)

    def step(sign):
        (sign * (twins[0] - twins[1])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    if is_resuming:
        manager.load_state(folder)
    else:
        step(1), step(1)
        twins[0].data.copy_(twins[1])
        manager.save_state(folder)
    optimizer.param_groups[0]["lr"] = 0.1
    step(-1)
    return [each.tolist() for each in twins], "\n".join(logged)


@pytest.mark.parametrize("is_prepared", [True, False])
@pytest.mark.parametrize("kind", [hidden_state.KeepsAllInItsGroups, hidden_state.KeepsAllInAttributes])
def test_what_an_optimizer_keeps_outside_its_state_comes_back(tmp_path, kind, is_prepared):
    [(unbroken, _)] = run_ranks(twins_under, 1, kind, tmp_path / "step", is_prepared, False)
    [(resumed, log)] = run_ranks(twins_under, 1, kind, tmp_path / "step", is_prepared, True)
    assert resumed == unbroken and unbroken[0] != unbroken[1] and "WARNING" not in log


class Holder:
    def __init__(self, optimizer, model):
        self.state = {"helpers": [(optimizer, model.head.weight)], "step": optimizer.zero_grad, "count": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


def references_after_a_load(folder, by_stock):
    job = jobs.Job("single")
    job.accelerator.register_for_checkpointing(holder := Holder(job.optimizer.optimizer, job.module))
    job.train(2)
    holder.state["count"] = 2
    (job.accelerator if by_stock else CheckpointManager(job.accelerator)).save_state(folder)
    holder.state["count"] = 0
    CheckpointManager(job.accelerator).load_state(folder)
    optimizer, weight = holder.state["helpers"][0]
    assert optimizer is holder.state["step"].__self__ is job.optimizer.optimizer and weight is job.module.head.weight
    assert holder.state["count"] == 2 and not [line for line in logged if "WARNING" in line]


@pytest.mark.parametrize("by_stock", [False, True])
def test_references_come_back_as_references_to_the_live_objects(tmp_path, by_stock):
    run_ranks(references_after_a_load, 1, tmp_path / "step", by_stock)


class _Runs:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def load_a_stock_optimizer_with_objects(folder, planted):
    del os.environ["LOCAL_RANK"]

    def build():
        accelerator = jobs.Accelerator(cpu=True)
        model = nn.Linear(2, 1)
        return accelerator, *accelerator.prepare(model, _OwnPackages(model.parameters(), lr=0.1))

    accelerator, model, optimizer = build()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.state[model.weight]["object"] = planted
    accelerator.save_state(folder)
    accelerator, model, optimizer = build()
    try:
        CheckpointManager(accelerator).load_state(folder)
    except CheckpointError as error:
        return str(error)
    return optimizer.state[model.weight]["object"].value


class _OwnPackages(torch.optim.Adam):
    pass


class _Plain:
    def __init__(self, value):
        self.value = value


def test_only_the_optimizers_own_classes_are_unpickled(tmp_path):
    assert run_ranks(load_a_stock_optimizer_with_objects, 1, tmp_path / "own", _Plain(7)) == [7]
    [message] = run_ranks(load_a_planted_call, 1, tmp_path)
    assert "optimizer.bin needs posix.mkdir" in message and not (tmp_path / "marker").exists()


def load_a_planted_call(folder):
    return load_a_stock_optimizer_with_objects(folder / "planted", _Runs(folder / "marker"))


class WithAFunctionInside(hidden_state.WithNestedSchedule):
    def create_scheduler(self, *given, **named):
        scheduler = super().create_scheduler(*given, **named)
        scheduler.later = torch.optim.lr_scheduler.LambdaLR(scheduler.optimizer, lambda _: 1)
        return scheduler


def steps_before_the_refusal(root):
    with pytest.raises(CheckpointError, match=r"WarmThen.*cannot be pickled"):
        train(WithAFunctionInside, root, more=[_FailsAtAStep])
    assert len(train(WithAFunctionInside, root, save_strategy="no")[0]) == 6


class _FailsAtAStep(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        raise AssertionError("A step was taken.")


def test_what_no_save_could_pickle_is_refused_before_the_first_step(tmp_path):
    run_ranks(steps_before_the_refusal, 1, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("count", [1, 3, 21])
def test_a_mark_shows_a_change_to_any_element(dtype, count):
    tensor = torch.zeros(count + 1, dtype=dtype)[1:]
    for index in range(count):
        before = mark_of([tensor])
        tensor[index] = 1
        assert mark_of([tensor]) != before


def save_and_load_a_model_that_the_script_has_sharded(folder, seed):
    job = jobs.Job("ddp")
    torch.manual_seed(seed)
    teacher = fully_shard(jobs.Net())
    manager = CheckpointManager(job.accelerator, models={"teacher": teacher})
    (manager.load_state if seed else manager.save_state)(folder)
    return {name: weight.full_tensor() for name, weight in teacher.named_parameters()}


def test_a_sharded_model_that_accelerate_never_saw_loads_on_other_ranks(tmp_path):
    saved = run_ranks(save_and_load_a_model_that_the_script_has_sharded, 2, tmp_path / "step", 0)[0]
    [loaded] = run_ranks(save_and_load_a_model_that_the_script_has_sharded, 1, tmp_path / "step", 1)
    jobs.assert_same_tensors(loaded, saved)
