"""The pre-tokenizers that split text into words for byte-level BPE. GGUF stores only a name, `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each pattern splits the pieces that the previous one made.
    ignore_merges: bool = False  # A word in the vocabulary becomes one token, whatever the merges would give.
    add_bos: bool = False  # This applies if the file does not say.


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = "|".join([_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, r"\s+(?!\S)|\s+"])
_TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES]
)
_CASED_WORDS = (f"{_LEAD}{each}(?i:{_CONTRACTION})?" for each in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
_O200K = "|".join([*_CASED_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _SPACES])


def _words_and(number: str) -> str:
    return "|".join([f"(?i:{_CONTRACTION})", _LEAD + r"\p{L}+", number, _SYMBOLS + r"[\r\n]*", _SPACES])


_LLAMA3 = PreTokenizer((_words_and(r"\p{N}{1,3}"),), ignore_merges=True, add_bos=True)
_QWEN2 = PreTokenizer((_words_and(r"\p{N}"),))
# Combining marks count as letters.
_QWEN35 = "|".join(
    [f"(?i:{_CONTRACTION})", _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
)
# DeepSeek splits off digits, then CJK characters, then words. One ASCII mark may start a word of ASCII letters.
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*"
_DEEPSEEK = PreTokenizer((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", "|".join([*_DEEPSEEK_WORDS, _SPACES])))

PRE_TOKENIZERS = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "falcon3"], _LLAMA3),
    **dict.fromkeys(["dbrx", "smaug-bpe"], PreTokenizer(_LLAMA3.patterns)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen", "megrez"], _QWEN2),
    "qwen35": PreTokenizer((_QWEN35,)),
    **dict.fromkeys(["deepseek-v3", "joyai-llm"], _DEEPSEEK),
    **dict.fromkeys(["smollm", "refact"], PreTokenizer((r"\p{N}", _GPT2))),
    "gpt-4o": PreTokenizer((_O200K,)),
    "gpt-2": PreTokenizer((_GPT2,)),
    **dict.fromkeys(["tekken", "pixtral"], PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True)),
}
