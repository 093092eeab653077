"""A made-up vocabulary of any size."""

import itertools
import string

import gguf

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Write a byte-level BPE vocabulary in which a space and up to four letters make one token."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(byte) for byte in visible] + [chr(256 + index) for index in range(256 - len(visible))]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
    spelled = (word for length in range(1, 5) for word in itertools.product(string.ascii_lowercase, repeat=length))
    words = ["\u0120" + "".join(word) for word in itertools.islice(spelled, size - 256 - len(special))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + words + special)
    writer.add_token_types([1] * (size - len(special)) + [3] * len(special))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - 4)
    writer.add_eos_token_id(size - 2)
    writer.add_mask_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHATML)
