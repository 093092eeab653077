"""Gemma 4's assistant: a few Gemma layers without keys or values, which read the target's cache."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.placement.schema.plan import Plan
from tandem.workers.draft_models.spec import DrafterSpec, Joined
from tandem.workers.drafters.autoregressive import AutoregressiveDrafter, DraftAdapter
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.post_norm import PostNorm
from tandem.workers.layers.rope import read_rope
from tandem.workers.layers.shared_kv_attention import SharedKVAttention, SharedKVBatch
from tandem.workers.models.architecture import Architecture, Sublayer
from tandem.workers.models.gemma4 import layer_around, read_windows
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import DraftRequest
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.transfers import upload
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

PREFIX = "draft."  # Its tensors lie beside the target's, which have the same names.


def assistant(header: Header, target: Architecture, window: int | None) -> DrafterSpec:
    if (family := target.checkpoint.architecture) != "gemma4":
        header.refuse(f"a Gemma 4 assistant reads the cache of a gemma4 model, and the target is {family}")
    width, (vocabulary, *_) = header.count("embedding_length"), header.shape("token_embd.weight")
    if (read_width := header.count("embedding_length_out")) != target.hidden_size:
        header.refuse(f"the drafter reads features {read_width} wide, but the target's are {target.hidden_size} wide")
    if vocabulary != target.vocabulary_size:
        header.refuse(
            f"the drafter's vocabulary has {vocabulary} tokens, but the target's has {target.vocabulary_size}"
        )
    attentions = (first.inner for first, _ in target.layers if isinstance(first, PostNorm))
    last_of_kind = {each.mask.window: each for each in attentions if isinstance(each, Attention)}

    def layer(i: int, window: int) -> tuple[Sublayer, ...]:
        if window not in last_of_kind:
            header.refuse(f"layer {i} has a window of {window}, but the target's layers have {sorted(last_of_kind)}")
        # transformers counts this window from the last cached position, and includes both ends.
        rotary, mask = read_rope(header, False, window > 0), AttentionMask(window and window + 1)
        return layer_around(header, i, SharedKVAttention.read(header, i, rotary, last_of_kind[window], mask))

    layers = tuple(layer(*each) for each in enumerate(read_windows(header)))
    inward = header.parameter("nextn.pre_projection.weight", width, 2 * target.hidden_size)
    outward = header.parameter("nextn.post_projection.weight", target.hidden_size, width)
    architecture = replace(
        target,
        checkpoint=Joined(header.checkpoint, target.checkpoint, header.prefix, header.checkpoint),
        layers=layers,
        final_norm=header.parameter("output_norm.weight", width),
        head=header.parameter("token_embd.weight", vocabulary, width, shard=target.head.shard),
        epsilon=header.number("attention.layer_norm_rms_epsilon"),
        extras=(inward, outward),
        logit_cap=None,
    )
    return DrafterSpec(
        spec_type="draft-mtp",
        architecture=architecture,
        build=lambda model, loader, plan: _Assistant(
            model, plan, _Adapter(loader, inward, outward, layers[0][0].norm, model.epsilon)
        ),
        default_length=3,
        encoder=inward,
        chained=True,
        sharded=True,
    )


class _Assistant(AutoregressiveDrafter):
    """It caches nothing. Every token of a draft is made at the anchor's position, from the cache before that."""

    def __init__(self, model: Model, plan: Plan, wiring: DraftAdapter) -> None:
        super().__init__(model, plan, wiring)
        self._anchors = torch.full_like(self._sampler.last_sampled, -1)  # by slot, their positions

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        starts = {run.slot: run.start for run in ask.last_tokens}
        upload([starts.get(slot, -1) for slot in range(len(self._anchors))], self._anchors)
        return super().propose(ask)

    def _store_kv(self, inputs: StepInputs, features: Tensor) -> None:
        self._sampler.record_tokens(inputs)
        self._save_states(inputs, self._adapter.encode(features, inputs.batch.invariant))

    def _batch_for_layers(self, batch: Batch) -> Batch:
        anchors = self._anchors[batch.slots]
        cached = replace(batch, positions=(anchors - 1).clamp_(min=-1))
        return SharedKVBatch(**vars(replace(batch, positions=anchors)), cached=cached)


class _Adapter:
    """Its states have the target's width, and the target's are taken after the final norm."""

    def __init__(
        self, loader: WeightLoader, inward: WeightSpec, outward: WeightSpec, norm: WeightSpec, epsilon: float
    ) -> None:
        self.input_size = outward.shape[0]
        self._kernels, self._attention_norm, self._epsilon = loader.kernels, loader.vector(norm), epsilon
        self._inward, self._outward = loader.matrix(inward), loader.matrix(outward)

    def encode(self, features: Tensor, invariant: bool) -> Tensor:
        return features.float()

    def fuse(self, embedded: Tensor, before: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        both = torch.cat([embedded, before], 1).to(self._kernels.activation_dtype)
        residual = self._kernels.linear(both, self._inward, invariant)
        return residual, self._kernels.add_rms_norm(residual, None, self._attention_norm, self._epsilon)

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._outward, True)
