"""How far a quantised model's predictions lie from the unquantised one's, in Tandem and in llama.cpp.

python benchmarks/divergence.py --exact f32.gguf --text LICENSE --llama-perplexity BINARY -m q4_k_m.gguf

llama.cpp's perplexity tool saves the exact model's log-probabilities, and gives its own mean KL divergence from them.
Tandem is scored on the same tokens by the same formula. Other flags are those of `tandem serve`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent))

from in_process import plan_from

from tandem.workers.checkpoint.opening import open_checkpoint
from tandem.workers.collectives import Collectives
from tandem.workers.devices import bind, kernels_for, tune_kernels
from tandem.workers.engine.inputs import Inputs
from tandem.workers.engine.startup import open_loader
from tandem.workers.engine.step import Run
from tandem.workers.models.model import Model
from tandem.workers.models.registry import describe

_CONTEXT, _LEAST_LOG_PROBABILITY = 512, -16  # the tool's; it scores the second half of each context
_DECODE_ROWS = 8  # Any count gives the same bits.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--exact", required=True, metavar="GGUF", help="the unquantised model")
    parser.add_argument("--text", required=True, metavar="FILE")
    parser.add_argument("--llama-perplexity", required=True, metavar="BINARY")
    parser.add_argument("--chunks", default="32", help=f"of {_CONTEXT} tokens, at most (default: 32)")
    args, flags = parser.parse_known_args()
    plan = plan_from([*flags, "-c", str(_CONTEXT), "-np", "1", "--spec-type", "ngram"])  # for runs of several rows
    with tempfile.NamedTemporaryFile() as saved:
        tool = [args.llama_perplexity, "-c", str(_CONTEXT), "--chunks", args.chunks, "--kl-divergence-base", saved.name]
        subprocess.run([*tool, "-m", args.exact, "-f", args.text], check=True, capture_output=True)
        said = subprocess.run([*tool, "-m", plan.model, "--kl-divergence"], check=True, capture_output=True, text=True)
        tokens, exact = read_saved(saved.name)
    theirs = float(re.findall(r"Mean +KLD: +([\d.]+)", said.stdout + said.stderr)[0])
    print(f"{exact.shape[0] * exact.shape[1]:,} tokens\nllama.cpp          {theirs:.6f}")

    kernels, target = kernels_for(bind(plan.devices[0], 1), 1), describe(open_checkpoint(plan.model))
    model = Model(
        target, range(len(target.layers)), open_loader(plan, plan.shards[0], [target], kernels), Collectives()
    )
    tune_kernels(kernels, plan.limits.prefill_chunk)
    for name, decode in (("prefill", False), ("decode", True)):
        each = [
            divergence(row, log_probabilities(model, chunk, decode)) for chunk, row in zip(tokens, exact, strict=True)
        ]
        print(f"Tandem, {name:<10} {np.mean(each):.6f}  {np.mean(each) / theirs:.3f} times llama.cpp's")


def read_saved(path: str) -> tuple[list[list[int]], np.ndarray]:
    """Each context's tokens, and a record for each scored row: a scale, an offset, and a 16-bit code for each token."""
    context, vocabulary, chunks = np.fromfile(path, "<i4", 3, offset=len("_logits_")).tolist()
    tokens = np.fromfile(path, "<i4", chunks * context, offset=20).reshape(chunks, context)
    record = np.dtype([("scale", "<f4"), ("offset", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)])
    return tokens.tolist(), np.fromfile(path, record, offset=20 + tokens.nbytes).reshape(chunks, -1)


def log_probabilities(model: Model, tokens: list[int], decode: bool) -> Tensor:
    device, half, hidden = model.kernels.device, _CONTEXT // 2, []
    pages = torch.arange(_CONTEXT // 64, dtype=torch.int32, device=device).repeat(2, 1)
    starts = [0, *range(half, _CONTEXT, _DECODE_ROWS)] if decode else [0]
    for start, stop in zip(starts, [*starts[1:], _CONTEXT], strict=True):
        inputs = Inputs(stop - start, 1, stop - start, start > 0, pages, 1)
        inputs.fill([Run(0, start, tokens[start:stop])])
        hidden.append(model.run_layers(model.embed(inputs.tokens), inputs.batch))
    return model.logits(torch.cat(hidden)[half:-1].contiguous()).log_softmax(1)


def divergence(records: np.ndarray, ours: Tensor) -> float:
    codes = records["codes"][:, : ours.shape[1]]
    exact = torch.from_numpy(records["scale"][:, None] * codes + records["offset"][:, None]).to(ours.device)
    return float((exact.exp() * (exact - ours)).where(exact > _LEAST_LOG_PROBABILITY, 0).sum(1).mean())


if __name__ == "__main__":
    main()
