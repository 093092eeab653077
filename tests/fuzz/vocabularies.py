"""Fuzzes a GGUF's tokenizer keys and a folder's tokenizer files, and uses the tokenizer and template that result."""

import json
from pathlib import Path
from types import SimpleNamespace

from fuzz.files import empty_folder
from fuzz.mutation import parsed, spelled
from tandem.cluster.text.chat.chat_format import ChatFormat, Conversation
from tandem.cluster.text.chat.template import TemplateError, load_template
from tandem.cluster.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tandem.cluster.text.tokenizer.tokenizer import check_same_vocabulary, load_tokenizer
from tandem.workers.checkpoint.base import CheckpointError

WORDS = [
    *PRE_TOKENIZERS,
    "gpt2",
    "llama",
    "gemma4",
    "Metaspace",
    "Strip",
    "<eos>",
    "<0x41>",
    "{{",
    "{% if x %}",
    "<think>",
]

_TEXT = "ab a<s>é😀\n\n 12</s>"
_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
_TOKENS = ["<unk>", "<s>", "</s>", "a", "b", "ab", "\u2581", "\u0120", "<0x0A>", "<think>", "spare"]
_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
_FILES += ("chat_template.json",)


def seeds():
    keys = {"tokens": _TOKENS, "token_type": [2, 3, 3, 1, 1, 1, 1, 1, 6, 4, 5], "merges": ["a b"], "pre": "qwen2"}
    keys |= {"scores": [0.5] * len(_TOKENS), "add_bos_token": True, "add_eos_token": False, "add_space_prefix": True}
    keys |= {f"{role}_token_id": token for role, token in [("unknown", 0), ("bos", 1), ("eos", 2), ("eot", 2)]}
    ggufs = [
        {f"tokenizer.ggml.{key}": value for key, value in (keys | {"model": model}).items()}
        | {"tokenizer.chat_template": _TEMPLATE, "tokenizer.chat_template.tool_use": _TEMPLATE}
        for model in ("gpt2", "llama", "gemma4")
    ]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "added_tokens": [{"id": at, "content": _TOKENS[at], "special": True} | plain for at in (1, 2)],
        "model": {
            "type": "BPE",
            "vocab": {t: at for at, t in enumerate(_TOKENS)},
            "merges": ["a b"],
            "unk_token": "<unk>",
        },
        "normalizer": {"type": "NFC"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    pieces = {
        "type": "Sequence",
        "decoders": [{"type": "ByteFallback"}, dict(type="Strip", content=" ", start=1, stop=0)],
    }
    folders = [
        {
            "tokenizer.json": tokenizer | {"decoder": decoder},
            "tokenizer_config.json": {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template},
            "generation_config.json": {"eos_token_id": [2]},
        }
        for decoder, template in [(byte_level, _TEMPLATE), (pieces, [{"name": "default", "template": _TEMPLATE}])]
    ]
    return spelled([*ggufs, *folders, folders[1] | {"family": "gemma4"}])


def run(data):
    if (case := parsed(data)) is None:
        return False
    if "tokenizer.json" in case:
        family = case.get("family", "llama")
        checkpoint = SimpleNamespace(container="safetensors", architecture=family, path=empty_folder(), metadata={})
        for name in case.keys() & _FILES:
            (checkpoint.path / name).write_text(json.dumps(case[name]))
    elif all(map(_fits_gguf, case.values())):
        checkpoint = SimpleNamespace(container="gguf", path=Path("model.gguf"), metadata=case)
    else:
        return False
    try:
        tokenizer = load_tokenizer(checkpoint)
        template = load_template(checkpoint, tokenizer)
    except CheckpointError as error:
        assert str(checkpoint.path) in str(error), f"no file is named: {error}"
        return False
    check_same_vocabulary(tokenizer, tokenizer)
    for parse_special in (True, False):
        tokenizer.decode(tokenizer.encode(_TEXT, add_special=True, parse_special=parse_special))
    try:
        if template:
            prompt, _ = ChatFormat(template).render(Conversation(messages=[{"role": "user", "content": _TEXT}]))
            tokenizer.encode(prompt, add_special=False)
    except TemplateError:
        return False
    return True


def _fits_gguf(value):
    items = value if isinstance(value, list) else [value]
    whole = all(not isinstance(item, str) or item == item.encode(errors="replace").decode() for item in items)
    return whole and any(all(type(item) is kind for item in items) for kind in (str, int, float, bool))
