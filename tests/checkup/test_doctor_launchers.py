"""`doctor` finds the launcher's arguments however Python was started."""

from types import SimpleNamespace

import psutil
import pytest

from accel_ckpt.checkup.launchers import launcher_of_this_rank


@pytest.mark.parametrize(
    ("start", "seconds"),
    [
        ("/bin/torchrun", 300),
        ("-m torch.distributed.run", 300),
        ("-W ignore -m torch.distributed.run", 300),
        ("-Wmodule -X utf8 -um torch.distributed.run", 300),
        ("-uW ignore -mtorch.distributed.run", 300),
        ("--check-hash-based-pycs never -u /bin/torchrun", 300),
        ("-W ignore submit.py torchrun", 30),
    ],
)
def test_pythons_own_options_are_passed_over(monkeypatch, start, seconds):
    from torch.distributed.run import get_args_parser

    if "--shutdown-timeout" not in get_args_parser().format_help():
        pytest.skip("This torchrun has a fixed limit.")
    parent = SimpleNamespace(cmdline=f"python {start} --shutdown-timeout 300 train.py".split)
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [parent])
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    assert launcher_of_this_rank().seconds == seconds
