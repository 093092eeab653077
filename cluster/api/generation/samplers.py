"""Divides a request's samplers between the engine's sampler chain and its fused sampling kernel.

The kernel takes as many of the last samplers as it can run in the order asked for. Most requests need no chain.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tandem.cluster.api.errors import invalid
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.config.request_defaults import temperature_is_last
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.workers.protocol.messages import DryParams, SamplerChain, SamplingParams

# The temperature does not change which tokens top-k keeps, so those two may come in either order.
_KERNEL_ORDERS = (
    ("penalties", "temperature", "top_k", "top_p", "min_p"),
    ("penalties", "top_k", "temperature", "top_p", "min_p"),
    ("penalties", "top_k", "top_p", "min_p", "temperature"),
)
# At these values a sampler does nothing.
_OFF: dict[str, dict[str, Any]] = {
    "penalties": {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0},
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
}
# These are llama.cpp's limits on a sequence breaker.
_MAX_BREAKER_BYTES, _MAX_BREAKER_TOKENS = 40, 20
_DEFAULT_DRY_BASE = 1.75
_MAX_INFILL_TOKENS = 256  # The infill sampler compares every pair of tokens.


def divide_samplers(
    fields: GenerationFields, style: str, tokenizer: Tokenizer
) -> tuple[SamplingParams, SamplerChain | None]:
    """Return the kernel's settings, without a seed, and the chain that must run before it."""
    settings = fields.sampling(0, style)
    is_on: Mapping[str, bool] = {
        **{name: any(getattr(settings, key) != value for key, value in off.items()) for name, off in _OFF.items()},
        "dry": fields.dry_multiplier > 0 and fields.dry_penalty_last_n != 0,
        "infill": True,
        "typ_p": fields.typical_p < 1,
        "xtc": fields.xtc_probability > 0 and fields.xtc_threshold <= 0.5,
    }
    order = [name for name in fields.samplers if is_on[name]]
    if settings.temperature == 0:  # It leaves one token, which no later sampler can change.
        order = order[: order.index("temperature") + 1]
    if "infill" in order and not ("top_k" in order[: order.index("infill")] and settings.top_k <= _MAX_INFILL_TOKENS):
        raise invalid("samplers", f"The `infill` sampler must follow a `top_k` of at most {_MAX_INFILL_TOKENS}.")
    first_fused = next(at for at in range(len(order) + 1) if _fits_kernel(order[at:]))
    chained, fused = order[:first_fused], order[first_fused:]
    unused = [*chained, *(["penalties"] if "penalties" not in order else [])]
    kernel = replace(settings, **{key: value for name in unused for key, value in _OFF.get(name, {}).items()})
    if "temperature" in fused and {"top_p", "min_p"}.intersection(fused):
        kernel = replace(kernel, temperature_last=temperature_is_last(fused))
    if not chained:
        return kernel, None
    return kernel, SamplerChain(
        order=tuple(chained),
        settings=settings,
        typical_p=fields.typical_p,
        xtc_probability=fields.xtc_probability,
        xtc_threshold=fields.xtc_threshold,
        dry=_dry(fields, tokenizer) if "dry" in chained else None,
    )


def _fits_kernel(names: Sequence[str]) -> bool:
    return any(names == [name for name in order if name in names] for order in _KERNEL_ORDERS)


def _dry(fields: GenerationFields, tokenizer: Tokenizer) -> DryParams:
    breakers = tuple(dict.fromkeys(each.encode()[:_MAX_BREAKER_BYTES] for each in fields.dry_sequence_breakers if each))
    return DryParams(
        multiplier=fields.dry_multiplier,
        base=fields.dry_base if fields.dry_base >= 1 else _DEFAULT_DRY_BASE,
        allowed_length=fields.dry_allowed_length,
        window=max(fields.dry_penalty_last_n, 0),
        breakers=breakers,
        split_breakers=_split_breakers(breakers, tokenizer),
    )


def _split_breakers(breakers: tuple[bytes, ...], tokenizer: Tokenizer) -> list[tuple[bytes, list[int]]]:
    texts = (breaker.decode(errors="ignore") for breaker in breakers)
    return [
        (text[:at].encode(), tokenizer.encode(text[at:], add_special=False, parse_special=False)[:_MAX_BREAKER_TOKENS])
        for text in texts
        for at in range(1, len(text))
    ]
