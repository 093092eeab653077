"""Attention with queries alone, over the cache that a layer of another model has written."""

from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.check import Check, check_norm
from tandem.kernels.check_sandwich import check_queries_alone
from tandem.kernels.interface import Batch, Heads, Reach
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Cache, Cut
from tandem.placement.plan import Limits
from tandem.workers.models.architecture import Forward
from tandem.workers.models.attention import Attention
from tandem.workers.models.header import Header, Parameter
from tandem.workers.models.loader import Loader
from tandem.workers.models.rotary import Rotary


@dataclass(frozen=True)
class Ahead(Batch):
    """Its rows lie just past the end of what is cached."""

    cached: Batch  # the same rows, each at its sequence's last cached position


@dataclass(frozen=True)
class LookingBack:
    """It is split as its source is, and must be loaded after it, by the same loader."""

    source: Attention
    norm: Parameter
    queries: Parameter
    query_norm: Parameter
    output: Parameter
    rotary: Rotary
    epsilon: float
    reach: Reach

    @classmethod
    def read(cls, header: Header, layer: int, rotary: Rotary, source: Attention, reach: Reach) -> "LookingBack":
        at, width, size, axis = f"blk.{layer}.attn_", header.count("embedding_length"), source.size, source.axis
        if (heads := header.count("attention.head_count", layer=layer), rotary.size) != (axis.units, size):
            header.refuse(
                f"layer {layer} has {heads} heads of {rotary.size}, "
                f"but the target's layer whose cache it reads has {axis.units} of {size}"
            )
        return cls(
            source=source,
            norm=header.parameter(f"{at}norm.weight", width),
            queries=header.parameter(f"{at}q.weight", heads * size, width, cut=Cut(axis, "rows", size)),
            query_norm=header.parameter(f"{at}q_norm.weight", size),
            output=header.parameter(f"{at}output.weight", width, heads * size, cut=Cut(axis, "columns", size)),
            rotary=rotary,
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
            reach=reach,
        )

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.norm, self.queries, self.query_norm, self.output

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        queries = Check(check_queries_alone, (self.source.size, limits.cache_type, self.source.values))
        return *self.source.checks(limits), queries, Check(check_norm, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        axis = self.source.axis
        attention = scratch.attention(axis.units, axis.units // axis.group, self.source.size)
        return scratch.product(*self.queries.shape) + attention

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        return ()

    def load(self, loader: Loader) -> Forward | None:
        source, kernels = self.source, loader.kernels
        if not (count := len(loader.rows(self.queries)) // source.size):
            return None
        heads = Heads(
            queries=count,
            keys=0,
            size=source.size,
            frequencies=self.rotary.frequencies.to(kernels.device),
            adjacent_pairs=self.rotary.adjacent_pairs,
            magnitude=self.rotary.magnitude,
            query_norm=loader.vector(self.query_norm),
            epsilon=self.epsilon,
            values=source.values,  # It has none. This picks the kernel that its source has loaded.
        )
        (cache, rings), scale = loader.caches[source.axis], source.scale or source.size**-0.5
        weight, project, no_heads = loader.matrix(self.queries), loader.projection(self.output), cache[:, :, :0]

        def forward(x: Tensor, batch: Batch) -> Tensor:
            assert isinstance(batch, Ahead)
            now, cached = (rings.direct(each) if rings else each for each in (batch, batch.cached))
            queries = kernels.rotate_and_store(kernels.linear(x, weight, True), heads, no_heads, now)
            return project(kernels.attend(queries, cache, cached, scale, self.reach), True)

        return forward
