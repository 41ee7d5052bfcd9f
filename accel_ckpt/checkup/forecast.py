"""What a save of a model of a given size would cost, from the rates that each rank has measured."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accel_ckpt.checkup import grace
from accel_ckpt.checkup.findings import Finding
from accel_ckpt.errors import UsageError, size_text

_STATE_BYTES, _COPY_BYTES = 12, 2
"""For each parameter: an fp32 master and AdamW's two moments; and bf16 in the unsharded copy."""
_LONG_STALL_SECONDS = 60
_SCALES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
Measured = Sequence[dict[str, Any]]


def parse_count(text: object) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:E\+?\d\d?)?)([KMBT]?)", str(text).strip().upper())
    if not match or (count := round(float(match[1]) * _SCALES[match[2]])) < 1:
        raise UsageError(f"`params` is a number of parameters, such as 70B or 350M, not {text!r}.")
    return count


def forecast(count: int, ranks: Measured) -> Iterator[tuple[str, Finding]]:
    """The slowest or smallest rank decides."""
    parts: list[tuple[str, Callable[[int, Measured], Finding], set[str]]] = [
        ("stall", _stall, {"copy_rate", "write_rate"}),
        ("host memory", _host_memory, {"memory"}),
        ("disk", _disk, {"free", "sharers"}),
        ("grace", _grace, {"copy_rate", "write_rate"}),
    ]
    for name, part, needs in parts:
        if all(needs <= rank.keys() for rank in ranks):
            yield f"forecast: {name}", part(count, ranks)
        else:
            yield f"forecast: {name}", Finding("skip", "A measurement is missing.", "Fix the failures above.")


def _least(name: str, ranks: Measured) -> float:
    return min(float(rank[name]) for rank in ranks)


def _shard(count: int, ranks: Measured) -> float:
    return count * _STATE_BYTES / len(ranks)


def _stall(count: int, ranks: Measured) -> Finding:
    shard = _shard(count, ranks)
    converting = count * _COPY_BYTES / _least("write_rate", ranks)
    copying = shard / _least("copy_rate", ranks)
    detail = (
        f"Assuming {count:,} parameters, AdamW and fp32 masters, sharded over this job's {len(ranks)} ranks, each has "
        f"{size_text(shard)}. Training stalls for {_saving(count, ranks):,.1f} s, and {converting:,.1f}"
        f" s more for a bf16 unsharded copy; with background=True, for {copying:,.1f} s."
    )
    if copying > _LONG_STALL_SECONDS:
        return Finding(
            "warn", detail, "Run doctor on as many ranks as the job has. If it has no more, save less often."
        )
    return Finding("pass", detail)


def _saving(count: int, ranks: Measured) -> float:
    """A blocking save copies from the device, and then writes."""
    return _shard(count, ranks) * (1 / _least("write_rate", ranks) + 1 / _least("copy_rate", ranks))


def _host_memory(count: int, ranks: Measured) -> Finding:
    shard, free = _shard(count, ranks), _least("memory", ranks)
    detail = f"A background save needs {size_text(shard)} for each rank, which has {size_text(free)}."
    if shard > free:
        return Finding("warn", detail, "Saves will block. For background saves, use more memory or more nodes.")
    return Finding("pass", detail)


def _disk(count: int, ranks: Measured) -> Finding:
    copy, shard = count * _COPY_BYTES, _shard(count, ranks)
    sizes = [shard * rank["sharers"] + (0 if number else copy) for number, rank in enumerate(ranks)]
    fullest = max(range(len(ranks)), key=lambda number: sizes[number] / max(ranks[number]["free"], 1))
    size, free = sizes[fullest], ranks[fullest]["free"]
    detail = (
        f"A checkpoint takes {size_text(shard * len(ranks) + copy)} with its unsharded copy. The fullest folder gets "
        f"{size_text(size)} of it and has {size_text(free)} free: room for {free // size:,.0f}."
    )
    if free < 2 * size:
        return Finding("fail", detail, "Make room for two at least: the last one stays until the next is whole.")
    return Finding("pass", detail)


def _grace(count: int, ranks: Measured) -> Finding:
    seconds = _saving(count, ranks)
    seen = [rank["grace"] for rank in ranks if "grace" in rank]
    allowed = min(seen, default=grace.USUAL_SECONDS)
    detail = f"A save after SIGTERM takes {seconds:,.1f} s of the {'' if seen else 'assumed '}{allowed} s."
    remedy = ranks[0].get("grace remedy", grace.REMEDY)
    if seconds > allowed:
        return Finding("fail", f"{detail} The steps since the last checkpoint would be lost.", remedy)
    if seconds > allowed / 2:
        return Finding("warn", f"{detail} The step that is under way has to end first.", remedy)
    return Finding("pass", detail)
