"""Measure what an int8 prefill changes in the replies that follow it, as a mean KL divergence from a 16-bit prefill.

python benchmarks/int8_accuracy.py -m q4_k_m.gguf --text prose.txt code.txt

Each text is cut into prompts and the replies that follow them. It needs a GPU. Other flags are those of `tandem serve`.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent))

from in_process import load_model, plan_from, reply_logprobs

from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.workers.sources.opening import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    parser.add_argument("--reply-tokens", type=int, default=256)
    parser.add_argument("--prompts", type=int, default=8, help="from each text, at most (default: 8)")
    args, flags = parser.parse_known_args()
    length = args.prompt_tokens + args.reply_tokens
    # With a drafter, the plan allows decode steps of several tokens.
    plan = plan_from([*flags, "-c", str(length), "-np", "1", "--spec-type", "ngram"])
    model, tokenizer = load_model(plan), load_tokenizer(open_checkpoint(plan.model))
    for path in args.text:
        tokens, rows = tokenizer.encode(path.read_text(), add_special=False), []
        for start in range(0, len(tokens) - length + 1, length)[: args.prompts]:
            both = []
            for model.kernels.int8_prefill in (False, True):
                both.append(reply_logprobs(plan, model, tokens[start : start + length], args.prompt_tokens))
            rows.append((both[0].exp() * (both[0] - both[1])).sum(1))
        each = torch.stack(rows)
        worst = f"the worst reply has {each.mean(1).max():.6f}"
        print(f"{path.name}: mean KL divergence {each.mean():.6f} over {each.numel():,} tokens; {worst}")


if __name__ == "__main__":
    main()
