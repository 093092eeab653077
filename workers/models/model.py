"""One rank's part of a model, loaded and ready to run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Sublayer
from tandem.workers.layers.per_layer_embedding import LoadedPerLayerEmbedding
from tandem.workers.layers.residual import Residual
from tandem.workers.layers.shared_kv_attention import last_tokens
from tandem.workers.models.architecture import Architecture
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader

# Aux hidden states are kept in the activation dtype times this scale, since their largest values overflow float16.
AUX_HIDDEN_SCALE = 1 / 16
_SUPPRESSED_LOGIT = -1e9  # It is finite, so that a log-probability always is.


class Model:
    """Runs a range of layers. The first tier also has the embedding, and the last tier has the LM head."""

    def __init__(
        self,
        architecture: Architecture,
        layers: range,
        loader: WeightLoader,
        collectives: Collectives,
        kv_cache: KVCache,
    ) -> None:
        self.kernels, self.collectives, self.kv_cache = loader.kernels, collectives, kv_cache
        self.hidden_size, self.epsilon = architecture.hidden_size, architecture.epsilon
        self.vocabulary_size, self._num_layers = architecture.vocabulary_size, len(architecture.layers)
        self._residual_type, self._routes_by_token = architecture.residual, architecture.routes_by_token
        self.residual_size = self._residual_type.num_streams * self.hidden_size
        self._embedding_scale, self._logit_cap = architecture.embedding_scale, architecture.logit_cap
        self.has_embedding, self.has_lm_head = layers.start == 0, layers.stop == self._num_layers
        self._first_shared_kv_layer = self._num_layers - architecture.shared_kv_layers
        self.runs_in_parts = not architecture.shared_kv_layers  # A later part would overwrite a shared window.
        per_layer, self._per_layer_embedding = architecture.per_layer_embedding, None
        # A later tier gets each token's per-layer inputs too, after its residual stream.
        self.input_size = self.residual_size + (per_layer.width if per_layer and not self.has_embedding else 0)
        if self.has_embedding and per_layer:
            all_reduce = collectives.all_reduce if len(_shard_sizes(per_layer.table, collectives)) > 1 else None
            self._per_layer_embedding = LoadedPerLayerEmbedding(per_layer, loader, all_reduce)
        if self.has_embedding:
            self._embedding_range = loader.rows(architecture.embedding)
            self._embedding = loader.matrix(architecture.embedding) if self._embedding_range else None
            self._embedding_is_sharded = len(_shard_sizes(architecture.embedding, collectives)) > 1
        self._sublayers: list[tuple[int | None, LoadedSublayer, bool]] = []  # A layer's first one has its index.
        self._state_slices: list[slice] = []  # Each is a sublayer's part of the KV cache's `states`.
        for layer in layers:
            for index, sublayer in enumerate(architecture.layers[layer]):
                first, loaded = len(kv_cache.states), sublayer.load(loader, kv_cache)
                self._sublayers.append((None if index else layer, loaded, _is_sharded(sublayer, collectives)))
                self._state_slices.append(slice(first, len(kv_cache.states)))
        if self.has_lm_head:
            connection = architecture.final_connection.load(loader) if architecture.final_connection else None
            self._final_norm = LoadedSublayer(loader.vector(architecture.final_norm), (), hyper_connection=connection)
            self.vocab_range = held = loader.rows(architecture.head)
            self._lm_head = loader.matrix(architecture.head) if held else None
            suppressed = [token - held.start for token in architecture.suppressed if token in held]
            self._suppressed = torch.tensor(suppressed, device=self.kernels.device) if suppressed else None
            self._vocab_shard_sizes = _shard_sizes(architecture.head, collectives)
        self.lm_head_is_sharded = self.has_lm_head and len(self._vocab_shard_sizes) > 1

    def embed(self, tokens: Tensor, add_images: Callable[[Tensor], None] | None = None) -> Tensor:
        """Return the residual stream that enters the first layer. `add_images` overwrites the images' embeddings."""
        if self._embedding is None:
            embeddings = torch.zeros(len(tokens), self.hidden_size, device=self.kernels.device)
        else:
            embeddings = self.kernels.embed(self._embedding, tokens, self._embedding_range.start)
        if self._embedding_scale != 1:
            embeddings.mul_(self._embedding_scale)
        if self._embedding_is_sharded:  # All ranks but one give zeros, so the order of the sum does not matter.
            embeddings = self.collectives.all_reduce(embeddings, invariant=False)
        if add_images:
            add_images(embeddings)
        return self._residual_type.begin(embeddings)

    def forward(
        self,
        stream: Tensor,
        batch: Batch,
        aux_outputs: Sequence[tuple[int, Tensor]] = (),
        x: Tensor | None = None,
        tokens: Tensor | None = None,
        pause: Callable[[], None] | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Run this rank's layers, which update the residual `stream` in place.

        Return the stream for the next tier or, in the last tier, the final hidden states that `logits` takes.
        Each of `aux_outputs` is a layer's index and a buffer for the hidden states that enter that layer.
        `x` replaces the first sublayer's input. `tokens` holds the token ids, for hash routing and per-layer inputs.
        `pause` is called after each sublayer, and may run forward passes of other sequences.
        With `last_only`, the final hidden states may be zero for all but the last token of each span.
        """
        forward_pass = self._forward_pass(stream, batch, aux_outputs, x, tokens, last_only)
        for _ in self._sublayers:
            next(forward_pass)
            if pause:
                pause()
        return _result(forward_pass)

    def forward_in_parts(
        self,
        stream: Tensor,
        parts: Sequence[tuple[Batch, slice]],
        aux_outputs: Sequence[tuple[int, Tensor]],
        tokens: Tensor,
        between: Callable[[int, slice], None],
    ) -> Tensor:
        """Do as `forward` does for each batch and its rows in turn, but run each sublayer on all before the next one.

        `between` gets the index of a part that another follows, and the slice of the states that it has just left.
        """
        passes = [
            self._forward_pass(stream[rows], batch, [(i, each[rows]) for i, each in aux_outputs], None, tokens[rows])
            for batch, rows in parts
        ]
        for states in self._state_slices:
            for index, forward_pass in enumerate(passes):
                if index:
                    between(index - 1, states)
                next(forward_pass)
        return torch.cat([_result(each) for each in passes])

    def _forward_pass(
        self,
        stream: Tensor,
        batch: Batch,
        aux_outputs: Sequence[tuple[int, Tensor]],
        x: Tensor | None,
        tokens: Tensor | None,
        last_only: bool = False,
    ) -> Iterator[Tensor | None]:
        """Yield None after each sublayer, and then the result of `forward`.

        Only the stream and a sublayer's input are alive when it starts, so its scratch memory is in one piece.
        """
        stream, batch = self._with_token_inputs(stream, batch, tokens)
        residual = self._residual_type(self.kernels, stream, self.epsilon, batch.invariant)
        outputs: Sequence[Tensor] = ()
        rows: Tensor | None = None
        for layer, sublayer, is_sharded in self._sublayers:
            if last_only and layer == self._first_shared_kv_layer:
                rows, batch = last_tokens(batch)
                residual = self._residual_type(self.kernels, residual.finish(outputs)[rows], self.epsilon, False)
                outputs, x = (), None
            x, outputs = residual.next_input(sublayer, outputs, x), ()
            self._save_aux(residual, layer, aux_outputs)
            outputs = self._summed_outputs(sublayer, x, batch) if is_sharded else sublayer(x, batch)
            x = None
            if not batch.invariant:
                HEARTBEAT.mark(len(stream))
            yield None
        if not self.has_lm_head:
            stream = residual.finish(outputs)
            yield stream if batch.layer_inputs is None else torch.cat([stream, batch.layer_inputs], 1)
            return
        hidden = residual.next_input(self._final_norm, outputs)
        self._save_aux(residual, self._num_layers, aux_outputs)
        yield hidden if rows is None else hidden.new_zeros(len(stream), self.hidden_size).index_copy_(0, rows, hidden)

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        """Cache the keys and values that every layer's attention, its first sublayer, makes of the same input."""
        for layer, sublayer, _ in self._sublayers:
            if layer is not None and (attention := sublayer.modules[0]):
                attention.store_kv(x, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for the whole vocabulary."""
        return self.gather_logits(self.local_logits(hidden))

    def local_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for this rank's part of the vocabulary, `vocab_range`."""
        if self._lm_head is None:
            return torch.zeros(len(hidden), 0, device=self.kernels.device)
        logits = self.kernels.linear(hidden, self._lm_head, True)
        if cap := self._logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits if self._suppressed is None else logits.index_fill_(1, self._suppressed, _SUPPRESSED_LOGIT)

    def gather_logits(self, local: Tensor) -> Tensor:
        return self.collectives.all_gather(local, self._vocab_shard_sizes) if self.lm_head_is_sharded else local

    def _with_token_inputs(self, stream: Tensor, batch: Batch, tokens: Tensor | None) -> tuple[Tensor, Batch]:
        """Return the residual stream alone, and the batch with whatever else the layers read of each token."""
        if self._routes_by_token:
            batch = replace(batch, tokens=tokens)
        if self._per_layer_embedding:
            assert tokens is not None
            batch = replace(batch, layer_inputs=self._per_layer_embedding(stream, tokens, batch.invariant))
        elif self.input_size > (size := self.residual_size):
            stream, batch = stream[:, :size].contiguous(), replace(batch, layer_inputs=stream[:, size:])
        return stream, batch

    def _save_aux(self, residual: Residual, layer: int | None, aux_outputs: Sequence[tuple[int, Tensor]]) -> None:
        for wanted, buffer in aux_outputs:
            if wanted == layer:
                self.kernels.copy_scaled(residual.hidden_states(), AUX_HIDDEN_SCALE, buffer)

    def _summed_outputs(self, sublayer: LoadedSublayer, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        """Run a sublayer and sum its partial outputs over the tier's ranks, in one collective or block by block."""
        invariant, (module, *others) = batch.invariant, sublayer.modules
        if not (invariant or others) and (tokens := self.collectives.block_tokens(x.shape[-2])):
            blocks = module.in_blocks(x, batch, tokens) if module else sublayer(x, batch)[0].split(tokens)
            return [self.collectives.all_reduce_blocks(blocks)]
        outputs = sublayer(x, batch)
        if len(outputs) == 1:
            return [self.collectives.all_reduce(outputs[0], invariant)]
        if not sublayer.post_norm:  # Without a norm on each output, only their sum matters.
            return [self.collectives.all_reduce(outputs[0].add_(outputs[1]), invariant)]
        return self.collectives.all_reduce(torch.cat(list(outputs)), invariant).chunk(len(outputs))


def _result(forward_pass: Iterator[Tensor | None]) -> Tensor:
    (result,) = forward_pass
    assert result is not None
    return result


def _is_sharded(sublayer: Sublayer, collectives: Collectives) -> bool:
    """Return False if the plan gives every rank of the tier the whole sublayer."""
    by_rows = (each for each in sublayer.weights if each.shard and each.shard.along == "rows")
    return any(size < each.shape[0] for each in by_rows for size in collectives.shard_sizes(each.name))


def _shard_sizes(weight: WeightSpec, collectives: Collectives) -> list[int]:
    """Return how many rows each rank of the tier holds, or an empty list if the weight is replicated."""
    sizes = collectives.shard_sizes(weight.name)
    return sizes if sum(sizes) == weight.shape[0] else []
