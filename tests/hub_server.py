"""A stand-in for the Hugging Face Hub. Every model on it is one folder, but for `gated` and `absent`."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, name, rest = re.match(r"(/api/models)?/[^/]+/([^/?]+)([^?]*)", self.path).groups()
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        if name == "absent":
            self.answer(404, error="RepoNotFound")
        elif api and "/tree/" in rest:
            listed = [{"type": "file", "path": file, "size": len(body), "oid": COMMIT} for file, body in files.items()]
            self.answer(200, json.dumps(listed if rest.count("/") == 2 else []).encode())
        elif api:
            siblings = [{"rfilename": file} for file in files]
            self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif name == "gated":
            self.answer(401, error="GatedRepo")
        elif body := files.get(rest.rpartition("/")[2]):
            self.answer(200, body)
        else:
            self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in {**headers, "X-Error-Code": error}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
