"""Adds up the ranks' parts of a tensor's digest. Neighbouring parts are joined at once, so a sum stays small."""

import math
from collections import defaultdict
from functools import reduce
from operator import xor
from typing import NamedTuple

from accel_ckpt.training.state.digests import Digest, Part, of_zeros
from accel_ckpt.view import Shape


class _Box(NamedTuple):
    """A range of the flat tensor is a box with one dimension."""

    dtype: str
    numel: int
    corner: Shape
    shape: Shape
    crc: int

    @property
    def is_whole(self) -> bool:
        return math.prod(self.shape) == self.numel


class Sum(NamedTuple):
    boxes: tuple[_Box, ...] = ()
    """Each replica's are listed apart, until they are the whole tensor."""
    difference: int = 0
    """Between the CRCs of two replicas of one box, if any were seen to differ."""

    @classmethod
    def of(cls, part: Part) -> "Sum":
        if part.boxes:
            return cls(tuple(_Box(part.dtype, part.numel, *box) for box in part.boxes))
        if part.numel and not part.count:
            return cls()
        return cls((_Box(part.dtype, part.numel, (part.start,), (part.count,), part.crc),))

    def plus(self, other: "Sum") -> "Sum":
        boxes = [*self.boxes, *other.boxes]
        partial = [box for box in boxes if not box.is_whole]
        wholes = {box for box in boxes if box.is_whole}
        difference = self.difference or other.difference or _difference_among(partial)
        joined = _joined(partial)
        wholes.update(box for box in joined if box.is_whole)
        return Sum((*wholes, *(box for box in joined if not box.is_whole)), difference)

    def digests(self) -> set[Digest]:
        """The values that the tensor has among the ranks: one, unless replicas differ; none if there are gaps."""
        if len(self.boxes) == 1 and not self.difference and self.boxes[0].is_whole:  # By far the most common.
            dtype, numel, _, _, crc = self.boxes[0]
            return {Digest(dtype, numel, crc ^ of_zeros(dtype, numel).crc)}
        found = {(box.dtype, box.numel, box.crc) for box in self.boxes if box.is_whole}
        rest = list({box[:4]: box for box in self.boxes if not box.is_whole}.values())
        if rest and not found and sum(math.prod(box.shape) for box in rest) == rest[0].numel:
            found.add((rest[0].dtype, rest[0].numel, reduce(xor, (box.crc for box in rest))))
        return {
            Digest(dtype, numel, crc ^ difference ^ of_zeros(dtype, numel).crc)
            for dtype, numel, crc in found
            for difference in (0, self.difference)
        }


def _difference_among(boxes: list[_Box]) -> int:
    crcs: dict[object, int] = {}
    for box in boxes:
        if crcs.setdefault(box[:4], box.crc) != box.crc:
            return crcs[box[:4]] ^ box.crc
    return 0


def _joined(boxes: list[_Box]) -> list[_Box]:
    while len(boxes) > 1:
        count = len(boxes)
        for axis in reversed(range(max(len(box.shape) for box in boxes))):
            boxes = _joined_along(boxes, axis)
        if len(boxes) == count:
            break
    return boxes


def _joined_along(boxes: list[_Box], axis: int) -> list[_Box]:
    by_end: defaultdict[object, list[_Box]] = defaultdict(list)
    """By the corner and the cross-section of a box that would continue them."""
    for box in sorted(boxes):
        if axis >= len(box.shape):
            by_end[None].append(box)
            continue
        section = box.dtype, box.numel, _with(box.shape, axis, 0)
        if earlier := by_end.get((section, box.corner)):
            first = earlier.pop()
            shape = _with(box.shape, axis, first.shape[axis] + box.shape[axis])
            box = _Box(box.dtype, box.numel, first.corner, shape, first.crc ^ box.crc)
        by_end[section, _with(box.corner, axis, box.corner[axis] + box.shape[axis])].append(box)
    return [box for ending in by_end.values() for box in ending]


def _with(numbers: Shape, axis: int, number: int) -> Shape:
    return (*numbers[:axis], number, *numbers[axis + 1 :])
