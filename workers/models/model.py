"""One rank's part of a model, loaded."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.layers.attention import Storing
from tandem.workers.models.architecture import Architecture, Loaded, Sublayer
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader

# Taps are kept in the activation type, times this: a residual's largest values overflow half precision.
AUX_HIDDEN_SCALE = 1 / 16
_NEVER = -1e9  # A suppressed token's logit is finite, so that a log-probability always is.


class Model:
    def __init__(
        self, architecture: Architecture, layers: range, loader: WeightLoader, collectives: Collectives
    ) -> None:
        self.kernels, self.collectives = loader.kernels, collectives
        self.hidden_size, self.epsilon = architecture.hidden_size, architecture.epsilon
        self._streams = NUM_STREAMS if architecture.final_connection else 1
        self.residual_size = self._streams * self.hidden_size
        self.vocabulary_size = architecture.vocabulary_size
        self._embedding_scale, self._logit_cap = architecture.embedding_scale, architecture.logit_cap
        self.has_embedding = layers.start == 0
        self.has_lm_head = layers.stop == len(architecture.layers)
        earlier_states = len(loader.slot_states)
        if self.has_embedding:
            self._embedded = loader.rows(architecture.embedding)
            self._embedding = loader.matrix(architecture.embedding) if self._embedded else None
            self._embedding_is_split = len(_shares(collectives, architecture.embedding)) > 1
        # The first branch of each layer carries the layer's index.
        self._branches = [
            (None if place else layer, _load(branch, loader), _is_split(branch, collectives))
            for layer in layers
            for place, branch in enumerate(architecture.layers[layer])
        ]
        self.slot_states = loader.slot_states[earlier_states:]
        self._layer_count = len(architecture.layers)
        if self.has_lm_head:
            self._final_norm = loader.vector(architecture.final_norm)
            self._final_mixing = architecture.final_connection.load(loader) if architecture.final_connection else None
            self.vocab_range = loader.rows(architecture.head)
            self._head = loader.matrix(architecture.head) if self.vocab_range else None
            suppressed = [
                token - self.vocab_range.start for token in architecture.suppressed if token in self.vocab_range
            ]
            self._suppressed = torch.tensor(suppressed, device=self.kernels.device) if suppressed else None
            self._head_widths = _shares(collectives, architecture.head)
        self.lm_head_is_sharded = self.has_lm_head and len(self._head_widths) > 1

    def embed(self, tokens: Tensor) -> Tensor:
        """The first residual. Where that is several streams, each is the embedding."""
        if self._embedding is None:
            term = self._zeros(len(tokens), self.hidden_size)
        else:
            term = self.kernels.embed(self._embedding, tokens, self._embedded.start)
        if self._embedding_scale != 1:
            term.mul_(self._embedding_scale)
        # All terms but one are zero, so their order does not matter.
        term = self.collectives.all_reduce(term, invariant=False) if self._embedding_is_split else term
        return term if self._streams == 1 else term.repeat(1, self._streams)

    def forward(
        self,
        residual: Tensor,
        batch: Batch,
        taps: Sequence[tuple[int, Tensor]] = (),
        x: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """Returns what the next tier takes; in the last tier, what `logits` takes. `residual` is added to in place.

        A tap is a layer, and where to put the residual that enters it. `x` replaces the first branch's input.
        """
        if self._streams > 1:
            return self._run_streams(residual, replace(batch, tokens=tokens), taps)
        deltas: Sequence[Tensor] = ()
        closing = None
        for layer, branch, is_split in self._branches:
            if x is None or deltas:
                x = self._add_norm(residual, deltas, closing, branch.norms)
            self._tap(residual, layer, taps)
            deltas = [term(x, batch) if term else self._zeros(*residual.shape) for term in branch.terms]
            deltas, closing = self._sum(deltas, batch.invariant) if is_split else deltas, branch.closing
            if not batch.invariant:
                HEARTBEAT.mark(len(residual))
        if self.has_lm_head:
            hidden = self._add_norm(residual, deltas, closing, self._final_norm)
            self._tap(residual, self._layer_count, taps)
            return hidden
        if not closing:
            return residual.add_(deltas[0])
        self._add_norm(residual, deltas, closing, closing.norm)  # Only the sum is wanted.
        return residual

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        """Cache the keys and values that every attention branch makes of this one input."""
        for _, branch, _ in self._branches:
            if isinstance(forward := branch.terms[0], Storing):
                forward.store(x, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.gather_logits(self.local_logits(hidden))

    def local_logits(self, hidden: Tensor) -> Tensor:
        """Of `vocab_range`."""
        own = self._zeros(len(hidden), 0) if self._head is None else self.kernels.linear(hidden, self._head, True)
        if self._logit_cap:
            own.div_(self._logit_cap).tanh_().mul_(self._logit_cap)
        return own if self._suppressed is None else own.index_fill_(1, self._suppressed, _NEVER)

    def gather_logits(self, own: Tensor) -> Tensor:
        return self.collectives.all_gather(own, self._head_widths) if self.lm_head_is_sharded else own

    def _run_streams(self, streams: Tensor, batch: Batch, taps: Sequence[tuple[int, Tensor]]) -> Tensor:
        kernels, shares = self.kernels, None
        terms: Sequence[Tensor] = ()
        for layer, branch, is_split in self._branches:
            assert branch.mixing
            x, shares = kernels.hc_pre(streams, terms, shares, branch.mixing, branch.norms)
            self._tap(streams, layer, taps)
            terms = [term(x, batch) for term in branch.terms if term] or [self._zeros(*x.shape)]
            if is_split:
                terms = self._sum([terms[0].add_(terms[1])] if len(terms) == 2 else terms, batch.invariant)
            if not batch.invariant:
                HEARTBEAT.mark(len(streams))
        assert shares is not None
        if not self.has_lm_head:
            kernels.hc_post(streams, terms, shares)
            return streams
        assert self._final_mixing
        hidden, _ = kernels.hc_pre(streams, terms, shares, self._final_mixing, self._final_norm)
        self._tap(streams, self._layer_count, taps)
        return hidden

    def _tap(self, residual: Tensor, layer: int | None, taps: Sequence[tuple[int, Tensor]]) -> None:
        """Of several streams, their mean."""
        for tapped, into in taps:
            if tapped == layer:
                whole = residual if residual.shape == into.shape else residual.unflatten(1, (NUM_STREAMS, -1)).mean(1)
                self.kernels.copy_scaled(whole, AUX_HIDDEN_SCALE, into)

    def _add_norm(
        self, residual: Tensor, deltas: Sequence[Tensor], closing: PostNormWeights | None, norms: Tensor
    ) -> Tensor:
        if closing:
            return self.kernels.post_norm_add(residual, deltas, closing, norms, self.epsilon)
        return self.kernels.add_rms_norm(residual, deltas[0] if deltas else None, norms, self.epsilon)

    def _sum(self, terms: Sequence[Tensor], invariant: bool) -> Sequence[Tensor]:
        """Each over the tier's ranks, in one exchange."""
        if len(terms) == 1:
            return [self.collectives.all_reduce(terms[0], invariant)]
        return self.collectives.all_reduce(torch.cat(list(terms)), invariant).chunk(len(terms))

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return torch.zeros(rows, columns, device=self.kernels.device)


def _load(branch: Sublayer, loader: WeightLoader) -> Loaded:
    loaded = branch.load(loader)
    return loaded if isinstance(loaded, Loaded) else Loaded(loader.vector(branch.norm), (loaded,))


def _is_split(branch: Sublayer, collectives: Collectives) -> bool:
    """Not where the plan gives every rank of the tier all of it."""
    cut = (each for each in branch.weights if each.shard and each.shard.along == "rows")
    return any(size < each.shape[0] for each in cut for size in collectives.shard_sizes(each.name))


def _shares(collectives: Collectives, table: WeightSpec) -> list[int]:
    """How many rows each rank of the tier holds; nothing, where each holds them all."""
    sizes = collectives.shard_sizes(table.name)
    return sizes if sum(sizes) == table.shape[0] else []
