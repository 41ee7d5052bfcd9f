"""The formats that we read. A new one is a `Reader` and its entry in `READERS`."""

from accel_ckpt.errors import DamageError, UnsupportedError
from accel_ckpt.formats.dcp.reader import DcpReader
from accel_ckpt.formats.distributed_safetensors import DistributedSafetensorsReader
from accel_ckpt.formats.rank_files.reader import RankFilesReader
from accel_ckpt.formats.reader import Reader
from accel_ckpt.formats.state_dict import StateDictReader
from accel_ckpt.formats.zero.shards import ZeroReader
from accel_ckpt.location import Location

READERS: list[type[Reader]] = [ZeroReader, RankFilesReader, DistributedSafetensorsReader, DcpReader, StateDictReader]
"""The first that detects a location reads it."""


def reader_for(location: Location, key: str | None = None) -> Reader:
    """A location that no format detects is tried as a state dict, which is recognized by its content."""
    return next((reader for reader in READERS if reader.detect(location)), StateDictReader)(location, key)


def model_keys(location: Location) -> list[str]:
    try:
        return reader_for(location).models()
    except (DamageError, UnsupportedError):  # Whatever reads the model reports this, along with any other fault.
        return []


def is_part(name: str) -> bool:
    """Whether a file of this name is one of several that make their folder a model."""
    return any(reader.PARTS and reader.PARTS.fullmatch(name) for reader in READERS)
