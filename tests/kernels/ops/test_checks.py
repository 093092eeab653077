"""Every assertion of every kernel check fails on a fault that is planted in the reference kernels."""

import ast
import functools
from pathlib import Path

import pytest

from tandem.kernels import ops
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.ops.activation.check import check_act_and_mul, check_gelu_gate, check_sigmoid_gate
from tandem.kernels.ops.activation.interface import SILU, TANH_GELU
from tandem.kernels.ops.attention.check import (
    check_attention,
    check_attention_sinks,
    check_last_visible,
    check_mrope,
    check_query_rope,
)
from tandem.kernels.ops.attention.interface import CAUSAL, AttentionMask
from tandem.kernels.ops.block_conv.check import check_block_conv
from tandem.kernels.ops.check import Check, KernelError
from tandem.kernels.ops.delta_rule.check import check_deferred_writes, check_delta_rule, check_long_spans
from tandem.kernels.ops.gated_residual.check import check_gated_residual
from tandem.kernels.ops.hyper_connection.check import check_hyper_connection
from tandem.kernels.ops.latent.check import LatentSizes, check_latent
from tandem.kernels.ops.matmul.check import (
    check_embed_runs,
    check_gated_matmul,
    check_grouped_matmul,
    check_int8_matmul,
    check_matmul,
)
from tandem.kernels.ops.moe.check import check_fused_moe, check_routing, check_scored_routing, check_shared_expert
from tandem.kernels.ops.ngram_embedding.check import check_ngram_embedding
from tandem.kernels.ops.norm.check import check_biased_norm, check_norm, check_post_norm, check_unnormed_input
from tandem.kernels.ops.sampling.check import check_sampling, check_top_k
from tandem.kernels.ops.sparse_attention.check import check_indexer, check_sparse_attention

MATMUL, INT8 = Check(check_matmul, ("Q8_0",)), Check(check_int8_matmul, ("Q8_0",))
GATED, GROUPED = Check(check_gated_matmul, (("F16", "F16"), TANH_GELU)), Check(check_grouped_matmul, ("Q8_0", 64))
NORM, POST_NORM = Check(check_norm), Check(check_post_norm)
ATTENTION = Check(check_attention, (32, False, "f16", CAUSAL, "plain", 2, 70))
DELTA_RULE, SAMPLING = Check(check_delta_rule, (32,)), Check(check_sampling, (301,))
ROUTING, SCORED = Check(check_routing), Check(check_scored_routing)
MOE = Check(check_fused_moe, (("F16",) * 3, 32, 32))
POOLED = Check(check_fused_moe, (*MOE.arguments, SILU, False, True))
HYPER, LATENT = Check(check_hyper_connection, (32,)), Check(check_latent, (LatentSizes(8, 32, 4, 4, 32),))
STREAMS, NGRAMS = Check(check_gated_residual, (32, 32)), Check(check_ngram_embedding, ("F16", 8, 16))
INDEXER, SPARSE = Check(check_indexer, (4, 32, 5)), Check(check_sparse_attention, (64, "f16", 5, 2))


def spoils_a_new_slot(out, x, routes, experts, invariant):
    if len(x) == 1 and 1 in routes.expert_ids:
        experts.pooled.pool.slot(int(experts.pooled.slots[0])).zero_()


def wrong(target=lambda out, *_: out):
    """Change a result, or an argument that the operation writes to, by 10%. Integers change by one."""

    def fault(*values):
        tensor = target(*values)
        tensor.mul_(1.1) if tensor.is_floating_point() else tensor.add_(1)

    return fault


def argument(index):
    return wrong(lambda out, *arguments: arguments[index])


def in_prefill(out, *arguments):
    out.mul_(1 if arguments[-1] else 1.1)


def varies(out, *_):
    """Change the result's last bits by an amount that depends on the batch's size."""
    out.mul_(1 + 1e-6 * (out.numel() % 97))


def selects_otherwise_alone(out, *_):
    out.add_(len(out) == 2)


