"""Builds a vocabulary from the tokenizer files in a Hugging Face folder."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from tandem.cluster.text.tokenizer.vocabulary import Vocabulary, byte_level_piece, sentence_piece
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.checkpoint.documents import read_json

_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_MAX_UNUSED_IDS = 2**16
# llama.cpp's converter makes these control tokens whatever the file says. DeepSeek's role markers are among them.
_LOOKS_SPECIAL = re.compile("<[|\uff5c].*[|\uff5c]>")
# It also keeps Gemma 4's markup for reasoning and tool calls visible.
_GEMMA4_MARKUP = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')


def hf_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    folder, is_gemma4 = checkpoint.path, checkpoint.architecture == "gemma4"
    path = folder / "tokenizer.json"
    if not path.exists():
        raise CheckpointError(f"{folder} has no tokenizer.json. transformers' `tokenizer.save_pretrained` writes one")
    description = read_json(path)
    try:
        for token in description.get("added_tokens", []):
            visible = is_gemma4 and _GEMMA4_MARKUP.fullmatch(token["content"])
            token["special"] = bool(token["special"] or _LOOKS_SPECIAL.fullmatch(token["content"])) and not visible
            if token["special"]:  # As in a GGUF file, these match before normalization, so escaping works.
                token["normalized"] = False
        encoder = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # The tokenizers package raises bare Exceptions.
        raise CheckpointError(f"{path} is not a tokenizer: {error}") from error
    encoder.no_truncation()  # Training settings are often saved along with the rest.
    encoder.no_padding()

    decoder = description.get("decoder") or {}
    steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
    if not steps.keys() & {"ByteLevel", "ByteFallback", "Metaspace"}:
        raise CheckpointError(f"{path}: decoder {decoder.get('type')} is not supported")
    piece = byte_level_piece if "ByteLevel" in steps else sentence_piece
    by_id = {index: piece(token) for token, index in encoder.get_vocab(with_added_tokens=False).items()}
    by_id |= {index: token.content.encode() for index, token in encoder.get_added_tokens_decoder().items()}

    if max(by_id, default=0) > len(by_id) + _MAX_UNUSED_IDS:
        raise CheckpointError(f"{path} has {len(by_id):,} tokens, but one has the id {max(by_id):,}")

    sample = encoder.encode("a")  # Only a sample shows which tokens the post-processor adds.
    own = [at for at, added in enumerate(sample.special_tokens_mask) if not added]
    named = _named_tokens(folder)
    eos = encoder.token_to_id(named["eos_token"]) if "eos_token" in named else None
    prefix_ids = sample.ids[: min(own, default=0)]
    # Early folders leave the BOS token out, but the model needs it.
    if is_gemma4 and (bos := encoder.token_to_id(named.get("bos_token", "<bos>"))) is not None:
        prefix_ids = [bos]
    return Vocabulary(
        encoder,
        [by_id.get(index, b"") for index in range(max(by_id, default=-1) + 1)],
        prefix_ids=prefix_ids,
        suffix_ids=sample.ids[max(own, default=len(sample.ids)) + 1 :],
        eos_ids=_configured_eos_ids(folder) | ({eos} if eos is not None else set()),
        named_tokens=named,
        add_space_prefix=_strips_space(steps),
    )


def _strips_space(steps: dict[str, dict[str, Any]]) -> bool:
    if "Metaspace" in steps:
        return bool(steps["Metaspace"].get("prepend_scheme") != "never")
    return bool(steps.get("Strip", {}).get("start"))


def _named_tokens(folder: Path) -> dict[str, str]:
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        settings = read_json(folder / file, optional=True)
        for name in _NAMES:
            token = settings.get(name)
            if isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
                named[name] = text
    return named


def _configured_eos_ids(folder: Path) -> set[int]:
    ends = set()
    config, generation = (read_json(folder / file, optional=True) for file in ("config.json", "generation_config.json"))
    for settings in (config, config.get("text_config"), generation):
        given = settings.get("eos_token_id") if isinstance(settings, dict) else None
        ends |= {each for each in (given if isinstance(given, list) else [given]) if isinstance(each, int)}
    return ends
