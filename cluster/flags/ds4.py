"""The flags of ds4 and its server that Tandem's own flags do not cover."""

from collections.abc import Callable, Sequence
from typing import Any

from tandem.cluster.config.sizes import parse_count, split_list
from tandem.cluster.flags.rules import CommandLine, Rule, defers, ignored, refused, sets


def _backend(line: CommandLine, flag: str, values: Sequence[str]) -> None:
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
    sets("--kv-disk-dir X", "cache_disk"),
    defers("--kv-disk-space-mb X", "disk_mib"),
    sets("--dspark", "spec_type", "draft-dspark"),
    sets("--cpu", "device", "cpu:0"),
    sets("--cors", "cors_origins", "*"),
    defers("--mtp [.gguf]", "mtp"),  # Older releases took the file here.
    defers("--gpu-devices X", "gpu_devices"),
    defers("--gpu-vram X", "budgets"),
    defers("--cuda-tensor-parallel", "pairs"),
    defers("--batched-session X", "sessions"),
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


def finish(line: CommandLine) -> None:
    settings, deferred = line.settings, line.deferred
    if line.program == "ds4":
        settings.setdefault("model", "ds4flash.gguf")
        settings.setdefault("sampling_style", "ds4")
        variables = settings.get("chat_template_kwargs", {})
        if not variables.keys() & {"enable_thinking", "thinking"} and variables.get("reasoning_effort") != "none":
            line.template_variables(enable_thinking=True)  # ds4 thinks by default.
    if deferred.get("mtp"):
        settings["model_draft"] = deferred["mtp"]
    elif "mtp" in deferred:
        settings.setdefault("spec_type", "draft-mtp")
    if "sessions" in deferred:
        settings["parallel"] = deferred["sessions"]
        if "ctx_size" in settings:  # In ds4 each session has a context of this size. Here all share one KV cache.
            settings.setdefault("max_model_len", settings["ctx_size"])
            sessions = _parsed("--batched-session", parse_count, deferred["sessions"])
            settings["ctx_size"] = sessions * _parsed("--ctx", parse_count, settings["ctx_size"])
    if "disk_mib" in deferred and "cache_disk" in settings:
        mib = _parsed("--kv-disk-space-mb", parse_count, deferred["disk_mib"])
        settings.setdefault("cache_disk_size", f"{mib}MiB")
    elif "disk_mib" in deferred:
        line.ignored.append("--kv-disk-space-mb")
    _place(line)


def _place(line: CommandLine) -> None:
    """Translate ds4's device flags into Tandem's devices, memory limits and split mode."""
    settings, deferred = line.settings, line.deferred
    sizes = deferred.get("budgets", "auto")
    budgets = [] if sizes.lower() == "auto" else _parsed("--gpu-vram", split_list, sizes)
    gpus = [str(at) for at in range(len(budgets))]
    if "gpu_devices" in deferred:
        gpus = _parsed("--gpu-devices", split_list, deferred["gpu_devices"])
    if not all(gpu.isdecimal() for gpu in gpus):
        raise ValueError(f"--gpu-devices: {deferred['gpu_devices']!r} is not a list of numbers such as 0,1")
    if budgets and len(budgets) != len(gpus):
        raise ValueError(f"--gpu-vram has {len(budgets)} sizes for {len(gpus)} devices")
    if "pairs" in deferred:
        if len(gpus) % 2:
            raise ValueError(f"--cuda-tensor-parallel pairs the devices, so it cannot use {len(gpus)}")
        gpus, budgets = _interleave_pairs(gpus), _interleave_pairs(budgets)
        settings.setdefault("tensor_parallel_size", 2)
    elif gpus and "tensor_parallel_size" not in settings:
        settings.setdefault("split_mode", "layer")
    if gpus:
        settings.setdefault("device", [f"cuda:{gpu}" for gpu in gpus])
    if budgets:
        settings.setdefault("device_memory", [f"{size}GiB" if size[-1].isdigit() else size for size in budgets])


def _interleave_pairs(items: list[str]) -> list[str]:
    """Put the GPUs of each pair next to each other. ds4 lists the first GPU of every pair, then their partners."""
    half = len(items) // 2
    return [item for pair in zip(items[:half], items[half:], strict=True) for item in pair]


def _parsed(flag: str, parse: Callable[[str], Any], text: str) -> Any:
    """Return the parsed value, or raise an error that names the flag."""
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
