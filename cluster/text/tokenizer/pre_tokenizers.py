"""How each byte-level BPE family cuts text into words. GGUF stores only a name, `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts what the one before left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # where the file does not say


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = "|".join([_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, r"\s+(?!\S)|\s+"])
_TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES]
)


def _words_and(number: str) -> str:
    return "|".join([f"(?i:{_CONTRACTION})", _LEAD + r"\p{L}+", number, _SYMBOLS + r"[\r\n]*", _SPACES])


_LLAMA3 = Splitting((_words_and(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)
_QWEN2 = Splitting((_words_and(r"\p{N}"),))
# Combining marks count as letters.
_QWEN35 = "|".join(
    [f"(?i:{_CONTRACTION})", _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
)
# Digits first, then Chinese characters and kana, then words. One ASCII mark may lead a word of ASCII letters.
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*"
_DEEPSEEK = Splitting((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", "|".join([*_DEEPSEEK_WORDS, _SPACES])))

SPLITTINGS = {
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "falcon3": _LLAMA3,
    "dbrx": Splitting(_LLAMA3.patterns),
    "smaug-bpe": Splitting(_LLAMA3.patterns),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "megrez": _QWEN2,
    "qwen35": Splitting((_QWEN35,)),
    "deepseek-v3": _DEEPSEEK,
    "joyai-llm": _DEEPSEEK,
    "smollm": Splitting((r"\p{N}", _GPT2)),
    "refact": Splitting((r"\p{N}", _GPT2)),
    "gpt-2": Splitting((_GPT2,)),
    **dict.fromkeys(["tekken", "pixtral"], Splitting((_TEKKEN,), whole_words=True, adds_bos=True)),
}
