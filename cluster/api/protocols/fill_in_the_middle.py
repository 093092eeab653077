"""Builds the prompt of /infill from a model's fill-in-the-middle tokens, in llama.cpp's layout."""

import functools

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.service import Service
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer

# These are the spellings of Qwen, StarCoder's descendants, DeepSeek and Code Llama.
_SPELLINGS = {
    "prefix": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<\uff5cfim\u2581begin\uff5c>", "<PRE>"),
    "suffix": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<\uff5cfim\u2581hole\uff5c>", "<SUF>"),
    "middle": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<\uff5cfim\u2581end\uff5c>", "<MID>"),
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<fim-repo>", "<REPO>"),
    "file": ("<|file_sep|>",),
}
_CHARACTERS_PER_TOKEN = 16  # Text beyond this many characters for each token of the context is dropped unread.


def infill_prompt(
    service: Service, prefix: str, prompt: str, suffix: str, extra: list[tuple[str, str]], max_tokens: int | None
) -> list[int]:
    """`extra` holds the names and texts of other files.

    What does not fit beside the reply is dropped: first the oldest extra text, then the text furthest from the gap.
    """
    tokenizer, context = service.model.tokenizer, service.engine.plan.max_model_len
    marks, longest = _marks(tokenizer), _CHARACTERS_PER_TOKEN * context
    if not all(marks[name] for name in ("prefix", "suffix", "middle")):
        raise ApiError(400, "This model has no fill-in-the-middle tokens. Use /completion.", code="no_infill")

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special=False, parse_special=False)

    start = tokenizer.special_ids[0]
    reply = context // 4 if max_tokens is None or max_tokens < 0 else max(min(max_tokens, context // 2), 1)
    room = max(context - reply - len(start) - 3, 0)
    before, after = encode(prefix[-longest:]) + encode(prompt[-longest:]), encode(suffix[:longest])
    after = after[: max(room // 4, room - len(before))]
    before = _last(before, room - len(after))
    room -= len(before) + len(after)

    others = marks["file"] + encode("filename\n") if marks["file"] else []
    for name, text in reversed(extra):
        if len(others) < room:
            title = (
                marks["file"] + encode(f"{name[-longest:]}\n") if marks["file"] else encode("\n\n--- snippet ---\n\n")
            )
            others = title + encode(text[-longest:]) + others
    others = marks["repository"] + encode("myproject\n") + others if marks["repository"] else others
    halves = [marks["prefix"] + before, marks["suffix"] + after]
    first, second = reversed(halves) if service.model.defaults.get("spm_infill") else halves
    return _last(others, room) + start + first + second + marks["middle"]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]


@functools.lru_cache(maxsize=1)
def _marks(tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Return each role's token in a list, which is empty if the model has none."""
    added = {
        tokenizer.token_bytes(token).decode(errors="replace").lstrip(" \u2581"): token
        for token in tokenizer.added_tokens
    }
    return {role: [added[each] for each in texts if each in added][:1] for role, texts in _SPELLINGS.items()}
