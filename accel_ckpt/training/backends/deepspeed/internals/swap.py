"""Masters and moments that ZeRO-3 keeps on NVMe. Between steps they are empty tensors that name a file."""

import os
from typing import Any

import torch

from accel_ckpt.training.backends.base import SlotLayout
from accel_ckpt.training.state.digests import Span

OPTIMIZER_NAMES = ("optimizer_swapper", "reset_swap_buffers")
SWAPPER_NAMES = ("swap_params_info", "swap_folder", "_io_aligned_numel")


def is_swapping(engine: Any) -> bool:
    return bool(getattr(engine.optimizer, "swap_optimizer", False))


def _info_of(optimizer: Any, master: Any) -> Any:
    return optimizer.optimizer_swapper.swap_params_info.get(master.ds_id)


def _path(optimizer: Any, tensor: Any) -> str:
    return os.path.join(optimizer.optimizer_swapper.swap_folder, f"{tensor.ds_id}.tensor.swp")


def _mapped(optimizer: Any, master: Any, tensor: Any) -> torch.Tensor:
    """Writing to it changes the file. The kernel flushes such pages before DeepSpeed's direct reads."""
    numel = _info_of(optimizer, master).numel()
    return torch.from_file(_path(optimizer, tensor), shared=True, size=numel, dtype=master.dtype)


class SwappedSlots(SlotLayout):
    def __init__(self, optimizer: Any, master: torch.Tensor) -> None:
        self._optimizer, self._master = optimizer, master

    @classmethod
    def of(cls, engine: Any, master: torch.Tensor) -> "SwappedSlots | None":
        is_swapped = is_swapping(engine) and _info_of(engine.optimizer, master) is not None
        return cls(engine.optimizer, master) if is_swapped else None

    def contents(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.numel() else _mapped(self._optimizer, self._master, tensor)

    def new(self, slot: str) -> torch.Tensor:
        master: Any = self._master
        tensor: Any = torch.empty(0, dtype=master.dtype)
        tensor.ds_id = f"{slot}-{master.ds_id}"
        numel = self._optimizer.optimizer_swapper._io_aligned_numel(_info_of(self._optimizer, master).numel())
        with open(_path(self._optimizer, tensor), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, numel * master.element_size())  # Or a full disk would be a SIGBUS.
        return tensor  # type: ignore[no-any-return]

    def spans(self, members: dict[str, Span], tensor: torch.Tensor, every_copy: bool) -> dict[str, Span]:
        held = self.contents(tensor)
        return {name: span._replace(holder=held) for name, span in members.items()}


def register_slots(engine: Any) -> None:
    """Tells the swapper of the slots that `SwappedSlots.new` made, in place of any that it knew."""
    optimizer = engine.optimizer
    for master in optimizer.fp32_partitioned_groups_flat if is_swapping(engine) else ():
        if info := _info_of(optimizer, master):
            slots = optimizer.optimizer.state.get(master, {})
            swapped: dict[str, Any] = {slot: v for slot, v in slots.items() if torch.is_tensor(v) and not v.numel()}
            for slot, tensor in swapped.items():
                tensor.ds_id = f"{slot}-{master.ds_id}"
            info.tensors, info.has_state_tensors = info.tensors[:1], False
            if swapped:
                info.add_state_tensors(list(swapped.values()))
