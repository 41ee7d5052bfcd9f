"""s3://, gs://, hf:// and whatever else fsspec reaches. Credentials are found by its drivers, in the usual places."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from accel_ckpt.errors import CheckpointError, Kind, UsageError, damaged, escape
from accel_ckpt.store.remote.base import Remote, Transient, refusal, retrying, without_secrets

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


class BucketPath(Remote):
    def __init__(self, url: str) -> None:
        import fsspec

        protocol = url.partition("://")[0]
        try:
            self._files, path = fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except ImportError:
            driver = _DRIVERS.get(protocol, "its fsspec package")
            raise UsageError(f"{protocol}:// needs a driver: pip install {driver}.") from None
        except ValueError as error:
            raise UsageError(f"Cannot use {escape(without_secrets(url))}: {escape(without_secrets(error))}.") from None
        super().__init__(f"{protocol}://", path.rstrip("/"))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Around a block or a function: turns a driver's errors into ours."""
        try:
            yield
        except (CheckpointError, FileNotFoundError, Transient):
            raise
        except Exception as error:  # Each driver has errors of its own.
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise refusal(self, error) from None
            raise Transient(f"{type(error).__name__}: {error}") from None

    def _look(self) -> int | None:
        with suppress(FileNotFoundError), self._asking():
            return _kind_of(self._files.info(self._path))
        return None

    def _list(self) -> list[str]:
        entries = {}
        with suppress(FileNotFoundError), self._asking():
            entries = {entry["name"].rstrip("/"): entry for entry in self._files.ls(self._path, detail=True)}
        below = (path for path in entries if path.lstrip("/") != self._path.lstrip("/"))
        names = {posixpath.basename(path): entries[path] for path in below}
        self._kinds.update({f"{self._path}/{name}": _kind_of(entry) for name, entry in names.items()})
        return [name for name in names if name not in ("", ".", "..")]

    def _fetch(self, offset: int, buffer: memoryview) -> None:
        try:
            with self._asking():
                content = self._files.cat_file(self._path, start=offset, end=offset + len(buffer))
        except FileNotFoundError:
            raise damaged(self, "is missing", kind=Kind.MISSING) from None
        if len(content) != len(buffer):
            raise Transient(f"{len(content):,} of {len(buffer):,} bytes arrived")
        buffer[:] = content

    def write(self, blocks: Callable[[], Iterable[bytes | memoryview]]) -> None:
        """An object store shows the file only once it is whole. `blocks` is called anew for each attempt."""
        try:
            retrying(self, self._asking()(lambda: self._upload(blocks())))
        except FileNotFoundError as error:
            reason = escape(without_secrets(error))
            raise CheckpointError(f"Cannot write {self}: {reason}. Create the bucket first.") from None
        self._kinds.clear()
        self._listings.clear()

    def remove(self) -> None:
        retrying(self, self._asking()(lambda: self._files.rm_file(self._path)))

    def _upload(self, blocks: Iterable[bytes | memoryview]) -> None:
        # Buckets have no folders, and we must not create a bucket.
        if self._origin.removesuffix("://") not in (*_DRIVERS, "hf"):
            self._files.makedirs(self.parent._path, exist_ok=True)
        file, size = self._files.open(self._path, "wb"), 0
        try:
            for block in blocks:
                size += file.write(bytes(block))
        except BaseException:
            if hasattr(file, "forced"):  # Closing it, even by dropping it, would publish the part written.
                file.closed = True
                file.discard()
            raise
        file.close()
        if (stored := self._files.info(self._path)["size"]) != size:
            raise Transient(f"{stored:,} of {size:,} bytes were stored")


def _kind_of(entry: dict[str, Any]) -> int:
    return -1 if entry["type"] == "directory" else int(entry["size"])
