"""`doctor`: hands its work to a new interpreter.

The checks are forked, and CUDA does not work in a fork of a process that has asked for it, if only with
`torch.cuda.is_available()`. Nothing tells whether the caller has, so the caller is never forked.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path

from accel_ckpt.checkup import forecast
from accel_ckpt.checkup.findings import Checkup
from accel_ckpt.errors import NOT_INSTALLED, CheckpointError, UnsupportedError, UsageError
from accel_ckpt.store.remote.addresses import Address, local_path, mirror_address
from accel_ckpt.training.config import Config

# multiprocessing's own ways to start an interpreter would import the caller's script in it.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from accel_ckpt.checkup.process import main; main(int(sys.argv[1]))"


def doctor(folder: Address, *, mirror: Address | None = None, params: int | float | str | None = None) -> Checkup:
    """Checks that checkpoints work here: the libraries, memory, network and folder, and a tiny job on each back end.

    Call it before the Accelerator is made: alone, or on every rank of a launch. The checks run in new processes, which
    get the caller's environment variables and `sys.path`. It works in a temporary sub-folder, and removes all that it
    made. A check that raises, crashes or stalls is reported as failed.

    Args:
        folder: Where the job would keep its checkpoints.
        mirror: A folder or a bucket's URL, for a round trip.
        params: A model's number of parameters, such as "70B", for a forecast of what its saves cost.

    Returns:
        A `Checkup`, the same on all ranks.

    Raises:
        CheckpointError: If the call is wrong, or the process that starts the checks dies.

    Example:
        >>> for check in accel_ckpt.doctor("/shared/runs", params="70B").checks:
        ...     print(check.result, check.name, check.detail)
    """
    with examined(folder, mirror, params) as report:
        return report


@contextmanager
def examined(folder: Address, mirror: Address | None, params: int | float | str | None) -> Iterator[Checkup]:
    """`doctor`, with a block in which to print the report.

    No rank leaves the block before all have run it, because a launcher ends them all once one has exited with 1.
    """
    top = local_path(folder).absolute()
    count = None if params is None else forecast.parse_count(params)
    if mirror is not None:
        Config(mirror=mirror)  # It refuses what a job would refuse.
        mirror = mirror_address(mirror)
    if not find_spec("torch"):
        raise UnsupportedError(f"doctor needs torch, {NOT_INSTALLED}: pip install torch.")
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        raise UsageError("doctor starts ranks of its own. Call it before the Accelerator is made.")
    with _in_a_new_process(top, mirror, count) as report:
        yield report


@contextmanager
def _in_a_new_process(top: Path, mirror: Address | None, count: int | None) -> Iterator[Checkup]:
    ours, theirs = Pipe()
    with theirs:
        line = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
        # What libraries print goes to standard error, so that the report stands alone.
        process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
    try:
        try:
            ours.send((top, mirror, count))
            report = ours.recv()
        except (EOFError, ConnectionError) as error:
            status = process.wait()
            raise CheckpointError(
                f"doctor's process ended with status {status} and no report. See its output above, "
                f"and remove any accel_ckpt-doctor-* that is left in {top}."
            ) from error
        yield report
    finally:
        ours.close()  # If it is still at work, it now stops and clears up.
        process.wait()
