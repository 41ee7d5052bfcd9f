"""An HTTP server and an S3 server on loopback, started by the tests."""

import asyncio
import base64
import collections
import contextlib
import dataclasses
import functools
import gzip
import hashlib
import http.server
import json
import logging
import os
import re
import secrets
import shutil
import ssl
import tempfile
import threading
from functools import partial
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import fsspec.asyn

_COUNTING = threading.Lock()
Request = collections.namedtuple("Request", "target headers client_port")
S3_READS = ("get_object", "head_object", "head_bucket", "list_objects_v2")


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # A connection that finds the queue full waits for a second.


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A client may hang up once it has the headers.
            super().handle()

    def log_message(self, *_):
        """Quiet."""

    def end_headers(self):
        if tag := vars(self).pop("_tag", None):
            self.send_header(self.server.tags, tag)
        super().end_headers()

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.requests.append(Request(self.path, self.headers, self.client_address[1]))
        self.path = urlsplit(self.path).path  # A proxy is given the whole URL.
        server, file = self.server, Path(self.translate_path(self.path))
        if server.redirect:
            self.send_response(302)
            self.send_header("Location", server.redirect.format(path=self.path))
            self.send_header("Content-Length", "0")
            return self.end_headers()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.ranges else None
        fault = server.fault(file.name, span and (int(span[1]), int(span[2]) + 1))
        if isinstance(fault, tuple):
            return self._answer(*fault)
        if isinstance(fault, int) or (file.is_dir() and not server.index):
            return self.send_error(fault or 403)
        if not file.is_file():
            return super().do_GET()
        size, self._tag = file.stat().st_size, server.tags and f'"{file.stat().st_mtime_ns}"'
        start, stop = (int(span[1]), min(int(span[2]) + 1, size)) if span else (0, size)
        if span and stop - start > 1 << 20 and not fault:
            return self._send_without_a_copy(file, start, stop, size)
        with file.open("rb") as stream:
            stream.seek(start)
            body = b"<!DOCTYPE html><html>Please sign in</html>" if fault == "page" else stream.read(stop - start)
        body = body[: len(body) // 2] if fault == "short" else body
        self.send_response(206 if span and fault != "page" else 200)
        self.send_header("Content-Type", "text/html" if fault == "page" else "application/octet-stream")
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        if span and fault != "page":
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size if server.tells_size else '*'}")
        self.end_headers()
        self.close_connection |= fault == "cut"
        written = self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        with _COUNTING:
            server.sent += written
        return None

    def _send_without_a_copy(self, file, start, stop, size):
        self.send_response(206)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        with _COUNTING:
            self.server.sent += stop - start
        with file.open("rb") as stream:
            self.connection.sendfile(stream, start, stop - start)


@contextlib.contextmanager
def web_server(folder, certificate=None, handler=_Handler):
    """Set `ranges`, `index`, `tells_size`, `tags` (the header that tells a file's version) and `fault` on it.

    `fault(name, span)` gives a status, a status and headers, cut, short, page or None.
    With `redirect`, a URL with `{path}` in it, it sends every request there. `requests` lists what it was asked.
    """
    server = _Server(("127.0.0.1", 0), partial(handler, directory=str(folder)))
    server.ranges, server.index, server.fault, server.sent = True, True, lambda name, span: None, 0
    server.redirect, server.requests, server.tells_size, server.tags = None, [], True, "ETag"
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def s3_server():
    """Yields the environment that points clients at it, and at nothing else."""
    import botocore.session
    from moto.server import ThreadedMotoServer

    # Or each new client parses the description of the service again, which takes longer than ten requests.
    botocore.session.create_loader = functools.cache(botocore.session.create_loader)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        server.stop()


@contextlib.contextmanager
def s3_requests(before=lambda method, key: None):
    """Lists this process's requests to S3, as method and key. `before` is called ahead of each."""
    import s3fs

    real, seen = s3fs.S3FileSystem._call_s3, []

    async def noted(files, method, *rest, **options):
        seen.append(request := (method, options.get("Key") or options.get("Prefix")))
        await asyncio.to_thread(before, *request)
        return await real(files, method, *rest, **options)

    with mock.patch.multiple(s3fs.S3FileSystem, _call_s3=noted, call_s3=fsspec.asyn.sync_wrapper(noted)):
        yield seen


@dataclasses.dataclass
class Repository:
    private: bool = False
    branches: dict = dataclasses.field(default_factory=dict)
    """The commit of each."""
    ignored: tuple = ()


