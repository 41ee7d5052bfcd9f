"""python -m tests.zoo [PATTERN]: tries the entries whose names match, and prints the score and each exception."""

import argparse
import os
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.ranks import run_ranks
from tests.zoo.batches import entries, run_batch

ENTRIES_IN_A_PROCESS = 25


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression, such as Llama or ^peft")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 4), help="processes at a time")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    (names,) = run_ranks(entries, 1)
    names = [name for name in names if re.search(options.pattern, name)]
    if not names:
        parser.error(f"No entry matches {options.pattern}.")
    batches = [names[start : start + ENTRIES_IN_A_PROCESS] for start in range(0, len(names), ENTRIES_IN_A_PROCESS)]
    scores = {"architectures": Counter(), "PEFT": Counter()}
    with ThreadPoolExecutor(options.jobs) as pool:
        for verdicts in pool.map(run_batch, batches):
            for name, kind, detail in verdicts:
                scores["PEFT" if name.startswith("peft-") else "architectures"][kind] += 1
                if detail:
                    print(f"{kind:9}{name}: {detail}", flush=True)
            print(f"{sum(score.total() for score in scores.values())} of {len(names)}, up to {name}", file=sys.stderr)
    for group, score in scores.items():
        print(f"{group}: {score.total()} tried", *(f"{count} {kind}" for kind, count in score.most_common()), sep=", ")
    return any(score["FAILED"] for score in scores.values())


if __name__ == "__main__":
    sys.exit(main())
