"""The request fields of OpenAI, llama.cpp and vLLM that change the output, but that a route may not implement.

A route refuses such a field unless its value is neutral. Ignoring it would silently give another output.
"""

from typing import Any

# Each field lists the values at which it changes nothing. Null and empty values never change anything.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "functions": (),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "suffix": (),
    "best_of": (1,),
    # Only some routes have these.
    "n_cmpl": (1,),
    "stop": (),
    "echo": (False,),
    "response_format": ({"type": "text"},),
    "add_special_tokens": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "reasoning_budget_tokens": (),
    "thinking_budget_tokens": (),
    "thinking_token_budget": (),
    "reasoning_format": ("auto", "deepseek", "none"),  # Only a conversation has reasoning to parse.
    "prompt_logprobs": (),
    "json_schema": (),
    "n_indent": (0,),
    "n_probs": (0,),
    "t_max_predict_ms": (0,),
    # These are llama.cpp's fields.
    "grammar": (),
    "lora": (),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (0,),
    "adaptive_target": (),
    "min_keep": (0, 1),
    "post_sampling_probs": (False,),
    "preserved_tokens": (),
    "parse_tool_calls": (True,),
    # These are vLLM's fields.
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "allowed_token_ids": (),
    "bad_words": (),
    "repetition_detection": (),
    "include_reasoning": (True,),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "logprob_token_ids": (),
    "return_tokens_as_token_ids": (False,),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "chat_template": (),
    "documents": (),
    "previous_input_messages": (),
    "vllm_xargs": (),
    # These fields of the Responses API need stored state.
    "previous_response_id": (),
    "conversation": (),
    "background": (False,),
}
_OFF_IF_NEGATIVE = (
    "dynatemp_range",
    "top_n_sigma",
    "adaptive_target",
    "t_max_predict_ms",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
    "truncate_prompt_tokens",  # -1 cuts only a prompt that is too long, and such a prompt gets an error.
)


def is_neutral(name: str, value: Any) -> bool:
    if name in _OFF_IF_NEGATIVE and isinstance(value, int | float) and value < 0:
        return True
    return value in (None, "", [], {}, *NEUTRAL_VALUES[name])
