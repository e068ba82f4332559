"""A webhook's other end, on loopback."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

SECRET_PATH = "/services/marker-webhook-secret"


class Receiver(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{SECRET_PATH}"
        self.statuses = []  # for the next posts; 200 after those
        self.posts = []

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("location", self.server.url)
        self.end_headers()

    def log_message(self, *_):
        pass
