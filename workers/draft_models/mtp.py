"""Multi-token prediction: one more block, in the target's file or in its own, which is split as the target is."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.draft_models import ds4
from tandem.workers.draft_models.renamed_checkpoint import RenamedCheckpoint
from tandem.workers.draft_models.spec import DrafterSpec
from tandem.workers.drafters.autoregressive import AutoregressiveDrafter
from tandem.workers.layers.hyper_connection import Connected
from tandem.workers.models.architecture import Architecture, HyperConnection, Sublayer
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_MARK = re.compile(r"(?:blk\.(\d{1,9})\.nextn|mtp\.0)\.enorm\.weight")


def has_mtp(checkpoint: Checkpoint) -> bool:
    return any(map(_MARK.fullmatch, checkpoint.tensors))


def mtp(own: Checkpoint, target: Architecture) -> DrafterSpec:
    """A file of its own may repeat the target's embedding and head, which are not loaded twice."""
    _refuse_misfit(Header(own), target)
    header, index, width = Header(_block_alone(own, target)), len(target.layers), target.hidden_size
    if target.read_block is None:
        header.refuse(f"MTP is not supported for the family {own.architecture}")
    at, block = f"blk.{index}.nextn.", target.read_block(header, index)
    projection = header.parameter(f"{at}eh_proj.weight", width, 2 * width)
    norms = [header.parameter(f"{at}{name}.weight", width) for name in ("enorm", "hnorm")]
    embedding, head = (
        header.optional(f"{at}{name}.weight", *shared.shape, shard=shared.shard) or shared
        for name, shared in (("embed_tokens", target.embedding), ("shared_head_head", target.head))
    )
    final = HyperConnection.read(header, f"{at}hc_head", writes=False) if target.final_connection else None
    architecture = replace(
        target,
        checkpoint=header.checkpoint,
        embedding=embedding,
        layers=(block,),
        final_connection=final,
        final_norm=header.optional(f"{at}shared_head_norm.weight", width) or target.final_norm,
        head=head,
        extras=(projection, *norms, *(final.weights if final else ())),
    )
    header.refuse_unclaimed()
    return DrafterSpec(
        spec_type="draft-mtp",
        architecture=architecture,
        build=lambda model, loader, plan: AutoregressiveDrafter(
            model, plan, _Adapter(loader, projection, norms, block[0], model.residual_size, target.epsilon)
        ),
        default_length=3,
        encoder=projection,
        chained=True,
        sharded=True,
    )


def _refuse_misfit(header: Header, target: Architecture) -> None:
    own, family, layers = header.checkpoint, target.checkpoint.architecture, len(target.layers)
    if not (marks := [match for match in map(_MARK.fullmatch, own.tensors) if match]):
        header.refuse("--spec-type draft-mtp needs an MTP block, and this model has none; name its MTP file with -md")
    if (made_for := ds4.FAMILY if own.architecture == ds4.MTP_FILE else own.architecture) != family:
        header.refuse(f"this MTP block is for a {made_for} model, and the target is {family}")
    if (width := header.shape(marks[0][0])[-1]) != target.hidden_size:
        header.refuse(f"the drafter reads features {width} wide, but the target's are {target.hidden_size} wide")
    if (first := min((int(match[1]) for match in marks if match[1]), default=layers)) != layers:
        header.refuse(f"this MTP block follows {first} layers, but the target has {layers} layers")
    if header.has("token_embd.weight") and (size := header.shape("token_embd.weight")[0]) != target.vocabulary_size:
        header.refuse(f"the drafter's vocabulary has {size} tokens, but the target's has {target.vocabulary_size}")


def _block_alone(own: Checkpoint, target: Architecture) -> Checkpoint:
    """As the layer after the target's last. Its parameters' names are thus none of the target's."""
    at, metadata = f"blk.{len(target.layers)}.", own.metadata
    sources = {name: [name] for name in own.tensors if name.startswith(at)}
    if target.checkpoint.architecture == ds4.FAMILY:
        sources = sources or {ours: [theirs] for ours, theirs in ds4.mtp_names(own, len(target.layers)).items()}
        for name in (name for name in own.tensors if name.startswith("output_hc_")):  # where llama.cpp keeps these
            sources.setdefault(name.replace("output_hc_", f"{at}nextn.hc_head_"), [name])
        if all(halves := [sources.pop(f"{at}nextn.{half}_proj.weight", []) for half in "eh"]):
            sources[f"{at}nextn.eh_proj.weight"] = halves[0] + halves[1]
        settings = {f"{ds4.FAMILY}.{key}": value for key, value in ds4.block_settings(own, target.checkpoint).items()}
        metadata = {**metadata, **settings, "general.architecture": ds4.FAMILY}
    return RenamedCheckpoint(own, sources, metadata, target.checkpoint)


class _Adapter:
    """Its states, and the target's, are taken after the final norm. Where the residual is several streams, they are
    those streams as the last layer leaves them, and each is joined with the token by itself."""

    def __init__(
        self,
        loader: WeightLoader,
        projection: WeightSpec,
        norms: list[WeightSpec],
        first: Sublayer,
        width: int,
        epsilon: float,
    ) -> None:
        self.input_size = width
        self._kernels, self._projection, self._epsilon = loader.kernels, loader.matrix(projection), epsilon
        self._token_norm, self._state_norm, self._attention_norm = map(loader.vector, [*norms, first.norm])
        self._mixing = first.connection.load(loader) if isinstance(first, Connected) else None

    def encode(self, features: Tensor, invariant: bool) -> Tensor:
        return features.float()

    def fuse(self, embedded: Tensor, before: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        both = torch.cat([self._norm(embedded, self._token_norm), self._norm(before, self._state_norm)], 1)
        residual = self._kernels.linear(both, self._projection, invariant).view_as(before)
        if self._mixing:
            return residual, self._kernels.hc_pre(residual, (), None, self._mixing, self._attention_norm)[0]
        return residual, self._norm(residual, self._attention_norm)

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return residual if self._mixing else hidden.float()

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x.view(-1, len(weight)), None, weight, self._epsilon)
