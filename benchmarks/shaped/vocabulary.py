"""A made-up vocabulary of any size."""

import itertools
import json
import string
from collections.abc import Sequence
from pathlib import Path

import gguf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
_IMAGE = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]


def _ordinary(count: int) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the tokens and merges of a byte-level BPE, in which a space and up to four letters make one token."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(byte) for byte in visible] + [chr(256 + index) for index in range(256 - len(visible))]
    spelled = (word for length in range(1, 5) for word in itertools.product(string.ascii_lowercase, repeat=length))
    words = ["\u0120" + "".join(word) for word in itertools.islice(spelled, count - 256)]
    return tokens + words, [(word[:-1], word[-1]) for word in words]


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    special = _IMAGE + _SPECIAL
    tokens, merges = _ordinary(size - len(special))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + special)
    writer.add_token_types([1] * len(tokens) + [3] * len(special))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(size - 4)
    writer.add_eos_token_id(size - 2)
    writer.add_mask_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHATML)


def save_tokenizer(folder: Path, size: int, markers: Sequence[str] = ()) -> None:
    """Write such a vocabulary as transformers saves it. `markers` are more special tokens."""
    tokens, merges = _ordinary(size - len(markers) - len(_SPECIAL))
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*markers, *_SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token=_SPECIAL[0], eos_token=_SPECIAL[2])
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | dict(chat_template=_CHATML)))