# Each entry has a check, the operation that gets the fault, the fault, and a part of the expected message.
FAULTS = [
    (MATMUL, "linear", wrong(), "a Q8_0 matmul differs"),
    (MATMUL, "linear", varies, "matmul depends on the batch"),
    (MATMUL, "linear", in_prefill, "a Q8_0 matmul in prefill"),
    (MATMUL, "gated_linear", wrong(), "gated Q8_0 matmul differs"),
    (MATMUL, "gated_linear", in_prefill, "gated Q8_0 matmul in prefill"),
    (MATMUL, "embed", wrong(), "embedding"),
    (Check(check_embed_runs, ("Q8_0",)), "embed_runs", wrong(), "in runs"),
    (INT8, "linear", wrong(), "an int8"),
    (INT8, "gated_linear", wrong(), "a gated int8"),
    (GATED, "gated_linear", wrong(), "matmul differs"),
    (GATED, "gated_linear", in_prefill, "in prefill"),
    (GROUPED, "grouped_linear", wrong(), "matmul differs"),
    (GROUPED, "grouped_linear", varies, "depends on the batch"),
    (GROUPED, "grouped_linear", in_prefill, "in prefill"),
    (NORM, "add_rms_norm", wrong(), "the norm"),
    (NORM, "add_rms_norm", argument(0), "the residual"),
    (NORM, "copy_scaled", argument(2), "copy"),
    (POST_NORM, "post_norm_add", wrong(), "the norm"),
    (POST_NORM, "post_norm_add", argument(0), "the residual"),
    (Check(check_biased_norm), "add_rms_norm", wrong(), "the norm"),
    (Check(check_biased_norm), "add_rms_norm", argument(0), "the residual"),
    (Check(check_unnormed_input), "post_norm_add_scaled", wrong(), "the scaled copy"),
    (Check(check_unnormed_input), "post_norm_add_scaled", argument(0), "the residual"),
    (Check(check_gelu_gate), "gelu_gate", wrong(), "GELU gate"),
    (Check(check_sigmoid_gate), "sigmoid_gate", wrong(), "gate"),
    (Check(check_act_and_mul), "act_and_mul", wrong(), "activation"),
    (ATTENTION, "rope_and_cache", argument(2), "KV cache"),
    (ATTENTION, "rope_and_cache", wrong(), "attention differs"),
    (ATTENTION, "paged_attention", wrong(), "attention differs"),
    (ATTENTION, "paged_attention", varies, "depends on the batch"),
    (Check(check_query_rope, (32, "f16", "plain")), "rope_and_cache", wrong(), "RoPE"),
    (Check(check_mrope, (32, "f16")), "rope_and_cache", wrong(), "M-RoPE differs"),
    (Check(check_mrope, (32, "f16")), "rope_and_cache", argument(2), "KV cache"),
    (Check(check_attention_sinks, (32, "f16", CAUSAL)), "paged_attention", wrong(), "sinks"),
    (Check(check_last_visible, (32, "f16", AttentionMask(20))), "paged_attention", wrong(), "image"),
    (DELTA_RULE, "delta_rule", wrong(), "delta rule differs"),
    (DELTA_RULE, "delta_rule", wrong(lambda out, x, heads, state, batch: state.matrices), "recurrent state"),
    (Check(check_deferred_writes, (32,)), "delta_rule", lambda out, *given: out.add_(len(given[3].spans)), "deferred"),
    (DELTA_RULE, "delta_rule", varies, "depends on the batch"),
    (Check(check_long_spans, (32,)), "delta_rule", varies, "a long span of"),
    (Check(check_long_spans, (32,)), "delta_rule", lambda *given: given[3].matrices.mul_(1 + given[5]), "after a long"),
    (ROUTING, "topk_softmax", wrong(lambda out, *_: out.expert_ids), "other experts"),
    (ROUTING, "topk_softmax", wrong(lambda out, *_: out.weights), "weights"),
    (SCORED, "topk_sqrt_softplus", wrong(lambda out, *_: out.expert_ids), "other experts"),
    (SCORED, "topk_sqrt_softplus", wrong(lambda out, *_: out.weights), "weights"),
    (SCORED, "act_and_mul", wrong(), "activation"),
    (MOE, "fused_moe", wrong(), "experts differs"),
    (MOE, "fused_moe", varies, "depends on the batch"),
    (MOE, "fused_moe", in_prefill, "in prefill"),
    (POOLED, "fused_moe", spoils_a_new_slot, "in a pool"),
    (Check(check_shared_expert), "add_shared_expert", argument(0), "shared expert"),
    (HYPER, "hc_pre", wrong(lambda out, *_: out[0]), "differs"),
    (HYPER, "hc_pre", wrong(lambda out, *_: out[1]), "differs"),
    (HYPER, "hc_post", argument(0), "differs"),
    (HYPER, "hc_pre", lambda out, *_: varies(out[0]), "depends on the batch"),
    (LATENT, "store_latent", wrong(lambda out, *_: out[0]), "query input"),
    (LATENT, "store_latent", wrong(lambda out, *_: out[1]), "entry"),
    (LATENT, "latent_attention", wrong(), "result"),
    (LATENT, "latent_attention", wrong(lambda out, *arguments: arguments[4].window), "KV cache"),
    (LATENT, "latent_attention", varies, "attention depends on the batch"),
    (LATENT, "index_top_k", wrong(), "other entries"),
    (LATENT, "index_top_k", selects_otherwise_alone, "selection depends on the batch"),
    (
        Check(check_latent, (LatentSizes(8, 32, causal=False),)),
        "store_window",
        wrong(lambda *given: given[2].window),
        "KV cache",
    ),
    (STREAMS, "add_and_norm_streams", argument(0), "differs"),
    (STREAMS, "mix_streams", wrong(), "differs"),
    (STREAMS, "mix_streams", varies, "depends on the batch"),
    (NGRAMS, "ngram_lookup", wrong(), "table's rows"),
    (NGRAMS, "ngram_gate", wrong(lambda *given: given[4].tokens), "table's rows"),
    (NGRAMS, "ngram_gate", wrong(lambda *given: given[4].values), "embedding differs"),
    (NGRAMS, "ngram_gate", varies, "depends on the batch"),
    (INDEXER, "store_block_keys", wrong(), "query"),
    (INDEXER, "store_block_keys", wrong(lambda *given: given[3].raw_keys), "block's key"),
    (INDEXER, "select_blocks", wrong(), "other blocks"),
    (INDEXER, "select_blocks", selects_otherwise_alone, "depends on the batch"),
    (SPARSE, "sparse_attention", wrong(), "differs"),
    (SPARSE, "sparse_attention", varies, "depends on the batch"),
    (SAMPLING, "sample", wrong(), "other tokens"),
    (SAMPLING, "apply_penalties", wrong(), "penalis"),
    (Check(check_top_k), "top_k", wrong(lambda out, *_: out[0]), "top-k"),
    (Check(check_top_k), "top_k", wrong(lambda out, *_: out[1]), "top-k"),
    (Check(check_block_conv), "block_conv", wrong(), "convolution"),
]


