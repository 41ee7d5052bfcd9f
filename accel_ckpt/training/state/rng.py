"""Random generators' states, under the keys of Accelerate's random_states files."""

import random
from typing import Any

import numpy as np
import torch
import xxhash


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


def branch_off(states: dict[str, Any], rank: int) -> None:
    """Seeds a rank that the saved job did not have: apart from all others, and the same at each such resume."""
    seed = xxhash.xxh32_intdigest(states["torch_manual_seed"].numpy().tobytes(), seed=rank)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _key(device: torch.device) -> str:
    return f"torch_{device.type}_manual_seed"
