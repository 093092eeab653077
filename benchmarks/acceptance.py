"""Measures a running server's mean accepted length on prompts that `train_drafter.py` holds out, code and prose apart.

The length is tokens for each pass of the target, so 1 without a drafter. Every draft is as long as the server allows,
and no lookup stands in. Answers are greedy, so every drafter is measured on the same ones. Those that loop would
flatter any drafter, and are passed over, as are very short ones.
"""

import argparse
import json
import os
import re
import sys
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

from training.prompts import KINDS, unseen_prompts

_FEWEST_TOKENS, _LONGEST_DRAFT = 24, 1000
_RUN, _MOST_REPEATED = 8, 0.15


@dataclass
class Tally:
    prompts: int = 0
    passed_over: int = 0
    prompt_tokens: int = 0
    tokens: int = 0  # after each answer's first, which the prefill gives
    drafted: int = 0
    accepted: int = 0

    @property
    def length(self) -> float:
        """An answer that ends on an accepted draft hides its last pass, which errs by one pass in that answer."""
        return self.tokens / (self.tokens - self.accepted)


def loops(text: str) -> bool:
    """Whether over 15% of its runs of eight words or signs have come before."""
    words = re.findall(r"\w+|\S", text)
    runs = [tuple(words[at : at + _RUN]) for at in range(len(words) - _RUN + 1)]
    return len(runs) - len(set(runs)) > _MOST_REPEATED * len(runs)


def ask(url: str, path: str, body: dict[str, Any] | None = None) -> Any:
    key = os.environ.get("TANDEM_API_KEY")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url.rstrip("/") + path, json.dumps(body).encode() if body else None, headers)
    with urllib.request.urlopen(request, timeout=1800) as response:
        return json.load(response)


def preamble(url: str, length: int) -> str:
    """So many tokens that are beside the point: the paragraphs of Python's language reference, each once."""
    if not length:
        return ""
    paragraphs = dict.fromkeys(" ".join(each.split()) for name in sorted(topics) for each in topics[name].split("\n\n"))
    tokens = ask(url, "/tokenize", {"content": "\n\n".join(paragraphs)[: 8 * length]})["tokens"]
    if len(tokens) < length:
        raise ValueError(f"--preamble can be {len(tokens)} tokens at most")
    return ask(url, "/detokenize", {"tokens": tokens[:length]})["content"] + "\n\n"


def measure(url: str, kind: str, count: int, max_tokens: int, before: str = "", streams: int = 1) -> Tally:
    tally, prompts = Tally(), unseen_prompts(kind)
    options = {"model": ask(url, "/v1/models")["data"][0]["id"], "max_tokens": max_tokens, "temperature": 0}
    options["speculative.n_min"] = _LONGEST_DRAFT

    def answer(prompt: str) -> Any:
        return ask(url, "/v1/chat/completions", options | {"messages": [{"role": "user", "content": before + prompt}]})

    def replies() -> Iterator[Any]:
        """In order, and none more than are needed. The first two go alone, to leave the preamble in the cache."""
        with ThreadPoolExecutor(streams) as pool:
            while (done := tally.prompts + tally.passed_over) < len(prompts):
                yield from pool.map(answer, prompts[done : done + (1 if done < 2 else count - tally.prompts)])

    for reply in replies():
        timings, message = reply["timings"], reply["choices"][0]["message"]
        text = (message.get("reasoning_content") or "") + (message["content"] or "")
        if timings["predicted_n"] < _FEWEST_TOKENS or loops(text):
            tally.passed_over += 1
            continue
        tally.prompts += 1
        tally.prompt_tokens += reply["usage"]["prompt_tokens"]
        tally.tokens += timings["predicted_n"] - 1
        tally.drafted += timings.get("draft_n", 0)
        tally.accepted += timings.get("draft_n_accepted", 0)
        if tally.prompts == count:
            return tally
    raise ValueError(f"only {tally.prompts} {kind} answers are long enough and do not loop; {count} are needed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="A key is read from TANDEM_API_KEY.")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prompts", type=int, default=25, help="of each kind")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--preamble", type=int, default=0, help="tokens of unrelated text before each prompt")
    parser.add_argument("--streams", type=int, default=4, help="requests at once")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.prompts, args.streams) < 1 or args.preamble < 0 or args.max_tokens < _FEWEST_TOKENS:
        parser.error(f"the least is 1 for --prompts and --streams, 0 for --preamble, {_FEWEST_TOKENS} for --max-tokens")
    try:
        before = preamble(args.url, args.preamble)
        tallies = {kind: measure(args.url, kind, args.prompts, args.max_tokens, before, args.streams) for kind in KINDS}
    except (OSError, ValueError) as error:
        parser.exit(1, f"{args.url}: {error}\n")
    except KeyError as error:
        parser.exit(1, f"{args.url}: the reply has no {error}\n")
    tallies["all"] = Tally(*map(sum, zip(*(asdict(tally).values() for tally in tallies.values()), strict=True)))
    if args.json:
        print(json.dumps({kind: asdict(tally) | {"length": tally.length} for kind, tally in tallies.items()}, indent=2))
        return
    for kind, tally in tallies.items():
        print(
            f"{kind:<6} mean accepted length {tally.length:.2f}; {tally.accepted:,} of {tally.drafted:,} drafts "
            f"accepted; {tally.prompts} prompts of {tally.prompt_tokens / tally.prompts:,.0f} tokens on average, "
            f"{tally.passed_over} passed over"
        )


if __name__ == "__main__":
    main()
