"""A download mirror on a local port."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if server.error_statuses:
            return self.send_error(server.error_statuses.pop(0))
        content = server.files.get(self.path[1:])
        if content is None:
            return self.send_error(404)
        offset = int(self.headers["Range"][6:-1]) if server.supports_ranges else 0
        server.offsets.append(offset)
        if offset >= len(content):
            return self.send_error(416)
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", len(content) - offset)
        self.end_headers()
        self.wfile.write(content[offset:][: server.max_body_bytes])

    def log_message(self, *_):
        pass


@contextmanager
def serve_files(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files = files
        server.offsets = []  # of the responses so far
        server.error_statuses = []  # of the next responses
        server.supports_ranges = True
        server.max_body_bytes = None  # after which the connection drops
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
