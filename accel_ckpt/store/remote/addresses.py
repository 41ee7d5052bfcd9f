"""Turning the paths and URLs that users give into `Location`s."""

import os
import re
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

from accel_ckpt.errors import LOGIN, UsageError, escape
from accel_ckpt.location import LocalPath, Location
from accel_ckpt.store.remote.base import without_secrets

Address = str | os.PathLike[str]
_BROKEN_URL = re.compile(r"(^|/)(s3a?|gc?s|hf|https?|az|abfss?):(/|$)", re.IGNORECASE)
"""What `Path` and `os.path.abspath` make of a URL."""
_HOST_AND_ABSOLUTE_PATH = re.compile(r"[^/]+:(/|~/)")
_USER_AT_HOST = re.compile(r"[\w.-]+@(?!min:|max:)[\w.-]+:(?!\d)")
_HOST = re.compile(r"[\w.-]+:(?!\d)")
"""How scp and rclone name another machine. A digit after the colon is more likely a time or a setting."""
HUB_REPOSITORY = re.compile(
    r"(?:(?P<kind>dataset|space|model)s/)?(?!(?:bucket|dataset|space|model)s/)(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<below>/.*)?"
)
"""What follows `hf://`."""


def is_url(address: Address) -> bool:
    return isinstance(address, str) and bool(re.match(r"(?!file:)[a-zA-Z][\w+]+://", address))


def local_path(address: Address) -> Path:
    text = os.fspath(address)
    if text.startswith("file://"):
        if urlsplit(text).netloc not in ("", "localhost"):
            raise UsageError(f"{_shown(text)} names another machine. For a local folder, write file:///absolute/path.")
        return Path(unquote(urlsplit(text).path))
    if not text or "\0" in text:
        raise UsageError(f"{without_secrets(text)!r} is not a path.")
    if is_url(text):
        raise UsageError(f"{_shown(text)} is a URL, and only a local folder will do here. Name one.")
    if _BROKEN_URL.search(text):
        raise UsageError(f"{_shown(text)} is a URL that has lost a slash, as in a Path. Give it as a string, with ://.")
    if _HOST_AND_ABSOLUTE_PATH.match(text) or (_USER_AT_HOST.match(text) and not _begins_with_local_name(text)):
        raise _on_another_machine(text)
    return Path(os.path.expanduser(text))


def refuse_scp_address(address: Address) -> None:
    """For a destination that may be remote: with `host:dir`, a backup would end up in a local folder of that name.

    `local_path` accepts it, because stock does in `output_dir`.
    """
    text = os.fspath(address)
    if "://" not in text and _HOST.match(text) and not _begins_with_local_name(text):
        raise _on_another_machine(text)


def mirror_address(address: Address) -> Address:
    """A URL as it is, or else an absolute path, since the job may change its working directory."""
    refuse_scp_address(address)
    return address if is_url(address) else local_path(address).absolute()


def _begins_with_local_name(path: str) -> bool:
    return os.path.exists(path.partition("/")[0])


def _on_another_machine(address: str) -> UsageError:
    without_password = re.sub(r"^[^/@]*:[^/]*@", "", address)
    return UsageError(
        f"{_shown(without_password)} names another machine or a storage service. Give a URL, such as "
        "sftp://host/path or s3://bucket/path; or for a local folder of that name, its absolute path."
    )


def _shown(address: str) -> str:
    return escape(without_secrets(address))


def locate(address: Address) -> Location:
    if not is_url(address):
        return LocalPath(local_path(address))
    url = os.fspath(address)
    login = LOGIN.match(url, url.index("://") + 2)
    if login and re.search("[/?#]", login["unescaped"] or ""):  # A part of the password would be taken for the host.
        raise UsageError(f"The password in {_shown(url)} has a /, ? or #. Write them as %2F, %3F and %23.")
    if re.match(r"https?://", url, re.IGNORECASE):
        from accel_ckpt.store.remote.web import WebPath

        location = WebPath(url)
        location.require_access()
        return location
    if login and ":" in login[0] and re.match("(s3a?|gc?s|hf):", url, re.IGNORECASE):
        raise UsageError(f"{_shown(url)} takes no login in its URL. Give the credentials in the environment.")
    if url.startswith("hf://") and HUB_REPOSITORY.fullmatch(url.removeprefix("hf://")):
        from accel_ckpt.store.remote.hub import HubPath

        return HubPath(url)
    from accel_ckpt.store.remote.buckets import BucketPath

    return BucketPath(url)


def real_path(place: object) -> PurePath:
    """The resolved path of a location or its text, for telling whether one equals or contains another."""
    return PurePosixPath(str(place)) if is_url(str(place)) else Path(str(place)).resolve()


def address_below(folder: Address, relative: str) -> Address:
    """Appends a relative path. Unlike the text of a `Location`, the result keeps a URL's login and query."""
    if not is_url(folder):
        return local_path(folder) / relative
    url = os.fspath(folder)
    if not re.match(r"https?://", url, re.IGNORECASE):
        return f"{url.rstrip('/')}/{relative}"
    parts = urlsplit(url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(relative)}").geturl()
