import os
from importlib.metadata import version
from platform import python_version

import pytest
from hypothesis import settings
from packaging.version import Version

os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        library, release, reason = mark.args
        installed = python_version() if library == "python" else version(library)
        if Version(installed) < Version(release):
            pytest.skip(f"{library} {installed}: {reason}")
