"""The entries that found state has in a checkpoint, and putting each kind back."""

from collections import deque
from typing import Any

import numpy as np
import torch

from accel_ckpt.training.backends.base import local_tensor
from accel_ckpt.training.found import values
from accel_ckpt.training.found.slots import attributes_of
from accel_ckpt.training.found.walk import SCALARS, Owner, Path, is_a, is_array, is_helper, is_sequence, put
from accel_ckpt.training.state import rng
from accel_ckpt.training.state.values import of_value

Entries = dict[str, dict[str, Any]]
"""By name. Each has a `kind` and an `owner`, and they are part of the checkpoint's format."""
TENSOR, GENERATOR, STATE_DICT, ATTRIBUTE, LEFT_OUT = "tensor", "generator", "state dict", "attribute", "left out"


def attribute_entry(path: Path, value: Any) -> dict[str, Any]:
    return {"kind": ATTRIBUTE, "attribute": path[0], "keys": list(path[1:]), **values.packed(value)}


def left_out_entry(path: Path, value: Any, reason: str) -> dict[str, Any]:
    """For what training has changed and a load must not put back. The load names it, unless the job has that value."""
    entry = {"kind": LEFT_OUT, "attribute": path[0], "keys": list(path[1:]), "reason": reason}
    if type(value) in SCALARS:
        entry["value"] = value
    return entry


def path_of(entry: dict[str, Any]) -> Path:
    return (entry["attribute"], *entry.get("keys", ()))


def is_as_saved(entry: dict[str, Any], owner: Owner) -> bool:
    """Whether this job has the value of an attribute's entry already."""
    live = _live_value(entry, owner)
    return "value" in entry and type(live) is type(entry["value"]) and of_value(live) == of_value(entry["value"])


def _live_value(entry: dict[str, Any], owner: Owner) -> Any:
    """None if this job has no such place."""
    name, *keys = path_of(entry)
    live: Any = owner.attributes.get(str(name))
    for key in keys:
        if is_a(live, dict):
            live = live.get(key)
        elif is_sequence(live) and key in range(len(live)):
            live = live[key]
        elif is_helper(live):
            live = attributes_of(live).get(str(key))
        else:
            return None
    return live


def restore_attribute(entry: dict[str, Any], owner: Owner, device: torch.device) -> None:
    """Containers are filled in place, since others may refer to them."""
    live, saved = _live_value(entry, owner), values.unpacked(entry, device)
    if (is_a(live, dict) and is_a(saved, dict)) or type(live) is type(saved) is set:
        live.clear()
        live.update(saved)
    elif type(live) in (list, deque) and type(saved) is type(live):
        live.clear()
        live.extend(saved)
    elif entry.get("is_in_place") and live.shape == saved.shape:
        if is_array(live):
            np.copyto(live, saved)
        else:
            live.copy_(saved)
    else:
        put(owner.attributes, path_of(entry), saved)


def restore_leaf(entry: dict[str, Any], owner: Owner, path: Path, device: torch.device) -> None:
    """A tensor is changed in place or exchanged, as the run that saved it did, so that the same names share it."""
    live = owner.leaves[path]
    if entry["kind"] == GENERATOR:
        rng.set_state(live, entry["value"])
    elif is_array(live) and entry["is_in_place"]:
        np.copyto(live, entry["value"])
    elif is_array(live):
        put(owner.attributes, path, entry["value"])
    elif not entry["is_in_place"] and local_tensor(live) is live:
        put(owner.attributes, path, values.unpacked(entry, device))
    elif local_tensor(live).shape == entry["value"].shape:
        local_tensor(live).detach().copy_(entry["value"])
    elif local_tensor(live) is live and not live.requires_grad:  # It has grown.
        live.data = entry["value"].to(live.device, copy=True)  # A loaded storage cannot be resized.
    else:
        raise ValueError(f"its shape was {tuple(entry['value'].shape)}, and is {tuple(local_tensor(live).shape)}")
