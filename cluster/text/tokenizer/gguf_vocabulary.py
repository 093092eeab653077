"""Builds a vocabulary from a GGUF file's `tokenizer.ggml` keys."""

from collections.abc import Collection
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from tandem.cluster.text.tokenizer import vocabulary
from tandem.cluster.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from tandem.cluster.text.tokenizer.vocabulary import SPACE_MARK, Vocabulary
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError

_PREFIX = "tokenizer.ggml."
_CONTROL = {TokenType.CONTROL, TokenType.UNKNOWN}
_ADDED = _CONTROL | {TokenType.USER_DEFINED}
_NEVER_TEXT = vocabulary.END_MARKERS - {"</s>"}  # `</s>` is an HTML tag in Qwen's and Gemma's vocabularies.
_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCE_PIECE_DEFAULTS = {
    "unknown_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "add_bos_token": True,
    "add_space_prefix": True,
}


def gguf_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    keys = {key.removeprefix(_PREFIX): value for key, value in checkpoint.metadata.items() if key.startswith(_PREFIX)}
    try:
        return _vocabulary(keys, checkpoint.metadata.get("ollama.params.stop", ()))
    except KeyError as error:
        cause = f"{_PREFIX}{error.args[0]} is missing"
        raise CheckpointError(f"{checkpoint.path}: its tokenizer cannot be used: {cause}") from error


def _vocabulary(keys: dict[str, Any], stop_strings: Collection[str]) -> Vocabulary:
    """A stop string that is a control token becomes a stop token, because a reply's text leaves such tokens out."""
    if keys["model"] not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"{_PREFIX}model {keys['model']!r} is not supported; gpt2, llama and gemma4 are")
    tokens: list[str] = keys["tokens"]
    types: list[int] = keys.get("token_type", [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens but {len(types)} token types")
    # Some files call an end marker an ordinary token. A turn could then be neither written nor ended.
    types = [
        TokenType.CONTROL if kind == TokenType.NORMAL and token in _NEVER_TEXT else kind
        for token, kind in zip(tokens, types, strict=True)
    ]
    if keys["model"] == "gpt2":
        pre_tokenizer = _pre_tokenizer(keys.get("pre"))
        keys = {"add_bos_token": pre_tokenizer.add_bos} | keys | {"add_space_prefix": False}
        encoder, piece = _byte_level_bpe(tokens, keys["merges"], pre_tokenizer), vocabulary.byte_level_piece
    elif keys["model"] == "gemma4":
        # Early files turn off the BOS token, but the model needs it.
        keys = keys | {"add_bos_token": True, "add_space_prefix": False}
        encoder, piece = _gemma4_bpe(tokens, keys["merges"]), vocabulary.sentence_piece
    else:
        keys = _SENTENCE_PIECE_DEFAULTS | keys
        encoder, piece = _sentence_piece_bpe(tokens, types, keys), vocabulary.sentence_piece

    pieces = list(map(piece, tokens))
    added = []
    for index, kind in enumerate(types):
        if kind in _ADDED:
            pieces[index] = tokens[index].encode()
            added.append(AddedToken(tokens[index], special=kind in _CONTROL, normalized=False))
        elif kind == TokenType.UNUSED:
            pieces[index] = b""
    encoder.add_tokens(added)

    # Some files say "none" with an id beyond the vocabulary.
    given = {role: keys.get(f"{role}_token_id", -1) for role in (*_NAMES, "eot", "eom")}
    ids = {role: index for role, index in given.items() if 0 <= index < len(tokens)}
    more_eos = {index for index in keys.get("eos_token_ids", ()) if 0 <= index < len(tokens)}  # Ollama writes this key.
    more_eos |= {index for index, kind in enumerate(types) if kind in _CONTROL and tokens[index] in stop_strings}
    return Vocabulary(
        encoder,
        pieces,
        prefix_ids=[ids["bos"]] if keys["add_bos_token"] and "bos" in ids else [],
        suffix_ids=[ids["eos"]] if keys.get("add_eos_token") and "eos" in ids else [],
        eos_ids={ids[role] for role in ("eos", "eot", "eom") if role in ids} | more_eos,
        named_tokens={name: tokens[ids[role]] for role, name in _NAMES.items() if role in ids},
        add_space_prefix=keys["add_space_prefix"],
    )


def _pre_tokenizer(pre: str | None) -> PreTokenizer:
    if pre is None:
        raise ValueError(f"{_PREFIX}pre is missing, as in files from before May 2024. Convert the model again")
    if pre == "default":
        raise ValueError(
            f"{_PREFIX}pre is 'default', which a converter writes when it does not know how the model splits text. "
            "Serve the safetensors folder that the file was made from"
        )
    if pre not in PRE_TOKENIZERS:
        raise ValueError(f"{_PREFIX}pre {pre!r} is not supported; {', '.join(PRE_TOKENIZERS)} are")
    return PRE_TOKENIZERS[pre]


def _byte_level_bpe(tokens: list[str], merges: list[str], pre_tokenizer: PreTokenizer) -> tokenizers.Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    encoder = tokenizers.Tokenizer(models.BPE(ids, _pairs(merges), ignore_merges=pre_tokenizer.ignore_merges))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
    return encoder


def _gemma4_bpe(tokens: list[str], merges: list[str]) -> tokenizers.Tokenizer:
    """Build a BPE over characters rather than bytes. No token joins a newline to anything else."""
    ids = {token: index for index, token in enumerate(tokens)}
    encoder = tokenizers.Tokenizer(models.BPE(ids, _pairs(merges), byte_fallback=True))
    encoder.normalizer = normalizers.Replace(" ", SPACE_MARK)
    encoder.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
    return encoder


def _pairs(merges: list[str]) -> list[tuple[str, str]]:
    return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in merges]


def _sentence_piece_bpe(tokens: list[str], types: list[int], keys: dict[str, Any]) -> tokenizers.Tokenizer:
    """Build a BPE that acts like SentencePiece, which merges the neighbours that form the best-scoring token.

    Every way to split a token into two others is therefore a merge.
    """
    ids = {token: index for index, token in enumerate(tokens)}
    scores = keys.get("scores", [0.0] * len(tokens))
    normal = (index for index, kind in enumerate(types) if kind == TokenType.NORMAL)
    best_first = [tokens[index] for index in sorted(normal, key=lambda index: -scores[index])]
    # Equal scores go to the leftmost pair. In a run of one character, that is the pair with the longer left half.
    cuts = ((token[:cut], token[cut:]) for token in best_first for cut in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    unknown = tokens[keys["unknown_token_id"]] if keys["unknown_token_id"] < len(tokens) else None
    encoder = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE_MARK)] if keys["add_space_prefix"] else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    return encoder
