"""The live job's layout: the tensors that its optimizer steps, and which part of which parameter each holds."""

from dataclasses import dataclass

import torch

from accel_ckpt.formats.zero.layout import Piece, Placement, place_apart, place_together
from accel_ckpt.training.backends.deepspeed import internals as ds
from accel_ckpt.training.backends.models import LiveModel


@dataclass(frozen=True)
class LocalShard:
    flat: torch.Tensor
    """A rank's partition of a group under ZeRO; a parameter, or its master, elsewhere."""
    members: list[tuple[torch.Tensor, Piece | None]]

    def part(self, piece: Piece) -> torch.Tensor:
        flat = self.flat.detach()
        return flat if piece.count == flat.numel() else flat[piece.offset :][: piece.count]


def shards_of(model: LiveModel, rank: int) -> list[LocalShard]:
    flats = ds.flat_masters(model.engine) if model.engine else None
    if flats is None:
        return [
            LocalShard(p, [(p, Piece(0, 0, 0, p.numel()))])
            for group in model.groups()
            for p in group
            if p.requires_grad
        ]
    shards = []
    for flat in flats:
        numels = [ds.full_numel(parameter) for parameter in flat.parameters]
        is_apart = any(map(ds.is_partitioned, flat.parameters))
        places = place_apart(numels, flat.world) if is_apart else place_together(numels, flat.master.numel(), flat.gaps)
        pieces = [place.owned_by(rank if flat.world > 1 else 0) for place in places]
        shards.append(LocalShard(flat.master, list(zip(flat.parameters, pieces, strict=True))))
    return shards


def whole_or_fragment(tensor: torch.Tensor, rank: int) -> tuple[int, torch.Tensor]:
    """Where this rank's part of a weight begins, and the memory that holds it."""
    if not ds.is_partitioned(tensor):
        return 0, tensor.detach()
    fragment = ds.local_fragment(tensor)
    piece = Placement(ds.full_numel(tensor), max(fragment.numel(), 1)).owned_by(rank)
    return (piece.start, fragment[: piece.count]) if piece else (0, fragment[:0])
