"""The output folder of a command, which appears whole or not at all."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from accel_ckpt.errors import CheckpointError, UsageError, escape, first_few, reporting_os_errors
from accel_ckpt.formats.names import SHARD_NUMBER, TORCH_SUFFIXES
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store import disk
from accel_ckpt.store.destination import Destination
from accel_ckpt.store.folder import CLAIM, REMOVING, STAGING, Form, form_of
from accel_ckpt.store.remote.addresses import Address, refuse_scp_address
from accel_ckpt.store.remote.buckets import BucketPath, is_bucket
from accel_ckpt.store.remote.scratch import scratch_folder
from accel_ckpt.store.remote.staged import BucketOutput, clear_interrupted
from accel_ckpt.store.transaction import begin, hidden_name

if TYPE_CHECKING:
    from accel_ckpt.store.remote.hub import HubPath

Outdated = Callable[[Location], Iterable[str]]
"""Given the target folder, returns the files in it that the output replaces."""
_IN_EVERY_REPOSITORY = ".gitattributes"
_FILE_SUFFIXES = {*TORCH_SUFFIXES, *".safetensors .gguf .onnx .pkl .npz .h5 .json .zip .tar .gz .tgz .zst .xz".split()}


def require_a_folders_name(target: Location, typed: Address, source: Location | None = None) -> None:
    """Refuses an output that is named like a file or like another machine's folder.

    A suffix is fine if `source` is a folder with the same one, as Lightning's `.ckpt` may be.
    """
    refuse_scp_address(typed)
    suffix = Path(target.name).suffix.lower()
    if suffix not in _FILE_SUFFIXES or os.fspath(typed).endswith("/") or target.is_dir():
        return
    if not (source and source.name.lower().endswith(suffix) and source.is_dir()):
        raise UsageError(
            f"{escape(target)} is named like a file, but the output is a folder. "
            "Name a folder, or end this name with a slash."
        )


def weights_files_in(folder: Location, stem: str) -> list[str]:
    """The files of an earlier output with this stem: one safetensors file, or shards and their index."""
    pattern = re.compile(rf"{stem}({SHARD_NUMBER})?\.safetensors(\.index\.json)?")
    return list(filter(pattern.fullmatch, folder.names()))


def staging_of(target: Path) -> Path:
    """The staging folder of an output that another rank has begun."""
    target = target.resolve()
    return target / STAGING if target.is_dir() else target.with_name(hidden_name(target))


@contextmanager
def output_at(target: Location, outdated: Outdated | None = None, force: bool = False) -> Iterator[Destination]:
    """Yields a folder to write into, whose files reach `target` when the block ends without an error.

    Without `outdated`, the target must be empty.
    """
    require_no_upload(target)
    if isinstance(target, LocalPath):
        with output_on_disk(target, outdated, force) as staging:
            yield staging
    elif is_bucket(target):
        clear_interrupted(target)
        to_delete = _to_replace(target.fresh(), outdated, force)
        output = BucketOutput(target)
        try:
            yield output.begin()
            output.publish(to_delete)
        except BaseException:
            output.discard()
            raise
    elif isinstance(target, BucketPath):
        to_delete = _to_replace(target, outdated, force)
        # The Hub wants a file's hash before its bytes.
        with reporting_os_errors("write", target), scratch_folder() as staging:
            yield staging
            cast("HubPath", target).commit(staging, disk.files_below(staging), to_delete)
    else:
        raise UsageError(f"{escape(target)} is on a web server, which can only be read. Use a bucket or a folder.")


def require_no_upload(target: Location) -> None:
    """Refuses a folder that a job is uploading to. A mirror has no lock, and the job would overwrite the output."""
    if form_of(target) is Form.INCOMPLETE and any(name.startswith((CLAIM, REMOVING)) for name in target.names()):
        raise CheckpointError(
            f"A job may be uploading to {escape(target)}, or `prune` removing it. Name another folder, or first "
            "clear this one away with `accel-ckpt prune --incomplete`."
        )


@contextmanager
def output_on_disk(target: LocalPath, outdated: Outdated | None, force: bool) -> Iterator[Path]:
    """`output_at` for a local folder. A new one is committed by one rename; into an existing one, files move."""
    with reporting_os_errors("write", target):
        to_delete, folder = _to_replace(target, outdated, force), target.path.resolve()
        with begin(folder, hide_in=folder.parent, is_checkpoint=False) as transaction:
            yield transaction.staging
            transaction.publish(to_delete)


def _to_replace(target: Location, outdated: Outdated | None, force: bool) -> list[str]:
    """The files that the output replaces. Raises if there are any and `force` is not given."""
    if target.is_file():
        raise UsageError(f"{escape(target)} is a file. Name a folder to write into.")
    if not set(target.names()) - {STAGING, _IN_EVERY_REPOSITORY}:
        return []
    if outdated is None:
        raise CheckpointError(f"{escape(target)} is not empty. Name a new folder.")
    to_delete = sorted(outdated(target))
    if to_delete and not force:
        raise CheckpointError(f"{escape(target)} already holds {first_few(to_delete)}. Pass --force to replace that.")
    return to_delete
