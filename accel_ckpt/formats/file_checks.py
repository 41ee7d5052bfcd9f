"""What one file can tell about its own health, without a manifest."""

from collections.abc import Container, Sequence

from accel_ckpt.errors import UnsupportedError
from accel_ckpt.formats.names import DCP_SUFFIX, TORCH_SUFFIXES
from accel_ckpt.formats.placeholders import refuse_placeholder
from accel_ckpt.formats.records import Record
from accel_ckpt.formats.safetensors import is_safetensors, read_safetensors
from accel_ckpt.formats.text import read_json
from accel_ckpt.formats.torch_archive.read import is_legacy, read_torch_file
from accel_ckpt.formats.torch_archive.zips import read_directory, starts_like_a_zip
from accel_ckpt.location import Location, expecting

_TORCH_SUFFIXES = (*TORCH_SUFFIXES, ".pkl")


def check_structure(file: Location, proved: Container[tuple[str, str]] = ()) -> bool:
    """Raises if the file is damaged. Returns whether checksums of its own proved every byte of its data.

    `proved` names the files and records whose CRCs the caller has just seen hold.
    """
    if file.name.endswith(".safetensors") or is_safetensors(file):
        read_safetensors(file)
    elif file.name.endswith(".json"):
        read_json(file)
    elif file.name.endswith(DCP_SUFFIX):
        refuse_placeholder(file)  # Its chunks are found through the folder's metadata.
    elif file.name.endswith(_TORCH_SUFFIXES) or is_legacy(file) or starts_like_a_zip(file):
        records = _records_in(file)
        unproved = [record for record in records if (str(file), record.name) not in proved]
        with expecting(record.span(turn, turn + 1) for turn, record in enumerate(unproved)):
            for record in unproved:
                record.check()
        return bool(records) and all(record.crc is not None for record in records)
    return False


def _records_in(file: Location) -> Sequence[Record]:
    try:
        return read_torch_file(file).records
    except UnsupportedError:  # Only torch understands its pickle. A zip's checksums can be tested all the same.
        return [] if is_legacy(file) else read_directory(file)
