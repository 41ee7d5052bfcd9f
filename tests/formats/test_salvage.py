"""What a scan of a damaged torch archive keeps, in both orders in which torch has written its storages."""

import zipfile

import pytest
import torch

from accel_ckpt.formats.torch_archive.salvage import proved_records
from accel_ckpt.location import LocalPath
from tests.support import files

ORDERS = pytest.mark.parametrize("order", [int, str], ids=["as numbers", "as text"])


def content_of(key):
    return f"storage {key:04}".encode()


def archive(folder, count, order):
    """torch's own writer, given the storages in this order. Up to 2.6, torch.save sorts their names as text."""
    file = folder / "state.pt"
    writer = torch._C.PyTorchFileWriter(str(file))
    for key in sorted(range(count), key=order):
        writer.write_record(f"data/{key}", content_of(key), len(content_of(key)))
    writer.write_end_of_file()
    return file


def kept_from(file):
    records = {name: record for name, record in proved_records(LocalPath(file)).items() if name.startswith("data/")}
    kept = {int(name.removeprefix("data/")): record.content() for name, record in records.items()}
    assert kept == {key: content_of(key) for key in kept}
    return set(kept)


def header_of(file, key):
    with zipfile.ZipFile(file) as opened:
        return opened.getinfo(f"state/data/{key}").header_offset


@ORDERS
@pytest.mark.parametrize("count", [3, 11, 36, 120])
def test_a_flipped_bit_costs_one_storage(tmp_path, count, order):
    file = archive(tmp_path, count, order)
    files.flip_bit(file, file.read_bytes().index(content_of(2)))
    assert kept_from(file) == set(range(count)) - {2}


@ORDERS
@pytest.mark.parametrize(("count", "first_lost"), [(12, 5), (36, 21), (120, 105), (120, 9)])
def test_a_file_that_is_cut_short_keeps_all_before_the_cut(tmp_path, count, first_lost, order):
    file = archive(tmp_path, count, order)
    files.splice(file, header_of(file, first_lost), None)
    assert kept_from(file) == {key for key in range(count) if order(key) < order(first_lost)}


@ORDERS
@pytest.mark.parametrize("renamed", [1, 2, 9, 10, 19, 20])
def test_no_storage_is_kept_under_a_flipped_name(tmp_path, renamed, order):
    """It is the last one left, so only the storage before it can show the fault."""
    file = archive(tmp_path, 100, order)
    following = min((key for key in range(100) if order(key) > order(renamed)), key=order)
    whole = file.read_bytes()[: header_of(file, following)]
    digit = whole.index(b"data/", header_of(file, renamed)) + len("data/")
    for at in range(digit, digit + len(str(renamed))):
        for bit in (1, 2, 4, 8):
            file.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            assert renamed not in kept_from(file)
