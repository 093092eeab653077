"""Trains a small DFlash2 drafter for SmolLM2-135M-Instruct on that model's own answers, and writes it as a GGUF.

The defaults take about 60 GB of GPU memory; lower --sequences and --generate-batch for less.
"""

import argparse
import itertools
import re
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).parent))

from training.corpus import Corpus, generate
from training.dflash2 import DFlash2, Sizes, initial_weights
from training.export import write_gguf
from training.fit import fit
from training.prompts import KINDS, training_prompts, unseen_prompts

_GENERATING_SHARE = 0.3  # of the time, at most; one batch is always made


def make_corpus(
    target: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, taps: tuple[int, ...], args: argparse.Namespace
) -> tuple[Corpus, Corpus]:
    """Answers to training prompts, and to a few unseen ones that serve only the progress report."""
    words = sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("\u0120[a-z]{2,}", token))
    unseen = list(itertools.chain(*zip(*map(unseen_prompts, KINDS), strict=False)))[: args.batch]
    prompts = [*unseen, *training_prompts(args.sequences - len(unseen), words)]
    corpus = Corpus.empty(len(prompts), args.length, len(taps) * target.config.hidden_size, target.lm_head.weight)
    start, done = time.monotonic(), 0
    for batches in itertools.count(1):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[done : done + args.generate_batch]]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        generate(target, ids, taps, tokenizer.eos_token_id, corpus[done : done + len(ids)])
        done += len(ids)
        print(f"{done} answers, {int(corpus.greedy.sum())} tokens, {time.monotonic() - start:.0f} s", flush=True)
        if done == len(prompts) or (time.monotonic() - start) * (1 + 1 / batches) > _GENERATING_SHARE * args.seconds:
            break
    return corpus[len(unseen) : done], corpus[: len(unseen)]


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for every length of the cache.
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    target = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device).requires_grad_(False)
    config, start = target.config, time.monotonic()
    if config.model_type != "llama":
        sys.exit(f"{args.model} is a {config.model_type} model; this script runs only Llama's layers")
    depth = config.num_hidden_layers
    taps = tuple(sorted({depth // 10, depth * 4 // 10, depth * 7 // 10, depth - 1}))
    sizes = Sizes(config.hidden_size, taps, window=args.length, mask_token=max(tokenizer.added_tokens_decoder))
    corpus, unseen = make_corpus(target, tokenizer, taps, args)
    torch.cuda.empty_cache()

    # The target's channels differ in size a thousandfold. The drafter learns on even ones, and fc then takes this over.
    evening = corpus.features[:256, 1:].float().square().mean((0, 1)).add(1e-6).rsqrt().to(dtype)
    corpus.features.mul_(evening)
    unseen.features.mul_(evening)
    embedding = target.get_input_embeddings().weight
    drafter = DFlash2(sizes, initial_weights(sizes, embedding), embedding, target.lm_head.weight)
    fit(drafter, corpus, unseen, args.batch, args.anchors, max(args.seconds - (time.monotonic() - start), 1))
    weights = drafter.weights | {"fc.weight": drafter.weights["fc.weight"] * evening}
    write_gguf(args.output, sizes, weights, tokenizer, config.max_position_embeddings)
    print(f"{args.output}: {args.output.stat().st_size / 2**20:.2f} MiB")


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output", type=lambda text: Path(text).expanduser())
    add("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a repository, or a folder")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seconds", type=float, default=120, help="for generating and training together")
    add("--sequences", type=int, default=24576, help="the most answers to generate")
    add("--length", type=int, default=256, help="of a prompt with its answer, and so the drafter's window")
    add("--generate-batch", type=int, default=4096)
    add("--batch", type=int, default=96, help="sequences in a training step")
    add("--anchors", type=int, default=32, help="blocks in each of them")
    args = parser.parse_args(words)
    if not 0 < args.batch < min(args.sequences, args.generate_batch):
        parser.error("--batch must be at least 1, and less than --sequences and --generate-batch")
    if not 0 < args.anchors <= args.length - Sizes.block:
        parser.error(f"--anchors must be at least 1, and {Sizes.block} less than --length at most")
    if not args.output.parent.is_dir() or args.output.is_dir():
        parser.error(f"{args.output} is not a file in a folder that exists")
    return args


if __name__ == "__main__":
    train(parse_arguments())
