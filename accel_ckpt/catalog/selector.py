"""`RUN@400`, `RUN@best`, `RUN@min:METRIC` and `RUN@max:METRIC`: one checkpoint of a run."""

import os
import re

from accel_ckpt.catalog.best import best_in, metric_names, require_metric
from accel_ckpt.catalog.catalog import Catalog
from accel_ckpt.catalog.entry import Entry
from accel_ckpt.catalog.rules import parse_best
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.location import relative_to
from accel_ckpt.store.remote.addresses import Address, address_below, is_url, locate

_SELECTOR = re.compile(r"(.+?)@(?:(\d{1,18}|best)/*|((?:min|max):.+))", re.DOTALL | re.ASCII)
_HUB_REPOSITORY = re.compile(r"hf://((datasets|spaces|models)/)?[^/@]+(/[^/@]+)?")
"""An `@` straight after it names a revision."""


def may_select(address: Address) -> bool:
    """Whether the address looks like a selector. It does not check whether a path of that name exists."""
    return bool((match := _SELECTOR.fullmatch(os.fspath(address))) and not _HUB_REPOSITORY.fullmatch(match[1]))


def selected(address: Address) -> Address:
    """Resolves a selector to its checkpoint's address. Any other address, or a path that exists, is left as it is."""
    match = _SELECTOR.fullmatch(os.fspath(address))
    if not (match and may_select(address)) or _exists(address):
        return address
    run, selector = match[1], match[2] or match[3]
    catalog = Catalog.read(locate(run))
    return address_below(run, relative_to(catalog.folder, _choose(catalog, selector).folder))


def _exists(address: Address) -> bool:
    if is_url(address):
        without_query = os.fspath(address).partition("?")[0]
        path = without_query.partition("://")[2].partition("/")[2]
        if "@" not in path:  # The `@` follows a bucket's name or a query.
            return False
    location = locate(address)
    return location.is_dir() or location.is_file()


def _choose(catalog: Catalog, selector: str) -> Entry:
    if selector.isdecimal():
        return catalog.at_step(int(selector))
    if selector != "best":
        rule = parse_best(selector)
        require_metric(catalog, rule.metric)
        if found := best_in(catalog, rule):
            return found
        raise UsageError(f"In {escape(catalog.folder)}, '{escape(rule.metric)}' is NaN or from after a divergence.")
    if (best := best_in(catalog)) is None:
        raise UsageError(
            f"Nothing says which checkpoint in {escape(catalog.folder)} is the best. Name a metric, as in "
            f"RUN@min:METRIC or RUN@max:METRIC. They have: {first_few(metric_names(catalog), 20) or 'none'}. "
            "To record one, save with `metrics=`, or run `accel-ckpt score`."
        )
    return best
