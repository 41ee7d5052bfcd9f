"""Many entries to a process. The libraries are imported only there, where the fork server has them ready."""

import gc
import json
import tempfile
from pathlib import Path

from tests.support.ranks import RanksFailed, run_ranks


def entries():
    from tests.zoo.architectures import architectures
    from tests.zoo.methods import METHODS

    return [*architectures(), *sorted(METHODS)]


def run_batch(names):
    """Each one's name, verdict and detail. An entry that ends its process fails, and a new one takes the rest."""
    with tempfile.TemporaryDirectory() as folder:
        (record := Path(folder, "verdicts")).touch()
        try:
            run_ranks(_try_each, 1, names, record, deadline=30 + 10 * len(names))
            reason = None
        except (RanksFailed, TimeoutError) as error:
            reason = str(error).partition("\n")[0]
        verdicts = [tuple(json.loads(line)) for line in record.read_text().splitlines()]
    if reason is None or not (rest := names[len(verdicts) :]):
        return verdicts
    return [*verdicts, (rest[0], "FAILED", reason), *run_batch(rest[1:])]


def _try_each(names, record):
    from tests.zoo.trial import run_trial

    for name in names:
        verdict = run_trial(name)
        with record.open("a") as file:
            print(json.dumps(verdict), file=file)
        gc.collect()
        gc.freeze()  # DeepSpeed collects garbage many times as it starts, and each model's code adds to the work.
