"""`--rename`: a JSON file of name patterns, for a model that was trained with other code than will load it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from accel_ckpt.errors import CheckpointError, DamageError, UsageError, escape
from accel_ckpt.formats.text import read_json
from accel_ckpt.store.remote.addresses import Address, locate
from accel_ckpt.view import LazyTensor, ModelView, Shape, StridedView

Shapes = Callable[[], Mapping[str, Shape]]


class Renaming:
    """Maps a pattern to a name, to null to drop the tensor, or to several names that share out its rows.

    A list of names takes its rows from the model's config, or else in equal parts; an object gives each name's share.
    """

    def __init__(self, file: Address) -> None:
        try:
            rules = read_json(locate(file))
        except DamageError as error:
            raise UsageError(f"--rename: {error.problems[0].file} {error.problems[0].cause}.") from error
        self._rules: dict[str, tuple[re.Pattern[str], dict[str, int | None]]] = {}
        for pattern, targets in rules.items():
            shares = _shares(targets)
            if shares is None or any(target.count("*") > pattern.count("*") for target in shares):
                raise UsageError(
                    f"{escape(file)}: '{escape(pattern)}' must map to a name, a list of names, an object of names and "
                    "their shares, or null; and with no more `*` than it has itself."
                )
            self._rules[pattern] = re.compile("(.+?)".join(map(re.escape, pattern.split("*")))), shares

    def idle_patterns(self, view: ModelView) -> list[str]:
        return [pattern for pattern, (rule, _) in self._rules.items() if not any(map(rule.fullmatch, view.weights))]

    def dropped(self, view: ModelView) -> list[str]:
        return [name for name in view.weights if not self._targets(name)]

    def apply(self, view: ModelView, shapes: Shapes) -> ModelView:
        """The first rule that matches a whole name counts. Other names stay."""
        renamed = replace(view, weights={}, dtypes={}, frozen=set(), buffers=set(), optimizer=None)
        for name, tensor in view.weights.items():
            for target, part in self._parts(name, tensor, shapes).items():
                if target in renamed.weights:
                    raise UsageError(f"--rename gives two tensors the name {escape(target)}.")
                renamed.weights[target] = part
                renamed.dtypes[target] = view.as_trained(name).dtype
                if name in view.frozen:
                    renamed.frozen.add(target)
                if name in view.buffers:
                    renamed.buffers.add(target)
        return renamed

    def _targets(self, name: str) -> dict[str, int | None]:
        """The new names of a tensor, each with its share of the rows if the rule gives one."""
        for rule, shares in self._rules.values():
            if match := rule.fullmatch(name):
                return {_fill(target, match.groups()): share for target, share in shares.items()}
        return {name: None}

    def _parts(self, name: str, tensor: LazyTensor, shapes: Shapes) -> dict[str, LazyTensor]:
        shares = self._targets(name)
        if len(shares) < 2:
            return dict.fromkeys(shares, tensor)
        known = shapes() if None in shares.values() else {}
        weights = [share or (known[target][0] if known.get(target) else 1) for target, share in shares.items()]
        rows = tensor.shape[0] if tensor.shape else 0
        if not rows or any(rows * weight % sum(weights) for weight in weights):
            what = f"the {rows} rows of {escape(name)}"
            raise CheckpointError(
                f"--rename cannot cut {what} in the proportions {weights}. "
                "Give each new name its number of rows, or pass --config."
            )
        parts: dict[str, LazyTensor] = {}
        offset = 0
        for target, weight in zip(shares, weights, strict=True):
            parts[target] = StridedView(tensor, offset, (rows * weight // sum(weights), *tensor.shape[1:]))
            offset += parts[target].numel
        return parts


def _shares(targets: Any) -> dict[str, int | None] | None:
    """A rule's right side as names with their shares, or None if it is malformed."""
    if isinstance(targets, dict):
        return targets if all(type(share) is int and share > 0 for share in targets.values()) else None
    if targets is None:
        return {}
    names = targets if isinstance(targets, list) else [targets]
    return dict.fromkeys(names) if all(isinstance(name, str) for name in names) else None


def _fill(target: str, captured: tuple[str, ...]) -> str:
    first, *rest = target.split("*")
    return first + "".join(text + tail for text, tail in zip(captured, rest, strict=False))
