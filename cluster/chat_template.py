"""Chooses the chat template that a server uses."""

from pathlib import Path

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.text.template import ChatTemplate, TemplateError
from tandem.cluster.text.tokenizer import Tokenizer
from tandem.workers.checkpoint.documents import read_text


def choose_template(config: Config, own: ChatTemplate | None, tokenizer: Tokenizer) -> ChatTemplate | None:
    """Return the model's own template, unless the user gives another."""
    if (path := config.chat_template_file) is None:
        return own
    template = ChatTemplate(read_text(Path(path)), tokenizer)
    try:
        template.render([{"role": "user", "content": "Hello"}])
    except TemplateError as error:
        raise ConfigError(f"--chat-template-file: {path} fails on a single message: {error}") from None
    return template
