"""Plain http(s), read-only. A folder is listed by its index page or its manifest, and a file needs neither."""

import base64
import html
import http.client
import json
import netrc
import re
import tempfile
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO
from urllib.parse import quote, unquote, urljoin, urlsplit

from accel_ckpt.errors import UsageError, damaged
from accel_ckpt.formats import limits
from accel_ckpt.location import BLOCK, stays_inside
from accel_ckpt.store.folder import COPY_MANIFEST, MANIFEST
from accel_ckpt.store.remote.base import Remote, TransferError, Transient, refusal

_TIMEOUT_SECONDS = 60
_LINK = re.compile(r"""href=["']([^"'?#]+)["']""", re.IGNORECASE)


class _Absent(Exception):
    """Servers that hide their listings answer 403 for what is not there."""


class WebPath(Remote):
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            login = (
                (unquote(parts.username), unquote(parts.password or "")) if parts.username else _netrc(parts.hostname)
            )
        except ValueError:
            raise UsageError("That is not a valid URL.") from None
        super().__init__(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", unquote(parts.path).rstrip("/"))
        self._query = f"?{parts.query}" if parts.query else ""
        self._login = login and base64.b64encode(":".join(login).encode()).decode()
        self._refused: dict[str, str] = {}
        self._listed_files: set[str] = set()
        self._whole: dict[str, IO[bytes]] = {}
        """Local copies, from a server without range requests."""
        self._lock = threading.Lock()

    def require_access(self) -> None:
        if self._kind() is None and self._path in self._refused:
            raise refusal(self, self._refused[self._path])

    @contextmanager
    def _get(self, span: tuple[int, int] | None = None, ending: str = "") -> Iterator[http.client.HTTPResponse]:
        request = urllib.request.Request(self._origin + quote(self._path) + ending + self._query)
        if span:
            request.add_header("Range", f"bytes={span[0]}-{span[1] - 1}")
        if self._login:
            request.add_unredirected_header("Authorization", f"Basic {self._login}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            error.close()
            status = f"HTTP {error.code} {error.reason}"
            if error.code in (401, 403):
                self._refused[self._path] = status
            if error.code in (401, 403, 404, 410, 416):
                raise _Absent(error.code) from None
            if error.code >= 500 or error.code in (408, 429):
                raise Transient(status) from None
            raise TransferError(f"The server answers {status} for {self}. Check the address.") from None
        except (OSError, http.client.HTTPException) as error:
            raise Transient(f"{type(error).__name__}: {error}") from None

    def is_file(self) -> bool:
        return self._path in self._listed_files or super().is_file()

    def size(self) -> int:
        self.require_access()
        return super().size()

    def _look(self) -> int | None:
        try:
            with self._get((0, 1)) as response:
                is_page = response.headers.get_content_type() == "text/html" and not re.search(
                    r"\.[a-z]\w*$", self.name
                )
                if urlsplit(response.url).path.endswith("/") or (is_page and self._path not in self._listed_files):
                    return -1
                total = response.headers.get("Content-Range", "").rpartition("/")[2]
                total = total if response.status == 206 else response.headers.get("Content-Length", "")
                return int(total) if total.isdigit() else self._keep_whole(response).seek(0, 2)
        except _Absent as absent:
            if absent.args[0] == 416:
                return 0
        return (
            -1
            if self._path not in self._listed_files and self.name not in (MANIFEST, COPY_MANIFEST) and self.names()
            else None
        )

    def _list(self) -> list[str]:
        names: set[str] = set()
        with suppress(_Absent), self._get(ending="/") as response:
            page = response.read(limits.JSON_BYTES).decode(errors="replace")
            for link in _LINK.findall(page) if response.headers.get_content_type() == "text/html" else ():
                below = unquote(urlsplit(urljoin(response.url, html.unescape(link))).path)
                folder, _, name = below.rstrip("/").rpartition("/")
                if folder == self._path and name not in ("", ".", ".."):
                    names.add(name)
                    self._listed_files.update([] if below.endswith("/") else [f"{self._path}/{name}"])
        return sorted(names | self._names_in_manifests() if not names or MANIFEST in names else names)

    def _names_in_manifests(self) -> set[str]:
        """Also registers the folders below. Whether a manifest is sound is judged when it is really read."""
        paths: list[str] = []
        for name in (MANIFEST, COPY_MANIFEST):
            with suppress(_Absent), (self / name)._get() as response:
                content = response.read(limits.JSON_BYTES)
                paths.append(name)
                with suppress(ValueError, LookupError, TypeError, RecursionError):
                    paths += filter(stays_inside, map(str, json.loads(content)["files"]))
        below: dict[str, set[str]] = {}
        for path in paths:
            self._listed_files.add(f"{self._path}/{path}")
            for depth, part in enumerate(parts := path.split("/")):
                below.setdefault("/".join([self._path, *parts[:depth]]), set()).add(part)
        own = below.pop(self._path, set())
        self._listings.update({folder: sorted(names) for folder, names in below.items()})
        self._kinds.update(dict.fromkeys(below, -1))
        return own

    def names(self) -> list[str]:
        return [] if self._path in self._listed_files else super().names()

    def _fetch(self, offset: int, buffer: memoryview) -> None:
        try:
            if self._path not in self._whole:
                with self._get((offset, offset + len(buffer))) as response:
                    if response.status == 206:
                        return self._receive(response, offset, buffer)
                    self._keep_whole(response)
        except _Absent:
            if self._path in self._refused:
                raise refusal(self, self._refused[self._path]) from None
            raise damaged(self, "has gone from the server, or has shrunk") from None
        with self._lock:
            self._whole[self._path].seek(offset)
            content = self._whole[self._path].read(len(buffer))
        if len(content) < len(buffer):
            del self._whole[self._path]
            raise Transient("the server sent less than the size that it had given")
        buffer[:] = content
        return None

    def _receive(self, response: http.client.HTTPResponse, offset: int, buffer: memoryview) -> None:
        if not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
            raise Transient("the server sent another range than was asked for")
        done = 0
        while done < len(buffer) and (count := response.readinto(buffer[done:])):
            done += count
        if done < len(buffer):
            raise Transient(f"the connection ended after {done:,} of {len(buffer):,} bytes")

    def _keep_whole(self, response: http.client.HTTPResponse) -> IO[bytes]:
        with self._lock:
            if self._path not in self._whole:
                copy = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as this location.
                while block := response.read(BLOCK):
                    copy.write(block)
                if response.length:
                    raise Transient(f"the connection ended {response.length:,} bytes early")
                self._whole[self._path] = copy
            return self._whole[self._path]


def _netrc(host: str | None) -> tuple[str, str] | None:
    try:
        found = netrc.netrc().hosts.get(host or "")
    except (OSError, netrc.NetrcParseError):  # Most people have none.
        return None
    return (found[0], found[2]) if found else None
