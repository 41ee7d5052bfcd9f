"""python -m tests.hunt [PATTERN]: rehearses the set-ups whose names match, and prints the table."""

import argparse
import os
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torchao would compile its optimizers for minutes.

from tests.hunt.setups import NEED_A_SERVER, SETUPS, TRAINERS, save_models
from tests.support.ranks import RanksFailed, run_ranks
from tests.support.rehearsals import rehearse

UNTRAINABLE = "does not train here"


def unlisted_trainers():
    """Those that the installed TRL defines, and no set-up names."""
    files = Path(find_spec("trl").origin).parent.rglob("*.py")
    defined = {name for file in files for name in re.findall(r"^class ([A-Z]\w*Trainer)\(", file.read_text(), re.M)}
    return sorted(defined - {each.trainer.rpartition(".")[2] for each in TRAINERS.values()} - set(NEED_A_SERVER))


def outcome(setup, folder):
    """A failure counts against us only if the script trains without accel_ckpt."""
    found = rehearse(setup, folder / "models", folder / "run")
    if found.difference:
        return f"{found.difference.thing} differ at step {found.difference.step}", found.summary
    if still := [note for note in found.notes if "did not change in steps" in note]:
        return "does not learn", still[0]
    if found.ok:
        return found.result, ""
    try:
        run_ranks(setup, 1, folder / "models", Path(tempfile.mkdtemp(dir=folder)))
    except RanksFailed as error:
        return UNTRAINABLE, "\n".join(str(error).strip().splitlines()[-3:])
    return found.result, found.summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression, such as "GRPO|galore"')
    pattern, results = parser.parse_args().pattern, {}
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder, "models"))
        for name in (name for name in SETUPS if re.search(pattern, name)):
            results[name], details = outcome(SETUPS[name], Path(folder))
            print(f"{name}: {results[name]}", flush=True)
            if details:
                print(details, file=sys.stderr, flush=True)
    print("\n| Result | Set-ups |\n|---|---|")
    for result in dict.fromkeys(results.values()):
        print(f"| {result} | {'; '.join(name for name in results if results[name] == result)} |")
    print(f"| needs a server | {'; '.join(NEED_A_SERVER)} |")
    if unlisted := unlisted_trainers():
        print(f"| has no set-up | {'; '.join(unlisted)} |")
    sys.exit(bool(unlisted or set(results.values()) - {"exact", UNTRAINABLE}))
