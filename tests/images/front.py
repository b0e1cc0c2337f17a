"""A proxy in front of the real registry. It counts requests, and stands in for a bad network and a rate limit."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        with contextlib.suppress(ConnectionError):
            self.server.behave(self)

    do_POST = do_GET

    def reply(self, status, body=b"", headers=None, *, cut=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])

    def forward(self, *, cut=None, ranges=True, change=lambda body: body):
        headers = {name: self.headers[name] for name in ["Accept", *["Range"] * ranges] if name in self.headers}
        with contextlib.closing(http.client.HTTPConnection(self.server.registry)) as connection:
            connection.request("GET", self.path, headers=headers)
            response = connection.getresponse()
            self.reply(response.status, change(response.read()), cut=cut)

    def handle_one_request(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # a TLS greeting, which may hold no line end
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle_one_request()

    def log_message(self, *_):
        pass


class Front(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, registry=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.registry, self.address = registry, f"127.0.0.1:{self.server_port}"
        self.seen = []
        self.behave = Request.forward
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def count(self, part):
        return sum(part in path for path, _ in self.seen)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
