"""A drafter with weights as its header describes it, and what the readers of drafter files have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.placement.schema.plan import Plan
from tandem.workers.draft_models.checkpoint_views import JoinedCheckpoint
from tandem.workers.drafters.base import Drafter
from tandem.workers.models.architecture import Architecture, Layer
from tandem.workers.models.model import Model
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_BORROWED = "target."


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    spec_type: str
    architecture: Architecture
    build: Callable[[Model, WeightLoader, Plan], Drafter]
    default_length: int  # A draft has this many tokens unless a flag says otherwise.
    max_length: int | None = None
    aux_layers: tuple[int, ...] = ()  # The drafter reads the hidden states that enter these layers of the target.
    encoder: WeightSpec | None = None  # The target's hidden states pass through this matrix, for every token.
    # It maps the drafter's names for weights of the target to the target's names.
    borrowed: Mapping[str, str] = field(default_factory=dict)
    autoregressive: bool = False  # Each position takes the state of the one before it.
    sharded: bool = False  # The drafter is sharded over the target's last tier and runs there.

    @property
    def keeps_state(self) -> bool:
        return self.autoregressive or self.architecture.keeps_state


class VocabWeights(NamedTuple):
    """A drafter's embedding and LM head. Each is the target's unless the drafter's file has its own."""

    embedding: WeightSpec
    head: WeightSpec
    token_ids: Tensor | None  # If the head covers only part of the vocabulary, these are the ids of its rows.

    @classmethod
    def read(cls, header: Header, target: Architecture) -> "VocabWeights":
        hidden_size, vocab_size = header.hidden_size, target.vocabulary_size
        listed = len(header.checkpoint.metadata.get("tokenizer.ggml.tokens", ()))
        tables = (name for name in ("token_embd", "selector_predecessor", "markov_w1") if header.has(f"{name}.weight"))
        stated = [header.shape(f"{name}.weight")[0] for name in tables] or [header.setting("vocab_size", listed)]
        for size in stated:
            if size not in (0, vocab_size):
                require_vocabulary(header, size, target)
        token_ids = _token_ids(header, vocab_size)
        if token_ids is None:
            head = header.optional("output.weight", vocab_size, hidden_size)
        else:
            head = header.weight("output.weight", len(token_ids), hidden_size)
        embedding = header.optional("token_embd.weight", vocab_size, hidden_size)
        if not (embedding and head) and hidden_size != target.hidden_size:
            header.refuse(
                f"the drafter is {hidden_size} wide, "
                f"but the target, whose embedding or head it uses, is {target.hidden_size}"
            )
        return cls(embedding or _borrowed(target.embedding), head or _borrowed(target.head), token_ids)

    @property
    def borrowed(self) -> dict[str, str]:
        names = (each.name for each in (self.embedding, self.head) if each.name.startswith(_BORROWED))
        return {name: name.removeprefix(_BORROWED) for name in names}

    def architecture(
        self, layers: list[Layer], extras: list[WeightSpec], header: Header, target: Architecture
    ) -> Architecture:
        """Return the drafter's architecture, with these layers between the embedding and the head."""
        return Architecture(
            checkpoint=JoinedCheckpoint(header.checkpoint, header.checkpoint, _BORROWED, target.checkpoint),
            embedding=self.embedding,
            layers=tuple(layers),
            final_norm=header.weight("output_norm.weight", self.embedding.shape[1]),
            head=self.head,
            epsilon=header.epsilon,
            max_positions=target.max_positions,
            extras=tuple(extras),
        )


def require_hidden_size(header: Header, size: float, target: Architecture) -> None:
    if size != (own := target.hidden_size):
        header.refuse(f"the drafter reads hidden states of size {size:g}, but the target's have size {own}")


def require_vocabulary(header: Header, size: int, target: Architecture) -> None:
    if size != target.vocabulary_size:
        header.refuse(f"the drafter's vocabulary has {size} tokens, but the target's has {target.vocabulary_size}")


def read_aux_layers(
    header: Header, target: Architecture, default: list[int] | None = None
) -> tuple[tuple[int, ...], WeightSpec]:
    """Return the target's layers whose inputs the drafter reads, and the matrix that projects those inputs."""
    aux_layers, layers = header.setting("target_layers", default), len(target.layers)
    if not isinstance(aux_layers, list) or not aux_layers or not all(isinstance(layer, int) for layer in aux_layers):
        header.refuse(f"target_layers must list layers of the target, not {aux_layers!r:.40}")
    require_hidden_size(header, header.shape("fc.weight")[-1] / len(aux_layers), target)
    if not 0 <= min(aux_layers) <= max(aux_layers) <= layers:
        header.refuse(f"the drafter reads the inputs of layers {aux_layers}, but the target has {layers} layers")
    return tuple(aux_layers), header.weight("fc.weight", header.hidden_size, len(aux_layers) * target.hidden_size)


def _token_ids(header: Header, vocab_size: int) -> Tensor | None:
    if not header.has("d2t"):
        return None
    shape, kind = header.shape("d2t"), header.checkpoint.tensors["d2t"].type
    if len(shape) != 1 or not shape[0] or kind not in ("I32", "I64"):
        header.refuse(f"d2t must be a list of whole numbers, not {kind} {list(shape)}")
    header.ignore("d2t", "t2d")
    stored = header.checkpoint.read("d2t", (0, 1), (0, shape[0])).view("<i4" if kind == "I32" else "<i8")
    token_ids = torch.from_numpy(stored[0]).long()
    if header.checkpoint.container == "safetensors":  # A safetensors folder stores each id as an offset from its row.
        token_ids += torch.arange(len(token_ids))
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        span = f"{token_ids.min()} to {token_ids.max()}"
        header.refuse(f"d2t names tokens from {span}, but the target's vocabulary has {vocab_size}")
    return token_ids


def _borrowed(weight: WeightSpec) -> WeightSpec:
    scale, order = (name and _BORROWED + name for name in (weight.scale, weight.column_order))
    return replace(weight, name=_BORROWED + weight.name, shard=None, scale=scale, column_order=order)
