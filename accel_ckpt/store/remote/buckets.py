"""s3://, gs:// and whatever else fsspec reaches. Credentials are found by its drivers, in the usual places."""

import math
import posixpath
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeGuard, TypeVar

from typing_extensions import Self

from accel_ckpt.errors import CheckpointError, Kind, UsageError, damaged, escape
from accel_ckpt.location import Location
from accel_ckpt.store.remote.base import TransferError, Transient, refusal, replaced, retrying, without_secrets
from accel_ckpt.store.remote.location import FOLDER, Remote
from accel_ckpt.threads import Pool, Task, in_threads

T = TypeVar("T")
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_PART, _MOST_PARTS, _PARTS_AT_ONCE = 5 << 20, 10_000, 4
"""The part size is the smallest that S3 takes, since the client holds each part twice while it is sent."""
_REMOVALS_AT_ONCE = 8
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
"""Each driver has its own names for these."""
_NO_CHAIN = re.compile(r"::(?!\w+://)")
"""fsspec cuts a URL at each `::`, to chain file systems. One that is part of a key is hidden from it."""
_BAD_NAME = ("ValueError", "ParamValidationError", "HFValidationError")
"""What drivers raise for a name that the service does not allow. Subclasses of ValueError mean a broken response."""


class BucketPath(Remote):
    _WIDTH = 6  # A driver holds each answer whole, and at times twice.
    IS_REPOSITORY = False

    def __init__(self, url: str) -> None:
        import fsspec

        self._protocol = url.partition("://")[0]
        # Without its own listings, the Hub's driver would ask the API again before each read.
        options = {"use_listings_cache": self.IS_REPOSITORY, "skip_instance_cache": True}
        try:
            self._files, path = fsspec.core.url_to_fs(_NO_CHAIN.sub("\0", url), **options)
        except ImportError:
            driver = _DRIVERS.get(self._protocol, "its fsspec package")
            raise UsageError(f"{self._protocol}:// needs a driver: pip install {driver}.") from None
        except Exception as error:  # Some drivers connect at once.
            kind = UsageError if isinstance(error, ValueError) else TransferError
            raise kind(f"Cannot use {escape(without_secrets(url))}: {escape(without_secrets(error))}.") from None
        url, path = url.rstrip("/"), path.replace("\0", "::").rstrip("/")
        if _DRIVERS.get(self._protocol) == "s3fs":  # It would write keys that begin with a slash, but cannot list them.
            path = re.sub(r"^([^/]+)/+", r"\1/", path)
        super().__init__(url.removesuffix(path) if url.endswith(path) else f"{self._protocol}://", path)

    def _new_cache(self) -> None:
        super()._new_cache()
        self._times: dict[str, float] = {}

    @property
    def _read_path(self) -> str:
        """The path that is passed to the driver for reads."""
        return self._path

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns a driver's errors into ours. It works as a context manager or as a decorator."""
        try:
            yield
        except (CheckpointError, FileNotFoundError, Transient):
            raise
        except Exception as error:  # Each driver has errors of its own.
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise refusal(self, error) from None
            if type(error).__name__ in _BAD_NAME:
                raise UsageError(f"Cannot use {self}: {escape(without_secrets(error))}") from None
            raise Transient(f"{type(error).__name__}: {error}") from None

    def _call(self, request: Callable[[], T]) -> T:
        return retrying(self, self._translating_errors()(request))

    def _look(self) -> int | None:
        with suppress(FileNotFoundError), self._translating_errors():
            return self._note(self._files.info(self._read_path))
        return None

    def _list(self) -> list[str]:
        names = []
        with suppress(FileNotFoundError), self._translating_errors():
            for entry in self._files.ls(self._read_path, detail=True):
                name = posixpath.basename(entry["name"].rstrip("/"))
                if entry["name"].strip("/") != self._read_path.strip("/") and name not in ("", ".", ".."):
                    names.append(name)
                    self._kinds[f"{self._path}/{name}"] = (self / name)._note(entry)
        return list(dict.fromkeys(names))

    def _note(self, entry: dict[str, Any]) -> int:
        """Caches the version and time from a listing's entry, and returns the size, or `FOLDER`."""
        if entry["type"] == "directory":
            return FOLDER
        written = next((entry[key] for key in _TIME_KEYS if entry.get(key)), None)
        if isinstance(written, datetime | int | float):
            self._times[self._path] = written.timestamp() if isinstance(written, datetime) else written
        return int(self._versions.setdefault(self._path, _version_of(entry))["size"])

    def version(self) -> dict[str, Any] | None:
        """The size and ETag, which change with the content. None if there is no such file."""
        return self._versions.get(self._path) if self.is_file() else None

    def written_at(self) -> float:
        """The modification time by the server's clock. If the server gives none, the present is assumed."""
        self.size()
        return self._times.get(self._path) or time.time()

    def _fetch(self, offset: int, count: int) -> Iterator[bytes]:
        try:
            with self._translating_errors():
                content = self._read_range(offset, count)
        except FileNotFoundError:
            raise damaged(self, "is missing", kind=Kind.MISSING) from None
        if len(content) != count:
            raise Transient(f"{len(content):,} of {count:,} bytes arrived")
        yield content

    def _read_range(self, offset: int, count: int) -> bytes:
        """fsspec has no conditional read, so the file's version is checked afterwards."""
        if count == self.size():  # One request gives one version, and a further byte shows a longer one.
            content: bytes = self._files.cat_file(self._path, start=0, end=count + 1)
            if len(content) > count:
                raise replaced(self)
            if len(content) == count:
                return content
        try:
            content = self._files.cat_file(self._path, start=offset, end=offset + count)
        finally:  # A range beyond the end of a shorter file fails.
            self._require_version(_version_of(self._files.info(self._path)))
        return content

    def write(self, blocks: Callable[[], Iterable[bytes | memoryview]], size: int = 0) -> None:
        """`blocks` is called anew for each attempt."""

        def attempt() -> None:
            with self._creating(size) as file:
                for block in blocks():
                    file.write(block)

        retrying(self, attempt)

    def write_bytes(self, content: bytes) -> None:
        self.write(lambda: [content])

    @contextmanager
    def create(self, size: int = 0) -> Iterator["ObjectWriter"]:
        """Opens the file for a stream that cannot be repeated. `size` need only be roughly right."""
        try:
            with self._creating(size) as file:
                yield file
        except Transient as error:
            raise TransferError(f"The upload of {self} broke: {escape(without_secrets(error))}. Try again.") from None

    @contextmanager
    def _creating(self, size: int) -> Iterator["ObjectWriter"]:
        """An object store shows the file only once it is whole."""
        kind = _S3Writer if _DRIVERS.get(self._protocol) == "s3fs" else _FsspecWriter
        try:
            # A tenth of the allowed parts is held back, since `size` may be too low.
            file = kind(self, max(_PART, math.ceil(size / (0.9 * _MOST_PARTS))))
            try:
                yield file
                file.finish()
            except BaseException:
                file.discard()
                raise
        except FileNotFoundError as error:
            reason = escape(without_secrets(error))
            raise CheckpointError(f"Cannot write {self}: {reason}. Create the bucket first.") from None
        finally:
            self._forget()

    def copy_from(self, source: Self) -> None:
        """Copies on the server, without a download, if the driver can."""

        def attempt() -> None:
            self._make_parent()
            try:
                self._files.cp_file(source._path, self._path)
            except NotImplementedError:
                self.write(source.blocks, source.size())

        try:
            self._call(attempt)
        except FileNotFoundError:
            raise damaged(source, "is missing", kind=Kind.MISSING) from None
        finally:
            self._forget()

    def remove(self, names: Iterable[str]) -> None:
        """Deletes these files below this folder. A file that is already gone is no error."""

        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                (self / name)._call(lambda: self._files.rm_file(f"{self._path}/{name}"))

        try:
            in_threads(remove_one, names, _REMOVALS_AT_ONCE)
        finally:
            self._forget()

    def _make_parent(self) -> None:
        """Buckets have no folders, and we must not create a bucket."""
        if self._protocol not in (*_DRIVERS, "hf"):
            self._files.makedirs(self.parent._path, exist_ok=True)


