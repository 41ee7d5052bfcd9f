"""DeepSpeed gives experts optimizer groups of their own, so one training has other groups with and without them."""

from dataclasses import replace
from typing import Any

from accel_ckpt.view import Groups, OptimizerView, ParameterGroup

_MARKS = ("moe", "name")


def regrouped(saved: OptimizerView, live: Groups, live_options: list[dict[str, Any]]) -> OptimizerView:
    """In the live groups, if experts are all that makes them differ. Else as it is."""
    has_experts = any(options.get("moe") for options in (*live_options, *(group.options for group in saved.groups)))
    trained = {name for names in live for name in names}
    if not has_experts or not saved.slots.keys() <= trained <= {n for group in saved.groups for n in group.names}:
        return saved
    groups = []
    for names in live:
        sources = [group.options for group in saved.groups if not set(names).isdisjoint(group.names)]
        options = [{key: value for key, value in source.items() if key not in _MARKS} for source in sources]
        if any(other != options[0] for other in options):
            return saved
        groups.append(ParameterGroup(names, options[0] if options else {}))
    return replace(saved, groups=groups)
