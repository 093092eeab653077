"""Tests the routes that generate nothing, and the API key."""

import re

import anthropic
import msgspec
import openai
import pytest
from starlette.testclient import TestClient

from support.servers.api import serving
from tandem.cluster.api.http.routes import create_api
from tandem.placement.schema.plan import Plan


@pytest.mark.parametrize("repeats", [0, 1, 500])
def test_tokenize_and_detokenize(api, oracle, repeats):
    text = "<|im_start|>so naïve\r\n☃" * repeats
    tokens = api.http.post("/tokenize", json={"content": text}).json()["tokens"]
    assert tokens == oracle.encode(text).ids
    assert api.http.post("/detokenize", json={"tokens": tokens}).json() == {"content": text}


def test_detokenize_refuses_unknown_ids(api):
    assert api.http.post("/detokenize", json={"tokens": [5, 512]}).status_code == 400


def test_models(api):
    assert [model.id for model in api.client.models.list()] == [api.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        api.client.models.retrieve("some/other")


def test_anthropics_client_reads_the_model_too(api):
    with api.anthropic() as claude:
        (model,) = claude.models.list()
    assert (model.type, model.display_name, model.created_at.timestamp()) == (
        "model",
        "tiny",
        api.service.model.created,
    )


def test_a_base_url_with_v1_too_few_or_too_many(api):
    bare = api.client.with_options(base_url=api.url)
    assert [model.id for model in bare.models.list()] == ["tiny"]
    ask = dict(model="tiny", messages=[{"role": "user", "content": "ba"}], max_tokens=1)
    with pytest.raises(openai.InternalServerError, match="engine is starting"):
        bare.chat.completions.create(**ask)
    with pytest.raises(openai.InternalServerError, match="engine is starting"):
        bare.responses.create(model="tiny", input="ba")
    with api.anthropic() as claude, pytest.raises(anthropic.NotFoundError, match="take it off the base URL"):
        claude.with_options(base_url=f"{api.url}/v1").messages.create(**ask)


def test_without_an_engine_the_server_is_unhealthy_but_explains_itself(api):
    assert api.http.get("/health").status_code == 503
    assert api.http.get("/status").json()["load"]["ready"] is False
    assert msgspec.json.decode(api.http.get("/plan").content, type=Plan) == api.service.engine.plan


def test_the_dashboard_holds_no_data_and_may_load_nothing(api, monkeypatch):
    page = api.http.get("/dashboard")
    api.change_model(monkeypatch, name="<script>{{ 1 }}</script>")
    assert api.http.get("/dashboard").text == page.text
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert not re.search(r"https?:|innerHTML|insertAdjacentHTML", page.text)


def test_wrong_paths_and_methods_get_openai_errors(api):
    assert "/docs" in api.http.get("/docs").json()["error"]["message"]
    assert api.http.get("/v1/completions").status_code == 405


def test_the_key_guards_every_route_but_health(api):
    with serving(api.service.engine.plan, api_key="s3cret") as guarded:
        paths = guarded.http.get("/openapi.json", headers={"Authorization": "bearer s3cret"}).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods if path != "/health"]
        assert ("post", "/v1/chat/completions") in routes
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/x")]:
            for header in [None, b"Bearer s3cre", b"Bearer s3cret!", b"s3cret", b"Basic a", b"Bearer \xe9"]:
                response = guarded.http.request(method, path, headers=header and {"Authorization": header})
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert guarded.http.get("/health").status_code == 503
        assert guarded.client.models.retrieve("tiny").id == "tiny"
        assert guarded.http.get("/status", headers={"X-API-Key": "s3cret"}).status_code == 200
        for path in ("/", "/dashboard"):
            assert guarded.http.get(path).headers["www-authenticate"].startswith("Basic")
            page = guarded.http.get(path, auth=("anyone", "s3cret"), follow_redirects=True)
            assert (page.status_code, page.url.path) == (200, "/dashboard")


@pytest.mark.parametrize(
    ("origins", "admitted"),
    [((), 0), (("https://chat.example",), 1), (("https://chat.example", "localhost"), 2), (("*",), 3)],
)
def test_only_pages_of_the_named_origins_may_call_and_they_need_the_key(api, origins, admitted):
    pages = ["https://chat.example", "http://localhost:3000", "http://localhost.example"]
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    client = TestClient(create_api(api.service, api_key="s3cret", cors_origins=origins))
    for index, page in enumerate(pages):
        preflight = client.options("/v1/chat/completions", headers={"Origin": page, **asking})
        keyless = client.get("/v1/models", headers={"Origin": page})
        assert (preflight.is_success, keyless.status_code) == (index < admitted, 401)
        for response in (preflight, keyless):
            assert ("access-control-allow-origin" in response.headers) == (index < admitted)
            assert "access-control-allow-credentials" not in response.headers
