"""Measures a running server's mean accepted length on prompts that `train_drafter.py` holds out, code and prose apart.

The length is tokens for each pass of the target, so 1 without a drafter. Answers are greedy, so every drafter is
measured on the same ones. Those that loop would flatter any drafter, and are passed over, as are very short ones.
"""

import argparse
import json
import os
import re
import sys
import urllib.request
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

from training.prompts import KINDS, unseen_prompts

_FEWEST_TOKENS = 24
_RUN, _MOST_REPEATED = 8, 0.15


@dataclass
class Tally:
    prompts: int = 0
    passed_over: int = 0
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
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)


def measure(url: str, kind: str, count: int, max_tokens: int) -> Tally:
    tally, options = Tally(), {"model": ask(url, "/v1/models")["data"][0]["id"], "max_tokens": max_tokens}
    for prompt in unseen_prompts(kind):
        body = options | {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
        reply = ask(url, "/v1/chat/completions", body)
        timings, message = reply["timings"], reply["choices"][0]["message"]
        text = (message.get("reasoning_content") or "") + (message["content"] or "")
        if timings["predicted_n"] < _FEWEST_TOKENS or loops(text):
            tally.passed_over += 1
            continue
        tally.prompts += 1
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
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.prompts < 1 or args.max_tokens < _FEWEST_TOKENS:
        parser.error(f"--prompts must be at least 1, and --max-tokens at least {_FEWEST_TOKENS}")
    try:
        tallies = {kind: measure(args.url, kind, args.prompts, args.max_tokens) for kind in KINDS}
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
            f"accepted; {tally.prompts} prompts, {tally.passed_over} passed over"
        )


if __name__ == "__main__":
    main()
