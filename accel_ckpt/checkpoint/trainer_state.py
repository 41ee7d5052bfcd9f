"""What trainer_state.json says of its checkpoint."""

import json
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from accel_ckpt.errors import as_damage
from accel_ckpt.formats.names import TRAINER_STATE
from accel_ckpt.formats.text import read_json
from accel_ckpt.location import Location

_END_BYTES = 4096
_LOG, _RECORD = b'"log_history": [', b"\n    {\n"


class TrainerState(NamedTuple):
    step: int
    epoch: float
    is_last_step: bool
    best: str
    """The name of the folder that Trainer holds to be the best, or ''."""
    metrics: dict[str, float]
    """What was logged at this very step."""
    loss: float | None
    """The last training loss that was logged, if that was not long before."""


def read_trainer_state(folder: Location) -> TrainerState:
    file = folder / TRAINER_STATE
    state = _without_early_logs(file) or read_json(file)
    with as_damage("a Trainer's state", file):
        step = int(state["global_step"])
        metrics: dict[str, float] = {}
        loss = None
        for log in state.get("log_history") or ():
            numbers = {name: value for name, value in log.items() if type(value) in (int, float)}
            loss = numbers.get("loss", loss)
            if log.get("step") == step:
                metrics |= {name: float(value) for name, value in numbers.items() if name != "step"}
        best = PurePosixPath(state.get("best_model_checkpoint") or "").name
        is_last_step = step >= (state.get("max_steps") or 0)
        return TrainerState(step, state.get("epoch") or 0, is_last_step, best, metrics, loss)


def _without_early_logs(file: Location) -> dict[str, Any] | None:
    """The state with only the end of its log. None if the file is short, or is not laid out as Trainer writes it.

    Each checkpoint repeats the whole run's log, so reading them all in full would take quadratic time.
    """
    size, length = file.size(), _END_BYTES
    head = file.read(0, _END_BYTES).partition(_LOG)[0] if size > 2 * _END_BYTES else b""
    while head and 2 * length < size:
        with suppress(ValueError, LookupError, TypeError):  # Then a longer tail may do.
            _, tail = file.read(size - length, length).split(_RECORD, 1)
            state: dict[str, Any] = json.loads(head + _LOG + b"{" + tail)
            if state["log_history"][0]["step"] < state["global_step"]:
                return state
        length *= 4
    return None
