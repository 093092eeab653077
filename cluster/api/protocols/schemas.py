"""The types of the response bodies, for /openapi.json. The routes build plain dicts, and a test checks them."""

from typing import Any, Literal, NotRequired, TypedDict


class ErrorDetail(TypedDict):
    message: str
    type: str
    code: str | None
    param: NotRequired[str | None]
    n_prompt_tokens: NotRequired[int]
    n_ctx: NotRequired[int]


class Error(TypedDict):
    type: NotRequired[Literal["error"]]  # Only Anthropic's routes have this key.
    error: ErrorDetail


class Timings(TypedDict):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class _GenerationResponse(TypedDict):
    id: str
    model: str
    timings: Timings


class _Choice(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: NotRequired[list[int]]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedToken(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


class TextChoice(_Choice):
    text: str
    logprobs: TextLogprobs | None
    prompt_logprobs: NotRequired[list[dict[str, RankedToken] | None]]


class Completion(_GenerationResponse):
    object: Literal["text_completion"]
    created: int
    choices: list[TextChoice]
    usage: Usage


class ScoredToken(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(ScoredToken):
    top_logprobs: list[ScoredToken]


class ChatLogprobs(TypedDict):
    content: list[ChosenToken]
    refusal: None


class FunctionCall(TypedDict):
    name: str
    arguments: str


class CustomCall(TypedDict):
    name: str
    input: str


class ToolCallOutput(TypedDict):
    id: str
    type: Literal["function", "custom"]
    function: NotRequired[FunctionCall]
    custom: NotRequired[CustomCall]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCallOutput]]


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    drafted: NotRequired[list[bool]]


class ChatCompletion(_GenerationResponse):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: NotRequired[list[dict[str, RankedToken] | None]]


class OutputItem(TypedDict):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"]
    status: Literal["completed", "incomplete"]
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[dict[str, Any]]]
    summary: NotRequired[list[Any]]
    call_id: NotRequired[str]
    namespace: NotRequired[str]
    name: NotRequired[str]
    arguments: NotRequired[str | dict[str, Any]]  # A tool search has an object here.
    execution: NotRequired[Literal["client"]]
    input: NotRequired[str]


class ResponseUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class ModelResponse(_GenerationResponse):
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    error: None
    store: bool
    output: list[OutputItem]
    usage: ResponseUsage
    # The remaining keys echo the request.
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: dict[str, Any]
    temperature: float
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_p: float


class MessageBlock(TypedDict):
    type: Literal["text", "thinking", "tool_use"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[dict[str, Any]]


class TokenCount(TypedDict):
    input_tokens: int


class MessageUsage(TokenCount):
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageResponse(_GenerationResponse):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[MessageBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage


class ModelState(TypedDict):
    value: Literal["unloaded", "loading", "loaded", "unloading", "sleeping"]
    failed: NotRequired[bool]
    error: NotRequired[str]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    type: Literal["model"]
    display_name: str
    created_at: str
    aliases: list[str]
    status: ModelState
    max_input_tokens: NotRequired[int]
    max_model_len: NotRequired[int]
    meta: NotRequired[dict[str, int]]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Embedding]
    usage: dict[str, int]


class NativeEmbedding(TypedDict):
    index: int
    embedding: list[list[float]]


class NativeCompletion(TypedDict, total=False):
    """With `response_fields`, it has only those keys."""

    index: int
    content: str
    tokens: list[int]
    stop: bool
    id_slot: int
    model: str
    prompt: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    generation_settings: dict[str, Any]
    has_new_line: bool
    truncated: bool
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    timings: Timings
    completion_probabilities: list[dict[str, Any]]


class DefaultSettings(TypedDict):
    params: dict[str, Any]
    n_ctx: int


class Props(TypedDict):
    default_generation_settings: DefaultSettings
    total_slots: int
    model_alias: str
    model_path: str
    modalities: dict[str, bool]
    chat_template: str
    bos_token: str
    eos_token: str
    is_sleeping: bool


class AppliedTemplate(TypedDict):
    prompt: str


class Tokenized(TypedDict):
    tokens: list[int]


class Detokenized(TypedDict):
    content: str


class Health(TypedDict):
    status: Literal["ok"]
