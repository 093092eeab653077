"""The flags of ds4 and its server, beyond those that are Tandem's own."""

from collections.abc import Sequence
from typing import TypeVar

from tandem.cluster.cli.flags.rules import Line, Rule, holds, ignored, refused, sets
from tandem.cluster.config.sizes import parse_count, split_list

_Item = TypeVar("_Item")


def _backend(line: Line, flag: str, values: Sequence[str]) -> None:
    if values[0].lower() == "cpu":
        line.settings["device"] = "cpu:0"
    else:
        line.ignored.append(flag)


RULES = [
    sets("--ctx X", "ctx_size"),
    sets("--tokens X", "n_predict"),
    sets("--prefill-chunk X", "ubatch_size"),
    sets("--mtp-model X", "model_draft"),
    sets("--mtp-draft X", "spec_draft_n_max"),
    sets("--dspark", "spec_type", "draft-dspark"),
    sets("--cpu", "device", "cpu:0"),
    sets("--cors", "cors_origins", "*"),
    holds("--mtp [.gguf]", "mtp"),  # Older releases took the file here.
    holds("--gpu-devices X", "cards"),
    holds("--gpu-vram X", "budgets"),
    holds("--cuda-tensor-parallel", "pairs"),
    holds("--batched-session X", "sessions"),
    Rule("--backend X", _backend),
    Rule("--think --nothink", lambda line, flag, _: line.template_variables(enable_thinking=flag == "--think")),
    Rule("--think-max", lambda line, *_: line.template_variables(enable_thinking=True, reasoning_effort="max")),
    *ignored(
        """--cuda --metal --rocm --quality --warm-weights --mtp-timing --mtp-exact-sampling,
        --power --trace --vision --mixed-prefill-quantum --mtp-margin --dspark-confidence X,
        --kv-cache-reject-different-quant --disable-exact-dsml-tool-replay, --kv-disk-* --tool-memory-max-ids X,
        --kv-cache-min-tokens --kv-cache-cold-* --kv-cache-continued-* --kv-cache-boundary-* X,
        --ssd-streaming --ssd-streaming-cold, --ssd-streaming-* X"""
    ),
    *refused("this is a server; send prompts to its API", "-p --prompt --prompt-file -sys --system"),
    *refused("join machines in Ray, and give --address", "--role --layers --coordinator --dist-* --transport --rdma-*"),
    *refused("use --think, --think-max or --nothink", "--think-level"),
    *refused("steering is not supported", "--dir-steering-*"),
    *refused("change to that folder first", "--chdir"),
]


def finish(line: Line) -> None:
    settings, held = line.settings, line.held
    if line.program == "ds4":
        settings.setdefault("model", "ds4flash.gguf")
        settings.setdefault("sampling_style", "ds4")
    if held.get("mtp"):
        settings["model_draft"] = held["mtp"]
    elif "mtp" in held:
        settings.setdefault("spec_type", "draft-mtp")
    if "sessions" in held:
        settings["parallel"] = held["sessions"]
        if "ctx_size" in settings:  # There every session has a context of that size; here they share one cache.
            settings.setdefault("max_model_len", settings["ctx_size"])
            settings["ctx_size"] = _count("--ctx", settings["ctx_size"]) * _count("--batched-session", held["sessions"])
    _place(line)


def _place(line: Line) -> None:
    settings, held = line.settings, line.held
    budgets = [] if held.get("budgets", "auto").lower() == "auto" else _items("--gpu-vram", held["budgets"])
    cards = _items("--gpu-devices", held["cards"]) if "cards" in held else [str(at) for at in range(len(budgets))]
    if not all(card.isdecimal() for card in cards):
        raise ValueError(f"--gpu-devices: {held['cards']!r} is not a list of numbers such as 0,1")
    if budgets and len(budgets) != len(cards):
        raise ValueError(f"--gpu-vram has {len(budgets)} sizes for {len(cards)} devices")
    if "pairs" in held:
        if len(cards) % 2:
            raise ValueError(f"--cuda-tensor-parallel pairs the devices, so it cannot use {len(cards)}")
        cards, budgets = _pair_by_pair(cards), _pair_by_pair(budgets)
        settings.setdefault("tensor_parallel_size", 2)
    elif cards and "tensor_parallel_size" not in settings:
        settings.setdefault("split_mode", "layer")
    if cards:
        settings.setdefault("device", [f"cuda:{card}" for card in cards])
    if budgets:
        settings.setdefault("device_memory", [f"{size}GiB" if size[-1].isdigit() else size for size in budgets])


def _pair_by_pair(items: list[_Item]) -> list[_Item]:
    """ds4 lists the first card of every pair, then their partners."""
    half = len(items) // 2
    return [item for pair in zip(items[:half], items[half:], strict=True) for item in pair]


def _items(flag: str, text: str) -> list[str]:
    try:
        return [str(item) for item in split_list(text)]
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None


def _count(flag: str, text: str) -> int:
    try:
        return int(str(parse_count(text)))
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
