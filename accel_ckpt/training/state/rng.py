"""Random generators' states, under the keys of Accelerate's random_states files."""

import random
from typing import Any

import numpy as np
import torch
import xxhash

ARRAY_MAKERS: list[Any] = [
    (np.empty(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")
]
"""For torch's safe loader. NumPy 1 and 2 pickle a state under different names, and Accelerate allows only one."""


def capture_host() -> dict[str, Any]:
    return {
        "random_state": random.getstate(),
        "numpy_random_seed": np.random.get_state(),
        "torch_manual_seed": torch.get_rng_state(),
    }


def restore_host(states: dict[str, Any]) -> None:
    random.setstate(states["random_state"])
    np.random.set_state(states["numpy_random_seed"])
    torch.set_rng_state(states["torch_manual_seed"])


def capture(device: torch.device) -> dict[str, Any]:
    states = capture_host()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        states[_key(device)] = getattr(module, "get_rng_state_all", module.get_rng_state)()
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    restore_host(states)
    if device.type != "cpu" and (saved := states.get(_key(device))) is not None:
        module = torch.get_device_module(device)
        # One state for each device that the saving node had, which may be more than this node has.
        for index, state in enumerate(saved[: module.device_count()]) if isinstance(saved, list) else [(device, saved)]:
            module.set_rng_state(state, index)


def are_equal(first: Any, second: Any) -> bool:
    """For states, which nest arrays and tensors in dicts, lists and tuples."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, torch.Tensor | np.ndarray):
        return np.array_equal(first, second)
    return bool(first == second)


def generators_of(owner: Any) -> dict[str, Any]:
    """Those of its attributes that are generators of torch, NumPy or Python."""
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if type(value) in kinds}


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def branch_off(states: dict[str, Any], rank: int) -> None:
    """Seeds a rank that the saved job did not have: apart from all others, and the same at each such resume."""
    seed = xxhash.xxh32_intdigest(states["torch_manual_seed"].numpy().tobytes(), seed=rank)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _key(device: torch.device) -> str:
    return f"torch_{device.type}_manual_seed"
