import uuid

import pytest

from accel_ckpt.store.remote import base
from tests.support.servers import s3_server


@pytest.fixture(scope="package")
def s3():
    with s3_server() as environment:
        yield environment


@pytest.fixture
def driver(s3, monkeypatch):
    """s3fs itself, to look at a bucket without our code."""
    import s3fs

    monkeypatch.setattr(base, "PAUSES", (0, 0, 0))
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def bucket(driver):
    driver.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"
