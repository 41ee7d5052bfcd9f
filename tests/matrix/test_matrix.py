"""A part of the matrix that has every set-up, and every backend under each frontend. `make matrix` runs all."""

import pytest

from tests.matrix.cells import EXACT, REFUSED, Cell, every_cell, outcomes
from tests.matrix.setups import SETUPS
from tests.support.marks import needs_trainer_on_cpu_ranks

QUICK = [
    Cell("random masking", "zero2", "engine"),
    Cell("named adapter, projector beside it", "ddp", "callback"),
    Cell("adapter with a new head", "single", "callback"),
    Cell("DoRA by `add_adapter`", "single", "callback"),
    Cell("QLoRA", "single", "callback"),
    Cell("value head", "single", "manager"),
    Cell("shared storage", "single", "manager"),
    Cell("non-tensor state, buffers by rank", "zero2", "manager"),
    Cell("fp16 with skipped steps", "zero2", "callback"),
    Cell("optimizer with its own state dict", "single", "callback"),
    Cell("optimizer that leaves slots out", "ddp", "manager"),
    Cell("stream in its second pass", "single", "callback"),
    Cell("shuffled stream with a state", "single", "manager"),
    Cell("random masking", "single", "callback"),
    Cell("random masking in workers", "single", "callback"),
    Cell("evaluation after the save", "single", "manager"),
    Cell("subclass with state of its own", "zero2", "callback"),
    Cell("optimizer that holds objects", "single", "callback"),
    Cell("optimizer that holds objects", "single", "manager"),
    Cell("optimizer with state in its groups", "single", "callback"),
    Cell("optimizer with state in its groups", "fsdp", "manager"),
    Cell("optimizer with state in attributes", "single", "manager"),
    Cell("an optimizer for each layer", "single", "callback"),
    Cell("scheduler inside a scheduler", "single", "callback"),
    Cell("AdaLoRA", "single", "callback"),
    Cell("critic on the Trainer", "ddp", "callback"),
    Cell("batches that the model generates", "single", "callback"),
    Cell("subclass that saves the inner model", "single", "callback"),
]
WIDER = [
    Cell("several steps on one batch", "zero3", "engine"),
    Cell("full fine-tuning", "fsdp1", "callback"),
    Cell("compiled", "fsdp1", "manager"),
    Cell("compiled", "fsdp", "manager"),
    Cell("reference adapter", "zero3", "callback"),
    Cell("p-tuning", "zero3", "manager"),
    Cell("registered object by rank", "fsdp", "manager"),
    Cell("`load_universal` left on", "zero3", "manager"),
    Cell("CPU Adam", "zero3", "callback"),
    Cell("ZenFlow", "zero2", "callback"),
    Cell("schedule-free optimizer", "fsdp", "callback"),
    Cell("several steps on one batch", "zero3", "manager"),
    Cell("LoKr inside a wrapper", "zero2", "manager"),
    Cell("value head", "zero2", "callback"),
    Cell("optimizer with state in its groups", "fsdp1", "callback"),
    Cell("scheduler inside a scheduler", "zero2", "manager"),
    Cell("teacher that a callback makes", "zero2", "callback"),
    Cell("work between steps", "ddp", "callback"),
]
PART = QUICK + WIDER


def marked(cell):
    marks = []
    if cell in WIDER:
        marks.append(pytest.mark.wider)
    if cell.frontend == "callback" and cell.backend in ("ddp", "fsdp", "fsdp1"):
        marks.append(needs_trainer_on_cpu_ranks)
    return pytest.param(cell, marks=marks)


def test_the_part_covers_the_matrix():
    assert {cell.setup for cell in PART} == set(SETUPS)
    assert {(c.backend, c.frontend) for c in PART} == {(c.backend, c.frontend) for c in every_cell()}


@pytest.mark.parametrize("cell", [marked(cell) for cell in PART], ids=str)
def test_a_resumed_run_equals_an_unbroken_one(cell):
    if cell.setup == "shuffled stream with a state":
        pytest.importorskip("datasets")
    (outcome, details), _ = outcomes(cell, with_stock=False)
    assert outcome == EXACT, details


@pytest.mark.parametrize(
    ("backend", "frontend"), [("fsdp1", "manager"), pytest.param("fsdp", "callback", marks=needs_trainer_on_cpu_ranks)]
)
def test_what_no_save_could_hold_is_refused_before_training(backend, frontend):
    (outcome, details), _ = outcomes(Cell("optimizer with its own state dict", backend, frontend), with_stock=False)
    assert outcome == REFUSED, details
    assert "FSDP cannot save a Lookahead" in details
