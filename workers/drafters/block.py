"""The drafter for DFlash, DFlash2 and DSpark, which predicts a whole block of tokens in one forward pass."""

from dataclasses import dataclass

from torch import Tensor

from tandem.placement.schema.plan import Plan
from tandem.workers.drafters.heads import Block, DraftHeadSpec
from tandem.workers.drafters.hidden_state import HiddenStateDrafter
from tandem.workers.models.model import AUX_HIDDEN_SCALE, Model
from tandem.workers.protocol.step import DraftRequest, TokenSpan
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class BlockConfig:
    """The weights and settings that a block drafter has besides its layers."""

    encoder: WeightSpec  # It projects the target's aux hidden states to the drafter's hidden size.
    context_norm: WeightSpec
    mask_token: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None  # After the scale, the logits become cap * tanh(logits / cap).
    first_draft_index: int  # It is 1 if a mask predicts its own position, and 0 if every input predicts the next.
    head: DraftHeadSpec
    token_ids: Tensor | None  # These are the tokens of a reduced draft vocabulary.


class BlockDrafter(HiddenStateDrafter):
    """Runs the last accepted token and some mask tokens against KV entries made from the target's hidden states."""

    def __init__(self, model: Model, loader: WeightLoader, plan: Plan, block: BlockConfig) -> None:
        self._block_size = block.first_draft_index + plan.engine_config.draft_max
        super().__init__(model, plan, block.encoder.shape[1], block.token_ids, self._block_size)
        self._block, self._head = block, block.head.kind(loader, block.head)
        self._encoder, self._context_norm = loader.matrix(block.encoder), loader.vector(block.context_norm)

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        self._page_table.update(request.page_table_updates)
        lengths, params, block = request.lengths, self._sampler.params, self._block
        masks = {slot: [block.mask_token] * (block.first_draft_index + length - 1) for slot, length in lengths.items()}
        spans = [TokenSpan(span.slot, span.start, span.tokens + masks[span.slot]) for span in request.last_tokens]
        return {
            span.slot: self._head.choose(
                span.start, params[span.slot], *(each[: lengths[span.slot]] for each in scores)
            )
            for span, *scores in zip(spans, *self._launch_draft(spans).tensors(), strict=False)
        }

    def _store_kv(self, inputs: StepInputs, target_hidden: Tensor) -> None:
        model, batch, epsilon = self._model, inputs.batch, self._model.epsilon * AUX_HIDDEN_SCALE**2
        self._sampler.record_tokens(inputs)
        encoded = model.kernels.linear(target_hidden, self._encoder, batch.invariant)
        model.store_kv(model.kernels.add_rms_norm(encoded, None, self._context_norm, epsilon), batch)

    def _draft(self, inputs: StepInputs) -> tuple[Tensor, ...]:
        model, batch, first = self._model, inputs.batch, self._block.first_draft_index
        tokens = self._sampler.record_tokens(inputs)
        residual = model.embed(tokens)
        if self._block.embedding_scale != 1:
            residual *= self._block.embedding_scale

        def by_block(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, self._block_size))[:, first:].contiguous()

        hidden = by_block(model.forward(residual, batch))
        logits = model.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        if self._block.logit_scale != 1:
            logits *= self._block.logit_scale
        if cap := self._block.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        last_tokens = tokens[:: self._block_size].contiguous()
        block = Block(last_tokens, by_block(batch.slots), by_block(batch.positions) - first, hidden, logits)
        return self._head.score(block, self._sample)
