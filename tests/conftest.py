import compileall
import gc
import os
import sys
from importlib.metadata import version
from platform import python_version

import pytest
from hypothesis import settings
from packaging.version import Version

os.environ.update(HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true", TOKENIZERS_PARALLELISM="false")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    # Many containers set PYTHONDONTWRITEBYTECODE. Each rank and each command would then compile what it imports.
    if sys.dont_write_bytecode:
        for package in ("accel_ckpt", "tests"):
            compileall.compile_dir(session.config.rootpath / package, quiet=2)


def pytest_collection_finish():
    # The libraries are imported by now. Each full garbage collection would look through all of them again.
    gc.freeze()


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        library, release, reason = mark.args
        installed = python_version() if library == "python" else version(library)
        if Version(installed) < Version(release):
            pytest.skip(f"{library} {installed}: {reason}")
