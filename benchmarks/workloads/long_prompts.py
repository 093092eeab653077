"""Time the work that coding agents wait for, on any server that takes token ids at /v1/completions.

python benchmarks/workloads/long_prompts.py -- tandem serve -m q4.gguf
python benchmarks/workloads/long_prompts.py --only prefill long -- vllm serve FOLDER

The command gets --host and --port appended. Prompts are random token ids, and all times are by the client's clock.
"""

import argparse
import functools
import itertools
import json
import random
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import compare

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def random_prompt(length: int) -> list[int]:
    return random.choices(range(300, 40_000), k=length)


def chunk_times(url: str, prompt: list[int], new_tokens: int) -> list[float]:
    """Return when each chunk of a streamed reply arrived, in seconds after the request."""
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body |= {"return_token_ids": True}
    start, times, count = time.perf_counter(), [], 0
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    for line in _OPENER.open(request, timeout=600):
        if line.startswith(b"data: {") and (tokens := json.loads(line[6:])["choices"][0].get("token_ids")):
            times.append(time.perf_counter() - start)
            count += len(tokens)
    if count != new_tokens:
        raise RuntimeError(f"the server sent {count} tokens of {new_tokens}")
    return times


def warm_up(url: str) -> None:
    """Send a few requests at once, so that a server that compiles kernels on first use has done so."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda length: chunk_times(url, random_prompt(length), 8), (100, 300, 1000, 3000)))


def decode(url: str) -> None:
    runs = (chunk_times(url, random_prompt(128), 256) for _ in range(2))
    print(f"one stream: {max(255 / (times[-1] - times[0]) for times in runs):.1f} tokens a second")


def prefill(url: str) -> None:
    seconds = min(chunk_times(url, random_prompt(8192), 1)[0] for _ in range(3))
    print(f"prefill of 8,192 tokens: {8192 / seconds:,.0f} tokens a second")


@functools.cache
def long(url: str) -> list[int]:
    times = chunk_times(url, prompt := random_prompt(100_000), 128)
    print(f"prefill of 100,000 tokens: {len(prompt) / times[0]:,.0f} tokens a second")
    print(f"one stream after them: {127 / (times[-1] - times[0]):.1f} tokens a second")
    return prompt


def turn(url: str) -> None:
    seconds = chunk_times(url, long(url) + random_prompt(200), 1)[0]
    print(f"first token of the next turn, 200 tokens longer: {seconds:.3f} s")


def streams(url: str) -> None:
    for length in (128, 2048):
        prompts, start = [random_prompt(length) for _ in range(32)], time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda prompt: chunk_times(url, prompt, 256), prompts))
        rate = 32 * 256 / (time.perf_counter() - start)
        print(f"32 streams of {length:,} in and 256 out: {rate:,.0f} tokens a second")


def arrival(url: str) -> None:
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(chunk_times, url, random_prompt(128), 700) for _ in range(4)]
        time.sleep(0.7)
        wait = chunk_times(url, random_prompt(32_000), 1)[0]
    pause = max(b - a for each in running for a, b in itertools.pairwise(each.result()))
    print(f"32,000 tokens arriving among 4 streams: first token in {wait:.2f} s, longest pause {pause * 1000:.0f} ms")


def main() -> None:
    works = {work.__name__: work for work in (decode, prefill, long, turn, streams, arrival)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=works, default=list(works))
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    compare.exit_on_signals()
    with compare.server(args.command, 600) as url:
        warm_up(url)
        for name in args.only:
            works[name](url)


if __name__ == "__main__":
    main()
