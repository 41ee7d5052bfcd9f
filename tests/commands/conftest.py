from functools import cache

import pytest

from tests.support.runs import KINDS, sample_run


@pytest.fixture(scope="package")
def samples(tmp_path_factory):
    return cache(lambda kind: sample_run(kind, tmp_path_factory.mktemp("sample") / "run"))


@pytest.fixture(params=KINDS)
def run(request, samples, tmp_path):
    return samples(request.param).copied_to(tmp_path / "my run [1] $(x)")


@pytest.fixture
def ours(samples, tmp_path):
    return samples("ours").copied_to(tmp_path / "run")


@pytest.fixture
def plain(samples, tmp_path):
    return samples("plain Trainer").copied_to(tmp_path / "plain")
