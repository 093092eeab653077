"""Tests which web pages may call the API."""

import pytest
from starlette.testclient import TestClient

from tandem.cluster.api.http.routes import create_api


def status(api, headers, host="127.0.0.1", auth=None, **settings):
    app = create_api(api.service, host, **settings)
    client = TestClient(app, base_url="http://127.0.0.1:8000")
    return client.post("/tokenize", json={"content": "a"}, headers=headers, auth=auth).status_code


@pytest.mark.parametrize("header", [{"Origin": "https://other.example"}, {"Host": "other.example"}])
def test_every_route_refuses_a_foreign_page(api, header):
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert ("post", "/v1/chat/completions") in routes
    for method, path in [*routes, ("get", "/"), ("get", "/openapi.json"), ("post", "/chat/completions")]:
        reply = api.http.request(method, path, content="{}", headers={"Content-Type": "text/plain", **header})
        assert reply.status_code == 403, path
        assert "other.example" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("origin", "named", "expected"),
    [
        ("http://127.0.0.1:8000", (), 200),
        ("http://127.0.0.1:3000", (), 403),
        ("null", (), 403),
        ("", (), 403),
        ("https://chat.example", ("https://chat.example",), 200),
        ("https://chat.example.org", ("https://chat.example",), 403),
        ("http://localhost:3000", ("localhost",), 200),
        ("http://localhost.example", ("localhost",), 403),
        ("https://other.example", ("*",), 200),
    ],
)
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_only_the_servers_own_origin_and_the_named_ones_pass(api, origin, named, expected, host):
    assert status(api, {"Origin": origin}, host, cors_origins=named) == expected


@pytest.mark.parametrize(
    "name", ["localhost", "LOCALHOST:9000", "app.localhost", "[::1]:8000", "0.0.0.0:8000", "host.docker.internal:8000"]
)
def test_a_host_that_no_page_can_rebind_passes(api, name):
    assert status(api, {"Host": name}) == 200


@pytest.mark.parametrize("name", ["other.example:8000", "localhost.example", "127.0.0.1.example", "evillocalhost"])
def test_a_foreign_host_passes_only_with_a_key_beyond_loopback_or_by_name(api, name):
    rebound = {"Host": name, "Origin": f"http://{name}", "Sec-Fetch-Site": "same-origin"}
    assert status(api, rebound) == 403
    assert status(api, rebound, "0.0.0.0") == 200
    assert status(api, rebound | {"X-Api-Key": "k"}, api_key="k") == 200
    assert status(api, rebound, cors_origins=(f"http://{name}",)) == 200


def test_another_page_cannot_borrow_the_browsers_login(api):
    def logged_in(headers):
        return status(api, headers, auth=("anyone", "k"), api_key="k")

    assert logged_in({"Origin": "https://other.example"}) == 401
    assert logged_in({"Origin": "http://127.0.0.1:8000"}) == 200
    assert logged_in({"Origin": "https://reverse-proxy.example", "Sec-Fetch-Site": "same-origin"}) == 200
    assert status(api, {"Origin": "https://other.example", "Authorization": "Bearer k"}, api_key="k") == 200
