"""s3://, gs://, hf:// and whatever else fsspec reaches. Credentials are found by its drivers, in the usual places."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from accel_ckpt.errors import CheckpointError, Kind, UsageError, damaged, escape
from accel_ckpt.store.remote.base import Transient, refusal, retrying, without_secrets
from accel_ckpt.store.remote.location import Remote
from accel_ckpt.threads import in_threads

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_PART, _MOST_PARTS, _PARTS_AT_ONCE = 16 << 20, 10_000, 4


class BucketPath(Remote):
    _WIDTH = 6  # A driver holds each answer whole, and at times twice.

    def __init__(self, url: str) -> None:
        import fsspec

        protocol = url.partition("://")[0]
        # Without its own listings, the Hub's driver would ask the API again before each read.
        self._is_hub = protocol == "hf"
        try:
            self._files, path = fsspec.core.url_to_fs(url, use_listings_cache=self._is_hub, skip_instance_cache=True)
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

    def _fetch(self, offset: int, count: int) -> Iterator[bytes]:
        exactly = {"cache_type": "none", "size": self.size()} if self._is_hub else {}
        try:
            with self._asking():
                content = self._files.cat_file(self._path, start=offset, end=offset + count, **exactly)
        except FileNotFoundError:
            raise damaged(self, "is missing", kind=Kind.MISSING) from None
        if len(content) != count:
            raise Transient(f"{len(content):,} of {count:,} bytes arrived")
        yield content

    def write(self, blocks: Callable[[], Iterable[bytes | memoryview]], size: int = 0) -> None:
        """An object store shows the file only once it is whole. `blocks` is called anew for each attempt."""
        in_parts = size > _PART and _DRIVERS.get(self._origin.removesuffix("://")) == "s3fs"
        upload = partial(self._upload_in_parts, size) if in_parts else self._upload
        try:
            retrying(self, self._asking()(lambda: upload(blocks())))
        except FileNotFoundError as error:
            reason = escape(without_secrets(error))
            raise CheckpointError(f"Cannot write {self}: {reason}. Create the bucket first.") from None
        self._forget()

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

    def _upload_in_parts(self, size: int, blocks: Iterable[bytes | memoryview]) -> None:
        """s3fs's own files send one part at a time, and its `put_file` would not let us check the bytes that go."""
        bucket, key, _ = self._files.split_path(self._path)
        call = partial(self._files.call_s3, Bucket=bucket, Key=key)
        upload = call("create_multipart_upload")["UploadId"]
        sent: dict[int, dict[str, Any]] = {}

        def send(part: tuple[int, bytearray]) -> None:
            attempt = self._asking()(lambda: call("upload_part", UploadId=upload, PartNumber=part[0], Body=part[1]))
            answer = retrying(self, attempt)
            sent[part[0]] = {name: answer[name] for name in {"ETag", "ChecksumSHA256"} & set(answer)}

        try:
            parts = enumerate(_in_parts(blocks, max(_PART, -(-size // _MOST_PARTS))), 1)
            in_threads(send, parts, _PARTS_AT_ONCE)
            in_order = [{"PartNumber": number, **sent[number]} for number in sorted(sent)]
            call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": in_order})
        except BaseException:
            call("abort_multipart_upload", UploadId=upload)
            raise


def _in_parts(blocks: Iterable[bytes | memoryview], length: int) -> Iterator[bytearray]:
    part = bytearray()
    for block in blocks:
        part += block
        if len(part) >= length:
            yield part
            part = bytearray()
    if part:
        yield part


def _kind_of(entry: dict[str, Any]) -> int:
    return -1 if entry["type"] == "directory" else int(entry["size"])
