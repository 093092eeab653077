"""The reference for the operations that only drafters and split heads use."""

from torch import Tensor


def best_logits(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, tokens = logits.topk(count)
    return values, tokens.int()


def convolve_blocks(x: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
    taps, groups = added.shape[1:]
    weights = (base.view(taps, groups, -1) + added[..., None]).flatten(-2).unflatten(0, (-1, block))
    blocks = x.unflatten(0, (-1, block))
    out = weights[:, :, 0] * blocks
    for tap in range(1, min(block, taps)):
        out[:, tap:].addcmul_(weights[:, tap:, tap], blocks[:, :-tap])
    return out.flatten(0, 1).to(x.dtype).contiguous()
