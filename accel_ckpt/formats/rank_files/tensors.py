"""Joins the parts of one tensor that the ranks' files hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from accel_ckpt.errors import DamageError, Kind, UnsupportedError, damaged, escape
from accel_ckpt.formats.records import records_of
from accel_ckpt.formats.torch_archive.sharded import GATHER_YOURSELF, is_wrapped_tensor, local_part
from accel_ckpt.location import Location
from accel_ckpt.tiles import joined
from accel_ckpt.view import LazyTensor, identity_of


class RankFile(NamedTuple):
    file: Location
    rank: int
    value: Any
    """The file's content, or one entry of it."""


class Joined(NamedTuple):
    tensor: LazyTensor
    identity: object
    """Equal for tied tensors."""
    holders: Sequence[int] = ()
    """For each distinct shard, the first rank that holds it. Empty for an unsharded tensor, read from rank 0."""
    differs: bool = False
    """Whether the ranks' plain tensors have different values, as a batch norm's statistics do."""


def swapped(file: Location, was: str) -> DamageError:
    return damaged(file, f"was written as {was}, and has been renamed or swapped", kind=Kind.MIXED_UP)


def join(name: str, entries: Sequence[RankFile]) -> Joined:
    """`entries` has one for each rank. Its value is None if that rank's file lacks the tensor."""
    parts = {e.rank: local_part(e.file, name, e.value) for e in entries if is_wrapped_tensor(e.value)}
    if not parts:
        return _plain(name, entries)
    for rank, part in parts.items():
        if part.rank not in (None, rank):
            raise swapped(entries[rank].file, f"the file of rank {part.rank}")
    first_rank, first = next(iter(parts.items()))
    odd = [e.file for e in entries if e.rank not in parts or parts[e.rank].whole != first.whole]
    if odd and first.ranks == len(entries):
        cause = f"does not hold {name} as {entries[first_rank].file.name} does: they are of different models"
        raise damaged(odd[0], cause, kind=Kind.MIXED_UP)
    pieces = [piece for part in parts.values() for piece in part.pieces]
    if odd or not pieces:
        raise _only_on_some(entries[first_rank].file, name)
    by_place = {(placement, _checksums(local)) for local, placement in pieces if local.numel}
    if first.ranks != len(entries) and len(by_place) > len({placement for placement, _ in by_place}):
        raise _only_on_some(entries[first_rank].file, name)  # Groups of ranks hold different values, as with experts.
    try:
        if len({tensor.dtype for tensor, _ in pieces}) > 1:
            raise ValueError("its shards have different types")
        tensor = joined(pieces)
    except ValueError as error:
        cause = f"holds shards of {name} that do not belong together: {error}"
        raise damaged(entries[0].file.parent, cause, kind=Kind.MIXED_UP) from error
    holders = {tuple(placement for _, placement in part.pieces): rank for rank, part in reversed(parts.items())}
    identity = tuple((identity_of(local), placement) for local, placement in pieces if local.numel)
    return Joined(tensor, identity or name, sorted(holders.values()))


def _plain(name: str, entries: Sequence[RankFile]) -> Joined:
    tensors = [entry.value for entry in entries]
    if not all(isinstance(tensor, LazyTensor) for tensor in tensors) or len({t.shape for t in tensors}) > 1:
        raise _only_on_some(entries[0].file, name)
    differs = len(set(map(_checksums, tensors))) > 1
    if differs and len(tensors[0].shape) > 1:  # A running statistic may differ. A matrix is a rank's own weight.
        raise _only_on_some(entries[0].file, name)
    return Joined(tensors[0], identity_of(tensors[0]), differs=differs)


def _checksums(tensor: LazyTensor) -> tuple[int | None, ...]:
    return tuple(record.crc for record in records_of([tensor]))


def _only_on_some(file: Location, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{escape(file.parent)} holds {escape(name)} on some ranks only, or differently on each, in a layout that "
        f"accel_ckpt does not know. {GATHER_YOURSELF}"
    )
