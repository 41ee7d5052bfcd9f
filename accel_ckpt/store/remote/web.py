"""Plain http(s), read-only. A folder is listed from its index page or its manifest; a single file needs neither."""

import html
import io
import json
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

import requests
import urllib3

from accel_ckpt.errors import UsageError, damaged
from accel_ckpt.formats import limits
from accel_ckpt.location import BLOCK, stays_inside
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST
from accel_ckpt.store.remote import location
from accel_ckpt.store.remote.base import TransferError, Transient, refusal
from accel_ckpt.store.remote.location import FOLDER, Remote

_TIMEOUT_SECONDS = 60
_CHUNK = BLOCK // 2
_WORTH_DRAINING = 1 << 16
"""Reading this many unwanted bytes is cheaper than a new connection."""
_LINK = re.compile(r"""href=["']([^"'?#]+)["']""", re.IGNORECASE)


class _Absent(Exception):
    """The path is missing. That includes 403, which servers that hide their listings return for missing files."""


class _Connections(requests.adapters.HTTPAdapter):
    def cert_verify(self, *_: object, **__: object) -> None:
        """Left empty, so that urllib3 uses the system's CAs or SSL_CERT_FILE. requests would use certifi's."""


@cache
def _connections(process: int) -> _Connections:
    """Threads share a pool, but a forked process must not share its parent's sockets."""
    return _Connections(pool_maxsize=128)


