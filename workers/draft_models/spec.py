"""A drafter with weights, as headers describe it; and what the readers of drafters' files have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandem.placement.schema.plan import Plan
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.drafters.base import Drafter
from tandem.workers.models.architecture import Architecture, Sublayer
from tandem.workers.models.model import Model
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_BORROWED = "target."


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    spec_type: str
    architecture: Architecture
    build: Callable[[Model, WeightLoader, Plan], Drafter]
    default_length: int  # of a draft
    max_length: int | None = None
    aux_layers: tuple[int, ...] = ()  # each is the residual that enters that layer of the target
    encoder: WeightSpec | None = None  # the matrix that every token's features pass through
    borrowed: Mapping[str, str] = field(default_factory=dict)  # its names for the target's weights, and the target's
    chained: bool = False  # each position takes the state of the one before
    sharded: bool = False  # it is split with the target's last tier, and runs there

    @property
    def keeps_state(self) -> bool:
        return self.chained or self.architecture.keeps_state


class Ends(NamedTuple):
    """A drafter's embedding and head: its own where its file has them, and otherwise the target's."""

    embedding: WeightSpec
    head: WeightSpec
    token_ids: Tensor | None  # of the head's rows, where it has only some of the vocabulary

    @classmethod
    def read(cls, header: Header, target: Architecture) -> "Ends":
        width, vocabulary = header.count("embedding_length"), target.vocabulary_size
        listed = len(header.checkpoint.metadata.get("tokenizer.ggml.tokens", ()))
        tables = (name for name in ("token_embd", "selector_predecessor", "markov_w1") if header.has(f"{name}.weight"))
        stated = [header.shape(f"{name}.weight")[0] for name in tables] or [header.setting("vocab_size", listed)]
        for size in stated:
            if size not in (0, vocabulary):
                header.refuse(f"the drafter's vocabulary has {size} tokens, but the target's has {vocabulary}")
        token_ids = _token_ids(header, vocabulary)
        if token_ids is None:
            head = header.optional("output.weight", vocabulary, width)
        else:
            head = header.parameter("output.weight", len(token_ids), width)
        embedding = header.optional("token_embd.weight", vocabulary, width)
        if not (embedding and head) and width != target.hidden_size:
            header.refuse(
                f"the drafter is {width} wide, but the target, whose embedding or head it uses, is {target.hidden_size}"
            )
        return cls(embedding or _borrowed(target.embedding), head or _borrowed(target.head), token_ids)

    @property
    def borrowed(self) -> dict[str, str]:
        names = (each.name for each in (self.embedding, self.head) if each.name.startswith(_BORROWED))
        return {name: name.removeprefix(_BORROWED) for name in names}

    def around(
        self, layers: list[tuple[Sublayer, ...]], extras: list[WeightSpec], header: Header, target: Architecture
    ) -> Architecture:
        return Architecture(
            checkpoint=Joined(header.checkpoint, header.checkpoint, _BORROWED, target.checkpoint),
            embedding=self.embedding,
            layers=tuple(layers),
            final_norm=header.parameter("output_norm.weight", self.embedding.shape[1]),
            head=self.head,
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
            max_positions=target.max_positions,
            extras=tuple(extras),
        )


def read_taps(
    header: Header, target: Architecture, usual: list[int] | None = None
) -> tuple[tuple[int, ...], WeightSpec]:
    """The tapped layers, and the matrix that brings their features to the drafter's width."""
    taps, layers = header.setting("target_layers", usual), len(target.layers)
    if not isinstance(taps, list) or not taps or not all(isinstance(tap, int) for tap in taps):
        header.refuse(f"target_layers must list layers of the target, not {taps!r:.40}")
    if (tapped_width := header.shape("fc.weight")[-1] / len(taps)) != target.hidden_size:
        header.refuse(
            f"the drafter reads features {tapped_width:g} wide, but the target's are {target.hidden_size} wide"
        )
    if not 0 <= min(taps) <= max(taps) <= layers:
        header.refuse(f"the drafter taps the inputs of layers {taps}, but the target has {layers} layers")
    return tuple(taps), header.parameter("fc.weight", header.count("embedding_length"), len(taps) * target.hidden_size)


def _token_ids(header: Header, vocabulary: int) -> Tensor | None:
    if not header.has("d2t"):
        return None
    shape, kind = header.shape("d2t"), header.checkpoint.tensors["d2t"].type
    if len(shape) != 1 or not shape[0] or kind not in ("I32", "I64"):
        header.refuse(f"d2t must be a list of whole numbers, not {kind} {list(shape)}")
    header.set_aside("d2t", "t2d")
    stored = header.checkpoint.read("d2t", (0, 1), (0, shape[0])).view("<i4" if kind == "I32" else "<i8")
    token_ids = torch.from_numpy(stored[0]).long()
    if header.checkpoint.container == "safetensors":  # There they are offsets from the row.
        token_ids += torch.arange(len(token_ids))
    if token_ids.min() < 0 or token_ids.max() >= vocabulary:
        span = f"{token_ids.min()} to {token_ids.max()}"
        header.refuse(f"d2t names tokens from {span}, but the target's vocabulary has {vocabulary}")
    return token_ids


def _borrowed(parameter: WeightSpec) -> WeightSpec:
    scale = parameter.scale and _BORROWED + parameter.scale
    return replace(parameter, name=_BORROWED + parameter.name, shard=None, scale=scale)


class Joined(Checkpoint):
    """A drafter's files, through which its target's tensors can be read too. One of the two has prefixed names."""

    def __init__(self, own: Checkpoint, plain: Checkpoint, prefix: str, prefixed: Checkpoint) -> None:
        self.path, self.container, self.metadata, self.tensors = own.path, own.container, own.metadata, own.tensors
        self._plain, self._prefix, self._prefixed = plain, prefix, prefixed

    def read(self, name: str, rows: tuple[int, int], columns: tuple[int, int]) -> np.ndarray:
        return self._source(name).read(name.removeprefix(self._prefix), rows, columns)

    def read_into(self, name: str, rows: tuple[int, int], columns: tuple[int, int], out: np.ndarray) -> None:
        self._source(name).read_into(name.removeprefix(self._prefix), rows, columns, out)

    def _source(self, name: str) -> Checkpoint:
        return self._prefixed if name.startswith(self._prefix) else self._plain
