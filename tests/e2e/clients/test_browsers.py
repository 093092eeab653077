"""The dashboard's controls in Chromium and Firefox, against the real API with scripted engines.

They need `chromium`, `chromedriver`, `firefox-esr` or `firefox`, and `geckodriver` on the PATH.
"""

import time
from contextlib import ExitStack, contextmanager

import pytest
from msgspec.structs import replace
from selenium.webdriver import ActionChains

from support.engines.engine import plan_for
from support.engines.images import plan_with_images, processor_for
from support.models.tiny import tiny_model
from support.models.vision import vision_model
from support.servers import api
from support.servers.browser import Page, chromium, firefox
from support.servers.pool import serving_pool
from support.servers.server import eventually
from tandem.workers.protocol.messages import Logprobs, Request

pytestmark = pytest.mark.external

MARKUP = "<img src=x onerror=alert(1)> & b?#"
KEY = "the:kéy"


@pytest.fixture(scope="module", params=[chromium, firefox])
def page(request):
    with request.param() as driver:
        yield Page(driver)


@pytest.fixture(scope="module")
def plan():
    return plan_for(tiny_model("qwen3", 2).gguf, ctx_size=1024)


@pytest.fixture
def server(plan):
    with serving_pool(plan, ["a", MARKUP]) as running:
        yield running


def heard(server, model="a"):
    """Return the engine's next request, and its prompt as text."""
    while not isinstance(request := server.scripts[model].hear(), Request):
        pass
    return request, tokenizer(server, model).decode(request.prompt, keep_special=True)


def tokenizer(server, model):
    return server.pool.models[model].service.model.tokenizer


def say(server, request, text, model="a", **fields):
    tokens = tokenizer(server, model).encode(text, add_special=False)
    if fields.get("finish") == "stop":
        tokens.append(min(tokenizer(server, model).stop_tokens))
    server.scripts[model].say(request, tokens, logprobs=[Logprobs(0, [], [])] * len(tokens), **fields)


def test_models_load_and_unload_and_the_chat_goes_to_the_chosen_one(page, server):
    page.open(server)
    assert (page.texts("#models .name"), page.texts("#state")) == (["a", MARKUP], ["unloaded"])
    page.find("#models tr:last-child .plain").click()
    page.shows("#state", "ready")
    assert (page.texts("h1"), server.pool.models[MARKUP].state) == ([MARKUP], "loaded")
    page.send("Hello")
    say(server, heard(server, MARKUP)[0], "Hi", MARKUP, finish="stop")
    page.shows("#recent tr:first-child", f"{MARKUP}/v1/chat/completions200 stop")

    server.pool.models["a"].loader.faults["open"] = ValueError(f"the file {MARKUP} is cut")
    page.find("#models tr:first-child .plain").click()
    page.shows("#models .cause", f"the file {MARKUP} is cut")
    page.find("#models tr:last-child .name").click()
    page.shows("h1", MARKUP)
    page.photograph("models")
    page.find("#models tr:last-child .plain").click()
    page.shows("#state", "unloaded")
    assert (server.pool.models[MARKUP].state, page.texts("img")) == ("unloaded", [])


def test_a_double_click_sends_one_message_and_an_unsent_one_returns_to_the_box(page, server):
    page.open(server)
    page.find("#message").send_keys("first")
    ActionChains(page.driver).double_click(page.find("#send")).perform()
    say(server, heard(server)[0], "one", finish="stop")
    page.shows("#log .quiet", "tokens at")

    page.send("withdrawn")
    heard(server)
    time.sleep(0.6)  # A sooner click would count as the third of the double click.
    page.find("#send").click()
    eventually(lambda: page.draft == "withdrawn", 60)
    page.send(" again")
    server.scripts["a"].say(heard(server)[0], [], finish="error", error="It broke.")
    page.shows("#notice", "It broke.")
    assert (page.draft, page.texts("#log .user, #log .assistant")) == ("withdrawn again", ["first", "one"])
    page.send("")
    assert list(map(heard(server)[1].count, ("first", "withdrawn"))) == [1, 1]


def test_a_full_context_is_said_and_clear_is_offered(page, server):
    page.open(server)
    page.send("Go on")
    say(server, heard(server)[0], "z " * 1100, finish="length")
    page.shows("#log .bad", "The context is full")
    page.send("More")
    page.shows("#notice", "The chat no longer fits the model's context of 1,024 tokens.")
    page.photograph("full")
    page.find("#notice button").click()
    assert (page.texts("#log p"), page.texts("#notice"), page.draft) == ([], [""], "More")
    page.send("")
    assert "Go on" not in heard(server)[1]


