"""Every file below a folder, for work that must leave none out."""

from collections.abc import Iterator

from accel_ckpt.errors import CheckpointError, escape
from accel_ckpt.location import Location

_DEPTH = 32
"""Below the 40 links that Linux follows in one path, so that a loop of them is noticed."""


def all_files(folder: Location, above: str = "") -> Iterator[str]:
    """The relative names of all files. Links are followed, and a loop of them raises."""
    if above.count("/") > _DEPTH and folder.is_dir():
        raise CheckpointError(
            f"{escape(folder)} lies more than {_DEPTH} folders deep, as in a loop of links. "
            "Remove the link, or move the folder out of the checkpoint."
        )
    for name in folder.names():
        if (folder / name).is_file():
            yield above + name
        else:
            yield from all_files(folder / name, f"{above}{name}/")
