"""An HTTP server and an S3 server on loopback, started by the tests."""

import collections
import contextlib
import gzip
import http.server
import json
import logging
import re
import ssl
import threading
from functools import partial
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

_COUNTING = threading.Lock()
Request = collections.namedtuple("Request", "target headers client_port")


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
        if isinstance(fault, int) or (file.is_dir() and not server.index):
            return self.send_error(fault or 403)
        if not file.is_file():
            return super().do_GET()
        size = file.stat().st_size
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
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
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
    """Set `ranges`, `index` and `fault` on it. `fault(name, span)` gives a status, cut, short, page or None.

    With `redirect`, a URL with `{path}` in it, it sends every request there. `requests` lists what it was asked.
    """
    server = _Server(("127.0.0.1", 0), partial(handler, directory=str(folder)))
    server.ranges, server.index, server.fault, server.sent = True, True, lambda name, span: None, 0
    server.redirect, server.requests = None, []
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
    from moto.server import ThreadedMotoServer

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


class _HubHandler(_Handler):
    """The Hub's API for one repository, o/m, as far as reading needs it."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if path.startswith("/o/m/resolve/main/"):
            self.path = self.path.removeprefix("/o/m/resolve/main")
            return super().do_GET()
        self.server.api_requests.append(path)
        top, status, answer = Path(self.directory), 200, {"id": "o/m", "sha": "0" * 40}
        if "/tree/main" in path:
            folder = top / path.partition("/tree/main")[2].lstrip("/")
            status, entries = (200, list(folder.iterdir())) if folder.is_dir() else (404, [])
            answer = [
                {"type": "directory" if e.is_dir() else "file", "path": str(e.relative_to(top)), "oid": "0" * 40}
                | {"size": e.stat().st_size}
                for e in entries
            ]
        self.send_response(status)
        self.send_header("X-Error-Code", "EntryNotFound" * (status == 404))
        self.send_header("Content-Length", str(len(body := json.dumps(answer).encode())))
        self.end_headers()
        return self.wfile.write(body)


@contextlib.contextmanager
def hub_server(folder):
    """Serves the folder as hf://o/m to this process. `api_requests` lists what was asked apart from files."""
    from huggingface_hub import constants

    with web_server(folder, handler=_HubHandler) as server:
        server.api_requests = []
        # The library works these out when it is imported, so the environment comes too late.
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with mock.patch.multiple(constants, **settings):
            yield server
