"""Gemma 4's assistant: a few Gemma layers without keys or values, which read the target's cache."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.interface import Batch, Reach
from tandem.placement.plan import Plan
from tandem.workers.drafters.blueprint import Blueprint, Joined
from tandem.workers.drafters.chain import ChainDrafter, Wiring
from tandem.workers.engine.inputs import Inputs
from tandem.workers.engine.step import Ask
from tandem.workers.engine.transfers import upload
from tandem.workers.models.architecture import Architecture, Branch
from tandem.workers.models.attention import Attention
from tandem.workers.models.gemma4 import layer_around, read_windows
from tandem.workers.models.header import Header, Parameter
from tandem.workers.models.loader import Loader
from tandem.workers.models.looking_back import Ahead, LookingBack
from tandem.workers.models.model import Model
from tandem.workers.models.rotary import read_rotary
from tandem.workers.models.sandwich import Sandwich

PREFIX = "draft."  # Its tensors lie beside the target's, which have the same names.


def assistant(header: Header, target: Architecture, window: int | None) -> Blueprint:
    if (family := target.checkpoint.architecture) != "gemma4":
        header.refuse(f"a Gemma 4 assistant reads the cache of a gemma4 model, and the target is {family}")
    width, (vocabulary, *_) = header.count("embedding_length"), header.shape("token_embd.weight")
    if (read_width := header.count("embedding_length_out")) != target.width:
        header.refuse(f"the drafter reads features {read_width} wide, but the target's are {target.width} wide")
    if vocabulary != target.vocabulary_size:
        header.refuse(
            f"the drafter's vocabulary has {vocabulary} tokens, but the target's has {target.vocabulary_size}"
        )
    attentions = (first.inner for first, _ in target.layers if isinstance(first, Sandwich))
    last_of_kind = {each.reach.window: each for each in attentions if isinstance(each, Attention)}

    def layer(i: int, window: int) -> tuple[Branch, ...]:
        if window not in last_of_kind:
            header.refuse(f"layer {i} has a window of {window}, but the target's layers have {sorted(last_of_kind)}")
        # transformers counts this window from the last cached position, and includes both ends.
        rotary, reach = read_rotary(header, False, window > 0), Reach(window and window + 1)
        return layer_around(header, i, LookingBack.read(header, i, rotary, last_of_kind[window], reach))

    layers = tuple(layer(*each) for each in enumerate(read_windows(header)))
    inward = header.parameter("nextn.pre_projection.weight", width, 2 * target.width)
    outward = header.parameter("nextn.post_projection.weight", target.width, width)
    architecture = replace(
        target,
        checkpoint=Joined(header.checkpoint, target.checkpoint, header.prefix, header.checkpoint),
        layers=layers,
        final_norm=header.parameter("output_norm.weight", width),
        head=header.parameter("token_embd.weight", vocabulary, width, cut=target.head.cut),
        epsilon=header.number("attention.layer_norm_rms_epsilon"),
        extras=(inward, outward),
        logit_cap=None,
    )
    return Blueprint(
        spec_type="draft-mtp",
        architecture=architecture,
        build=lambda model, loader, plan: _Assistant(
            model, plan, _Wiring(loader, inward, outward, layers[0][0].norm, model.epsilon)
        ),
        usual_length=3,
        encoder=inward,
        chained=True,
        sharded=True,
    )


class _Assistant(ChainDrafter):
    """It caches nothing. Every token of a draft is made at the anchor's position, from the cache before that."""

    def __init__(self, model: Model, plan: Plan, wiring: Wiring) -> None:
        super().__init__(model, plan, wiring)
        self._anchors = torch.full_like(self._seats.latest, -1)  # by slot, their positions

    def propose(self, ask: Ask) -> dict[int, list[int]]:
        starts = {run.slot: run.start for run in ask.anchors}
        upload([starts.get(slot, -1) for slot in range(len(self._anchors))], self._anchors)
        return super().propose(ask)

    def _store(self, inputs: Inputs, features: Tensor) -> None:
        self._seats.record(inputs)
        self._remember(inputs, self._wiring.encode(features, inputs.batch.invariant))

    def _batch_for_layers(self, batch: Batch) -> Batch:
        anchors = self._anchors[batch.slots]
        cached = replace(batch, positions=(anchors - 1).clamp_(min=-1))
        return Ahead(**vars(replace(batch, positions=anchors)), cached=cached)


class _Wiring:
    """Its states have the target's width, and the target's are taken after the final norm."""

    def __init__(self, loader: Loader, inward: Parameter, outward: Parameter, norm: Parameter, epsilon: float) -> None:
        self.feature_width = outward.shape[0]
        self._kernels, self._attention_norm, self._epsilon = loader.kernels, loader.vector(norm), epsilon
        self._inward, self._outward = loader.matrix(inward), loader.matrix(outward)

    def encode(self, features: Tensor, invariant: bool) -> Tensor:
        return features.float()

    def join(self, embedded: Tensor, before: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        both = torch.cat([embedded, before], 1).to(self._kernels.activation_dtype)
        residual = self._kernels.linear(both, self._inward, invariant)
        return residual, self._kernels.add_norm(residual, None, self._attention_norm, self._epsilon)

    def carry(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._outward, True)
