"""An HTTP server that answers from a script, for what a real one will not do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CUT, HANG = object(), object()


def event(**data):
    return f"data: {json.dumps(data)}\n\n".encode()


def token(text, finish=None):
    return event(choices=[{"text": text, "finish_reason": finish}])


def usage(tokens):
    return event(choices=[], usage={"prompt_tokens": 1, "completion_tokens": tokens})


def answer(body):
    count = body["max_tokens"]
    return [*[token("x")] * (count - 1), token("x", finish="length"), usage(count)]


def model_list(*names):
    return [json.dumps({"data": [{"id": name} for name in names]}).encode()]


class Scripted(ThreadingHTTPServer):
    """An answer is a list of bytes to send, perhaps after a status, perhaps up to CUT or HANG."""

    request_queue_size = 256

    def __init__(self, script=answer, models=None, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.models, self.key = script, models or model_list("m"), key
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.005]).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has gone is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._play(self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self._play(self.server.script(body))

    def _play(self, parts):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            parts = [401]
        status, *parts = parts if isinstance(parts[0], int) else [200, *parts]
        if parts not in ([CUT], [HANG]):
            self.send_response(status)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Location", f"{self.server.url}/moved")
            self.end_headers()
        for part in [*parts, b""]:
            if part is HANG:
                self.server.closing.wait()
            if part in (CUT, HANG):
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))

    def log_message(self, *_):
        """Tests read stderr."""
