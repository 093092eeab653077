"""Multi-token prediction (MTP): one more block, in the target's file or its own, that is sharded as the target is."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.draft_models import ds4
from tandem.workers.draft_models.checkpoint_views import RenamedCheckpoint
from tandem.workers.draft_models.spec import DrafterSpec, require_hidden_size, require_vocabulary
from tandem.workers.drafters.autoregressive import AutoregressiveDrafter
from tandem.workers.layers.gated_residual import GatedConnected, GatedConnection, read_streams
from tandem.workers.layers.hyper_connection import HyperConnected
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.model import Model
from tandem.workers.weights.header import Header
from tandem.workers.weights.loader import WeightLoader

_MTP_TENSOR = re.compile(r"(?:blk\.(\d{1,9})\.nextn|mtp\.0)\.enorm\.weight")


def has_mtp(checkpoint: Checkpoint) -> bool:
    return any(map(_MTP_TENSOR.fullmatch, checkpoint.tensors))


def mtp(own: Checkpoint, target: Architecture) -> DrafterSpec:
    """A separate MTP file may repeat the target's embedding and head. The target's are used instead."""
    _refuse_mismatch(Header(own), target)
    header, index, hidden_size = Header(_block_alone(own, target)), len(target.layers), target.hidden_size
    if target.read_mtp_layer is None:
        header.refuse(f"MTP is not supported for the family {own.architecture}")
    at, block = f"blk.{index}.nextn.", target.read_mtp_layer(header, index)
    eh_proj = header.weight(f"{at}eh_proj.weight", hidden_size, 2 * hidden_size)
    (norm_size,), gated = target.final_norm.shape, isinstance(target.final_connection, GatedConnection)
    norms = header.weight(f"{at}enorm.weight", hidden_size), header.weight(f"{at}hnorm.weight", norm_size)
    embedding, head = (
        header.optional(f"{at}{name}.weight", *shared.shape, shard=shared.shard) or shared
        for name, shared in (("embed_tokens", target.embedding), ("shared_head_head", target.head))
    )
    final = target.final_connection and target.final_connection.read(header, f"{at}hc_head", writes=False)
    final_norms = [header.optional(f"{at}{name}_norm.weight", norm_size) for name in ("shared_head", "hc_head")]
    architecture = replace(
        target,
        checkpoint=header.checkpoint,
        embedding=embedding,
        layers=(block,),
        final_connection=final,
        final_norm=next(filter(None, final_norms), target.final_norm),
        head=head,
        extras=(eh_proj, *norms, *(final.weights if final else ())),
    )
    header.refuse_unused()
    adapter = _GatedAdapter if gated else _Adapter
    return DrafterSpec(
        spec_type="draft-mtp",
        architecture=architecture,
        build=lambda model, loader, plan: AutoregressiveDrafter(model, plan, adapter(model, loader, architecture)),
        default_length=3,
        encoder=eh_proj,
        autoregressive=True,
        sharded=True,
    )


def _refuse_mismatch(header: Header, target: Architecture) -> None:
    own, family, layers = header.checkpoint, target.checkpoint.architecture, len(target.layers)
    if not (matches := [match for match in map(_MTP_TENSOR.fullmatch, own.tensors) if match]):
        header.refuse("--spec-type draft-mtp needs an MTP block, and this model has none; name its MTP file with -md")
    if (made_for := ds4.FAMILY if own.architecture == ds4.MTP_FILE else own.architecture) != family:
        header.refuse(f"this MTP block is for a {made_for} model, and the target is {family}")
    require_hidden_size(header, header.shape(matches[0][0])[-1], target)
    if (first := min((int(match[1]) for match in matches if match[1]), default=layers)) != layers:
        header.refuse(f"this MTP block follows {first} layers, but the target has {layers} layers")
    if header.has("token_embd.weight"):
        require_vocabulary(header, header.shape("token_embd.weight")[0], target)


def _block_alone(own: Checkpoint, target: Architecture) -> Checkpoint:
    """Return a view of the block as the layer after the target's last, so that its names differ from the target's."""
    at, metadata = f"blk.{len(target.layers)}.", own.metadata
    sources = {name: [name] for name in own.tensors if name.startswith(at)}
    if target.checkpoint.architecture == ds4.FAMILY:
        sources = sources or {ours: [theirs] for ours, theirs in ds4.mtp_names(own, len(target.layers)).items()}
        settings = {f"{ds4.FAMILY}.{key}": value for key, value in ds4.block_settings(own, target.checkpoint).items()}
        metadata = {**metadata, **settings, "general.architecture": ds4.FAMILY}
    for name in (name for name in own.tensors if name.startswith("output_hc_")):  # Some MTP files use these names.
        sources.setdefault(name.replace("output_hc_", f"{at}nextn.hc_head_"), [name])
    if all(halves := [sources.pop(f"{at}nextn.{half}_proj.weight", []) for half in "eh"]):
        sources[f"{at}nextn.eh_proj.weight"] = halves[0] + halves[1]
    return RenamedCheckpoint(own, sources, metadata, target.checkpoint)


class _Adapter:
    """Makes the block's input from a token's embedding and the previous position's state.

    A state is taken after the final norm. With hyper-connections, it is the streams as the last layer leaves them, and
    each stream is combined with the token separately.
    """

    def __init__(self, model: Model, loader: WeightLoader, architecture: Architecture) -> None:
        (eh_proj, *norms), first = architecture.extras[:3], architecture.sublayers[0]
        self.input_size = model.residual_size
        self._kernels, self._eh_proj, self._epsilon = loader.kernels, loader.matrix(eh_proj), model.epsilon
        self._token_norm, self._state_norm, self._attention_norm = map(loader.vector, [*norms, first.norm])
        self._connection = first.connection.load(loader) if isinstance(first, HyperConnected) else None

    def encode(self, hidden_states: Tensor, invariant: bool) -> Tensor:
        return hidden_states.float()

    def fuse(self, embedded: Tensor, previous: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        both = torch.cat([self._norm(embedded, self._token_norm), self._norm(previous, self._state_norm)], 1)
        residual = self._kernels.linear(both, self._eh_proj, invariant).view_as(previous)
        if self._connection:
            return residual, self._kernels.hc_pre(residual, (), None, self._connection, self._attention_norm)[0]
        return residual, self._norm(residual, self._attention_norm)

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return residual if self._connection else hidden.float()

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x.view(-1, len(weight)), None, weight, self._epsilon)


class _GatedAdapter(_Adapter):
    """The adapter for gated streams, whose norms have other weights for each stream."""

    def __init__(self, model: Model, loader: WeightLoader, architecture: Architecture) -> None:
        super().__init__(model, loader, architecture)
        first = architecture.sublayers[0]
        assert isinstance(first, GatedConnected)
        self._gates = first.connection.load(loader)

    def fuse(self, embedded: Tensor, previous: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        token, state = self._norm(embedded, self._token_norm), self._norm_streams(previous, self._state_norm)
        both = torch.cat([token, state.view_as(token)], 1)
        streams = self._kernels.linear(both, self._eh_proj, invariant).view_as(previous)
        normed = self._norm_streams(streams, self._attention_norm)
        return streams, read_streams(self._kernels, normed, self._gates, invariant)[0]

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return residual

    def _norm_streams(self, streams: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_and_norm_streams(streams, None, None, weight, self._epsilon)
