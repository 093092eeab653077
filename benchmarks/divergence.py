"""Measure how far a quantised model's replies lie from the unquantised model's, as a mean KL divergence.

llama-perplexity -m bf16.gguf -f text.txt -c 8000 --kl-divergence-base exact.bin
llama-perplexity -m q4_k_m.gguf -c 8000 --kl-divergence-base exact.bin --kl-divergence    # llama.cpp's figure
python benchmarks/divergence.py --exact exact.bin -m q4_k_m.gguf                          # Tandem's figure

Both engines score the second half of each context, by the same formula. Tandem prefills the first half and decodes the
second. Other flags are those of `tandem serve`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent))

from in_process import load_model, plan_from, reply_logprobs

_LOWEST_LOGPROB = -16  # llama-perplexity leaves out the tokens below this.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--exact", required=True, metavar="FILE", help="what llama-perplexity saved")
    args, flags = parser.parse_known_args()
    contexts, exact = read_saved(args.exact)
    length = len(contexts[0])
    # With a drafter, the plan allows decode steps of several tokens.
    plan = plan_from([*flags, "-c", str(length), "-np", "1", "--spec-type", "ngram"])
    model = load_model(plan)
    each = [
        divergence(records, reply_logprobs(plan, model, tokens[:-1], length // 2))
        for tokens, records in zip(contexts, exact, strict=True)
    ]
    print(f"mean KL divergence over {exact.size:,} tokens: {np.mean(each):.6f}")


def read_saved(path: str) -> tuple[list[list[int]], np.ndarray]:
    """Return each context's tokens, and a record for each scored row: a scale, an offset and a code for each token."""
    context, vocabulary, chunks = np.fromfile(path, "<i4", 3, offset=len("_logits_")).tolist()
    tokens = np.fromfile(path, "<i4", chunks * context, offset=20).reshape(chunks, context)
    record = np.dtype([("scale", "<f4"), ("offset", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)])
    return tokens.tolist(), np.fromfile(path, record, offset=20 + tokens.nbytes).reshape(chunks, -1)


def divergence(records: np.ndarray, ours: Tensor) -> float:
    codes = records["codes"][:, : ours.shape[1]]
    exact = torch.from_numpy(records["scale"][:, None] * codes + records["offset"][:, None]).to(ours.device)
    return float((exact.exp() * (exact - ours)).where(exact > _LOWEST_LOGPROB, 0).sum(1).mean())


if __name__ == "__main__":
    main()
