"""Opens a model in Ollama's store from its manifest, which lists a GGUF blob and small layers of settings.

The layers become `ollama.*` keys of the checkpoint, which the front end applies.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.checkpoint.documents import read_text
from tandem.workers.checkpoint.gguf_model import open_gguf

_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MAX_TEXT_BYTES = 16 << 20
_HARMLESS = ("license", "embed")  # Ollama itself ignores `embed`.
_READ = ("model", "draft", "projector", "params", "system", "messages", "template", "prompt")
_REFUSED = {
    "adapter": "it has a LoRA adapter, and adapters are not supported",
    "tensor": "it is stored as tensors for Ollama's MLX runner; pull a GGUF tag of the model, such as q4_K_M",
}

_Shape = TypeVar("_Shape")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str = ""
    digest: str = ""


class _Listing(msgspec.Struct):
    config: _Layer | None = None
    layers: list[_Layer] | None = None


class _Config(msgspec.Struct):
    renderer: str = ""  # It names Go code that Ollama uses in place of a template.
    remote_host: str = ""


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""


@dataclass(frozen=True)
class Manifest:
    model: Path
    draft: Path | None
    projector: Path | None
    metadata: dict[str, Any]


def is_manifest(path: Path) -> bool:
    """A manifest is the file `manifests/HOST/NAMESPACE/MODEL/TAG` beside a folder `blobs`."""
    in_store = len(path.parts) > 5 and path.parts[-5] == "manifests" and os.path.isdir(path.parents[4] / "blobs")
    return in_store and os.path.isfile(path)


def open_manifest(path: Path) -> Checkpoint:
    manifest = read_manifest(path)
    checkpoint = open_gguf(manifest.model)
    checkpoint.path, checkpoint.metadata = path, {**checkpoint.metadata, **manifest.metadata}
    return checkpoint


def read_manifest(path: Path) -> Manifest:
    listing = _decode(path, path, _Listing)
    config = _decode(path, _blob(path, listing.config), _Config) if listing.config and listing.config.digest else None
    if config and config.remote_host:
        raise CheckpointError(f"{path} is a cloud model, whose weights are not on this machine")
    blobs: dict[str, Path] = {}
    for layer in listing.layers or ():
        kind = layer.media_type.removeprefix(_MEDIA_TYPE).partition(";")[0]
        if kind in _REFUSED or kind not in (*_READ, *_HARMLESS, "json"):
            unknown = f"its layer {layer.media_type!r:.80} is not supported, and ignoring it could change the output"
            raise CheckpointError(f"{path}: {_REFUSED.get(kind, unknown)}")
        if kind == "model" and kind in blobs:
            raise CheckpointError(f"{path} lists several GGUF files as the model; give -m the blob of the one to serve")
        if kind in _READ:  # As in Ollama, the last layer of a kind counts.
            blobs["template" if kind == "prompt" else kind] = _blob(path, layer)
    if "model" not in blobs:
        raise CheckpointError(f"{path} lists no GGUF file")

    metadata: dict[str, Any] = {"ollama.blob": str(blobs["model"])}
    if config and config.renderer:
        metadata["ollama.renderer"] = config.renderer
    metadata |= {f"ollama.{kind}": _text(path, blobs[kind]) for kind in ("system", "template") if kind in blobs}
    if "messages" in blobs:
        metadata["ollama.messages"] = msgspec.to_builtins(_decode(path, blobs["messages"], list[_Message]))
    if "params" in blobs:
        params = _decode(path, blobs["params"], dict[str, Any])
        if not isinstance(stops := [] if params.get("stop") is None else params["stop"], list) or not all(
            isinstance(each, str) for each in stops
        ):
            raise CheckpointError(f"{path} is damaged: its parameter stop is not a list of strings")
        metadata |= {f"ollama.params.{name}": value for name, value in params.items() if value is not None}
    return Manifest(blobs["model"], blobs.get("draft"), blobs.get("projector"), metadata)


def _blob(manifest: Path, layer: _Layer) -> Path:
    if not (match := _DIGEST.fullmatch(layer.digest)):
        raise CheckpointError(f"{manifest} is damaged: {layer.digest!r:.80} is not a SHA-256 digest")
    if not os.path.isfile(blob := manifest.parents[4] / "blobs" / f"sha256-{match[1]}"):
        raise CheckpointError(f"{manifest}: its blob {blob} is missing or cannot be read. Run `ollama pull` again")
    return blob


def _text(manifest: Path, file: Path) -> str:
    if os.path.getsize(file) > _MAX_TEXT_BYTES:
        raise CheckpointError(f"{manifest} is damaged: {file.name} is too large to hold settings")
    try:
        return read_text(file, downloaded=False)
    except CheckpointError as error:
        raise error if file == manifest else CheckpointError(f"{manifest}: its layer {error}") from None


def _decode(manifest: Path, file: Path, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.json.decode(_text(manifest, file), type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        place = "" if file == manifest else f"in {file.name}, "
        raise CheckpointError(f"{manifest} is damaged: {place}{error}. Run `ollama pull` again") from None
