"""Train small EAGLE-3 and DFlash2 drafters for SmolLM2-135M-Instruct on that model's own answers, as GGUF files.

The defaults take about 32 GiB of GPU memory; lower --sequences and --generate-batch for less.
"""

import argparse
import itertools
import random
import re
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).parent))

from training import dflash2, eagle3
from training.corpus import Corpus, generate
from training.export import write_dflash2, write_eagle3
from training.fit import fit
from training.network import Network
from training.prompts import KINDS, training_prompts, unseen_prompts

_GENERATING_SHARE = 0.3  # Generation takes at most this part of the time, but always makes one batch.
_TRAINING_SHARES = {"eagle3": 2, "dflash2": 3}
_UNRELATED_TEXT_EVERY = 5


def make_corpus(
    target: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, aux_layers: tuple[int, ...], args: argparse.Namespace
) -> tuple[Corpus, Corpus]:
    """Generate answers to the training prompts, and to a few held-out prompts for the progress report."""
    words = sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("\u0120[a-z]{2,}", token))
    unseen = list(itertools.chain(*zip(*map(unseen_prompts, KINDS), strict=False)))[: args.batch]
    prompts = [*unseen, *training_prompts(args.sequences - len(unseen), words)]
    corpus = Corpus.empty(len(prompts), args.length, len(aux_layers) * target.config.hidden_size, target.lm_head.weight)
    start, done = time.monotonic(), 0
    for batches in itertools.count(1):
        texts = prompts[done : done + args.generate_batch]
        if done:
            texts = with_unrelated_text(texts, corpus[len(unseen) : args.generate_batch], tokenizer)
        chats = [[{"role": "user", "content": text}] for text in texts]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        generate(target, ids, aux_layers, tokenizer.eos_token_id, corpus[done : done + len(ids)])
        torch.cuda.empty_cache()  # Otherwise a small tensor may fragment the block that the next KV cache needs.
        done += len(ids)
        print(f"{done} answers, {int(corpus.greedy.sum())} tokens, {time.monotonic() - start:.0f} s", flush=True)
        if done == len(prompts) or (time.monotonic() - start) * (1 + 1 / batches) > _GENERATING_SHARE * args.seconds:
            break
    return corpus[len(unseen) : done], corpus[: len(unseen)]


def with_unrelated_text(prompts: list[str], earlier: Corpus, tokenizer: PreTrainedTokenizerFast) -> list[str]:
    """Put a piece of an earlier answer before some prompts, so that the drafter learns to ignore unrelated text."""
    rng, prompts, answers = random.Random(0), list(prompts), earlier.tokens.cpu()
    third = answers.shape[1] // 3
    for at in range(0, len(prompts), _UNRELATED_TEXT_EVERY):
        piece = answers[rng.randrange(len(answers)), third : third + rng.randint(third // 3, third)]
        prompts[at] = f"{tokenizer.decode(piece.tolist(), skip_special_tokens=True)}\n\n{prompts[at]}"
    return prompts


def untrained(
    kind: str, target: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, aux_layers: tuple[int, ...], window: int
) -> tuple[Network, Callable[..., None]]:
    """Return an untrained drafter, and the function that writes its weights to a file."""
    width, ends = target.config.hidden_size, (target.get_input_embeddings().weight, target.lm_head.weight)
    if kind == "eagle3":
        chain = eagle3.Sizes(width, aux_layers, window)
        return eagle3.Eagle3(chain, eagle3.initial_weights(chain, ends[0]), *ends), partial(write_eagle3, sizes=chain)
    block = dflash2.Sizes(width, aux_layers, window, mask_token=max(tokenizer.added_tokens_decoder))
    return dflash2.DFlash2(block, dflash2.initial_weights(block, ends[0]), *ends), partial(write_dflash2, sizes=block)


def train(args: argparse.Namespace) -> dict[str, Network]:
    deadline = time.monotonic() + args.seconds
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would make a new plan for every KV cache length.
    dtype = getattr(torch, args.dtype or ("float32" if args.device == "cpu" else "bfloat16"))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    target = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device).requires_grad_(False)
    if target.config.model_type != "llama":
        sys.exit(f"{args.model} is a {target.config.model_type} model; this script runs only Llama's layers")
    depth = target.config.num_hidden_layers
    aux_layers = tuple(sorted({depth // 10, depth * 6 // 10, depth - 1}))
    corpus, unseen = make_corpus(target, tokenizer, aux_layers, args)

    # The target's channels differ in scale a thousandfold. Training normalises them, and fc later absorbs the scales.
    channel_scales = corpus.aux_states[:256, 1:].float().square().mean((0, 1)).add(1e-6).rsqrt().to(dtype)
    corpus.aux_states.mul_(channel_scales)
    unseen.aux_states.mul_(channel_scales)

    def as_served(weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return weights | {"fc.weight": weights["fc.weight"] * channel_scales}

    def trained(kind: str, seconds: float) -> Network:
        (drafter, write), path = (
            untrained(kind, target, tokenizer, aux_layers, args.length),
            args.output / f"{kind}.gguf",
        )

        def save() -> None:
            write(path, weights=as_served(drafter.weights), tokenizer=tokenizer)
            print(f"{path}: {path.stat().st_size / 2**20:.2f} MiB", flush=True)

        print(f"training {kind} for {seconds:.0f} s", flush=True)
        fit(drafter, corpus, unseen, args.batch, args.drafts // drafter.drafts, seconds, save)
        drafter.weights = as_served(drafter.weights)
        return drafter

    drafters = {}
    for index, kind in enumerate(args.kinds):
        torch.cuda.empty_cache()
        share = _TRAINING_SHARES[kind] / sum(_TRAINING_SHARES[each] for each in args.kinds[index:])
        try:
            drafters[kind] = trained(kind, max(share * (deadline - time.monotonic()), 1))
        except (RuntimeError, FloatingPointError):
            traceback.print_exc()  # The corpus was expensive, and the next drafter can still use it.
    if failed := [kind for kind in args.kinds if kind not in drafters]:
        sys.exit(f"training failed for {' and '.join(failed)}")
    return drafters


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output", type=lambda text: Path(text).expanduser(), help="the folder for eagle3.gguf and dflash2.gguf")
    add("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a repository, or a folder")
    add("--kinds", nargs="+", choices=list(_TRAINING_SHARES), default=list(_TRAINING_SHARES))
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU")
    add("--seconds", type=float, default=180, help="for loading, generating and training together")
    add("--sequences", type=int, default=17920, help="the maximum number of answers to generate")
    add("--length", type=int, default=256, help="tokens in a prompt plus its answer; also the drafters' window")
    add("--generate-batch", type=int, default=2560)
    add("--batch", type=int, default=96, help="sequences in a training step")
    add("--drafts", type=int, default=224, help="draft tokens per sequence in a training step")
    args = parser.parse_args(words)
    if not 0 < args.batch < min(args.sequences, args.generate_batch):
        parser.error("--batch must be at least 1, and less than --sequences and --generate-batch")
    if not dflash2.Sizes.block <= args.drafts <= args.length or args.length < 16:
        parser.error(f"--length must be at least 16, and --drafts from {dflash2.Sizes.block} to --length")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    if arguments.device != "cpu":
        torch.set_num_threads(1)  # The host has little to do, and extra threads only slow a busy host.
    train(arguments)
