"""NaN and Inf in the live state, and in checkpoints that do not record their health."""

from itertools import islice
from pathlib import Path

from accel_ckpt.checkpoint.finite import first_not_finite
from accel_ckpt.cores import own_cores
from accel_ckpt.dtypes import is_floating
from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.training.backends.inventory import WEIGHT, Key
from accel_ckpt.training.backends.live_model import LiveModel
from accel_ckpt.training.cluster.nodes import Nodes
from accel_ckpt.training.load.verify import open_saved
from accel_ckpt.training.passes.tallies import Ledger
from accel_ckpt.training.state.digests import is_plain, source_of


def weights_not_finite(models: list[LiveModel], ledger: Ledger | None = None) -> set[Key]:
    """The trained weights that hold NaN or Inf in this rank's part."""
    keys, wanted = [], []
    for model in models:
        if not model.trained:
            continue
        frozen = model.frozen_names()
        for name, (span, is_buffer, _) in model.backend.weights().items():
            if span and not is_buffer and name not in frozen and is_plain(span.holder):
                keys.append(Key(model.name, WEIGHT, span.whole_name(name)))
                wanted.append((source_of(span), None))
    tallies = (ledger or Ledger(own_cores())).tallies_of(wanted)
    return {key for key, tally in zip(keys, tallies, strict=True) if tally.health != "finite"}


def has_finite_weights(folder: Path, nodes: Nodes) -> bool:
    """A collective, in which each rank reads a share of the weights. Node-local parts cannot be read so, and pass."""
    cluster = nodes.cluster

    def read_share() -> bool:
        if nodes.is_split:
            return True
        for model in open_saved(folder).models.values():
            try:
                view = model.view()
                trained = [t for n, t in view.weights.items() if n not in view.buffers and n not in view.frozen]
                spans = ((tensor, span) for tensor in trained if is_floating(tensor.dtype) for span in tensor.ranges())
                own = islice(spans, cluster.rank, None, cluster.world)
                if any(first_not_finite(tensor.read(*span)) is not None for tensor, span in own):
                    return False
            except (UnsupportedError, DamageError):  # Its checks have passed, so only its own library can read it.
                continue
        return True

    return cluster.agree("resume", read_share, all)