class WebPath(Remote):
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            raise UsageError("That is not a valid URL.") from None
        path = parts.path.rstrip("/")
        super().__init__(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", _decoded(path))
        self._spelling = {(depth, _decoded(name)): name for depth, name in enumerate(path.split("/"))}
        """Names are sent as they were typed: to a server, `%2F` and `/` are not the same."""
        self._query = f"?{parts.query}" if parts.query else ""
        # As bytes, because requests would send text as Latin-1. Without a login, it looks in ~/.netrc.
        self._login: Any = parts.username and tuple(map(unquote_to_bytes, (parts.username, parts.password or "")))
        self._lock = threading.Lock()

    def _new_cache(self) -> None:
        super()._new_cache()
        self._refused: dict[str, str] = {}
        self._listed_files: set[str] = set()
        self._whole: dict[str, io.BufferedRandom] = {}
        """Local copies, from a server without range requests."""

    def require_access(self) -> None:
        if self._kind() is None and self._path in self._refused:
            raise refusal(self, self._refused[self._path])

    @contextmanager
    def _get(self, span: tuple[int, int] | None = None, ending: str = "") -> Iterator[requests.Response]:
        session = requests.Session()  # One for each request, because a session is not safe across threads.
        session.adapters = dict.fromkeys(("http://", "https://"), _connections(os.getpid()))
        session.headers["Accept-Encoding"] = "identity"  # Ranges count the bytes of the file itself.
        if span:
            session.headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        names = (self._spelling.get((depth, name), quote(name)) for depth, name in enumerate(self._path.split("/")))
        url = self._origin + "/".join(names) + ending + self._query
        try:
            with session.get(url, auth=self._login, stream=True, timeout=_TIMEOUT_SECONDS) as response:
                try:
                    self._require_success(response)
                    if not _is_html(response):  # A page is made anew each time.
                        self._require_version(_version_of(response))
                    yield response
                finally:
                    if 0 < (response.raw.length_remaining or 0) < _WORTH_DRAINING:
                        response.raw.drain_conn()
        except requests.TooManyRedirects:
            raise TransferError(f"The server redirects {self} in a loop. Check the address.") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise Transient(f"{type(error).__name__}: {error}") from None

    def _require_success(self, response: requests.Response) -> None:
        code, status = response.status_code, f"HTTP {response.status_code} {response.reason}"
        if code in (401, 403):
            self._refused[self._path] = status
        if code in (401, 403, 404, 410, 416):
            raise _Absent(code)
        if code >= 500 or code in (408, 429):
            raise Transient(status, _retry_after(response))
        if code >= 300:
            raise TransferError(f"The server answers {status} for {self}. Check the address.")

    def is_file(self) -> bool:
        return self._path in self._listed_files or super().is_file()

    def size(self) -> int:
        self.require_access()
        return super().size()

    def _look(self) -> int | None:
        try:
            with self._get((0, location.EDGE)) as response:
                is_page = _is_html(response) and not re.search(r"\.[a-z]\w*$", self.name)
                if urlsplit(response.url).path.endswith("/") or (is_page and self._path not in self._listed_files):
                    return FOLDER
                size = _size_of(response)
                if response.status_code != 206:
                    return self._keep_whole(response) if size is None else size
                if size is not None:
                    self._keep_start(b"".join(_receive(response, 0, min(size, location.EDGE))))
                    return size
            with self._get() as response:  # A range need not say how long the whole is.
                size = _size_of(response)
                return self._keep_whole(response) if size is None else size
        except _Absent as absent:
            if absent.args[0] == 416:  # An empty file has no range to give.
                return 0
        return FOLDER if self.name not in (MANIFEST, COPY_MANIFEST) and self.names() else None

    def _list(self) -> list[str]:
        names: set[str] = set()
        with suppress(_Absent), self._get(ending="/") as response:
            page = response.raw.read(limits.JSON_BYTES).decode(errors="replace")
            links = _LINK.findall(page) if _is_html(response) else []
            for link in links:
                path = _decoded(urlsplit(urljoin(response.url, html.unescape(link))).path)
                folder, _, name = path.rstrip("/").rpartition("/")
                if folder != self._path or name in ("", ".", ".."):
                    continue
                names.add(name)
                if not path.endswith("/"):
                    self._listed_files.add(f"{self._path}/{name}")
        if not names or MANIFEST in names:
            names |= self._names_in_manifests()
        return sorted(names)

    def _names_in_manifests(self) -> set[str]:
        """The top-level names that the manifests list. It caches their subfolders too, and verifies nothing."""
        paths: list[str] = []
        for name in (MANIFEST, COPY_MANIFEST):
            with suppress(_Absent), (self / name)._get() as response:
                content = response.raw.read(limits.JSON_BYTES)
                paths.append(name)
                if response.headers.get("Content-Length") == str(len(content)):
                    (self / name)._keep_start(content)
                    self._kinds[f"{self._path}/{name}"] = len(content)
                with suppress(ValueError, LookupError, TypeError, RecursionError):
                    paths += filter(stays_inside, map(str, json.loads(content)["files"]))
        below: dict[str, set[str]] = {}
        for path in paths:
            self._listed_files.add(f"{self._path}/{path}")
            parts = path.split("/")
            for depth, part in enumerate(parts):
                below.setdefault("/".join([self._path, *parts[:depth]]), set()).add(part)
        own = below.pop(self._path, set())
        self._listings.update({folder: sorted(names) for folder, names in below.items()})
        self._kinds.update(dict.fromkeys(below, FOLDER))
        return own

    def names(self) -> list[str]:
        return [] if self._path in self._listed_files else super().names()

    def _fetch(self, offset: int, count: int) -> Iterator[bytes]:
        try:
            if self._path not in self._whole:
                with self._get((offset, offset + count)) as response:
                    if response.status_code == 206:
                        yield from _receive(response, offset, count)
                        return
                    self._keep_whole(response)
        except _Absent:
            if self._path in self._refused:
                raise refusal(self, self._refused[self._path]) from None
            raise damaged(self, "has gone from the server, or has shrunk") from None
        copy = self._whole.get(self._path)
        for start in range(offset, offset + count, BLOCK):
            wanted = min(BLOCK, offset + count - start)
            chunk = os.pread(copy.fileno(), wanted, start) if copy else b""
            if len(chunk) < wanted:
                self._whole.pop(self._path, None)
                raise Transient("the server sent less than the size that it had given")
            yield chunk

    def _keep_whole(self, response: requests.Response) -> int:
        with self._lock:
            if self._path not in self._whole:
                copy = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as this location.
                shutil.copyfileobj(response.raw, copy, BLOCK)
                self._whole[self._path] = copy
            return self._whole[self._path].seek(0, os.SEEK_END)


def _decoded(path: str) -> str:
    return "/".join(unquote(name).replace("/", "%2F") for name in path.split("/"))


def _size_of(response: requests.Response) -> int | None:
    """The size of the whole file, if the server gives it."""
    size = response.headers.get("Content-Length", "")
    if response.status_code == 206:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version_of(response: requests.Response) -> dict[str, Any]:
    """The time counts only without an ETag, since a server's replicas may differ in it."""
    header = "ETag" if "ETag" in response.headers else "Last-Modified"
    version = {header: response.headers.get(header, "").removeprefix("W/"), "size": _size_of(response)}
    return {key: value for key, value in version.items() if value}


def _retry_after(response: requests.Response) -> float:
    """The seconds that the server asks us to wait. The Hub gives them in `RateLimit`."""
    if response.status_code == 429 and (limit := re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))):
        return int(limit[1])
    try:
        return urllib3.Retry().get_retry_after(response.raw) or 0
    except urllib3.exceptions.InvalidHeader:  # Our own pauses apply.
        return 0


def _receive(response: requests.Response, offset: int, count: int) -> Iterator[bytes]:
    if not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
        raise Transient("the server sent another range than was asked for")
    for done in range(0, count, _CHUNK):
        wanted = min(_CHUNK, count - done)
        chunk = response.raw.read(wanted)
        if len(chunk) < wanted:
            raise Transient(f"the connection ended after {done + len(chunk):,} of {count:,} bytes")
        yield chunk


def _is_html(response: requests.Response) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith("text/html")
