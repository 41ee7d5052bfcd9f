"""An HTTP server and an S3 server on loopback, started by the tests."""

import collections
import contextlib
import gzip
import http.server
import logging
import re
import ssl
import threading
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

_COUNTING = threading.Lock()
Request = collections.namedtuple("Request", "target headers client_port")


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


@contextlib.contextmanager
def web_server(folder, certificate=None):
    """Set `ranges`, `index` and `fault` on it. `fault(name, span)` gives a status, cut, short, page or None.

    With `redirect`, a URL with `{path}` in it, it sends every request there. `requests` lists what it was asked.
    """
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=str(folder)))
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
