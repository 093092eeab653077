"""Measure what an int8 prefill or bfloat16 all-reduces change in replies, as a mean KL divergence from the exact mode.

python benchmarks/int8_accuracy.py -m q4_k_m.gguf --text prose.txt code.txt
python benchmarks/int8_accuracy.py -m FOLDER --text prose.txt code.txt --all-reduce --device cpu:0,cpu:1 -sm tensor

Each text is cut into prompts and the replies that follow them. An int8 prefill needs a GPU. On CPU workers, use weights
that are not quantised, because the CPU's quantised matmuls round their inputs. Other flags are those of `tandem serve`.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent))

from in_process import load_model, plan_from, reply_logprobs

from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.placement.schema.plan import Plan
from tandem.workers.device.devices import bind_device
from tandem.workers.distributed.channel import Rendezvous
from tandem.workers.distributed.collectives import Collectives, open_store
from tandem.workers.distributed.name_lookups import keep_lookups_local
from tandem.workers.distributed.routes import routes_for
from tandem.workers.sources.opening import open_checkpoint

_HOST = "127.0.0.1"


def compare(rank: int, plan: Plan, rendezvous: Rendezvous, args: argparse.Namespace) -> None:
    """Every rank runs this in a process of its own, and the first prints the results."""
    keep_lookups_local(_HOST)
    collectives, device = Collectives(), bind_device(plan.devices[plan.shards[rank].device], 1)
    collectives.join(plan, rank, rendezvous, device, routes_for(plan, peer_access=True)[0])
    model, tokenizer = load_model(plan, rank, collectives), load_tokenizer(open_checkpoint(plan.model))
    length = args.prompt_tokens + args.reply_tokens
    for path in args.text:
        tokens, rows = tokenizer.encode(path.read_text(), add_special=False), []
        for start in range(0, len(tokens) - length + 1, length)[: args.prompts]:
            both = []
            for rounded in (False, True):
                if args.all_reduce:
                    collectives.sent_type = torch.bfloat16 if rounded else torch.float32
                else:
                    model.kernels.int8_prefill = rounded
                both.append(reply_logprobs(plan, model, tokens[start : start + length], args.prompt_tokens))
            rows.append((both[0].exp() * (both[0] - both[1])).sum(1))
        each = torch.stack(rows)
        worst = f"the worst reply has {each.mean(1).max():.6f}"
        if rank == 0:
            print(
                f"{path.name}: mean KL divergence {each.mean():.6f} over {each.numel():,} tokens; {worst}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--all-reduce", action="store_true", help="compare bfloat16 all-reduces with float32 ones")
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    parser.add_argument("--reply-tokens", type=int, default=256)
    parser.add_argument("--prompts", type=int, default=8, help="from each text, at most (default: 8)")
    args, flags = parser.parse_known_args()
    # With a drafter, the plan allows decode steps of several tokens.
    plan = plan_from([*flags, "-c", str(args.prompt_tokens + args.reply_tokens), "-np", "1", "--spec-type", "ngram"])
    if len(plan.tiers) > 1 or (args.all_reduce and len(plan.shards) == 1):
        parser.error("the plan must have one tier and, for --all-reduce, several devices")
    keep_lookups_local(_HOST)
    store = open_store(_HOST)
    rendezvous = Rendezvous(host=_HOST, port=0, store_port=store.port, secret=b"")
    torch.multiprocessing.spawn(compare, (plan, rendezvous, args), len(plan.shards))


if __name__ == "__main__":
    main()
