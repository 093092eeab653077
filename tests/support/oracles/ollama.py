"""Ollama as an oracle: its own program converts tiny models and writes a store, in a network that nothing leaves."""

import hashlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import httpx

from support.machines.sealed import in_sealed_network

_ADDRESS = "127.0.0.1:11434"
_QWEN_TOWER, _GEMMA_TOWER = "model.visual.blocks.0.attn.proj.weight", "model.vision_tower.encoder.layers.0.mlp.up_proj"
_WRAPPERS = {
    "qwen3_5_text": ("Qwen3_5ForConditionalGeneration", _QWEN_TOWER),
    "qwen3_5_moe_text": ("Qwen3_5MoeForConditionalGeneration", _QWEN_TOWER),
    "gemma4_text": ("Gemma4ForConditionalGeneration", f"{_GEMMA_TOWER}.linear.weight"),
}


def create(folder: Path, modelfiles: dict[str, str], chats=()):
    """Run `ollama create` for each name. Return the store, and the prompt that Ollama renders for each chat request."""
    if not (program := shutil.which(os.environ.get("OLLAMA_BIN", "ollama"))):
        raise FileNotFoundError("ollama not found: set OLLAMA_BIN to the program")
    environment = dict(os.environ, HOME=str(folder), OLLAMA_HOST=_ADDRESS, OLLAMA_NO_CLOUD="1")
    environment.pop("OLLAMA_MODELS", None)
    prompts = in_sealed_network(_create, program, modelfiles, list(chats), environment=environment)
    return folder / ".ollama/models", prompts


def write_model(store: Path, name: str, model: Path, config=(), **layers) -> Path:
    """Write a model's manifest and blobs by hand. `name` is HOST/NAMESPACE/MODEL/TAG, and a layer is text or JSON."""

    def entry(media_type, content):
        text = content if isinstance(content, str | Path) else json.dumps(content)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    manifest = store / "manifests" / name
    for folder in (manifest.parent, store / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    listing = {
        "schemaVersion": 2,
        "config": entry("application/vnd.docker.container.image.v1+json", {"model_format": "gguf", **dict(config)}),
        "layers": [entry(f"application/vnd.ollama.image.{k}", v) for k, v in ({"model": model} | layers).items()],
    }
    manifest.write_text(json.dumps(listing))
    return manifest


def as_released(source: Path, folder: Path) -> Path:
    """A copy of a tiny model's folder in the form of its family's releases, which is all that Ollama converts.

    Qwen3.5 and Gemma 4 get their multimodal wrapper, with one vision tensor.
    """
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] not in _WRAPPERS:
        rope = config.pop("rope_parameters")
        (folder / "config.json").write_text(json.dumps(config | {"rope_theta": rope["rope_theta"]}))
        return folder
    architecture, tower = _WRAPPERS[config["model_type"]]
    for layer in (config.pop("per_layer_config", None) or {}).values():
        config.setdefault("global_head_dim", layer["head_dim"])
        config.setdefault("num_global_key_value_heads", layer.get("num_key_value_heads"))
    vision = dict(depth=1, num_hidden_layers=1, hidden_size=32, num_heads=1, num_attention_heads=1, patch_size=4)
    wrapper = dict(architectures=[architecture], text_config=config, vision_config=vision, image_token_id=3)
    (folder / "config.json").write_text(json.dumps(wrapper))
    tensors = load_file(source / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    save_file(tensors | {tower: torch.ones(32, 32)}, folder / "model.safetensors")
    return folder


def _create(_, program, modelfiles, chats):
    home = Path(os.environ["HOME"])
    with open(home / "ollama.log", "w") as log:
        server = subprocess.Popen([program, "serve"], stdout=log, stderr=log)
    while subprocess.run([program, "list"], capture_output=True).returncode:
        assert server.poll() is None
        time.sleep(0.1)
    for name, text in modelfiles.items():
        (home / "Modelfile").write_text(text)
        done = subprocess.run([program, "create", name], cwd=home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-500:]
    with httpx.Client(base_url=f"http://{_ADDRESS}", trust_env=False, timeout=120) as client:
        replies = [client.post("/api/chat", json=chat | {"_debug_render_only": True}).json() for chat in chats]
    return [reply.get("_debug_info", {}).get("rendered_template", reply) for reply in replies]
