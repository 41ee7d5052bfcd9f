"""State that nobody has registered, in the containers and arrays of a Trainer."""

import copy
from collections import deque

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from tests.training.found.test_found import alone


class Weighted(transformers.Trainer):
    """Its loss depends on what `advance` keeps."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.build()

    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        return loss * (1 + abs(float(self.advance(loss.detach()))))


class ChangesOnlyTheOrder(Weighted):
    def build(self):
        self.order, self.pointer = torch.arange(100), torch.eye(8, dtype=torch.float64)[0]
        self.table = nn.Embedding(5, 2).requires_grad_(False)

    def advance(self, loss):
        self.order, self.pointer = self.order[torch.randperm(100)], self.pointer.roll(1)
        self.table.weight.copy_(self.table.weight.roll(1, 0))
        return self.order[0] + self.pointer.argmax() + self.table.weight[0, 0]


class FillsAList(Weighted):
    def build(self):
        self.averages = self.alias = []

    def advance(self, loss):
        if not self.averages:
            self.averages += [parameter.detach().clone() for parameter in self.model.parameters()]
        for average, parameter in zip(self.averages, self.model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)
        return sum(average.sum() for average in self.alias)


class KeepsArrays(Weighted):
    def build(self):
        self.counts, self.initial = np.zeros(3), np.ones(2)
        self.view, self.weights = memoryview(self.counts), self.initial

    def advance(self, loss):
        self.counts += loss.item()
        self.weights = self.weights * 2
        return self.view[0] + self.weights[0] + self.initial[0]


class KeepsAWindow(Weighted):
    def build(self):
        self.recent, self.full = deque(maxlen=2), deque([torch.zeros(())] * 2, maxlen=2)

    def advance(self, loss):
        self.recent.append(loss.item())
        self.full.append(loss)
        return sum(self.recent) + sum(self.full)


class ChangesItsDicts(Weighted):
    def build(self):
        self.parts = {"head": nn.Linear(1, 1), "sum": None, "first": torch.ones(1), "rates": [1.0, 1.0], "log": []}

    def advance(self, loss):
        parts = self.parts
        parts["sum"] = loss if parts["sum"] is None else parts["sum"] + loss
        parts["later"] = parts.get("later", 0) + loss
        parts["rates"][1] += 1
        parts["log"].append(loss)
        first, parts["first"] = parts["first"], None
        return parts["sum"] + parts["later"] + parts["rates"][1] + (first or 0)

    def report(self):
        return len(self.parts["log"])


class Grows(Weighted):
    def build(self):
        self.bank, self.scratch = torch.zeros(1), torch.zeros(1)

    def advance(self, loss):
        self.bank.data = torch.cat([self.bank, loss.view(1)])
        self.scratch.resize_(8 * len(self.scratch)).fill_(1)  # Impossible once NumPy has seen its storage.
        return self.bank.sum() + self.scratch.sum()


class AveragesOneDeepLayer(Weighted):
    """As an average of an adapter does, which shares its base with the trained model."""

    def build(self):
        own = self.model.model.layers[0].mlp.up_proj.weight
        self.average = copy.deepcopy(self.model, {id(p): p for p in self.model.parameters() if p is not own})

    def advance(self, loss):
        average, trained = (model.model.layers[0].mlp.up_proj.weight.data for model in (self.average, self.model))
        return average.lerp_(trained, 0.3).sum()


@pytest.mark.parametrize(
    "kind", [ChangesOnlyTheOrder, FillsAList, KeepsArrays, KeepsAWindow, ChangesItsDicts, Grows, AveragesOneDeepLayer]
)
def test_a_chain_of_resumes_is_exact(tmp_path, kind):
    unbroken, _, _ = alone(kind, tmp_path / "0", save_steps=2, callback={"background": True})
    for step in (2, 4):
        source = tmp_path / str(step - 2) / f"checkpoint-{step}"
        resumed, log, logged_figures = alone(kind, tmp_path / str(step), source, save_steps=2)
        assert resumed == unbroken[step:]
        assert "WARNING" not in log
        assert logged_figures in ({}, 6 - step)
