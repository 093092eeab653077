"""Time a long chat's next turn when its prefix is on the device, in host RAM and on disk.

python benchmarks/workloads/prefix_cache.py -m model.gguf --tokens 75000

One server runs with a KV cache that holds one chat. Each row shows where the server says that its prefix came from.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from compare import exit_on_signals, server

from tandem.cluster.cli.bench import BenchError
from tandem.kernels.batch import PAGE_TOKENS

_TURNS, _SPARE_TOKENS = 4, 256  # The KV cache has room for this much more than a chat's first prompt.
_FILLER_TOKENS = 8000  # Short prompts fill the caches sooner than long ones.
_SETTLE_SECONDS = 0.3


def main() -> int:
    args = parse_arguments()
    exit_on_signals()
    try:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            measure(args, Path(folder))
    except BenchError as error:
        print(f"prefix_cache: {error}", file=sys.stderr)
        return 1
    return 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("-m", "--model", required=True, help="the model to serve")
    add("--tokens", type=int, default=75_000, help="the length of the chat (default: 75000)")
    add("--turn-tokens", type=int, default=128, metavar="TOKENS", help="what each turn adds (default: 128)")
    add("--folder", metavar="DIR", help="a folder on the disk to measure (default: the temporary folder)")
    add("--no-disk", action="store_true", help="measure host RAM alone, as with default settings")
    add("--disk-wait", type=float, default=60, metavar="SECONDS", help="for each pause for the disk (default: 60)")
    add("--tandem-args", type=shlex.split, default=[], metavar="FLAGS", help='more flags: --tandem-args="-md d.gguf"')
    add("--start-timeout", type=float, default=600, metavar="SECONDS", help="for the server (default: 600)")
    return parser.parse_args()


def measure(args: argparse.Namespace, folder: Path) -> None:
    context = args.tokens + _TURNS * args.turn_tokens + _SPARE_TOKENS
    command = [sys.executable, "-P", "-m", "tandem.cluster.cli", "serve", "-m", args.model, "-c", str(context)]
    command += [*([] if args.no_disk else ["--cache-disk", str(folder)]), *args.tandem_args]
    first, second, started = random_tokens(args.tokens), random_tokens(args.tokens), time.monotonic()

    def next_turn(name: str, chat: list[int]) -> None:
        wait_for_writes(folder, args.disk_wait)
        chat += random_tokens(args.turn_tokens)
        report(url, name, chat)

    with server(command, args.start_timeout) as url:
        print(f"The server started in {time.monotonic() - started:.1f} s.")
        print(f"{'request':<44}{'prompt':>9}{'cached':>9}{'restored':>10}{'from disk':>11}{'first token':>13}")
        complete(url, random_tokens(args.turn_tokens))
        report(url, "first turn", first)
        next_turn("next turn, on the device", first)
        report(url, "another chat, which evicts the first", second)
        wait_for_writes(folder, args.disk_wait)
        first_files = list(folder.rglob("*.kv"))
        next_turn("next turn, from RAM", first)
        report(url, "an edit in the middle", first[: args.tokens // 2] + random_tokens(args.turn_tokens))
        if args.no_disk:
            return
        ram_tokens = call(url, "/plan")["limits"]["host_pages"] * PAGE_TOKENS
        filler_tokens = min(_FILLER_TOKENS, args.tokens)
        for _ in range(max(ram_tokens, context) // filler_tokens + 1):
            complete(url, random_tokens(filler_tokens))
        next_turn("next turn, from files that were just written", second)
        dropped = drop_from_page_cache(first_files, args.disk_wait)
        next_turn(f"next turn, from files, {dropped:.0%} of them uncached", first)
        stopping = time.monotonic()
    size = sum(path.stat().st_size for path in folder.rglob("*.kv"))
    print(
        f"The server saved its cache and stopped in {time.monotonic() - stopping:.1f} s. It left {size / 1e9:.2f} GB."
    )
    print("Files that were just written may be read from the operating system's page cache. Uncached ones were synced")
    print("and dropped from it with posix_fadvise, which does not reach a tmpfs or the host of a VM or sandbox.")


def random_tokens(count: int) -> list[int]:
    return random.choices(range(10, 200), k=count)  # Every vocabulary has these ids.


def report(url: str, name: str, prompt: list[int]) -> None:
    before, start = call(url, "/status")["tokens"], time.perf_counter()
    complete(url, prompt)
    seconds, after = time.perf_counter() - start, call(url, "/status")["tokens"]
    cached, restored, read = (after[key] - before[key] for key in ("cached", "restored", "read_from_disk"))
    print(f"{name:<44}{len(prompt):>9,}{cached:>9,}{restored:>10,}{read:>11,}{seconds:>11.3f} s", flush=True)


def complete(url: str, prompt: list[int]) -> None:
    call(url, "/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0})


def call(url: str, path: str, body: object = None) -> Any:
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
    if response.status != 200:
        raise BenchError(f"the server answered {response.status}: {answer.decode()}")
    return json.loads(answer)


def wait_for_writes(folder: Path, seconds: float) -> None:
    """Wait until the server has stopped adding files, as it would have while a user types."""
    deadline, before = time.monotonic() + seconds, None
    while (now := set(folder.rglob("*"))) != before and time.monotonic() < deadline:
        before = now
        time.sleep(_SETTLE_SECONDS)


def drop_from_page_cache(paths: list[Path], seconds: float) -> float:
    """Sync and drop as many files as time allows, so that the disk is read. Return their share of all."""
    deadline = time.monotonic() + seconds
    for done, path in enumerate(paths):
        if time.monotonic() > deadline:
            return done / len(paths)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return 1


if __name__ == "__main__":
    sys.exit(main())
