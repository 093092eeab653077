"""Tests of the engine loop, on real engine processes."""

import os
import signal
from multiprocessing import AuthenticationError

import msgspec
import pytest

from support.engines.engine import complete, request, start_engine
from support.models.tiny import tiny_model
from tandem.workers.distributed.channel import Channel
from tandem.workers.protocol.messages import Cancel, EngineOutputs


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def engine(model):
    with start_engine(model.gguf, ctx_size=448) as engine:
        yield engine


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "cause"),
    [([], 1, "needs a prompt"), ([1], 448, "448 tokens at most"), ([512], 1, "0 to 511"), ([-1], 1, "0 to 511")],
)
def test_an_invalid_request_fails_without_affecting_others(engine, model, prompt, max_tokens, cause):
    bad, good = complete(engine, [request(prompt, max_tokens), request(model.cases[0].prompt)])
    assert bad.finish == "error" and cause in bad.error
    assert good.tokens == model.cases[0].tokens


def test_a_sequence_may_fill_the_whole_context(engine):
    (completion,) = complete(engine, [request([5] * 440, 8)])
    assert (len(completion.tokens), completion.finish) == (8, "length")


def test_preemption_does_not_change_the_output(engine, model):
    requests = [request(case.prompt, 140) for case in model.cases[:3]]
    assert complete(engine, requests) == [complete(engine, [each])[0] for each in requests]


def test_cancelling_frees_the_cache(engine):
    engine.channel.send(msgspec.structs.replace(request([5] * 100, 340), id=-1))
    while not engine.channel.receive(EngineOutputs).outputs:
        pass
    engine.channel.send(Cancel(-1))
    while (message := engine.channel.receive(EngineOutputs)).running:
        pass
    assert (message.outputs, message.cache_tokens_used) == ([], 0)


def test_a_client_without_the_secret_is_rejected(engine, model):
    with pytest.raises(AuthenticationError):
        Channel.connect(msgspec.structs.replace(engine.rendezvous, secret=b"guess"), "front")
    assert complete(engine, [request(model.cases[0].prompt)])[0].tokens == model.cases[0].tokens


def test_a_token_is_sent_while_the_next_draft_is_awaited():
    """If the token were held until the deadline, the drafter would be late and the next step would have no draft."""
    model = tiny_model("qwen3", 2)
    with start_engine(model.gguf, model.gguf) as engine:
        os.kill(engine.draft.process.pid, signal.SIGSTOP)
        outputs = engine.stream([request(model.cases[0].prompt, 8)])
        _, first = next(outputs)
        os.kill(engine.draft.process.pid, signal.SIGCONT)
        rest = [output for _, output in outputs]
    assert rest[0].drafted
    assert [token for output in (first, *rest) for token in output.tokens] == model.cases[0].tokens[:8]
