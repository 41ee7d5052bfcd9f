"""Sub-groups that ZeRO-3 has swapped to NVMe: empty in the optimizer file, and raw files beside it."""

import io
from collections.abc import Sequence
from typing import Any

from accel_ckpt.errors import DamageError, Kind, Problem, damaged, share_text
from accel_ckpt.formats.records import Record, Stored
from accel_ckpt.formats.torch_archive.pickles import unpickle
from accel_ckpt.formats.torch_archive.read import TorchFile, read_pickle
from accel_ckpt.formats.zero.parallel import NVME, SWAP_FOLDER, unknown_variant
from accel_ckpt.location import Location, inside
from accel_ckpt.view import LazyTensor

SWAP_SUFFIX = ".tensor.swp"
_ALIGNMENT = 512
"""Files are padded to a multiple of this, for direct I/O."""


def swap_in(file: Location, loaded: TorchFile, global_rank: int, runs: Sequence[int]) -> None:
    """Puts the swap files in place of the empty tensors of a loaded optimizer file. `runs` are their lengths."""
    saved, folder = loaded.value["optimizer_state_dict"], file.parent / SWAP_FOLDER
    masters, base = saved["fp32_flat_groups"], saved["optimizer_state_dict"]
    keys = [key for group in base["param_groups"] for key in group["params"]]
    problems: list[Problem] = []

    def stored(stem: str, empty: LazyTensor, run: int) -> LazyTensor:
        swap = inside(folder / f"rank{global_rank:02d}", stem + SWAP_SUFFIX, file)
        needed = run * empty.dtype.itemsize
        if not swap.is_file():
            problems.extend(damaged(swap, "is missing", kind=Kind.MISSING).problems)
        elif (size := swap.size()) != needed and (size < needed or size % _ALIGNMENT):
            share = share_text(size, needed) if size < needed else "it ends in its padding"
            problems.extend(damaged(swap, f"is cut short: {share}", kind=Kind.CUT_SHORT).problems)
        return Stored(Record(swap, stem, 0, needed), empty.dtype)

    for index, (run, key, stem) in enumerate(zip(runs, keys, _ids(file, loaded), strict=True)):
        if run and not masters[index].numel:
            if not isinstance(stem, str) or any(name.endswith(SWAP_SUFFIX) for name in folder.names()):
                raise unknown_variant(file.parent, NVME, "its swap files are not filed by rank and sub-group")
            masters[index] = stored(stem, masters[index], run)
            state = base["state"].get(key, {})
            for slot, value in state.items():
                if isinstance(value, LazyTensor) and not value.numel:
                    state[slot] = stored(f"{slot}-{stem}", value, run)
    if problems:
        raise DamageError(*problems)


def _ids(file: Location, loaded: TorchFile) -> list[Any]:
    """Each master's `ds_id`, which names its swap file. Our tensors keep no attributes, so this rereads the pickle."""
    calls = unpickle(io.BytesIO(read_pickle(loaded.records)), file, storage=lambda _: None)
    attributes = (call.arguments[-1] for call in calls["optimizer_state_dict"]["fp32_flat_groups"])
    return [entry.get("ds_id") if isinstance(entry, dict) else None for entry in attributes]
