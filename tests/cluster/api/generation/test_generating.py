"""Tests the official client against the real engine. Expected tokens and log-probabilities are transformers'."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from support.servers.api import ACTORS, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates /v1/completions.

HELLO = [{"role": "user", "content": "héllo"}]
HELLO_PROMPT = "<|im_start|>user\nhéllo<|im_end|>\n<|im_start|>assistant\n"


def complete(api, prompt, extra=None, **fields):
    extra = {"return_token_ids": True} | (extra or {})
    return api.client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **{"temperature": 0} | fields)


def chat(api, messages=HELLO, **fields):
    fields = {"temperature": 0, "max_completion_tokens": 12, "extra_body": {"return_token_ids": True}} | fields
    return api.client.chat.completions.create(model="tiny", messages=messages, **fields)


def test_a_completion_is_the_models_greedy_text_with_true_counts(live, model, oracle):
    case = model.cases[1]
    reply = complete(live, case.prompt)
    Completion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.token_ids, choice.text, choice.finish_reason) == (case.tokens, oracle.decode(case.tokens), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (17, 16, 33)
    timings = reply.timings
    assert (timings["prompt_n"], timings["predicted_n"], timings["cache_n"]) == (17, 16, 0)
    assert timings["draft_n"] >= timings["draft_n_accepted"] > 0
    assert timings["predicted_per_second"] == pytest.approx(15e3 / timings["predicted_ms"], rel=0.01)


def test_choices_follow_the_order_of_their_prompts(live, model):
    reply = complete(live, [case.prompt for case in model.cases], n=2)
    assert [choice.index for choice in reply.choices] == list(range(8))
    assert [choice.token_ids for choice in reply.choices] == [case.tokens for case in model.cases for _ in range(2)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3 + 17 + 120 + 300, 8 * 16)


def test_text_prompts_equal_their_ids_and_can_be_echoed(live, oracle):
    texts = ["so ba", "naïve ☃"]
    by_ids = complete(live, [oracle.encode(text).ids for text in texts])
    echoed = complete(live, texts, echo=True)
    expected = [text + choice.text for text, choice in zip(texts, by_ids.choices, strict=True)]
    assert [choice.text for choice in echoed.choices] == expected


def test_concurrent_streams_do_not_mix(live, model, oracle):
    def read(case):
        return "".join(chunk.choices[0].text for chunk in complete(live, case.prompt, stream=True))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, model.cases * 2)) == [oracle.decode(case.tokens) for case in model.cases * 2]


def test_completion_logprobs(live, model, oracle):
    case = model.cases[0]
    (choice,) = complete(live, case.prompt, logprobs=5).choices
    logprobs = choice.logprobs
    assert logprobs.token_logprobs == pytest.approx(case.logprobs, abs=2e-3)
    for found, tokens, expected in zip(logprobs.top_logprobs, case.top_tokens, case.top_logprobs, strict=True):
        names = [oracle.decode([token]) for token in tokens]
        assert found == pytest.approx(dict(zip(names, expected, strict=True)), abs=2e-3)
    ends = [*logprobs.text_offset[1:], None]
    assert [choice.text[start:end] for start, end in zip(logprobs.text_offset, ends, strict=True)] == logprobs.tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_text_and_counts_at_its_token(live, model, oracle, stream):
    case = model.cases[2]
    text, stop = oracle.decode(case.tokens[:6]), oracle.decode(case.tokens[6:9])
    assert oracle.decode(case.tokens).index(stop) == len(text)
    reply = complete(live, case.prompt, stop=[stop, "never"], max_tokens=300, stream=stream)
    chunks = list(reply) if stream else [reply]
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].timings["predicted_n"]) == ("stop", 9)


def test_chat_is_a_completion_of_the_template(live):
    expected = complete(live, HELLO_PROMPT, max_tokens=12, logprobs=2)
    reply = chat(live, logprobs=True, top_logprobs=2)
    ChatCompletion.model_validate(reply.to_dict())
    (choice,), (plain,) = reply.choices, expected.choices
    assert (choice.message.role, choice.message.content, reply.usage) == ("assistant", plain.text, expected.usage)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(plain.logprobs.token_logprobs, abs=1e-4)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == plain.text
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].token == entry.token for entry in entries)


def test_a_chat_stream_adds_up_to_the_whole_reply(live):
    fields = dict(n=2, temperature=1.5, seed=5)
    whole = chat(live, **fields)
    *chunks, last = chat(live, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage, last.timings["predicted_n"]) == ([], whole.usage, whole.usage.completion_tokens)
    assert len({ChatCompletionChunk.model_validate(chunk.to_dict()).id for chunk in [*chunks, last]}) == 1
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        nothing = [None] * (len(parts) - 1)
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant", *nothing]
        assert [part.finish_reason for part in parts] == [*nothing, choice.finish_reason]


def test_only_an_equal_seed_repeats_the_output(live):
    def draws(**fields):
        return [tuple(choice.token_ids) for choice in chat(live, temperature=2, n=2, **fields).choices]

    assert draws(seed=1) == draws(seed=1)
    assert len({*draws(seed=1), *draws(seed=2), *draws(), *draws()}) == 8


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_sampling_from_one_candidate_is_greedy(live, model, narrowing):
    case = model.cases[0]
    assert complete(live, case.prompt, narrowing, temperature=5).choices[0].token_ids == case.tokens


def test_max_tokens_is_clamped_but_a_long_prompt_is_refused(live):
    reply = complete(live, [70] * 509, max_tokens=10**12)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    assert complete(live, [70] * 511).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(live, [70] * 512, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(live, "7" * 5000)
    assert (refusal.value.body["n_prompt_tokens"], refusal.value.body["n_ctx"]) == (5000, 512)


def test_a_disconnect_frees_running_and_queued_sequences(live):
    def load():
        return live.http.get("/status").json()["load"]

    generated = live.service.metrics.generated_tokens
    with complete(live, [70], max_tokens=500, n=256, stream=True):
        eventually(lambda: load()["waiting"] > 0 and load()["running"] == 4 and load()["cache_tokens_used"] > 0)
    eventually(lambda: load()["running"] == load()["waiting"] == load()["cache_tokens_used"] == 0)
    assert live.service.metrics.generated_tokens - generated < 256 * 500


def test_metrics_and_status_count_a_request(live, model):
    def scrape():
        families = text_string_to_metric_families(live.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    before = scrape()
    timings = complete(live, model.cases[0].prompt).timings
    after = scrape()
    expected = {
        ("tandem_requests_total", "length"): 1,
        ("tandem_prompt_tokens_total",): 3,
        ("tandem_generated_tokens_total",): 16,
        ("tandem_draft_tokens_total",): timings["draft_n"],
        ("tandem_draft_accepted_tokens_total",): timings["draft_n_accepted"],
        ("tandem_time_to_first_token_seconds_count",): 1,
        ("tandem_time_per_output_token_seconds_count",): 1,
    }
    assert {key: after[key] - before[key] for key in expected} == expected
    assert (after["tandem_ready",], after["tandem_cache_size_tokens",]) == (1, 2048)
    status = live.http.get("/status").json()
    assert status["actors"] == ACTORS
    assert status["acceptance"]["draft_n"] == after["tandem_draft_tokens_total",]
