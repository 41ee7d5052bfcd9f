"""Whether a checkpoint that does not say so had diverged: one of stock tools, or of the first release."""

from itertools import islice
from pathlib import Path

import numpy as np

from accel_ckpt.checkpoint.finite import first_not_finite
from accel_ckpt.dtypes import is_floating
from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.store.manifest import Health, worst
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.load.verify import open_saved


def health_of_files(folder: Path, nodes: Nodes) -> Health:
    """A collective, in which each rank reads a share of the weights. Node-local parts cannot be read so, and pass."""
    cluster = nodes.cluster

    def read_share() -> Health:
        found: set[Health] = set()
        for model in () if nodes.is_split else open_saved(folder).models.values():
            try:
                view = model.view()
            except (UnsupportedError, DamageError):  # Its checks have passed, so only its own library can read it.
                continue
            trained = [t for n, t in view.weights.items() if n not in view.buffers and n not in view.frozen]
            spans = ((tensor, span) for tensor in trained if is_floating(tensor.dtype) for span in tensor.ranges())
            for tensor, span in islice(spans, cluster.rank, None, cluster.world):
                if first_not_finite(elements := tensor.read(*span)) is not None:
                    found.add("nan" if np.isnan(elements.astype(np.float32)).any() else "inf")
        return worst(found)

    return cluster.agree("resume", read_share, worst)
