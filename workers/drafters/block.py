"""Drafts a whole block in one pass over the anchor and some mask tokens: DFlash, DFlash2 and DSpark."""

from dataclasses import dataclass

from torch import Tensor

from tandem.placement.plan import Plan
from tandem.workers.drafters.choosers import Block, ChooserParts
from tandem.workers.drafters.following import Follower
from tandem.workers.engine.inputs import Inputs
from tandem.workers.engine.passes import Passes
from tandem.workers.engine.step import Ask, Run
from tandem.workers.engine.transfers import Download
from tandem.workers.models.header import Parameter
from tandem.workers.models.loader import Loader
from tandem.workers.models.model import TAP_SCALE, Model


@dataclass(frozen=True)
class BlockParts:
    encoder: Parameter
    context_norm: Parameter
    mask_token: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None  # After the scale, logits become cap * tanh(logits / cap).
    idle_rows: int  # 1 where a mask's row gives its own token; 0 where every row, the anchor's too, gives the next
    chooser: ChooserParts
    token_ids: Tensor | None


class BlockDrafter(Follower):
    def __init__(self, model: Model, loader: Loader, plan: Plan, parts: BlockParts) -> None:
        super().__init__(model, plan, parts.encoder.shape[1], parts.token_ids)
        self._parts, self._chooser = parts, parts.chooser.load(loader)
        self._encoder, self._context_norm = loader.matrix(parts.encoder), loader.vector(parts.context_norm)
        self._stride = parts.idle_rows + plan.limits.draft_max
        self._drafting = Passes(self._draft, self._seats, self._stride)

    def propose(self, ask: Ask) -> dict[int, list[int]]:
        self._seats.grant(ask.grants)
        masks = {
            slot: [self._parts.mask_token] * (self._parts.idle_rows + count - 1) for slot, count in ask.counts.items()
        }
        results = self._drafting.run([Run(run.slot, run.start, run.tokens + masks[run.slot]) for run in ask.anchors])
        by_block = zip(ask.anchors, *Download(*results).tensors(), strict=False)
        return {
            run.slot: self._chooser.choose(
                run.start, self._seats.sampling[run.slot], *(each[: ask.counts[run.slot]] for each in own)
            )
            for run, *own in by_block
        }

    def _store(self, inputs: Inputs, features: Tensor) -> None:
        model, batch = self._model, inputs.batch
        self._seats.record(inputs)
        encoded = model.kernels.linear(features, self._encoder, batch.invariant)
        model.store(model.kernels.add_norm(encoded, None, self._context_norm, model.epsilon * TAP_SCALE**2), batch)

    def _draft(self, inputs: Inputs) -> tuple[Tensor, ...]:
        model, batch, idle = self._model, inputs.batch, self._parts.idle_rows
        tokens = self._seats.record(inputs)
        residual = model.embed(tokens)
        if self._parts.embedding_scale != 1:
            residual *= self._parts.embedding_scale

        def drafted(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, self._stride))[:, idle:].contiguous()

        hidden = drafted(model.run_layers(residual, batch))
        logits = model.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        if self._parts.logit_scale != 1:
            logits *= self._parts.logit_scale
        if cap := self._parts.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        anchors = tokens[:: self._stride].contiguous()
        block = Block(anchors, drafted(batch.slots), drafted(batch.positions) - idle, hidden, logits)
        return self._chooser.score(block, self._draw)
