import argparse
import sys
import tempfile
from pathlib import Path

from . import IN_MEMORY
from .campaign import Campaign
from .subjects import SUBJECTS

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("subjects", nargs="*", help=f"any of {', '.join(SUBJECTS)}; default: all")
    parser.add_argument("--points", type=int, default=sys.maxsize, help="a seeded sample of this many for each")
    parser.add_argument("--dir", default=IN_MEMORY, help="where the runs lie, such as on a real mount")
    args, failed = parser.parse_args(), False
    for subject in args.subjects or SUBJECTS:
        with tempfile.TemporaryDirectory(dir=args.dir, ignore_cleanup_errors=True) as work:
            campaign = Campaign(subject, Path(work))
            outcomes = campaign.tally(campaign.sample(args.points))
        print(f"{subject}: {outcomes.total()} of {len(campaign.faults())} points, {dict(outcomes)}", flush=True)
        failed |= subject != "stock" and outcomes["sound"] < outcomes.total()
    sys.exit(failed)