class _HubHandler(_Handler):
    """The Hub's API for models, as huggingface_hub 2.8 calls it without Xet. Each commit is a folder.

    It follows `repo_info`, `list_repo_tree`, `create_repo` and `create_branch` in hf_api.py, `_fetch_upload_modes` and
    `_send_commit` in _commit_api.py, `post_lfs_batch_info` and `lfs_upload` in lfs.py, and `hf_raise_for_status`.
    """

    def _json(self, value, status=200, error=None):
        self._answer(status, {"X-Error-Code": error} if error else {}, json.dumps(value).encode())

    def _commit_of(self, name, revision):
        """None once it has answered that there is none."""
        if name not in self.server.repositories:
            return self._json({"error": "Repository not found"}, 404, "RepoNotFound")
        commit = self.server.repositories[name].branches.get(revision := unquote(revision or "main"), revision)
        if not (self.server.top / commit).is_dir():
            return self._json({"error": "Invalid rev id"}, 404, "RevisionNotFound")
        return commit

    def do_HEAD(self):
        """For `get_hf_file_metadata` in file_download.py."""
        name, revision, path = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.*)", self.path).groups()
        commit = self.server.repositories[name].branches.get(unquote(revision), revision)
        content = (self.server.top / commit / unquote(path)).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        path = urlsplit(self.path).path
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.*)", path):
            if commit := self._commit_of(match[1], match[2]):
                self.path = f"/{commit}/{match[3]}"
                super().do_GET()
            return None
        self.server.api_requests.append(path)
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?", path)
        if not (commit := self._commit_of(match[1], match[3])):
            return None
        if match[2] != "tree":
            return self._json({"id": match[1], "sha": commit})
        top = self.server.top / commit
        if not (folder := top / unquote(match[4])).is_dir():
            return self._json({"error": "No such folder"}, 404, "EntryNotFound")
        entries = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.iterdir()
        return self._json(
            [
                {"type": "directory" if e.is_dir() else "file", "path": str(e.relative_to(top)), "oid": "0" * 40}
                | {"size": e.stat().st_size}
                for e in entries
            ]
        )

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.large_files[hashlib.sha256(content).hexdigest()] = content
        self._answer(200)

    def do_POST(self):
        server, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.api_requests.append(path)
        if status := server.fault(path, None):
            return self._json({"error": "Refused"}, status)
        if path == "/api/validate-yaml":
            return self._json({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if name in server.repositories:
                return self._json({"url": f"{server.url}/{name}"}, 409)
            server.create(name, private=asked.get("visibility") == "private" or bool(asked.get("private")))
            return self._json({"url": f"{server.url}/{name}"})
        if path.endswith(".git/info/lfs/objects/batch"):
            actions = {"upload": {"href": f"{server.url}/large"}}
            return self._json({"objects": [each | {"actions": actions} for each in json.loads(body)["objects"]]})
        name, action, revision = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/([^/]+)", path).groups()
        if not (commit := self._commit_of(name, "main" if action == "branch" else revision)):
            return None
        repository = server.repositories[name]
        if action == "branch":
            repository.branches.setdefault(unquote(revision), commit)
            return self._json({})
        if action == "preupload":
            files = [
                {"path": file["path"], "shouldIgnore": file["path"] in repository.ignored}
                | {"uploadMode": "lfs" if file["path"].endswith((".safetensors", ".pt", ".bin")) else "regular"}
                for file in json.loads(body)["files"]
            ]
            return self._json({"files": files})
        new = shutil.copytree(server.top / commit, server.top / secrets.token_hex(20))
        for line in map(json.loads, body.splitlines()[1:]):
            file = new / line["value"]["path"]
            file.parent.mkdir(parents=True, exist_ok=True)
            if line["key"] == "deletedFile":
                file.unlink()
            elif line["key"] == "lfsFile":
                file.write_bytes(server.large_files[line["value"]["oid"]])
            else:
                file.write_bytes(base64.b64decode(line["value"]["content"]))
        repository.branches[unquote(revision)] = new.name
        return self._json({"commitUrl": f"{server.url}/{name}/commit/{new.name}", "commitOid": new.name})


@contextlib.contextmanager
def hub_server(folder=None):
    """A Hub for this process, with the folder as hf://o/m. `api_requests` lists what was asked apart from files.

    `create(name, folder)` makes a repository, or gives it a new commit. `files_of(name)` is its branch's folder.
    """
    from huggingface_hub import constants, file_download, hf_api

    def create(name, folder=None, **options):
        (commit := server.top / secrets.token_hex(20)).mkdir()
        (commit / ".gitattributes").write_text("*.safetensors filter=lfs diff=lfs merge=lfs -text\n")
        if folder:
            shutil.copytree(folder, commit, dirs_exist_ok=True)
        server.repositories[name] = Repository(branches={"main": commit.name}, **options)

    with tempfile.TemporaryDirectory() as top, web_server(top, handler=_HubHandler) as server:
        server.top, server.repositories, server.large_files, server.api_requests = Path(top), {}, {}, []
        server.create = create
        server.files_of = lambda name, branch="main": server.top / server.repositories[name].branches[branch]
        if folder:
            create("o/m", folder)
        # The library works these out when it is imported, so the environment comes too late.
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        with (
            mock.patch.multiple(constants, **settings),
            # Before release 1, this module has a copy of its own, which would lead to the real Hub.
            mock.patch.object(
                file_download, "HUGGINGFACE_CO_URL_TEMPLATE", settings["HUGGINGFACE_CO_URL_TEMPLATE"], create=True
            ),
            mock.patch.object(hf_api.api, "endpoint", server.url),
            mock.patch.dict(os.environ, HF_TOKEN="dummy"),
        ):
            yield server
