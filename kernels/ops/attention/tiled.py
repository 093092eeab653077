"""The configs of `csrc/tiled_attention.cu`, which is a decode kernel, and the launch of each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.interface import AttentionMask, attention_splits
from tandem.kernels.ops.attention.launch_arguments import mask_arguments, optional_inputs, split_blocks
from tandem.kernels.runtime.launch import SHARED_BYTES, Kernel

HEAD_SIZES = 64, 128, 256, 512
_MAX_PAGE_BYTES = 18 << 10  # A step takes half a page if a head's keys in a page are larger than this.
_MAX_SUMS = 128  # A thread has registers for this many sums.
_JOIN_THREADS = 256


class TiledConfig(NamedTuple):
    """The sizes of a thread block. They change no bit of the result."""

    warps: int
    tiles: int  # A block takes at most this many tiles of 8 query rows.
    stages: int  # A stage of the ring buffer holds a step's keys, or its values.

    def __str__(self) -> str:
        return f"tiled w{self.warps} t{self.tiles} s{self.stages}"


# Each pair gives the config for spans of up to that many tokens. The counts ascend.
TiledChoices = Sequence[tuple[int, TiledConfig]]


class AttentionShape(NamedTuple):
    """What decides a layer's best config, apart from the length of the spans."""

    group: int  # This many query heads share a KV head.
    kv_heads: int
    size: int
    bits: int

    @classmethod
    def of(cls, heads: int, cache: Tensor) -> "AttentionShape":
        return cls(heads // cache.shape[2], cache.shape[2], kv_cache.head_size(cache), kv_cache.type_of(cache).bits)

    @property
    def keys(self) -> int:
        """The number of keys in a step. It is part of the summation order."""
        return PAGE_TOKENS // (1 if PAGE_TOKENS * self.size * self.bits // 8 <= _MAX_PAGE_BYTES else 2)

    def tiles(self, tokens: int) -> int:
        return -(-tokens * self.group // 8)

    def kernel(self, config: TiledConfig) -> Kernel:
        line = self.size * self.bits // 8 + 4 * self.bits + (self.bits < 16) * self.size // 16
        shared_bytes = config.stages * self.keys * line + 8 * config.tiles * (2 * self.size + 4 * (self.keys + 4))
        function = f"tiled_attention<{self._order}, {config.warps}, {config.tiles}, {config.stages}>"
        resident = 2 if config.warps == 8 and config.tiles * max(self.size, 256) <= 6 * 256 else 0
        return Kernel("tiled_attention.cu", function, config.warps, shared_bytes, resident=resident)

    def join_kernel(self, flags: str = "") -> Kernel:
        function, teams = f"join_tiled_splits<{self._order}, {_JOIN_THREADS}{flags}>", 4 * _JOIN_THREADS // self.size
        return Kernel("tiled_attention.cu", function, _JOIN_THREADS // 32, teams * 4 * (self.size + 4))

    @property
    def _order(self) -> str:
        return f"{self.size}, {self.bits}, {self.keys}, {attention_splits(self.kv_heads)}"

    def fits(self, config: TiledConfig) -> bool:
        """Return whether a block fits the shared memory and the registers of every supported GPU."""
        warps = min(config.warps, 8)  # More warps have fewer registers each.
        in_registers = config.tiles <= 2 * warps and config.tiles * self.size // (4 * warps) <= _MAX_SUMS
        return in_registers and self.kernel(config).shared_bytes <= SHARED_BYTES

    def balanced(self, config: TiledConfig, tokens: int) -> TiledConfig:
        """Return the config with the fewest tiles that needs no more blocks for a span of this many tokens."""
        tiles = self.tiles(tokens)
        return config._replace(tiles=-(-tiles // -(-tiles // config.tiles)))

    def default_config(self, tokens: int) -> TiledConfig:
        """Return the config that needs the fewest blocks for a span, with up to four stages."""
        tiles = self.tiles(tokens)
        configs = [TiledConfig(4 if n <= 3 else 8, n, stages) for n in range(tiles, 0, -1) for stages in (4, 3, 2)]
        fitting = [self.balanced(each, tokens) for each in configs if self.fits(each)]
        return max(fitting, key=lambda each: (each.tiles, each.stages))

    def config(self, choices: TiledChoices, tokens: int) -> TiledConfig:
        chosen = next((config for limit, config in choices if tokens <= limit), None)
        return self.balanced(chosen, tokens) if chosen else self.default_config(tokens)


class AttentionLayer(NamedTuple):
    """A layer that awaits tuning. Its decode spans have up to `longest` tokens."""

    shape: AttentionShape
    cache: Tensor
    longest: int


def attend(
    launch: Callable[..., None],
    num_sms: int,
    config: TiledConfig,
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    mask: AttentionMask,
    sinks: Tensor | None = None,
) -> Tensor:
    heads, sequences = queries.shape[1] // kv_cache.head_size(cache), len(batch.spans)
    shape = AttentionShape.of(heads, cache)
    splits, row_blocks = attention_splits(shape.kv_heads), -(-shape.tiles(batch.longest) // config.tiles)
    blocks = split_blocks(splits, num_sms, row_blocks * shape.kv_heads * sequences)

    out = torch.empty_like(queries)
    parts = torch.empty(len(queries), heads, splits, shape.size + 4, device=out.device)
    launch(
        shape.kernel(config),
        (blocks * row_blocks, shape.kv_heads, sequences),
        *(queries, cache, parts, batch.positions, batch.slots, batch.spans, batch.page_table),
        *(batch.page_table.shape[1], shape.group, blocks, float(scale), *mask_arguments(mask)),
    )
    flags, given = optional_inputs(sinks)
    launch(
        shape.join_kernel(flags),
        (batch.longest, heads, sequences),
        *(parts, out, batch.positions, batch.spans, *mask_arguments(mask), *given),
    )
    return out
