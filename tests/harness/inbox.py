"""A loopback HTTP server that keeps what is posted to it."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.servers.process import LOOPBACK


@contextmanager
def inbox(statuses=()):
    """Answers with each of `statuses` in turn, and then with 200."""
    posts, statuses = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(next(statuses, 200))
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield SimpleNamespace(posts=posts, address=f"{LOOPBACK}:{server.server_port}")
        finally:
            server.shutdown()
