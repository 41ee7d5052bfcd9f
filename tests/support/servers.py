"""An HTTP server and an S3 server on loopback, started by the tests."""

import contextlib
import http.server
import logging
import re
import threading
from functools import partial
from pathlib import Path

_COUNTING = threading.Lock()


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        """Quiet."""

    def do_GET(self):
        server, file = self.server, Path(self.translate_path(self.path))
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
        self.send_header("Content-Length", str(len(body)))
        if span and fault != "page":
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # A client may hang up once it has the headers.
            written = self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
            with _COUNTING:
                server.sent += written
        return None


@contextlib.contextmanager
def web_server(folder):
    """Set `ranges`, `index` and `fault` on it. `fault(name, span)` gives a status, cut, short, page or None."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=str(folder)))
    server.ranges, server.index, server.fault, server.sent = True, True, lambda name, span: None, 0
    server.url = f"http://127.0.0.1:{server.server_port}"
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
