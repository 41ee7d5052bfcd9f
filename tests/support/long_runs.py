"""Runs of many checkpoints, or of many ranks, without the time that saving them would take."""

from accel_ckpt.location import LocalPath
from accel_ckpt.store.manifest import Manifest

_OF_EACH_RANK = ("bf16_zero_pp_rank_{}_optim_states.pt", "zero_pp_rank_{}_model_states.pt", "random_{}.pkl", "at_{}.pt")


def add_earlier_checkpoints(newest, steps, ranks=1):
    """Ancestors of the checkpoint `newest`, which hold only a manifest."""
    manifest = Manifest.read(LocalPath(newest / "accel_ckpt.json"))
    record = next(iter(manifest.files.values()))
    files = manifest.files | {name.format(rank): record for name in _OF_EACH_RANK for rank in range(1, ranks)}
    for step in steps:
        changes = {"id": f"{step:032x}", "step": step, "sequence": step + 1, "files": files}
        (folder := newest.with_name(f"checkpoint-{step}")).mkdir()
        (folder / "accel_ckpt.json").write_bytes(manifest.model_copy(update=changes).to_bytes())