def test_on_a_phone_the_box_grows_and_a_long_reply_leaves_stop_in_view(page, server):
    page.open(server, 390, 720)
    low = page.find("#message").size["height"]
    page.find("#message").send_keys("Tell me a very long story. " * 3)
    assert page.find("#message").size["height"] > 2 * low
    page.send("")
    request, _ = heard(server)
    for number in range(3):
        say(server, request, "A line of the story.\n" * 10 + f"End {number}")
        page.shows("#log .assistant", f"End {number}")
    page.shows("#state", "ready")  # The panels above have now grown too.
    page.photograph("phone")
    assert page.find("#message").size["height"] == pytest.approx(low, abs=1)
    assert (page.is_in_view("#send"), page.is_in_view("#log .assistant span")) == (True, True)
    assert page.run("return document.documentElement.scrollWidth") <= 390


def test_a_restart_while_the_tab_is_hidden_begins_the_history_again(page, plan):
    @contextmanager
    def server_with(prompt, generated, port=0):
        with serving_pool(plan, ["a"], port=port) as server:
            server.http.post("/models/load", json={"model": "a"})
            metrics = server.pool.models["a"].service.metrics
            metrics.prompt_tokens, metrics.generated_tokens = prompt, generated
            yield server

    with server_with(10, 5000) as first:
        page.open(first)
        page.shows("#generated b", "0")
        page.run("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    with server_with(900, 1, first.port):
        page.run("""window.rates = [];
            const figure = document.querySelector("#generated b");
            const all = {subtree: true, characterData: true, childList: true};
            new MutationObserver(() => rates.push(figure.textContent)).observe(figure, all);
            delete document.hidden""")
        assert eventually(lambda: page.run("return rates.length > 1 && rates"), 60) == ["\N{EN DASH}", "0"]


def test_a_selection_survives_a_poll_and_the_expert_cache_is_shown(page, plan, monkeypatch):
    monkeypatch.setattr(api, "ACTORS", [actor := api.ACTORS[0] | {"pid": 4711, "expert_hits": 3, "expert_misses": 1}])
    with serving_pool(replace(plan, host_expert_layers=(0,)), ["a"]) as server:
        server.http.post("/models/load", json={"model": "a"})
        page.open(server)
        assert (page.find("#experts").is_displayed(), page.texts("#experts b")) == (True, ["75%"])
        page.run("getSelection().selectAllChildren(document.querySelector('#actors td:nth-child(4)'))")
        actor["used_bytes"] = 5 << 20
        page.shows("#actors", "5 MiB")
        assert page.run("return getSelection().toString()").strip() == "4711"
        page.photograph("experts")


def test_a_server_that_stops_during_a_reply_is_described_in_words(page, plan):
    with ExitStack() as running:
        page.open(server := running.enter_context(serving_pool(plan, ["a"])))
        assert not page.find("#experts").is_displayed()
        page.send("Hello")
        say(server, heard(server)[0], "Half")
        page.shows("#log .assistant", "Half")
    page.shows("#log .bad", "The server may have stopped.")
    page.send("Again")
    page.shows("#notice", "The server cannot be reached.")
    page.shows("#state", "unreachable")
    assert page.draft == "Again"


def test_a_pasted_picture_reaches_a_model_that_takes_pictures(page, server):
    model = vision_model("qwen35")
    with serving_pool(plan_with_images(model), ["a"], images=processor_for(model)) as seeing:
        page.open(seeing)
        page.paste(b"%PDF", "application/pdf")
        page.shows("#notice", "Paste a PNG")
        for count, file in enumerate(model.pictures[:2], 1):
            page.paste(file, "image/png")
            eventually(lambda count=count: len(page.texts("#pictures img")) == count, 60)
        page.photograph("picture")
        page.find("#pictures button").click()
        page.send("What is it?")
        (image,) = heard(seeing)[0].images
        expected = processor_for(model).load(processor_for(model).measure(model.pictures[1], False, ""))
        assert (image.image.rows, image.image.columns) == (expected.rows, expected.columns)
        assert page.find("#log .user img").get_property("naturalWidth") > 0
    server.http.post("/models/load", json={"model": "a"})
    page.open(server)
    page.paste(model.pictures[0], "image/png")
    page.shows("#notice", "This model takes no pictures.")


def test_a_cancelled_login_says_what_the_password_is_and_the_key_logs_in(page, plan):
    passwords = [None, "wrong", KEY]

    def answer(challenge):
        password = passwords.pop(0)
        challenge.provide_credentials("me", password) if password else challenge.cancel()

    def visit(url):
        """ChromeDriver's own `get` would hold up the answer to the challenge."""
        page.driver.browsing_context.navigate(context=page.driver.current_window_handle, url=url, wait="complete")

    handler = page.driver.network.add_authentication_handler(answer)
    try:
        with serving_pool(plan, ["a"], api_key=KEY) as server:
            visit(f"{server.url}/dashboard")
            page.shows("body", "with the key as the password")
            visit(page.find("a").get_property("href"))
            page.shows("#models", "unloaded")
            page.send("Hello")
            say(server, heard(server)[0], "Hi", finish="stop")
            page.shows("#log .assistant", "Hi")
            assert passwords == []
    finally:
        page.driver.network.remove_authentication_handler(handler)
