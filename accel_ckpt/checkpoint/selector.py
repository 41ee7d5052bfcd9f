"""`RUN@400`, `RUN@best`, `RUN@min:METRIC` and `RUN@max:METRIC`: one checkpoint of a run."""

import os
import re
from urllib.parse import urlsplit

from accel_ckpt.checkpoint.member import Member
from accel_ckpt.checkpoint.survey import Survey, survey_of
from accel_ckpt.errors import UsageError, escape, first_few
from accel_ckpt.location import relative_to
from accel_ckpt.store.remote.addresses import Address, is_url, local_path, locate
from accel_ckpt.store.retention import parse_best

_SELECTOR = re.compile(r"(.+?)@(?:(\d{1,18}|best)/*|((?:min|max):.+))", re.DOTALL | re.ASCII)
_HUB_REPOSITORY = re.compile(r"hf://((datasets|spaces|models)/)?[^/@]+(/[^/@]+)?")
"""An `@` straight after it names a revision."""


def may_select(address: Address) -> bool:
    """By its text alone."""
    return bool((match := _SELECTOR.fullmatch(os.fspath(address))) and not _HUB_REPOSITORY.fullmatch(match[1]))


def selected(address: Address) -> Address:
    """The checkpoint's own address. A path that exists keeps its meaning."""
    match = _SELECTOR.fullmatch(os.fspath(address))
    if not (match and may_select(address)) or _exists(address):
        return address
    survey = survey_of(locate(run := match[1]))
    below = relative_to(survey.folder, _choose(survey, match[2] or match[3]).folder)
    if not is_url(run):
        return local_path(run) / below
    url = urlsplit(run)
    return url._replace(path=f"{url.path.rstrip('/')}/{below}").geturl()


def _exists(address: Address) -> bool:
    if is_url(address) and urlsplit(os.fspath(address)).query:  # Then the `@` is no part of the path.
        return False
    return (location := locate(address)).is_dir() or location.is_file()


def _choose(survey: Survey, selector: str) -> Member:
    if selector.isdecimal():
        return survey.at_step(int(selector))
    if selector != "best":
        survey.require_metric((rule := parse_best(selector)).metric)
        if found := survey.best_by(rule):
            return found
        raise UsageError(f"In {escape(survey.folder)}, '{escape(rule.metric)}' is NaN or from after a divergence.")
    if survey.best is None:
        raise UsageError(
            f"Nothing says which checkpoint in {escape(survey.folder)} is the best. Name a metric, as in "
            f"RUN@min:METRIC or RUN@max:METRIC. They have: {first_few(survey.metric_names, 20) or 'none'}. "
            "To record one, save with `metrics=`, or run `accel-ckpt score`."
        )
    return survey.best
