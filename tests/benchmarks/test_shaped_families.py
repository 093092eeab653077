"""The benchmark files of Qwen3-Next, Gemma 4 E2B and E4B, and gpt-oss have the real models' sizes, and plan."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from support.engines.engine import plan_for
from tandem.workers.sources.opening import open_checkpoint

write = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shaped_gguf.py"))["write"]
pytestmark = pytest.mark.slow  # Each file's vocabulary takes seconds to write.


def meta_weights(model_type, **settings):
    """Count the weights of transformers' own model, whose default sizes are those of the family's first release."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    return sum(each.numel() for each in model.parameters())


def small_gemma(layers, period, shared, hidden, inner, kv_heads, wide):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    sizes = dict(num_hidden_layers=layers, hidden_size=hidden, intermediate_size=inner, num_key_value_heads=kv_heads)
    return sizes | dict(layer_types=kinds * (layers // period), num_kv_shared_layers=shared, use_double_wide_mlp=wide)


@pytest.mark.parametrize(
    ("model", "model_type", "settings", "devices", "gibibytes"),
    [
        ("qwen3-next-80b-a3b", "qwen3_next", {}, 4, 16),
        ("gemma4-e2b", "gemma4_text", small_gemma(35, 5, 20, 1536, 6144, 1, True), 1, 4),
        ("gemma4-e4b", "gemma4_text", small_gemma(42, 6, 18, 2560, 10240, 2, False), 2, 5),
        ("gpt-oss-20b", "gpt_oss", dict(num_hidden_layers=24, num_local_experts=32), 1, 15),
        ("gpt-oss-120b", "gpt_oss", {}, 3, 24),
    ],
)
def test_it_has_transformers_weights_and_plans(model, model_type, settings, devices, gibibytes, tmp_path):
    write(model, path := tmp_path / "model.gguf", header_only=True)
    tensors = open_checkpoint(path).tensors
    weights = sum(math.prod(info.shape) for name, info in tensors.items() if not name.startswith("blk.48."))  # MTP
    assert weights == pytest.approx(meta_weights(model_type, **settings), abs=300)  # RoPE's divisors and some scalars
    for mode in ("tensor", "layer")[:devices]:
        options = dict(devices=devices, memory=gibibytes << 30, split_mode=mode, limits=dict(prefill_chunk=2048))
        plan = plan_for(path, kind="cuda", ctx_size=32768, mtp="next" in model, **options)
        table = sum(math.prod(info.shape) for name, info in tensors.items() if name == "per_layer_token_embd.weight")
        assert not plan.host_expert_layers and sum(shard.host_bytes for shard in plan.shards) == table // 256 * 210
