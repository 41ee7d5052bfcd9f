"""Trainers, callbacks, optimizers and schedulers whose state nobody has registered."""

import copy
import random
from collections import deque

import peft
import torch
import transformers
from torch import nn

from tests.support import jobs


class Projector:
    """As GaLore's: it is made at the first step, and kept for several."""

    def __init__(self, gradient):
        self.scale, self.history = gradient.abs().mean() + 0.1, deque(maxlen=2)


class Projecting(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            projector = self.state[parameter].setdefault("projector", Projector(parameter.grad))
            parameter.grad.div_(projector.scale)
        return super().step()


class KeepsAllInItsGroups(torch.optim.Optimizer):
    """Its momentum is kept by parameter, as GrokAdamW's is, and a set has the parameters that decay."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (p for p in reversed(group["params"]) if p.grad is not None):
                momentum = group.setdefault("momenta", {}).setdefault(parameter, torch.zeros_like(parameter))
                parameter.sub_(momentum.mul_(0.9).add_(parameter.grad.sign()), alpha=group["lr"])
            for parameter in group.setdefault("decaying", set(group["params"][::2])):
                parameter.mul_(0.99)


class KeepsAllInAttributes(torch.optim.Optimizer):
    """As AdaLomo does: its moments by name, and a count."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.named = {str(n): p for n, p in enumerate(p for group in self.param_groups for p in group["params"])}
        self.moments, self.count = {name: torch.zeros_like(p) for name, p in self.named.items()}, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for name, parameter in self.named.items():
            self.moments[name].lerp_(parameter.grad.sign(), 1 / self.count)
            parameter.sub_(self.moments[name], alpha=self.param_groups[0]["lr"])


class WarmThen(torch.optim.lr_scheduler.LRScheduler):
    """Its state dict holds another scheduler, and through that the optimizer."""

    def __init__(self, optimizer):
        self.later = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]

    def step(self):
        if self.last_epoch >= 1:
            self.later.step()
        else:
            super().step()


def step_each_layer(parameters):
    """Only the hooks hold these optimizers and their schedulers."""

    def hook_of(parameter):
        optimizer = torch.optim.AdamW([parameter], lr=0.02)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 / (1 + tick))

        def step(_):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        return step

    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(hook_of(parameter))


class Layerwise(transformers.Trainer):
    def __init__(self, model, *arguments, **options):
        step_each_layer(model.parameters())
        super().__init__(model, *arguments, **options)


class WithACritic(transformers.Trainer):
    """A second model with its optimizer and scheduler, a moving centre, and a generator of its own."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.critic, self.centre, self.noise = nn.Linear(1, 1), torch.zeros(1), random.Random(self.args.process_index)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), lr=0.1)
        self.critic_schedule = torch.optim.lr_scheduler.StepLR(self.critic_optimizer, 2)

    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        seen = loss.detach().float().view(1)
        self.centre = 0.5 * (self.centre + seen)
        (self.critic(seen) - seen).square().sum().backward()
        self.critic_optimizer.step()
        self.critic_optimizer.zero_grad()
        self.critic_schedule.step()
        return loss * (1 + self.critic(self.centre).abs().item() + self.noise.random())


class WithAMeanTeacher(transformers.Trainer):
    """Each rank has the same teacher, which `on_train_begin` makes anew, also after a load."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.add_callback(MeanTeacher(self))
        self.fixed = nn.Linear(2, 2)

    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options) * (1 + self.average.teacher.weight.sum().abs().item())


class MeanTeacher(transformers.TrainerCallback):
    def __init__(self, trainer):
        trainer.average = self

    def on_train_begin(self, args, state, control, **_):
        self.teacher, self.updates = nn.Linear(3, 1).requires_grad_(False), 0
        self.teacher.weight.zero_()
        self.teacher.bias.zero_()

    def on_step_end(self, args, state, control, **_):
        self.updates += 1
        self.teacher.weight.data.add_(1 / self.updates)


class WithWorkBetweenSteps(transformers.Trainer):
    """It makes all at its first step, and takes four steps from each lot."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.lot, self.used, self.shadow = None, 0, {}

    def compute_loss(self, *arguments, **options):
        if not self.shadow:
            self.shadow["sum"], self.twin = torch.zeros(()), copy.deepcopy(nn.Linear(1, 1)).requires_grad_(False)
        if self.used % 4 == 0:
            self.lot = [{"weight": torch.rand(()) + self.args.process_index} for _ in range(4)]
        weight = self.lot[self.used % 4]["weight"]
        self.used += 1
        self.shadow["sum"] += weight
        self.twin.bias += weight
        return super().compute_loss(*arguments, **options) * (self.shadow["sum"] + self.twin.bias.abs()).item()


class GeneratesItsBatches(transformers.Trainer):
    """As GKD does: before `training_step` has put the model into training mode, in which it has dropout."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.model.eval()  # As `from_pretrained` leaves it.
        for module in self.model.modules():
            if hasattr(module, "attention_dropout"):
                module.attention_dropout = 0.5

    def get_batch_samples(self, batches, *arguments):
        return super().get_batch_samples(map(self._label, batches), *arguments)

    @torch.no_grad()
    def _label(self, batch):
        return batch | {"labels": self.model_wrapped(batch["input_ids"]).logits.argmax(-1)}


class WithNestedSchedule(transformers.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = self.lr_scheduler or WarmThen(jobs.innermost(optimizer or self.optimizer))
        return self.lr_scheduler


def adalora(final_steps=2):
    sizes = {"init_r": 4, "target_r": 1, "tinit": 1, "tfinal": final_steps, "deltaT": 1, "total_step": 6}
    config = peft.AdaLoraConfig(**sizes, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(jobs.tiny_transformer("llama"), config)


class Allocating(transformers.Trainer):
    """AdaLoRA's ranks are chosen by a call that Trainer does not make."""

    def __init__(self, model, *arguments, **options):
        class Allocate(transformers.TrainerCallback):
            def on_optimizer_step(self, args, state, control, **_):
                model.base_model.update_and_allocate(state.global_step)

        super().__init__(model, *arguments, **options)
        self.add_callback(Allocate())
