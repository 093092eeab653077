"""Gemma 4's assistant: a few Gemma layers that have no keys or values of their own and read the target's KV cache."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.workers.draft_models.checkpoint_views import JoinedCheckpoint
from tandem.workers.draft_models.spec import DrafterSpec, require_hidden_size, require_vocabulary
from tandem.workers.drafters.autoregressive import AssistantDrafter
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.post_norm import PostNorm
from tandem.workers.layers.rope import read_rope
from tandem.workers.layers.shared_kv_attention import SharedKVAttention
from tandem.workers.models.architecture import Architecture, Layer, read_windows
from tandem.workers.models.gemma4 import gemma_layer
from tandem.workers.weights.header import Header
from tandem.workers.weights.loader import WeightLoader

PREFIX = "draft."  # Its tensors are loaded beside the target's, which have the same names.


def assistant(header: Header, target: Architecture, window: int | None) -> DrafterSpec:
    if (family := target.checkpoint.architecture) != "gemma4":
        header.refuse(f"a Gemma 4 assistant reads the cache of a gemma4 model, and the target is {family}")
    hidden_size, (vocab_size, *_) = header.hidden_size, header.shape("token_embd.weight")
    require_hidden_size(header, header.count("embedding_length_out"), target)
    require_vocabulary(header, vocab_size, target)
    attentions = (first.inner for first, *_ in target.layers if isinstance(first, PostNorm))
    last_of_kind = {each.mask.window: each for each in attentions if isinstance(each, Attention)}

    def layer(i: int, window: int) -> Layer:
        if window not in last_of_kind:
            header.refuse(f"layer {i} has a window of {window}, but the target's layers have {sorted(last_of_kind)}")
        # transformers counts this window from the last cached position, and includes both ends.
        rope, mask = read_rope(header, False, window > 0), AttentionMask(window and window + 1)
        return gemma_layer(header, i, SharedKVAttention.read(header, i, rope, last_of_kind[window], mask))

    layers = tuple(layer(*each) for each in enumerate(read_windows(header)))
    header.ignore("masked_embd_")  # As in llama.cpp, the whole head is used instead of the nearest clusters of tokens.
    pre_projection = header.weight("nextn.pre_projection.weight", hidden_size, 2 * target.hidden_size)
    post_projection = header.weight("nextn.post_projection.weight", target.hidden_size, hidden_size)
    architecture = replace(
        target,
        checkpoint=JoinedCheckpoint(header.checkpoint, target.checkpoint, header.prefix, header.checkpoint),
        layers=layers,
        final_norm=header.weight("output_norm.weight", hidden_size),
        head=header.weight("token_embd.weight", vocab_size, hidden_size, shard=target.head.shard),
        epsilon=header.epsilon,
        extras=(pre_projection, post_projection),
        logit_cap=None,
        per_layer_embedding=None,
        shared_kv_layers=0,
    )
    return DrafterSpec(
        spec_type="draft-mtp",
        architecture=architecture,
        build=lambda model, loader, plan: AssistantDrafter(model, plan, _Adapter(loader, architecture)),
        default_length=3,
        encoder=pre_projection,
        autoregressive=True,
        sharded=True,
    )


class _Adapter:
    """The assistant's states have the target's hidden size. The target's are taken after its final norm."""

    def __init__(self, loader: WeightLoader, architecture: Architecture) -> None:
        self.input_size, self._kernels, self._epsilon = architecture.hidden_size, loader.kernels, architecture.epsilon
        self._attention_norm = loader.vector(architecture.sublayers[0].norm)
        self._pre_projection, self._post_projection = map(loader.matrix, architecture.extras)

    def encode(self, hidden_states: Tensor, invariant: bool) -> Tensor:
        return hidden_states.float()

    def fuse(self, embedded: Tensor, previous: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        both = torch.cat([embedded, previous], 1).to(self._kernels.activation_dtype)
        residual = self._kernels.linear(both, self._pre_projection, invariant)
        return residual, self._kernels.add_rms_norm(residual, None, self._attention_norm, self._epsilon)

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._post_projection, True)
