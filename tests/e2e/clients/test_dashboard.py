"""/dashboard in headless Chromium, and the shipped Prometheus and Grafana files, against one real server.

They need `chromium` and `prometheus` on the PATH. With TANDEM_SCREENSHOTS set to a folder, pictures are left there.
"""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from support.oracles import monitoring
from support.servers.server import DRAFT, TARGET, Endpoint, Server, eventually, free_port

pytestmark = pytest.mark.external

KEY = "the:key"
MARKUP = "<img src=x onerror=\"document.body.id='run'\"></script><b>{{ 1 }}"
SCREENS = {"laptop": (1280, 800), "phone": (360, 740)}
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=240_000)


def program(name):
    path = shutil.which(name)
    assert path, f"install {name}"
    return path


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
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser, server):
    """Yield a page that has logged in by answering the challenge of /dashboard."""
    with browser.new_context(http_credentials={"username": "", "password": KEY}) as context:
        page, complaints, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: "Content Security" in message.text and complaints.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{server.url}/dashboard")
        expect(page.locator("#state")).to_have_text("ready")
        yield page
        assert complaints == []
        assert all(url.startswith(f"{server.url}/") for url in urls)


def ask(page, message):
    """Return the reply once it has ended."""
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")
    expect(page.locator("#log .quiet").last).not_to_be_empty()
    return page.locator("#log .assistant").last


def test_the_chat_marks_the_drafted_tokens_and_the_figures_follow(page, server):
    question = "Count from 1 to 10, separated by commas."
    reply = ask(page, question)
    footer = page.locator("#log .quiet").text_content()
    same = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": question}]})
    assert reply.text_content() == same["choices"][0]["message"]["content"]
    accepted = int(re.search(r"(\d+) of \d+ drafted", footer)[1])
    assert 0 < reply.locator(".drafted").count() in (accepted, accepted - 1)  # The stop token is not shown.
    assert reply.locator("span").first.get_attribute("class") == ""

    rates = [row["rate"] for row in server.get("/status")["acceptance"]["by_position"]]
    expect(page.locator("#positions b")).to_have_text([f"{int(100 * rate + 0.5)}%" for rate in rates])
    expect(page.locator("#token b")).to_have_text(re.compile(r"\d m?s"))
    assert (
        len({point.partition(",")[2] for point in page.locator("#generated polyline").get_attribute("points").split()})
        > 1
    )


def test_memory_bars_have_the_plans_proportions(page, server):
    expect(page.locator("#tiers h3")).to_have_text(["Tier 0 · layers 0 to 31 · split by tensor"])
    # One script reads them all, because every poll replaces the bars.
    bars = page.evaluate("""[...document.querySelectorAll(".bar")].map(bar => Object.fromEntries(
        [...bar.children].map(part => [part.className, part.offsetWidth / bar.offsetWidth])))""")
    for widths, device in zip(bars, server.get("/status")["devices"], strict=True):
        parts = device["planned_bytes"]
        for part in ("weights", "free"):
            assert widths[part] == pytest.approx(parts[part] / sum(parts.values()), abs=0.01)
    assert page.locator(".bar .drafter").count() == 1


def test_markup_in_the_models_name_and_in_a_prompt_stays_text(page):
    ask(page, f"Say OK. {MARKUP}")
    assert page.locator("h1").text_content() == MARKUP
    assert page.locator("#log .user").text_content() == f"Say OK. {MARKUP}"
    assert page.locator("img, h1 *, #log b, #run").count() == 0


def test_a_refused_message_shows_why_and_does_not_spoil_the_next(page):
    ask(page, "word " * 2000)
    expect(page.locator("#log .bad")).to_contain_text("maximum context length is 1024")
    expect(ask(page, "What is the capital of France?")).to_contain_text("Paris")


@pytest.mark.parametrize("screen", SCREENS)
def test_it_fits_the_screen(page, screen):
    width, height = SCREENS[screen]
    page.set_viewport_size({"width": width, "height": height})
    ask(page, "What is the capital of France?")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if folder := os.environ.get("TANDEM_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{screen}.png"), full_page=True)


def test_a_login_in_the_url_works_too_and_none_does_not(browser, server):
    with browser.new_context() as context:
        assert context.request.get(f"{server.url}/dashboard").status == 401
        page = context.new_page()
        page.goto(server.url.replace("//", "//me:the%3Akey@") + "/dashboard")
        expect(page.locator("#state")).to_have_text("ready")


def test_a_front_end_of_another_origin_streams_a_reply(browser, server):
    script = """async ([url, key]) => {
        const headers = {"Authorization": `Bearer ${key}`, "Content-Type": "application/json"};
        const body = JSON.stringify({messages: [{role: "user", content: "Hi"}], max_tokens: 2, stream: true});
        return (await fetch(url, {method: "POST", headers, body})).text();
    }"""
    with browser.new_context() as context:
        page = context.new_page()
        # To a browser, this is another origin than 127.0.0.1.
        page.goto(f"http://localhost:{server.port}/health")
        assert page.evaluate(script, [f"{server.url}/v1/chat/completions", KEY]).endswith("data: [DONE]\n\n")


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
    expect(page.locator("#actors .bad")).to_have_count(1)
    expect(page.locator("#restarts")).to_have_text("Restarts: shards 0, drafter 1")
    server.terminate()
    expect(page.locator("#state")).to_have_text("unreachable")
