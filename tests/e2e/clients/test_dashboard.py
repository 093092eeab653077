"""/dashboard in headless Chromium, and the shipped Prometheus and Grafana files, against one real server.

They need `chromium`, `chromedriver` and `prometheus` on the PATH.
"""

import os
import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import pytest
import yaml

from support.oracles import monitoring
from support.servers.browser import Page, chromium, program
from support.servers.server import DRAFT, TARGET, Endpoint, Server, eventually, free_port

pytestmark = pytest.mark.external

KEY = "the:key"
MARKUP = "<img src=x onerror=\"document.body.id='run'\"></script><b>{{ 1 }}"
SCREENS = {"laptop": (1280, 800), "phone": (360, 740)}


@pytest.fixture(scope="module")
def ray_port():
    return free_port()


@pytest.fixture(scope="module")
def server(ray_port):
    flags = ["-m", TARGET, "-md", DRAFT, "--device", "cpu:0,cpu:1", "-sm", "tensor", "-c", "1k", "-ub", "64"]
    flags += ["--draft-min", 4, "--draft-max", 4]  # Every draft position is then tried.
    flags += ["--cors-origins", "localhost"]
    with Server(*flags, "--alias", MARKUP, "--temp", 0, "--dashboard-port", ray_port, api_key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(browser, server):
    """Yield a page that has logged in through its address."""
    (page := Page(browser)).open(SimpleNamespace(url=server.url.replace("//", f"//me:{quote(KEY)}@")))
    page.shows("#state", "ready")
    yield page
    complaints = [
        each["message"] for each in browser.get_log("browser") if each["source"] in ("javascript", "security")
    ]
    assert complaints == []
    fetched = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert all(url.startswith(f"{server.url}/") for url in fetched)


def ask(page, message):
    """Return the reply once it has ended."""
    page.send(message)
    eventually(lambda: any(page.texts("#log .quiet")[-1:]), 240)
    return page.texts("#log .assistant")[-1]


def test_the_chat_marks_the_drafted_tokens_and_the_figures_follow(page, server):
    question = "Count from 1 to 10, separated by commas."
    reply = ask(page, question)
    same = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": question}]})
    assert reply == same["choices"][0]["message"]["content"]
    accepted = int(re.search(r"(\d+) of \d+ drafted", page.texts("#log .quiet")[0])[1])
    assert 0 < len(page.texts("#log .drafted")) in (accepted, accepted - 1)  # The stop token is not shown.
    assert page.find("#log .assistant span").get_attribute("class") == ""

    rates = [row["rate"] for row in server.get("/status")["acceptance"]["by_position"]]
    eventually(lambda: page.texts("#positions b") == [f"{int(100 * rate + 0.5)}%" for rate in rates])
    assert re.search(r"\d m?s", page.texts("#token b")[0])
    points = page.find("#generated polyline").get_dom_attribute("points").split()
    assert len({point.partition(",")[2] for point in points}) > 1
    assert f"id={same['id']} " in eventually(lambda: same["id"] in server.output and server.output)


def test_memory_bars_have_the_plans_proportions(page, server):
    assert page.texts("#tiers h3") == ["Tier 0 · layers 0 to 31 · split by tensor"]
    bars = page.run("""return [...document.querySelectorAll(".bar")].map(bar => Object.fromEntries(
        [...bar.children].map(part => [part.className, part.offsetWidth / bar.offsetWidth])))""")
    for widths, device in zip(bars, server.get("/status")["devices"], strict=True):
        parts = device["planned_bytes"]
        for part in ("weights", "free"):
            assert widths[part] == pytest.approx(parts[part] / sum(parts.values()), abs=0.01)
    assert len(page.texts(".bar .drafter")) == 1


def test_markup_in_the_models_name_and_in_a_prompt_stays_text(page):
    ask(page, f"Say OK. {MARKUP}")
    assert (page.texts("h1"), page.texts("#log .user")) == ([MARKUP], [f"Say OK. {MARKUP}"])
    assert page.texts("img, h1 *, #log b, #run") == []


def test_a_refused_message_shows_why_and_does_not_spoil_the_next(page):
    page.run("document.getElementById('message').value = 'word '.repeat(2000)")
    page.send("")
    page.shows("#notice", "context of 1,024 tokens")
    page.find("#message").clear()
    assert "Paris" in ask(page, "What is the capital of France?")


@pytest.mark.parametrize("screen", SCREENS)
def test_it_fits_the_screen(page, screen):
    page.resize(*SCREENS[screen])
    ask(page, "What is the capital of France?")
    assert page.run("return document.documentElement.scrollWidth") <= SCREENS[screen][0]
    page.photograph(screen)


def test_a_front_end_of_another_origin_streams_a_reply(browser, server):
    script = """const [url, key] = arguments;
        const headers = {"Authorization": `Bearer ${key}`, "Content-Type": "application/json"};
        const body = JSON.stringify({messages: [{role: "user", content: "Hi"}], max_tokens: 2, stream: true});
        return fetch(url, {method: "POST", headers, body}).then((response) => response.text())"""
    browser.get(f"http://localhost:{server.port}/health")  # To a browser, this is another origin than 127.0.0.1.
    browser.set_script_timeout(240)
    assert browser.execute_script(script, f"{server.url}/v1/chat/completions", KEY).endswith("data: [DONE]\n\n")


def test_tandem_serve_can_start_rays_dashboard(server, ray_port):
    dashboard = Endpoint(ray_port, Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip())
    assert "shard 1 on cpu:1" in [each["name"] for each in dashboard.get("/api/v0/actors")["data"]["result"]["result"]]


def test_prometheus_scrapes_with_the_key_and_answers_every_query_of_grafanas(server, tmp_path):
    (tmp_path / "key").write_text(KEY)
    shipped = (monitoring.DEPLOY / "prometheus.yaml").read_text()
    config = yaml.safe_load(re.sub(r"# (authorization:|  credentials_file:)", r"\1", shipped))
    config["global"]["scrape_interval"] = "2s"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{server.port}"]
    config["scrape_configs"][0]["authorization"]["credentials_file"] = str(tmp_path / "key")
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    prometheus = Endpoint(free_port())
    flags = ["--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{prometheus.port}"]

    def values(query):
        status, answer = prometheus.request(f"/api/v1/query?{urlencode({'query': query})}")
        assert status in (0, 200, 503), answer
        return [each["value"][1] for each in answer["data"]["result"]] if status == 200 else []

    def has_drafted():
        """On a busy machine the drafter misses its deadline and is paused, and a rate of no drafts is NaN."""
        return server.post("/v1/completions", {"prompt": "1, 2, 3, 4,", "max_tokens": 12})["timings"]["draft_n"]

    with subprocess.Popen([program("prometheus"), *flags, "--storage.tsdb.path=data"], cwd=tmp_path) as process:
        try:
            eventually(lambda: values("tandem_ready") == ["1"])
            eventually(has_drafted)
            for query, _ in monitoring.grafana_queries():
                eventually(lambda query=query: set(values(query)) - {"NaN"}, seconds=60)
        finally:
            process.terminate()


def test_a_dead_drafter_and_then_a_dead_server_show(page, server):
    (drafter,) = (actor["pid"] for actor in server.get("/status")["actors"] if actor["role"] == "draft")
    os.kill(drafter, signal.SIGKILL)
    eventually(lambda: len(page.texts("#actors .bad")) == 1)
    eventually(lambda: page.texts("#restarts") == ["Restarts: shards 0, drafter 1"])
    server.terminate()
    page.shows("#state", "unreachable")