def is_bucket(place: Location) -> TypeGuard[BucketPath]:
    """False for a Hub repository, where each write is a commit and no deletion frees space."""
    return isinstance(place, BucketPath) and not place.IS_REPOSITORY


def _version_of(entry: dict[str, Any]) -> dict[str, Any]:
    version = {"size": entry["size"]}
    if key := next((key for key in _VERSION_KEYS if entry.get(key)), None):
        version[key] = str(entry[key]).strip('"')
    return version


class ObjectWriter(ABC):
    """A file that is being written to a bucket, from start to end."""

    def __init__(self, target: BucketPath, part: int) -> None:
        self._target, self._part, self._size = target, part, 0
        self.observe: Callable[[bytes | memoryview], None] = lambda _: None

    def write(self, data: bytes | memoryview) -> int:
        self._take(data)
        self.observe(data)
        self._size += len(data)
        return len(data)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        assert offset == self._size
        self.write(data)

    def tell(self) -> int:
        return self._size

    @abstractmethod
    def _take(self, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...


class _FsspecWriter(ObjectWriter):
    def __init__(self, target: BucketPath, part: int) -> None:
        super().__init__(target, part)
        with target._translating_errors():
            target._make_parent()
            self._file = target._files.open(target._path, "wb", block_size=part)

    def _take(self, data: bytes | memoryview) -> None:
        with self._target._translating_errors():
            self._file.write(bytes(data))

    def finish(self) -> None:
        with self._target._translating_errors():
            self._file.close()
            if (stored := self._target._files.info(self._target._path)["size"]) != self._size:
                raise Transient(f"{stored:,} of {self._size:,} bytes were stored")

    def discard(self) -> None:
        if hasattr(self._file, "forced"):  # Closing it, even by dropping it, would publish the part written.
            self._file.closed = True
            with self._target._translating_errors():
                self._file.discard()


class _S3Writer(ObjectWriter):
    """A parallel multipart upload. s3fs's files send one part at a time, and `put_file` hides the bytes from us."""

    def __init__(self, target: BucketPath, part: int) -> None:
        super().__init__(target, part)
        self._pending, self._id = bytearray(), ""
        self._pool, self._sending = Pool(_PARTS_AT_ONCE), deque[Task[dict[str, Any]]]()
        self._sent: list[dict[str, Any]] = []

    def _request(self, method: str, **arguments: Any) -> dict[str, Any]:
        files = self._target._files
        bucket, key, _ = files.split_path(self._target._path)
        answer: dict[str, Any] = self._target._call(partial(files.call_s3, method, Bucket=bucket, Key=key, **arguments))
        return answer

    def _take(self, data: bytes | memoryview) -> None:
        """Some services, such as Cloudflare's R2, want all parts but the last to have one size."""
        rest = memoryview(data)
        while len(rest):
            room = self._part - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]
            if len(self._pending) == self._part:
                self._send_pending()

    def _send_pending(self) -> None:
        if not self._id:
            self._id = self._request("create_multipart_upload")["UploadId"]
        self._wait_for(all_but=_PARTS_AT_ONCE - 1)
        number = len(self._sent) + len(self._sending) + 1
        send = partial(self._request, "upload_part", UploadId=self._id, PartNumber=number, Body=self._pending)
        self._sending.append(self._pool.start(Task(send)))
        self._pending = bytearray()

    def _wait_for(self, all_but: int = 0) -> None:
        while len(self._sending) > all_but:
            answer = self._sending.popleft().result()
            checksums = {name: answer[name] for name in {"ETag", "ChecksumSHA256"} & set(answer)}
            self._sent.append({"PartNumber": len(self._sent) + 1, **checksums})

    def finish(self) -> None:
        if not self._id:
            self._request("put_object", Body=self._pending)
            return
        if self._pending:
            self._send_pending()
        self._wait_for()
        self._request("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._sent})

    def discard(self) -> None:
        for task in self._sending:  # A part that arrived after the abort would be kept, and charged for.
            task.run().exception()
        if self._id:
            self._request("abort_multipart_upload", UploadId=self._id)
