"""Real weights on a real GPU, through Ray Serve and HTTP. `pytest -m gpu -rP` shows the figures."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engines.engine import complete, request, start_engine
from support.servers.server import DRAFTER, MODEL, Server
from tandem.workers.sources.locate import locate

pytestmark = pytest.mark.gpu

QUESTIONS = {
    "What is the capital of France?": "Paris",
    "Write a Python function that adds two numbers.": "def ",
    "Why is the sky blue?": "light",
}
PARALLEL, LENGTH, MIB = 8, 2304, 1 << 20


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    flags = ("-m", MODEL, "-np", PARALLEL, "-c", PARALLEL * LENGTH)
    first_start = {"TANDEM_CACHE": str(tmp_path_factory.mktemp("cache"))}
    starting = (
        Server(*flags, "--device", "cuda:0", env=first_start),
        Server(*flags, "-md", DRAFTER, "--device", "cuda:0,cuda:0"),
    )
    try:
        with starting[0] as one, starting[1] as two:
            yield {"one rank": one, "two ranks and a drafter": two}
    finally:
        starting[1].close()


def ask(server, question):
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    prompt = server.post("/tokenize", {"content": text})["tokens"]
    body = {"prompt": prompt, "max_tokens": 32, "temperature": 0, "return_token_ids": True}
    answer = server.post("/v1/completions", body)
    return prompt, answer["choices"][0], answer["timings"]


def test_the_first_start_checks_the_kernels(servers):
    assert "checking them against the reference" in servers["one rank"].output


def test_the_text_is_coherent_and_agrees_with_the_cpus(servers):
    """Both are given the GPU's text so far. The CPU rounds activations to 8 bits, so near ties may fall either way."""
    gaps = []
    with start_engine(locate(MODEL)) as cpu:
        for question, word in QUESTIONS.items():
            prompt, choice, _ = ask(servers["one rank"], question)
            print(repr(choice["text"]))
            assert word in choice["text"]
            tokens = choice["token_ids"]
            steps = complete(cpu, [request(prompt + tokens[:n], 1, logprobs=5) for n in range(len(tokens))])
            for token, (theirs,) in zip(tokens, (step.logprobs for step in steps), strict=True):
                gaps.append(theirs.chosen - theirs.top_logprobs[theirs.top_tokens.index(token)])
    print(f"the CPU chose {gaps.count(0)} of {len(gaps)} tokens too; the others trail by {max(gaps):.3f} at most")
    assert max(gaps) < 0.2


def test_two_ranks_over_nccl_with_a_draft_actor_give_one_ranks_tokens(servers):
    two = servers["two ranks and a drafter"]
    assert sorted(actor["role"] for actor in two.get("/status")["actors"]) == ["draft", "shard", "shard"]
    for question in QUESTIONS:
        _, choice, timings = ask(two, question)
        print(f"{timings['draft_n_accepted']} of {timings['draft_n']} drafted tokens accepted")
        assert choice["token_ids"] == ask(servers["one rank"], question)[1]["token_ids"]
        assert timings["draft_n_accepted"] > 0


@pytest.mark.parametrize("layout", ["one rank", "two ranks and a drafter"])
def test_under_full_load_each_process_takes_what_the_plan_says(servers, layout):
    server, draw = servers[layout], random.Random(0)
    rules = {"max_tokens": 12, "ignore_eos": True, "top_p": 0.9, "frequency_penalty": 0.1, "logprobs": 5}
    bodies = [{"prompt": draw.choices(range(100, 9000), k=LENGTH - 12), **rules} for _ in range(PARALLEL)]
    with ThreadPoolExecutor(PARALLEL) as pool:
        list(pool.map(lambda body: server.post("/v1/completions", body), bodies))
    plan, actors = server.get("/plan"), server.get("/status")["actors"]
    planned = [*plan["shards"], *(plan["draft"]["parts"] if plan["draft"] else [])]
    pairs = [(a["peak_bytes"] // MIB, p["total_bytes"] // MIB) for a, p in zip(actors, planned, strict=True)]
    print("peak and planned MiB:", pairs)
    assert all(abs(peak - total) <= 256 for peak, total in pairs)
