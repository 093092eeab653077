"""Fetching images by URL. Every connection goes to this file's own servers, on loopback."""

import asyncio
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from support.engines.images import plan_with_images, serving_images
from support.models.vision import vision_model
from support.servers.api import Script
from tandem.cluster.images import fetching
from tandem.cluster.images.decoding import ImageError
from tandem.cluster.images.fetching import MAX_FILE_BYTES, fetch, is_public

PUBLIC = "8.8.8.8 93.184.216.34 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
NOT_PUBLIC = """0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 127.9.9.9 169.254.169.254 168.63.129.16 172.16.0.1
    192.0.0.192 192.168.1.1 198.18.0.1 203.0.113.5 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1
    ::127.0.0.1 ::ffff:127.0.0.1
    ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1 fd00:ec2::254 fe80::1%eth0 fec0::1
    ff0e::1 127.1 0x7f000001 2130706433 010.0.0.1 localhost"""


def test_the_address_rule():
    """This compares strings, and connects to nothing."""
    assert [each for each in f"{PUBLIC} {NOT_PUBLIC}".split() if is_public(each)] == PUBLIC.split()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name, _, argument = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(name, 200))
        self.send_header("Location", unquote(argument) or self.path)
        if name == "announced":
            self.send_header("Content-Length", str(MAX_FILE_BYTES + 1))
        self.end_headers()
        self.wfile.write(self.server.file)
        with contextlib.suppress(OSError):
            while name == "endless":
                self.wfile.write(bytes(1 << 20))
            while name == "slow" and not threading.Event().wait(0.05):
                self.wfile.write(b"a")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def files_on(host):
    with ThreadingHTTPServer((host, 0), Handler) as server:
        server.paths, server.file, server.url = [], b"picture", f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def files():
    with files_on("127.0.0.1") as server:
        yield server


def get(url, allows=lambda address: address == "127.0.0.1"):
    return asyncio.run(fetch(url, allows))


def test_a_file_is_fetched_through_redirects(files):
    assert get(f"{files.url}/to?/to?/a.png") == b"picture"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]"])
def test_no_spelling_of_a_private_address_gets_a_connection(files, host):
    with pytest.raises(ImageError, match="cannot be fetched"):
        get(f"http://{host}:{files.server_port}/a.png", is_public)
    assert files.paths == []


def test_a_redirect_is_checked_again(files):
    with files_on("127.0.0.2") as other:
        with pytest.raises(ImageError, match="no public address"):
            get(f"{files.url}/to?{other.url}/a.png")
        assert (len(files.paths), other.paths) == (1, [])
        assert get(f"{files.url}/to?{other.url}/a.png", lambda address: address.startswith("127.")) == b"picture"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "status 404"),
        ("loop", "TooManyRedirects"),
        ("to?file:///a.png", "cannot be fetched"),
        ("announced", "larger than 10 MiB"),
        ("endless", "larger than 10 MiB"),
        ("slow", "not fetched within"),
    ],
)
def test_a_bad_answer_is_refused(files, path, message, monkeypatch):
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3 if path == "slow" else 60)
    with pytest.raises(ImageError, match=message):
        get(f"{files.url}/{path}")


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({}, "--media-allow-urls"),
        ({"media_allow_urls": True}, "no public address"),
        ({"media_allow_private_urls": True}, '"input_tokens":'),
    ],
)
def test_the_flags_decide_what_the_api_fetches(files, settings, outcome):
    model = vision_model("qwen35")
    files.file, block = model.pictures[0], {"type": "image", "source": {"type": "url", "url": f"{files.url}/a.png"}}
    with serving_images(model, plan_with_images(model), Script().front, **settings) as api:
        reply = api.http.post("/v1/messages/count_tokens", json={"messages": [{"role": "user", "content": [block]}]})
    assert outcome in reply.text and len(files.paths) == (reply.status_code == 200)
    assert reply.status_code == 400 or reply.json()["input_tokens"] > model.counts[0]
