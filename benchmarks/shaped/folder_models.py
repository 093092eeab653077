"""The config.json and tensors of real models' safetensors folders. The vision towers are left out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shaped import folder_tensors as stored
from shaped.folder_tensors import Linear, Tensor, bf16, constant, random_floats


class Folder(NamedTuple):
    config: dict[str, Any]
    tensors: list[Tensor]
    vocabulary: int = 0  # A drafter has no tokenizer.
    markers: Sequence[str] = ()


class Scheme(NamedTuple):
    """As in real releases, the embedding, `in_proj_a`, `in_proj_b` and `mtp.fc` always stay in BF16."""

    config: dict[str, Any] | None
    attention: Linear
    mlp: Linear
    head: Linear = bf16
    mtp: Linear = bf16


def _compressed(form: str, *groups: tuple[str, dict[str, Any]]) -> dict[str, Any]:
    listed = {f"group_{i}": dict(targets=[target], weights=weights) for i, (target, weights) in enumerate(groups)}
    ignore = [r"re:.*in_proj_[ab]$", r"re:mtp\..*", *["lm_head"] * (len(groups) == 1)]
    return dict(quant_method="compressed-tensors", format=form, config_groups=listed, ignore=ignore)


_W4 = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=128)
_FP4 = dict(num_bits=4, type="float", symmetric=True, strategy="tensor_group", group_size=16)
_FP8 = dict(num_bits=8, type="float", symmetric=True, strategy="channel")
_MIXED = _compressed("mixed-precision", ("re:.*(attn.*|lm_head)$", _FP8), ("re:.*mlp.*", _FP4))

SCHEMES = {
    "bf16": Scheme(None, bf16, bf16),
    "w4a16": Scheme(_compressed("pack-quantized", ("Linear", _W4)), stored.w4a16, stored.w4a16),
    "nvfp4": Scheme(_compressed("nvfp4-pack-quantized", ("Linear", _FP4)), stored.nvfp4, stored.nvfp4),
    "nvfp4-fp8": Scheme(_MIXED, stored.fp8_rows, stored.nvfp4, head=stored.fp8_rows),
    "fp8": Scheme(
        dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]),
        stored.fp8_tiles,
        stored.fp8_tiles,
        mtp=stored.fp8_tiles,
    ),
    "awq": Scheme(dict(quant_method="awq", bits=4, group_size=128, version="gemm"), stored.awq, stored.awq),
    "gptq": Scheme(dict(quant_method="gptq", bits=4, group_size=128, desc_act=True), stored.gptq, stored.gptq),
}


def _norms(prefix: str, width: int, value: float, *names: str) -> list[Tensor]:
    return [constant(f"{prefix}{name}.weight", "BF16", (width,), value) for name in names]


def _mlp(prefix: str, hidden: int, inner: int, linear: Linear) -> list[Tensor]:
    shapes = dict(gate=(inner, hidden), up=(inner, hidden), down=(hidden, inner))
    return [each for name, shape in shapes.items() for each in linear(f"{prefix}mlp.{name}_proj", *shape)]


def _attention(prefix: str, linear: Linear, **shapes: tuple[int, int]) -> list[Tensor]:
    return [each for name, shape in shapes.items() for each in linear(f"{prefix}self_attn.{name}_proj", *shape)]


def _qwen38(scheme: Scheme, layers: int | None) -> Folder:
    hidden, inner, vocabulary, keys, values = 5120, 17408, 248320, 16 * 128, 48 * 128
    kinds = ["full_attention" if layer % 4 == 3 else "linear_attention" for layer in range(layers or 64)]

    def block(at: str, kind: str, attention: Linear, mlp: Linear) -> list[Tensor]:
        tensors = _norms(at, hidden, 0, "input_layernorm", "post_attention_layernorm") + _mlp(at, hidden, inner, mlp)
        if kind == "full_attention":
            shapes = dict(q=(2 * 24 * 256, hidden), k=(4 * 256, hidden), v=(4 * 256, hidden), o=(hidden, 24 * 256))
            return tensors + _attention(at, attention, **shapes) + _norms(f"{at}self_attn.", 256, 0, "q_norm", "k_norm")
        at += "linear_attn."
        return [
            *tensors,
            *attention(f"{at}in_proj_qkv", 2 * keys + values, hidden),
            *attention(f"{at}in_proj_z", values, hidden),
            *attention(f"{at}out_proj", hidden, values),
            *bf16(f"{at}in_proj_a", 48, hidden),
            *bf16(f"{at}in_proj_b", 48, hidden),
            *_norms(at, 128, 1, "norm"),
            constant(f"{at}conv1d.weight", "BF16", (2 * keys + values, 1, 4), 0.5),
            constant(f"{at}dt_bias", "BF16", (48,), -2.0),
            constant(f"{at}A_log", "BF16", (48,), -0.7),
        ]

    at = "model.language_model."
    tensors = [*bf16(f"{at}embed_tokens", vocabulary, hidden), *_norms(at, hidden, 0, "norm")]
    for layer, kind in enumerate(kinds):
        tensors += block(f"{at}layers.{layer}.", kind, scheme.attention, scheme.mlp)
    tensors += scheme.head("lm_head", vocabulary, hidden) + bf16("mtp.fc", hidden, 2 * hidden)
    tensors += _norms("mtp.", hidden, 0, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors += block("mtp.layers.0.", "full_attention", scheme.mtp, scheme.mtp)
    rope = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25)
    text = dict(
        model_type="qwen3_5_text",
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=len(kinds),
        layer_types=kinds,
        num_attention_heads=24,
        num_key_value_heads=4,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        max_position_embeddings=262144,
        mtp_num_hidden_layers=1,
        rms_norm_eps=1e-6,
        eos_token_id=vocabulary - 2,
        rope_parameters=rope | dict(mrope_section=[11, 11, 10], mrope_interleaved=True),
    )
    config = dict(model_type="qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"], tie_word_embeddings=False)
    config |= dict(text_config=text) | (dict(quantization_config=scheme.config) if scheme.config else {})
    return Folder(config, tensors, vocabulary)


_GEMMA4 = dict(
    vocab_size=262144,
    hidden_size=2816,
    intermediate_size=2112,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=256,
    max_position_embeddings=262144,
    rms_norm_eps=1e-6,
)
_GEMMA4_NORMS = """input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm
    pre_feedforward_layernorm_2 post_feedforward_layernorm_1 post_feedforward_layernorm_2"""


def _gemma4(scheme: Scheme, layers: int | None) -> Folder:
    hidden, vocabulary, experts, inner, root = 2816, 262144, 128, 704, "model.language_model."
    kinds = ["full_attention" if layer % 6 == 5 else "sliding_attention" for layer in range(layers or 30)]
    kinds[-1] = "full_attention"  # transformers insists on this.
    tensors = [*bf16(f"{root}embed_tokens", vocabulary, hidden), *_norms(root, hidden, 1, "norm")]
    for layer, kind in enumerate(kinds):
        at, (head, kv_heads) = f"{root}layers.{layer}.", (512, 2) if kind == "full_attention" else (256, 8)
        shapes = dict(q=(16 * head, hidden), k=(kv_heads * head, hidden), o=(hidden, 16 * head))
        tensors += [
            *_attention(at, bf16, **shapes, **({} if kind == "full_attention" else dict(v=shapes["k"]))),
            *_norms(f"{at}self_attn.", head, head**-0.25, "q_norm", "k_norm"),  # Gemma does not scale its scores.
            *_mlp(at, hidden, 2112, bf16),
            *_norms(at, hidden, 1, *_GEMMA4_NORMS.split()),
            *bf16(f"{at}router.proj", experts, hidden),
            constant(f"{at}router.scale", "BF16", (hidden,), hidden**0.5),
            constant(f"{at}router.per_expert_scale", "BF16", (experts,), 1),
            constant(f"{at}layer_scalar", "BF16", (1,), 1),
            random_floats(f"{at}experts.gate_up_proj", experts, 2 * inner, hidden),
            random_floats(f"{at}experts.down_proj", experts, hidden, inner),
        ]
    text = _GEMMA4 | dict(
        model_type="gemma4_text",
        num_hidden_layers=len(kinds),
        layer_types=kinds,
        global_head_dim=512,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        hidden_activation="gelu_pytorch_tanh",
        enable_moe_block=True,
        num_experts=experts,
        top_k_experts=8,
        moe_intermediate_size=inner,
        hidden_size_per_layer_input=0,
        num_kv_shared_layers=0,
        final_logit_softcapping=30.0,
        tie_word_embeddings=True,
        eos_token_id=vocabulary - 2,
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=1e4),
            full_attention=dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
        ),
    )
    config = dict(model_type="gemma4", architectures=["Gemma4ForConditionalGeneration"], tie_word_embeddings=True)
    return Folder(config | dict(text_config=text), tensors, vocabulary, ["<|channel>", "<channel|>"])


def _gemma4_eagle3(scheme: Scheme, target_layers: int | None) -> Folder:
    """Describe the drafter as speculators saves it. The layers that it reads are moved to fit a truncated target."""
    hidden, vocabulary, drafted, at = 2816, 262144, 32000, "layers.0."
    shapes = dict(q=(4096, 2 * hidden), k=(2048, 2 * hidden), v=(2048, 2 * hidden), o=(hidden, 4096))
    tensors = [
        constant("d2t", "I64", (drafted,), range(0, 7 * drafted, 7)),  # Row i stands for token 8i.
        constant("t2d", "BOOL", (vocabulary,), [token % 8 == 0 and token < 8 * drafted for token in range(vocabulary)]),
        *bf16("embed_tokens", vocabulary, hidden),
        *bf16("lm_head", drafted, hidden),
        *bf16("fc", hidden, 3 * hidden),
        *_norms("", hidden, 1, "norm"),
        *_norms(at, hidden, 1, "input_layernorm", "hidden_norm", "post_attention_layernorm"),
        *_attention(at, bf16, **shapes),
        *_mlp(at, hidden, 2112, bf16),
    ]
    config = dict(
        architectures=["Eagle3DraftModel"],
        speculators_model_type="eagle3",
        transformer_layer_config=_GEMMA4 | dict(model_type="llama", num_hidden_layers=1, rope_theta=1e4),
        eagle_aux_hidden_state_layer_ids=[layer * (target_layers or 30) // 30 for layer in (2, 15, 27)],
        draft_vocab_size=drafted,
        norm_before_residual=True,
    )
    return Folder(config, tensors)


MODELS: dict[str, Callable[[Scheme, int | None], Folder]] = {
    "qwen3.8-27b": _qwen38,
    "gemma4-26b-a4b": _gemma4,
    "gemma4-26b-a4b-eagle3": _gemma4_eagle3,
}
