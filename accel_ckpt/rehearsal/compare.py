"""Compares the steps of the unbroken start with those of two resumed ones, and names the likely cause."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from accel_ckpt.errors import first_few
from accel_ckpt.rehearsal.records import Event, Events

Thing = Literal["steps", "batches", "learning rates", "losses", "weights"]
_THINGS: tuple[Thing, ...] = ("batches", "learning rates", "losses", "weights")
"""Each may be the cause of those after it."""
_MARGIN = 10
"""A difference is noise up to so many times the largest one between the two resumes."""
_ROUNDING = {"batches": 1e-6, "losses": 1e-6, "weights": 1e-8}
"""What two resumes may not have shown by chance, though the job is noisy."""
_MOST_NOISE = 1e-3
"""In the first step after a resume, which begins with equal weights. Rounding does not explain more."""
_REMEDY = (
    "Compute it from the step. Or keep it in an object with `state_dict` and `load_state_dict`, and make that an "
    "attribute of the Trainer, or pass it to `accelerator.register_for_checkpointing`."
)


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    thing: Thing
    detail: str
    cause: str
    variables: list[str]
    """The script's variables that have another value after the resume."""


class _Step(NamedTuple):
    """What one rank recorded of one step, in each of the three starts."""

    unbroken: Event
    resumed: Event
    again: Event


class Comparison(NamedTuple):
    difference: Difference | None
    """The first that is more than noise."""
    noise: float | None = None
    """How far apart the weights of the two resumes end, relative to their size. None if all is equal to the bit."""
    variables: tuple[str, ...] = ()
    """The script's variables that both resumes have lost, though their steps are exact."""


def compare(saved_step: int, unbroken: Events, *resumes: Events) -> Comparison:
    starts = [{(event["step"], event["rank"]): event for event in events["step"]} for events in (unbroken, *resumes)]
    places = sorted({place for start in starts for place in start if place[0] > saved_step})
    missing = [place for place in places if not all(place in start for start in starts)]
    steps = [_Step(*(start[place] for start in starts)) for place in places if place not in missing]
    is_noisy = any(step.resumed[thing] != step.again[thing] for step in steps for thing in _THINGS)
    for step, thing in _in_order(steps):
        if _differs(step, thing, steps, is_noisy):
            return Comparison(_describe(step, thing, steps))
    if missing:
        number, rank = missing[0]
        detail = f"only one of the resumed and the unbroken run takes step {number}"
        cause = "Likely the script's loop counts its steps from its own start."
        return Comparison(Difference(number, rank, "steps", detail, cause, []))
    if is_noisy:
        return Comparison(None, _distance(steps[-1].resumed["weights"], steps[-1].again["weights"]))
    return Comparison(None, None, tuple(name for name in _lost_variables(steps[0]) if not _is_a_log(name, steps[0])))


def stands_still(start: Events) -> bool:
    """Whether several steps all end with the same weights, as under rewards that are all equal."""
    steps = [event for event in start["step"] if "weights" in event]
    first = {event["rank"]: event["weights"]["close"] for event in reversed(steps)}
    return len(steps) > len(first) and all(event["weights"]["close"] == first[event["rank"]] for event in steps)


def _lost_variables(first: _Step) -> list[str]:
    """The script's variables that training changes, and that a resume does not restore."""
    changing = _unequal(first.unbroken["variables"], first.unbroken["first variables"])
    return [name for name in _unequal(first.unbroken["variables"], first.resumed["variables"]) if name in changing]


def _is_a_log(name: str, first: _Step) -> bool:
    """Whether the variable only records the run: it grows, or differs between the two resumes, as a time does."""
    now, at_first = (first.unbroken[kind][name] for kind in ("variables", "first variables"))
    grows: bool = now.get("length") != at_first.get("length")
    return grows or name in _unequal(first.resumed["variables"], first.again["variables"])


def _in_order(steps: list[_Step]) -> Iterator[tuple[_Step, Thing]]:
    for number in sorted({step.unbroken["step"] for step in steps}):
        for thing in _THINGS:
            for step in steps:
                if step.unbroken["step"] == number:
                    yield step, thing


