"""A stand-in for the Hugging Face hub on loopback, with as much as its real client asks for."""

import contextlib
import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Hub(ThreadingHTTPServer):
    """`faults` are statuses for the next requests, where 0 drops the connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.faults, self.paths = [], []
        self.token = None  # if set, every repository is gated

    def publish(self, name, folder, ref="main", **extra_files):
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()} | extra_files
        commit = sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[name, ref] = self.refs[name, commit] = commit
        return commit

    def downloaded_commits(self):
        return {path.split("/")[4] for path in self.paths if "/resolve/" in path}


@contextlib.contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if "/models/" not in path and "/resolve/" not in path:
            return self._answer(404)
        hub.paths.append(path)
        if hub.faults:
            status = hub.faults.pop(0)
            return self._answer(status) if status else None
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/")
        action, revision, *file = rest or ("revision", "main")
        name = f"{owner}/{model}"
        if not (commit := hub.refs.get((name, revision))):
            return self._answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "revision":
            siblings = [{"rfilename": each} for each in files]
            return self._json({"id": name, "sha": commit, "siblings": siblings})
        if action == "tree":
            return self._json(
                [
                    {"type": "file", "path": each, "size": len(data), "oid": _etag(data)}
                    for each, data in files.items()
                ]
            )
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._answer(401, headers={"X-Error-Code": "GatedRepo"})
        data = files["/".join(file)]
        return self._answer(200, data, {"X-Repo-Commit": commit, "ETag": f'"{_etag(data)}"'})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _json(self, value):
        self._answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _answer(self, status, data=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


def _etag(data):
    return sha1(data).hexdigest()
