"""The model runner, which executes steps on one rank's device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.device.devices import take_idle_memory
from tandem.workers.models.model import Model
from tandem.workers.protocol.step import Step, TokenSpan, max_decode_tokens
from tandem.workers.runner.footprint import eager_decode_bytes
from tandem.workers.runner.graph_runner import GraphRunner, warm_up_steps
from tandem.workers.runner.host_cache import HostCache
from tandem.workers.runner.images import ImageInputs
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.prompt_reads import read_prompt
from tandem.workers.runner.replay import LongSpanReplay
from tandem.workers.runner.sampler import Sampler
from tandem.workers.runner.slots import PageTable
from tandem.workers.runner.transfers import Download

MaskLogits = Callable[[Tensor], None]
Pause = Callable[[], None]


class TargetStates(NamedTuple):
    """What a drafter reads of each token of a step. The tensors are valid until the next step."""

    tokens: Tensor
    # These are the aux hidden states, concatenated. Without aux layers they are the LM head's input or, for the MTP
    # block of a model with hyper-connections, the residual streams.
    hidden: Tensor


class _Sampled(NamedTuple):
    """The sampled tokens, and what is needed to sample them again from the full logits."""

    tokens: Tensor
    hidden: Tensor
    slots: Tensor
    positions: Tensor
    last_token_slots: Tensor


# A forward pass gives its input tokens, their final hidden states and, in the last tier, the sampled tokens.
_Forward = tuple[Tensor, Tensor, _Sampled | None]


class ModelRunner:
    """Runs one rank's layers. A prefill step runs eagerly, and a decode step replays a CUDA graph."""

    def __init__(
        self, model: Model, config: EngineConfig, max_length: int, aux_layers: Sequence[int] = (), for_mtp: bool = False
    ) -> None:
        self._model, self._config, self._collectives = model, config, model.collectives
        self.vocabulary_size, self.device, kernels = model.vocabulary_size, model.kernels.device, model.kernels
        # Decode steps may run in the middle of a prefill step, so each kind has its own rows of the buffers.
        self._first_prefill_row = max_decode_tokens(config)
        max_tokens = self._first_prefill_row + config.prefill_chunk
        self._page_table = PageTable(config.parallel, max_length, kernels.device)
        self._sampler = Sampler(model, config.parallel, max_length)
        self.penalise = self._sampler.penalise
        self.host_cache = HostCache(model.kv_cache)
        self._replay = LongSpanReplay(model.kv_cache.replays, config, kernels.device)
        self.images: ImageInputs | None = None  # A model with a vision tower gets this before any graph is captured.
        self.lends_scratch = False  # If set, the expert pool has the scratch memory between prefills.
        self._is_prefilling, self.runs_cuts = False, model.runs_in_parts
        self._decode_graphs = GraphRunner(self._decode, config, self._page_table)
        # Layers update the residual in place. So if it starts in this buffer, MTP finds it there after any graph.
        self._keeps_streams = for_mtp and model.residual_size > model.hidden_size
        buffered = max_tokens if self._keeps_streams or not model.has_embedding else 0
        self._residual = torch.zeros(buffered, model.input_size, device=kernels.device)
        self._reads_every_token = bool(aux_layers)
        # Every rank of a tier has the whole residual, so only the first one collects the aux hidden states.
        self._aux_layers = aux_layers if self._collectives.is_first_rank else ()
        aux_shape = max_tokens, len(self._aux_layers), model.hidden_size
        self._aux_hidden = self._residual.new_zeros(aux_shape, dtype=kernels.activation_dtype)
        # A sharded LM head's logits are kept, so that a step that needs them all can gather them outside its graph.
        logits_shape = (max_decode_tokens(config), len(model.vocab_range)) if model.lm_head_is_sharded else (0,)
        self._local_logits = self._residual.new_zeros(logits_shape)
        self._no_states = TargetStates(self._sampler.last_sampled[:0], self._aux_hidden[:0].flatten(1))
        self.target_states = self._no_states

    def capture_graphs(self) -> None:
        """Capture the whole decode step, from the input token ids to the sampled ones."""
        self._decode_graphs.capture()
        self._replay.capture_graph()

    def warm_up(self) -> None:
        with_images = self.images.warm_up_steps() if self.images else ()
        for step in (*with_images, *warm_up_steps(self._config, self._page_table)):
            self.launch(step)
        if self._config.int8_prefill:  # Only its matmuls give the same bits block by block.
            length = min(self._config.prefill_chunk, self._page_table.max_length)
            timed = Step(prefill=True, spans=[TokenSpan(0, 0, [0] * length)])
            self._collectives.choose_overlap(lambda: self.launch(timed), length, self.device)
        if pool := self._model.kernels.expert_pool:
            pool.reset_counts()  # A step of one token may have run as decode.
        self.host_cache.warm_up()  # This starts to pin memory, which would stall the launches of any timing.

    def launch(self, step: Step, mask_logits: MaskLogits | None = None, pause: Pause | None = None) -> Download | None:
        """Launch a step without waiting for the device. For a masked step, the leader passes `mask_logits`.

        A pausable step calls `pause` after each sublayer, and `pause` may launch decode steps.
        Only the leader gets a result. It holds the sampled tokens and, if the step asks for log-probabilities, also
        those of the sampled tokens, the ids of the top tokens, and those tokens' log-probabilities. The results of
        the step's reads come last.
        """
        if pool := self._model.kernels.expert_pool:
            pool.wait()  # A paused prefill may be copying its next layer's experts.
            if step.prefill:  # It may be that of an inline draft model, which shares the scratch memory.
                pool.shrink()
        self.target_states = self._no_states  # The last step's would stay in the middle of the scratch memory.
        self._replay.before_snapshots(step)
        self.host_cache.apply(step)
        self._replay.before_forward(step)
        self._sampler.add_sequences(step.new_sequences)
        self._page_table.update(step.page_table_updates)
        if not step.spans:
            return None
        if self.images and step.prefill:
            self.images.prepare(step.spans)
        # Before an int8 prefill, the prompts' first tokens have a step of their own, which a decode graph runs sooner.
        eager = step.prefill and not (self._config.int8_prefill and all(span.end == 1 for span in step.spans))
        inputs = self._decode_graphs.prepare(step.spans, eager)
        rows = self._rows(inputs)
        aux = [self._aux_hidden[rows]] if self._aux_layers else []
        for tensor in (self._residual[rows], *aux):
            self._collectives.recv(tensor)
        pause = pause if step.pausable else None
        tokens, hidden, sampled = self._prefill(inputs, step, pause) if eager else self._decode_graphs.run(inputs)
        if self.lends_scratch and not (step.prefill or self._is_prefilling):
            self._lend_scratch()
        if sampled is None:
            for tensor in (hidden, *aux):
                self._collectives.send(tensor)
            return None
        for_drafter = aux[0].flatten(1) if aux else self._residual[rows] if self._keeps_streams else hidden
        self.target_states = TargetStates(tokens[: (count := step.num_tokens)], for_drafter[:count])
        reads = [read_prompt(self._model, self._config, read, hidden) for read in step.reads]
        return self._finish(step, sampled, mask_logits, reads)

    def _lend_scratch(self) -> None:
        if (pool := self._model.kernels.expert_pool) and pool.extra_slots is None:
            left = eager_decode_bytes(self._config, self.vocabulary_size * self._model.has_lm_head)
            pool.extend(take_idle_memory(self.device, left))

    def _prefill(self, inputs: StepInputs, step: Step, pause: Pause | None) -> _Forward:
        """Run a prefill chunk, and sample after the last token of each span."""
        self._is_prefilling = True
        (tokens, hidden), batch = self._run_layers(inputs, step, pause), inputs.batch
        self._is_prefilling = False
        if not self._model.has_lm_head:
            return tokens, hidden, None
        last = batch.spans.sum(1) - 1
        slots = batch.slots[last]
        return tokens, hidden, self._sample(hidden[last], slots, batch.positions[last], slots)

    def _decode(self, inputs: StepInputs) -> _Forward:
        """Run a decode step, and sample after every token. The CUDA graphs capture this function."""
        (tokens, hidden), batch = self._run_layers(inputs), inputs.batch
        if not self._model.has_lm_head:
            return tokens, hidden, None
        return tokens, hidden, self._sample(hidden, batch.slots, batch.positions, inputs.last_token_slots)

    def _run_layers(
        self, inputs: StepInputs, prefill: Step | None = None, pause: Pause | None = None
    ) -> tuple[Tensor, Tensor]:
        model, tokens, rows = self._model, self._sampler.record_tokens(inputs), self._rows(inputs)
        aux_outputs = list(zip(self._aux_layers, self._aux_hidden[rows].unbind(1), strict=True))
        batch, add_images = self.images.for_pass(inputs.batch) if self.images else (inputs.batch, None)
        if self.images and add_images and model.has_embedding:
            self.images.encode(pause)
        residual = model.embed(tokens, add_images) if model.has_embedding else self._residual[rows]
        if model.has_embedding and self._keeps_streams:
            residual = self._residual[rows].copy_(residual)
        if prefill and (cuts := prefill.cuts):

            def save(index: int, states: slice) -> None:
                self.host_cache.copy_snapshots(cuts[index].snapshot_copies, states)

            parts = [(self._decode_graphs.prepare(part.spans, True).batch, own) for part, own in prefill.parts()]
            return tokens, model.forward_in_parts(residual, parts, aux_outputs, tokens, save)
        last_only = prefill is not None and not (prefill.reads or self._reads_every_token)
        return tokens, model.forward(residual, batch, aux_outputs, tokens=tokens, pause=pause, last_only=last_only)

    def _rows(self, inputs: StepInputs) -> slice:
        first = 0 if inputs.batch.invariant else self._first_prefill_row
        return slice(first, first + inputs.num_tokens)

    def _sample(self, hidden: Tensor, slots: Tensor, positions: Tensor, last_token_slots: Tensor) -> _Sampled:
        logits = self._model.local_logits(hidden)
        if self._model.lm_head_is_sharded:
            self._local_logits[: len(logits)] = logits
        tokens = self._sampler.last_sampled[last_token_slots] = self._sampler.sample_local(logits, slots, positions)
        return _Sampled(tokens, hidden, slots, positions, last_token_slots)

    def _finish(
        self, step: Step, sampled: _Sampled, mask_logits: MaskLogits | None, reads: list[Tensor]
    ) -> Download | None:
        """Do what needs the full logits and so stays out of the graphs, and start the copy of the results."""
        model, sampler, (tokens, hidden, slots, positions, last_token_slots) = self._model, self._sampler, sampled
        logprobs, resample = None, step.masked or any(sampler.needs_full_logits(span.slot) for span in step.spans)
        if resample or step.logprobs is not None:
            # An unsharded head's logits are computed again, so that the graphs need not keep what few requests want.
            sharded = model.lm_head_is_sharded
            logits = model.gather_logits(self._local_logits[: len(hidden)]) if sharded else model.logits(hidden)
            if step.logprobs is not None and self._collectives.is_first_rank:
                logprobs = logits.log_softmax(1)
            if mask_logits:
                mask_logits(logits)
            if resample:
                tokens = sampler.last_sampled[last_token_slots] = sampler.sample(logits, slots, positions)
        if logprobs is None:
            return Download(tokens, *reads) if self._collectives.is_first_rank else None
        top = logprobs.topk(min(step.logprobs or 0, logprobs.shape[1]))
        return Download(tokens, logprobs.gather(1, tokens[:, None].long())[:, 0], top.indices, top.values, *reads)
