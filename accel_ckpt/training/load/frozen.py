"""Frozen weights that a checkpoint leaves out, or has lost: its fingerprint tells whether the job has the same."""

from pathlib import Path

import torch

from accel_ckpt.location import LocalPath
from accel_ckpt.store.folder import MODEL_INFO
from accel_ckpt.store.model_info import read_fingerprint
from accel_ckpt.training.backends import proof
from accel_ckpt.training.backends.inventory import Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.ranks import Cluster
from accel_ckpt.training.state import digests


def differing_from_fingerprint(
    folder: Path, saved_name: str, model: LiveModel, cluster: Cluster, exactly: bool = False
) -> list[str] | None:
    """The model's frozen weights that are not those of the save; None if it kept no fingerprint. A collective."""
    saved = cluster.on_first("load_state", lambda: read_fingerprint(LocalPath(folder / MODEL_INFO / saved_name)))
    if not saved:
        return None

    def measure() -> proof.Sums:
        """A base that was trained on in bfloat16 is the same base in float32, so it is cast to the saved type."""
        spans = [(model.state_names.get(name, name), weight.span) for name, weight in model.backend.weights().items()]
        keys, wanted = [], []
        for name, span in spans:
            if span is None or name not in saved:
                continue
            dtype = getattr(torch, saved[name][0], None)
            is_cast = not exactly and span.holder.is_floating_point() and getattr(dtype, "is_floating_point", False)
            keys.append(Key("", "", name))
            wanted.append(span._replace(dtype=dtype if is_cast else None))
        return proof.add_up([(key, part) for key, (part, _) in zip(keys, digests.measure_all(wanted), strict=True)])

    def compare(sums: proof.Sums) -> list[str]:
        live = {key.name: {(d.dtype, d.crc) for d in found} for key, found in proof.digests_in(sums).items()}

        def differs(name: str) -> bool:
            if name in live:
                return live[name] != {saved[name]}
            # The first release also listed what is only in the state dict, such as a quantizer's scales.
            return name not in model.index.shapes

        return list(filter(differs, saved))

    return cluster.reduce("load_state", measure, proof.merge_sums, compare)
