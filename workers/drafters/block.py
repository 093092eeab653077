"""Drafts a whole block in one pass over the anchor and some mask tokens: DFlash, DFlash2 and DSpark."""

from dataclasses import dataclass

from torch import Tensor

from tandem.placement.schema.plan import Plan
from tandem.workers.drafters.heads import Block, DraftHeadSpec
from tandem.workers.drafters.hidden_state import HiddenStateDrafter
from tandem.workers.models.model import AUX_HIDDEN_SCALE, Model
from tandem.workers.protocol.step import DraftRequest, TokenSpan
from tandem.workers.runner.graph_runner import GraphRunner
from tandem.workers.runner.inputs import StepInputs
from tandem.workers.runner.transfers import Download
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class BlockConfig:
    encoder: WeightSpec
    context_norm: WeightSpec
    mask_token: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None  # After the scale, logits become cap * tanh(logits / cap).
    first_draft_index: (
        int  # 1 where a mask's row gives its own token; 0 where every row, the anchor's too, gives the next
    )
    head: DraftHeadSpec
    token_ids: Tensor | None


class BlockDrafter(HiddenStateDrafter):
    def __init__(self, model: Model, loader: WeightLoader, plan: Plan, parts: BlockConfig) -> None:
        super().__init__(model, plan, parts.encoder.shape[1], parts.token_ids)
        self._parts, self._chooser = parts, parts.head.load(loader)
        self._encoder, self._context_norm = loader.matrix(parts.encoder), loader.vector(parts.context_norm)
        self._stride = parts.first_draft_index + plan.engine_config.draft_max
        self._drafting = GraphRunner(self._draft, self._sampler, self._stride)

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        self._sampler.grant(ask.page_table_updates)
        masks = {
            slot: [self._parts.mask_token] * (self._parts.first_draft_index + count - 1)
            for slot, count in ask.lengths.items()
        }
        results = self._drafting.run(
            [TokenSpan(run.slot, run.start, run.tokens + masks[run.slot]) for run in ask.last_tokens]
        )
        by_block = zip(ask.last_tokens, *Download(*results).tensors(), strict=False)
        return {
            run.slot: self._chooser.choose(
                run.start, self._sampler.sampling[run.slot], *(each[: ask.lengths[run.slot]] for each in own)
            )
            for run, *own in by_block
        }

    def _store_kv(self, inputs: StepInputs, features: Tensor) -> None:
        model, batch = self._model, inputs.batch
        self._sampler.record_tokens(inputs)
        encoded = model.kernels.linear(features, self._encoder, batch.invariant)
        model.store_kv(
            model.kernels.add_rms_norm(encoded, None, self._context_norm, model.epsilon * AUX_HIDDEN_SCALE**2), batch
        )

    def _draft(self, inputs: StepInputs) -> tuple[Tensor, ...]:
        model, batch, idle = self._model, inputs.batch, self._parts.first_draft_index
        tokens = self._sampler.record_tokens(inputs)
        residual = model.embed(tokens)
        if self._parts.embedding_scale != 1:
            residual *= self._parts.embedding_scale

        def drafted(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, self._stride))[:, idle:].contiguous()

        hidden = drafted(model.forward(residual, batch))
        logits = model.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        if self._parts.logit_scale != 1:
            logits *= self._parts.logit_scale
        if cap := self._parts.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        anchors = tokens[:: self._stride].contiguous()
        block = Block(anchors, drafted(batch.slots), drafted(batch.positions) - idle, hidden, logits)
        return self._chooser.score(block, self._draw)
