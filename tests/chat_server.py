"""An OpenAI-compatible server on loopback, whose answers a test scripts."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sqlrl_lab.core.digests import digest


def completion(text, finish="stop", read=10, written=5):
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish}], "usage": usage}


def error(status, message="No."):
    return status, {"error": {"message": message}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers.append(self.headers)
        answer = self.server.answer(request["messages"][-1]["content"])
        if answer is None:
            return
        status, body = answer
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):  # the client may have given up
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def chat_server(name):
    """Set `.answer` to a function from the last message to (status, body), or to None to hang up.

    The URL depends on `name`, so a port that comes round again does not bring another test's cache with it.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.headers, server.closing = [], [], threading.Event()
        server.answer = lambda said: completion(said.upper())
        server.url = f"http://127.0.0.1:{server.server_port}/{digest(name)}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@contextmanager
def closed_port():
    "A loopback port that is ours, and where nothing listens."
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