class Faulty:
    """The reference kernels, with a fault after each call of one operation. Other operations do not see it."""

    def __init__(self, operation, fault):
        self._kernels, self._operation, self._fault = ReferenceKernels(), operation, fault

    def __getattr__(self, name):
        right = getattr(self._kernels, name)

        def faulty(*arguments):
            out = right(*arguments)
            self._fault(out, *arguments)
            return out

        return faulty if name == self._operation else right


@functools.cache
def caught(check, operation, fault):
    with pytest.raises(KernelError) as error:
        check.run(Faulty(operation, fault))
    return error


@pytest.mark.parametrize("check", dict.fromkeys(each[0] for each in FAULTS), ids=lambda check: check.function.__name__)
def test_the_check_passes_without_a_fault(check):
    check.run(Faulty(None, None))


@pytest.mark.parametrize("entry", FAULTS, ids=lambda entry: f"{entry[1]}: {entry[3]}")
def test_the_check_catches_the_fault(entry):
    assert entry[3] in str(caught(*entry[:3]).value)


def test_the_faults_reach_every_assertion():
    def is_assertion(node):
        return isinstance(node, ast.Call) and ast.unparse(node.func).startswith(("require_", "KernelError"))

    files = [path.resolve() for path in Path(ops.__file__).parent.glob("*/check.py")]
    assertions = {
        (path, node.lineno) for path in files for node in ast.walk(ast.parse(path.read_text())) if is_assertion(node)
    }
    reached = {(frame.path.resolve(), frame.lineno + 1) for entry in FAULTS for frame in caught(*entry[:3]).traceback}
    assert assertions and not assertions - reached
