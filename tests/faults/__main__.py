import sys
import tempfile
from pathlib import Path

from .campaign import Campaign
from .subjects import SUBJECTS

if __name__ == "__main__":
    failed = False
    for subject in sys.argv[1:] or SUBJECTS:
        with tempfile.TemporaryDirectory() as work:
            campaign = Campaign(subject, Path(work))
            outcomes = campaign.tally(campaign.faults())
        print(f"{subject}: {outcomes.total()} points, {dict(outcomes)}", flush=True)
        failed |= subject != "stock" and outcomes["sound"] < outcomes.total()
    sys.exit(failed)
