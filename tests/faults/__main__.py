import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from tests.support.runs import KINDS, sample_run
from tests.support.servers import s3_server

from . import IN_MEMORY, bucket_prunes, prunes
from .campaign import Campaign
from .subjects import SUBJECTS

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("subjects", nargs="*", help=f"any of {', '.join(SUBJECTS)}, prune, prune-bucket; default: all")
    parser.add_argument("--points", type=int, default=sys.maxsize, help="a seeded sample of this many for each")
    parser.add_argument("--dir", default=IN_MEMORY, help="where the runs lie, such as on a real mount")
    args, failed = parser.parse_args(), False
    for kind, mount in product(KINDS, (None, "mountpoint-s3")) if "prune" in (args.subjects or ["prune"]) else ():
        with tempfile.TemporaryDirectory(dir=args.dir) as work:
            outcomes, points = prunes.campaign(sample_run(kind, Path(work, "run")), Path(work), mount, args.points)
        print(f"prune, {kind}, {mount or 'disk'}: {outcomes.total()} of {points} points, {dict(outcomes)}", flush=True)
        failed |= outcomes.keys() != {"sound"}
    for kind in KINDS if "prune-bucket" in (args.subjects or ["prune-bucket"]) else ():
        with tempfile.TemporaryDirectory(dir=args.dir) as work, s3_server() as s3:
            outcomes, points = bucket_prunes.campaign(sample_run(kind, Path(work, "run")), Path(work), s3, args.points)
        print(f"prune, {kind}, bucket: {outcomes.total()} of {points} points, {dict(outcomes)}", flush=True)
        failed |= outcomes.keys() != {"sound"}
    for subject in (name for name in args.subjects or SUBJECTS if not name.startswith("prune")):
        with tempfile.TemporaryDirectory(dir=args.dir, ignore_cleanup_errors=True) as work:
            campaign = Campaign(subject, Path(work))
            outcomes = campaign.tally(campaign.sample(args.points))
        print(f"{subject}: {outcomes.total()} of {len(campaign.faults())} points, {dict(outcomes)}", flush=True)
        failed |= subject != "stock" and outcomes["sound"] < outcomes.total()
    sys.exit(failed)
