"""A small Hugging Face hub on loopback, for the real client."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    """`repositories` gives each file's content: a path, bytes, a JSON value, or None for the file's own name."""

    def __init__(self, home, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home, self.repositories, self.honours_ranges = home, repositories, True
        self.downloads, self.range_bytes = [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def run(self, script, *arguments, **settings):
        """Return a script's lines. The client reads its settings on import, so it gets a process of its own."""
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": self.home, "HOME": self.home}
        settings["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        command = [sys.executable, "-P", "-c", script, *arguments]
        done = subprocess.run(command, env=settings, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.progress = done.stderr
        return done.stdout.splitlines()

    def handle_error(self, *_):
        """A client closes its connection early when a range is ignored."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address, hub = unquote(self.path.partition("?")[0]), self.server
        repo, _, name = address.removeprefix("/api/models").removeprefix("/").partition(f"/resolve/{COMMIT}/")
        if repo not in hub.repositories:
            return self._reply(404, {}, "RepoNotFound")
        if not name:
            siblings = [{"rfilename": each} for each in hub.repositories[repo]]
            return self._reply(200, {"id": repo, "sha": COMMIT, "siblings": siblings})
        if repo.endswith("/gated"):
            return self._reply(401, {}, "GatedRepo")
        content = hub.repositories[repo][name]
        body = _bytes(name if content is None else content)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            if not hub.honours_ranges:
                return self._reply(200, body)
            part = body[int(span[1]) : int(span[2]) + 1]
            hub.range_bytes += len(part)
            return self._reply(206, part, span=f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(body)}")
        if self.command == "GET":
            hub.downloads.append(name)
        self._reply(200, body)

    do_HEAD = do_GET

    def _reply(self, status, content, error="", span=None):
        body = _bytes(content)
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error} | ({"Content-Range": span} if span else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _bytes(content):
    if isinstance(content, Path):
        return content.read_bytes()
    return content if isinstance(content, bytes) else json.dumps(content).encode()