def _differs(step: _Step, thing: Thing, steps: list[_Step], is_noisy: bool) -> bool:
    """Each thing has digests of what must be `equal`, and of what may be `close`, and some `numbers` of the latter."""
    unbroken, resumed, again = (event[thing] for event in step)
    if _unequal(unbroken["equal"], resumed["equal"]) or _unequal(unbroken["equal"], again["equal"]):
        return True
    if not is_noisy:
        return bool(_unequal(unbroken["close"], resumed["close"]))
    is_first = step.unbroken["step"] == steps[0].unbroken["step"]
    if is_first and thing != "weights" and _distance(resumed, again) > _MOST_NOISE:
        return True
    noise = max(_distance(each.resumed[thing], each.again[thing]) for each in steps)
    distance = min(_distance(unbroken, resumed), _distance(unbroken, again))
    return distance > _MARGIN * noise + _ROUNDING.get(thing, 0)


def _unequal(first: dict[str, object], second: dict[str, object]) -> list[str]:
    """A model beside the trained one may be known to one start only."""
    return [name for name in first if name in second and first[name] != second[name]]


def _distance(first: Event, second: Event) -> float:
    """Relative to the size of the numbers."""
    gap = size = 0.0
    for name in first["numbers"].keys() & second["numbers"].keys():
        for one, other in zip(first["numbers"][name], second["numbers"][name], strict=False):
            if math.isfinite(one) != math.isfinite(other):
                return math.inf
            if math.isfinite(one):
                gap, size = gap + abs(one - other), size + max(abs(one), abs(other))
    return gap / (size or 1)


def _describe(step: _Step, thing: Thing, steps: list[_Step]) -> Difference:
    number, rank = step.unbroken["step"], step.unbroken["rank"]
    unbroken, resumed = step.unbroken[thing], step.resumed[thing]
    if unbroken == resumed:
        resumed = step.again[thing]
    detail = f"the {thing} differ at step {number}"
    if any(each.unbroken["rank"] for each in steps):
        detail += f" on rank {rank}"
    if thing in ("learning rates", "losses"):
        now, before = (first_few(f"{x:.8g}" for x in each["numbers"]["all"]) for each in (resumed, unbroken))
        detail += f": {now or 'none'}, where the unbroken run has {before or 'none'}"
    elif thing == "weights":
        detail += f": {first_few(_unequal(unbroken['close'], resumed['close']), 3)}"
    variables = _lost_variables(next(each for each in steps if each.unbroken["rank"] == rank))
    cause = _cause(step, thing)
    if variables:
        cause += f" These have another value after the resume: {first_few(variables, 8)}."
    return Difference(number, rank, thing, detail, cause, variables)


def _cause(step: _Step, thing: Thing) -> str:
    unbroken, resumed, again = step
    is_unrepeatable = resumed[thing]["equal"] != again[thing]["equal"]
    if thing != "weights" and (is_unrepeatable or _distance(resumed[thing], again[thing]) > _MOST_NOISE):
        return (
            f"Two resumes differ from each other too, so the {thing} likely depend on randomness without a seed, on "
            "the time, or on the order of a set. Seed it, or draw from the global generators of torch, NumPy or Python."
        )
    if thing == "batches":
        return (
            "Likely the dataset, the sampler or the collator keeps state that no checkpoint has, or the script loops "
            f"over its loader without `batches()`. {_REMEDY}"
        )
    if thing == "learning rates":
        return (
            "Likely a scheduler was not passed to `accelerator.prepare` or `register_for_checkpointing`, or the "
            "script sets the rate from a count of its own."
        )
    if generators := _unequal(unbroken["generators"], resumed["generators"]):
        return (
            f"The global generator of {first_few(generators)} differs too. Likely the script seeds it again after the "
            "resume, or draws from it at steps that it counts itself, as for work that it holds between steps."
        )
    if thing == "losses":
        return f"The batches are the same, so the loss likely depends on state that no checkpoint has. {_REMEDY}"
    return (
        "The losses are the same, so the optimizer, a hook or a callback likely changes gradients or weights by state "
        f"that no checkpoint has. {_REMEDY}"
    )
