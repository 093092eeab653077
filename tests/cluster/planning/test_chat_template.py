"""A chat template that the user gives replaces the model's own, and is checked at startup."""

import re

import pytest

from support.models import chat_templates
from support.oracles import llama_cpp
from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.chat_template import choose_template

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
CHATML = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(params=["chat_template", "chat_template_file"])
def choose(request, tmp_path):
    def chosen(text, **settings):
        (path := tmp_path / "template.jinja").write_text(text + "\n")
        given = {request.param: text if request.param == "chat_template" else path}
        return choose_template(
            Config(model="any", **given, **settings), chat_templates.template("qwen3").tokenizer, None
        )

    return chosen


def test_chatml_and_jinja_are_accepted(choose):
    assert choose("chatml").render(CHAT) == CHATML == chat_templates.template("qwen2.5").render(CHAT)
    assert choose("{{ messages[-1].content }}!").render(CHAT) == "Hi!"


def test_llama_cpps_other_names_are_refused_by_name(choose):
    names = re.findall(r'\{ "([\w.-]+)", +LLM_CHAT_TEMPLATE_', (llama_cpp.source() / "src/llama-chat.cpp").read_text())
    assert {"chatml", "llama3"} < set(names)
    for name in set(names) - {"chatml"}:
        with pytest.raises(ConfigError, match=rf"('{name}'|template.jinja) is neither Jinja nor a built-in"):
            choose(name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{{ .Prompt }}", "fails on a single message"), ("{{ prompt }}", "leaves the user's message out")],
)
def test_a_template_that_fails_or_drops_the_message_is_refused(choose, text, cause):
    with pytest.raises(ConfigError, match=cause):
        choose(text)


def test_a_thinking_switch_that_is_not_a_boolean_is_refused_at_the_start(choose):
    with pytest.raises(ConfigError, match=r"--chat-template-kwargs: `enable_thinking`.* true or false"):
        choose("chatml", chat_template_kwargs={"enable_thinking": "false"})
