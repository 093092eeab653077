"""Each family's real chat template, over a small vocabulary that has its markers as single tokens."""

import functools
from dataclasses import dataclass

import tokenizers
from tokenizers import AddedToken

from support.models.tiny import tiny_model
from support.oracles import llama_cpp
from tandem.cluster.text.chat.dialects import chat_format_for
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.cluster.text.tokenizer.vocabulary import Vocabulary, byte_level_piece

_QWEN = ("<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>")
_GEMMA = ("<turn|>", "<|tool_response>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
_DEEPSEEK = ("<\uff5cend\u2581of\u2581sentence\uff5c>", "<think>", "</think>", "\uff5cDSML\uff5c")


@dataclass(frozen=True)
class Family:
    file: str
    markers: tuple  # The first one ends a turn.
    reasons: bool = True
    parallel: bool = True


FAMILIES = {
    "llama3.1": Family("meta-llama-Llama-3.1-8B-Instruct", ("<|eot_id|>",), reasons=False, parallel=False),
    "llama3.2": Family("meta-llama-Llama-3.2-3B-Instruct", ("<|eot_id|>",), reasons=False, parallel=False),
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", (_QWEN[0], *_QWEN[3:]), reasons=False),
    "qwen3": Family("Qwen-Qwen3-0.6B", _QWEN),
    "qwen3-coder": Family("Qwen3-Coder", (_QWEN[0], *_QWEN[3:]), reasons=False),
    "qwen3.5": Family("Qwen3.5-4B", _QWEN),
    "gemma4": Family("google-gemma-4-31B-it", _GEMMA),
    "deepseek4": Family("deepseek-ai-DeepSeek-V4", _DEEPSEEK),
    "deepseek4-0731": Family("deepseek-ai-DeepSeek-V4-Flash-0731", _DEEPSEEK),
}
ONE_PER_PARSER = ("llama3.1", "qwen3", "qwen3.5", "gemma4", "deepseek4")
# Its turn is several messages, so it has tests of its own.
_HARMONY = ("<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
ALL_FAMILIES = FAMILIES | {"gpt-oss": Family("openai-gpt-oss-120b", _HARMONY, parallel=False)}


def source(name):
    text = (llama_cpp.source() / f"models/templates/{ALL_FAMILIES[name].file}.jinja").read_text()
    return text.replace("strftime_now(", "(")  # The prompt must not change at midnight.


@functools.cache
def template(name):
    """The markers are control tokens, which is the harder case: plain decoding would drop them."""
    encoder = tokenizers.Tokenizer.from_file(str(tiny_model("qwen3", 2).hf / "tokenizer.json"))
    encoder.add_special_tokens([AddedToken(text, normalized=False) for text in ALL_FAMILIES[name].markers])
    pieces = [byte_level_piece(encoder.id_to_token(token)) for token in range(encoder.get_vocab_size())]
    tokenizer = Tokenizer(Vocabulary(encoder, pieces, [], [], set(), {"bos_token": ""}, add_space_prefix=False))
    return ChatTemplate(source(name), tokenizer)


@functools.cache
def chat_format(name):
    return chat_format_for(template(name))


def reply_tokens(name, tools, reasoning="", content="", calls=()):
    """Return the tokens of the model's turn after a question, as its template writes it, up to the stop token."""
    own, question = template(name), {"role": "user", "content": "?"}
    entries = [{"type": "function", "function": {"name": tool, "arguments": given}} for tool, given in calls]
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": entries or None}
    variables = {"tools": tools, "enable_thinking": True}
    prompt = own.render([question], **variables)
    whole = own.render([question, turn], add_generation_prompt=False, **variables)
    assert whole.startswith(prompt)
    tokens = own.tokenizer.encode(whole.removeprefix(prompt), add_special=False)
    return tokens[: 1 + next(index for index, token in enumerate(tokens) if token in own.tokenizer.stop_tokens)]
