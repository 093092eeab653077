"""However the engine's steps cut the tokens, the result is that of the whole text."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.cluster.api.generation.job import Job
from tandem.cluster.api.generation.output_processor import OutputProcessor
from tandem.workers.protocol.messages import Logprobs, Request, RequestOutput

STOP_TOKEN = 1


def texts(shortest, longest):
    return st.text("ba é☃", min_size=shortest, max_size=longest)


def expected(oracle, tokens, stops):
    """Find by brute force the fewest tokens, and then the fewest characters, that contain a stop string."""
    for count in range(1, len(tokens) + 1):
        text = oracle.decode(tokens[:count])
        for end in range(len(text) + 1):
            if found := [stop for stop in stops if text[:end].endswith(stop)]:
                return text[: end - max(map(len, found))], tokens[:count], "stop"
    return oracle.decode(tokens), tokens, "stop" if tokens[-1] == STOP_TOKEN else "length"


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(text=texts(2, 24), stops=st.lists(texts(1, 4), max_size=3), scored=st.booleans(), data=st.data())
def test_any_cut_gives_the_same_text_tokens_and_finish(api, oracle, text, stops, scored, data):
    tokens = oracle.encode(text).ids
    tokens = tokens[: len(tokens) - data.draw(st.integers(0, 1))] or tokens  # This may split a character.
    tokens += [STOP_TOKEN] * data.draw(st.integers(0, 1))
    cuts = sorted({0, len(tokens)} | data.draw(st.sets(st.integers(0, len(tokens)))))
    ending = "stop" if tokens[-1] == STOP_TOKEN else "length"
    outputs = [
        RequestOutput(
            0,
            tokens[start:end],
            logprobs=[Logprobs(-position, [], []) for position in range(start, end)] if scored else None,
            finish=ending if end == len(tokens) else None,
        )
        for start, end in itertools.pairwise(cuts)
    ]
    request = Request(id=0, prompt=[], max_tokens=1, logprobs=0 if scored else None)
    job = Job(requests=[request], stop_strings=tuple(stops), continues_prompt=True)
    choice, backlog, deltas = OutputProcessor(0, job, api.service.model), data.draw(st.integers(1, 3)), []
    for start in range(0, len(outputs), backlog):
        deltas.append(choice.process(outputs[start : start + backlog]))
        if deltas[-1].finish:
            break

    kept = [token for delta in deltas for token in delta.tokens]
    assert ("".join(delta.text for delta in deltas), kept, deltas[-1].finish) == expected(oracle, tokens, stops)
    if scored:
        assert [-entry.chosen for delta in deltas for entry in delta.logprobs] == list(range(len(kept)))
