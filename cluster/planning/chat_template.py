"""Chooses the chat template that a server uses."""

from pathlib import Path

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.text.chat.template import ChatTemplate, TemplateError, thinking_setting
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.workers.checkpoint.documents import read_text

_BUILT_IN = {
    "chatml": (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
}
_PROBE = "Is this message in the prompt?"


def choose_template(config: Config, tokenizer: Tokenizer, own: ChatTemplate | None) -> ChatTemplate | None:
    """Return the model's own template, or the user's after checking that it renders a message."""
    variables = config.chat_template_kwargs or {}
    try:
        thinking_setting(variables)
    except TemplateError as error:
        raise ConfigError(f"--chat-template-kwargs: {error}") from None
    if path := config.chat_template_file:
        source, origin = read_text(Path(path)), f"--chat-template-file: {path}"
    elif source := config.chat_template or "":
        origin = f"--chat-template: {'the template' if '{' in source else repr(source[:80])}"
    else:
        return own
    source = _BUILT_IN.get(source.strip(), source)
    if "{" not in source:
        raise ConfigError(
            f"{origin} is neither Jinja nor a built-in template ({', '.join(_BUILT_IN)}). "
            "Drop the flag to use the model's own template, or give --chat-template-file a Jinja file"
        )
    template = ChatTemplate(source, tokenizer)
    try:
        prompt = template.render([{"role": "user", "content": _PROBE}], **variables)
    except TemplateError as error:
        raise ConfigError(f"{origin} fails on a single message: {error}") from None
    if _PROBE not in prompt:
        raise ConfigError(f"{origin} leaves the user's message out of the prompt")
    return template
