"""Looking at files, and harming them as disks, networks and people do."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

from accel_ckpt.store.journal import JOURNAL

DATA = Path(__file__).parent.parent / "data"


def tree(folder):
    """Without a run's journal, which every job adds to."""
    paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file() and not path.name.startswith(JOURNAL))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def names(folder):
    """What a run's folder holds beside its journal."""
    return sorted(path.name for path in Path(folder).iterdir() if not path.name.startswith(JOURNAL))


def manifest_of(folder):
    return json.loads((folder / "accel_ckpt.json").read_text())


def shard(folder, rank, kind="optim"):
    (found,) = folder.rglob(f"*zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt")
    return found


def records(file):
    """Each storage of a torch archive as (offset, size), found by Python's zipfile."""
    content = file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        entries = [entry for entry in archive.infolist() if "/data/" in entry.filename]
    return [
        (e.header_offset + 30 + sum(struct.unpack_from("<2H", content, e.header_offset + 26)), e.file_size)
        for e in entries
    ]


def largest_record(file):
    return max(records(file), key=lambda record: record[1])


def splice(file, start, stop, replacement=b""):
    content = file.read_bytes()
    file.write_bytes(content[:start] + replacement + (content[stop:] if stop is not None else b""))


def flip_bit(file, offset=None):
    if offset is None:
        offset = largest_record(file)[0] + 1 if zipfile.is_zipfile(file) else file.stat().st_size - 2
    splice(file, offset, offset + 1, bytes([file.read_bytes()[offset] ^ 1]))


def cut_short(file):
    splice(file, file.stat().st_size // 2, None)


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


def sample(name, folder):
    """A copy that a test may harm. `name` is a DeepSpeed sample's, or a path below the data folder."""
    return shutil.copytree(DATA / name / "checkpoint" if name.startswith("ds") else DATA / name, folder / "sample")
