"""Random generators' states, under the keys of Accelerate's random_states files."""

import io
import pickle
import random
from typing import Any

import numpy as np
import torch
import xxhash

ARRAY_MAKERS: list[Any] = [
    (np.empty(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")
]
"""For torch's safe loader. NumPy 1 and 2 pickle a state under different names, and Accelerate allows only one."""

GENERATOR_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
"""The classes that `state_of` and `set_state` take. A subclass, such as `SystemRandom`, may have no state."""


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
        states["device_index"] = index_of(device)
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    restore_host(states)
    if device.type != "cpu" and (saved := states.get(_key(device))) is not None:
        restore_devices(saved, states.get("device_index"), device)


def index_of(device: torch.device) -> int:
    """Among the devices that this process sees."""
    module = torch.get_device_module(device)
    if device.index is None and hasattr(module, "current_device"):
        return int(module.current_device())
    return device.index or 0


def restore_devices(saved: Any, saved_index: int | None, device: torch.device) -> None:
    """`saved` has a state for each device that the rank saw. Its own may have had another index than `device`."""
    module, own = torch.get_device_module(device), index_of(device)
    if not isinstance(saved, list):
        module.set_rng_state(saved, device)
        return
    if saved_index is None:
        saved_index = _index_in_use(saved, own)
    for index, state in enumerate(saved[: module.device_count()]):
        module.set_rng_state(state, index)
    module.set_rng_state(saved[saved_index], own)


def _index_in_use(states: list[torch.Tensor], own: int) -> int:
    """Stock's files do not name the rank's device. A GPU's state ends with how far it has drawn, from 0."""
    drawn = [int.from_bytes(state.numpy().tobytes()[-8:], "little") for state in states]
    if own < len(drawn) and (drawn[own] or not any(drawn)):
        return own
    return drawn.index(max(drawn))


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.tensor, (value.numpy(),)
        return NotImplemented


def packed(states: dict[str, Any]) -> bytes:
    """A pickle that is quick to make and equal for equal states, which one of a tensor is not."""
    content = io.BytesIO()
    _Packer(content, 4).dump(states)
    return content.getvalue()


def generators_of(owner: Any) -> dict[str, Any]:
    """Those of its attributes that are generators of torch, NumPy or Python."""
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if type(value) in GENERATOR_KINDS}


def is_global(generator: Any) -> bool:
    return generator is torch.default_generator or generator is np.random.mtrand._rand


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
