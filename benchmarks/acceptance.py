"""Measure a running server's mean accepted length on the code and prose prompts that `train_drafter.py` holds out.

The length is the tokens per forward pass of the target, so it is 1 without a drafter. Every draft is as long as the
server allows, and n-gram lookup never replaces the drafter. Answers are greedy, so every drafter is measured on the
same ones. Very short answers are skipped, and so are answers that loop, because they are easy to draft.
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

_MIN_TOKENS, _MAX_DRAFT = 24, 1000
_NGRAM, _MAX_REPEATED = 8, 0.15


@dataclass
class Counts:
    prompts: int = 0
    passed_over: int = 0
    prompt_tokens: int = 0
    tokens: int = 0  # This excludes each answer's first token, which comes from the prefill.
    drafted: int = 0
    accepted: int = 0

    @property
    def length(self) -> float:
        """The tokens per forward pass. An answer that ends on an accepted draft token is counted one pass short."""
        return self.tokens / (self.tokens - self.accepted)


def loops(text: str) -> bool:
    """Return whether over 15% of the text's 8-grams of words and punctuation are repeats."""
    words = re.findall(r"\w+|\S", text)
    ngrams = [tuple(words[at : at + _NGRAM]) for at in range(len(words) - _NGRAM + 1)]
    return len(ngrams) - len(set(ngrams)) > _MAX_REPEATED * len(ngrams)


def call_api(url: str, path: str, body: dict[str, Any] | None = None) -> Any:
    key = os.environ.get("TANDEM_API_KEY")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url.rstrip("/") + path, json.dumps(body).encode() if body else None, headers)
    with urllib.request.urlopen(request, timeout=1800) as response:
        return json.load(response)


def preamble(url: str, length: int) -> str:
    """Return `length` tokens of unrelated text, made of distinct paragraphs from Python's language reference."""
    if not length:
        return ""
    paragraphs = dict.fromkeys(" ".join(each.split()) for name in sorted(topics) for each in topics[name].split("\n\n"))
    tokens = call_api(url, "/tokenize", {"content": "\n\n".join(paragraphs)[: 8 * length]})["tokens"]
    if len(tokens) < length:
        raise ValueError(f"--preamble can be {len(tokens)} tokens at most")
    return call_api(url, "/detokenize", {"tokens": tokens[:length]})["content"] + "\n\n"


def measure(url: str, kind: str, count: int, max_tokens: int, before: str = "", streams: int = 1) -> Counts:
    counts, prompts = Counts(), unseen_prompts(kind)
    options = {"model": call_api(url, "/v1/models")["data"][0]["id"], "max_tokens": max_tokens, "temperature": 0}
    options["speculative.n_min"] = _MAX_DRAFT

    def answer(prompt: str) -> Any:
        return call_api(
            url, "/v1/chat/completions", options | {"messages": [{"role": "user", "content": before + prompt}]}
        )

    def replies() -> Iterator[Any]:
        """Yield replies in order, and only as many as needed. The first two run alone, to cache the preamble."""
        with ThreadPoolExecutor(streams) as pool:
            while (done := counts.prompts + counts.passed_over) < len(prompts):
                yield from pool.map(answer, prompts[done : done + (1 if done < 2 else count - counts.prompts)])

    for reply in replies():
        timings, message = reply["timings"], reply["choices"][0]["message"]
        text = (message.get("reasoning_content") or "") + (message["content"] or "")
        if timings["predicted_n"] < _MIN_TOKENS or loops(text):
            counts.passed_over += 1
            continue
        counts.prompts += 1
        counts.prompt_tokens += reply["usage"]["prompt_tokens"]
        counts.tokens += timings["predicted_n"] - 1
        counts.drafted += timings.get("draft_n", 0)
        counts.accepted += timings.get("draft_n_accepted", 0)
        if counts.prompts == count:
            return counts
    raise ValueError(f"only {counts.prompts} {kind} answers are long enough and do not loop; {count} are needed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="A key is read from TANDEM_API_KEY.")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prompts", type=int, default=25, help="the number of prompts of each kind")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--preamble", type=int, default=0, help="tokens of unrelated text before each prompt")
    parser.add_argument("--streams", type=int, default=4, help="requests at once")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.prompts, args.streams) < 1 or args.preamble < 0 or args.max_tokens < _MIN_TOKENS:
        parser.error(f"the minimum is 1 for --prompts and --streams, 0 for --preamble, {_MIN_TOKENS} for --max-tokens")
    try:
        before = preamble(args.url, args.preamble)
        by_kind = {kind: measure(args.url, kind, args.prompts, args.max_tokens, before, args.streams) for kind in KINDS}
    except (OSError, ValueError) as error:
        parser.exit(1, f"{args.url}: {error}\n")
    except KeyError as error:
        parser.exit(1, f"{args.url}: the reply has no {error}\n")
    by_kind["all"] = Counts(*map(sum, zip(*(asdict(counts).values() for counts in by_kind.values()), strict=True)))
    if args.json:
        print(
            json.dumps({kind: asdict(counts) | {"length": counts.length} for kind, counts in by_kind.items()}, indent=2)
        )
        return
    for kind, counts in by_kind.items():
        print(
            f"{kind:<6} mean accepted length {counts.length:.2f}; {counts.accepted:,} of {counts.drafted:,} drafts "
            f"accepted; {counts.prompts} prompts of {counts.prompt_tokens / counts.prompts:,.0f} tokens on average, "
            f"{counts.passed_over} skipped"
        )


if __name__ == "__main__":
    main()
