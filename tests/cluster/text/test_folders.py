"""The tokenizers and templates of Gemma 4's and DeepSeek-V4's folders must act as those of their GGUF files do."""

import json
import shutil

import pytest
from tokenizers import AddedToken, decoders

from support.models import chat_templates
from support.models.deepseek import tiny_deepseek
from support.models.releases import as_released
from support.models.tiny import tiny_model
from support.oracles import deepseek_text, llama_cpp
from tandem.cluster.text.chat.chat_format import ChatFormat, Conversation
from tandem.cluster.text.chat.history import tool_call_entry
from tandem.cluster.text.chat.template import load_template
from tandem.cluster.text.tokenizer.gguf_vocabulary import gguf_vocabulary
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.gemma4 import Gemma4ToolParser
from tandem.workers.sources.opening import open_checkpoint


def assert_same_tokenizer(ours, converted):
    assert ours.stop_tokens == converted.stop_tokens
    assert ours.visible_pieces() == converted.visible_pieces()[: ours.size]
    text = "".join(converted.decode([token], keep_special=True) + " a\n" for token in sorted(converted.added_tokens))
    for parse_special in (False, True):
        options = dict(add_special=True, parse_special=parse_special)
        assert ours.encode(text, **options) == converted.encode(text, **options)


@pytest.mark.slow
def test_gemmas_folder_has_a_bos_its_stop_tokens_and_visible_markup(tmp_path):
    """As in Google's first folders, all the markup is special and the post-processor adds no BOS."""
    converted = open_checkpoint(llama_cpp.vocabulary("gemma-4"))
    encoder, folder = gguf_vocabulary(converted).encoder, tmp_path / "model"
    added = encoder.get_added_tokens_decoder().values()
    encoder.add_special_tokens([AddedToken(token.content, normalized=False, special=True) for token in added])
    encoder.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    shutil.copytree(as_released(tiny_model("gemma4moe")), folder)
    encoder.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<bos>", "eos_token": "<eos>"}')
    (folder / "chat_template.jinja").write_text(chat_templates.source("gemma4"))

    ours = load_tokenizer(checkpoint := open_checkpoint(folder))
    assert_same_tokenizer(ours, load_tokenizer(converted))
    chat_format = ChatFormat(load_template(checkpoint, ours))
    assert isinstance(chat_format.tool_parser, Gemma4ToolParser) and chat_format.reasoning.start_tag == "<|channel>"


@pytest.mark.external
def test_deepseeks_real_tokenizer_is_read_as_the_converter_reads_it(tmp_path):
    folder = shutil.copytree(tiny_deepseek().hf, tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(deepseek_text.tokenizer_json().with_name(name), folder)
    assert_same_tokenizer(*(load_tokenizer(open_checkpoint(path)) for path in (folder, deepseek_text.vocabulary())))


def says(role, content, **more):
    return {"role": role, "content": content, **more}


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = (Tool("forecast", "<\u5929>, \u00e9", SCHEMA), Tool("tides", "When.", SCHEMA))
CALLS = [tool_call_entry("a", "forecast", {"city": 'Z "H"\n', "near": [1.5, None]}), tool_call_entry("b", "tides", {})]
SYSTEM, QUESTION = says("system", "Be brief."), says("user", "Rain?")
ANSWER = says("assistant", "Wet.", reasoning_content="So.")
CALLING = [
    says("assistant", "Let me see.", reasoning_content="Look.", tool_calls=CALLS),
    says("tool", "rain", tool_call_id="a"),
    says("tool", "low", tool_call_id="b"),
]
CONVERSATIONS = [
    dict(messages=[QUESTION]),
    dict(messages=[SYSTEM, SYSTEM, QUESTION, ANSWER, SYSTEM, QUESTION, QUESTION]),
    dict(messages=[QUESTION, ANSWER, QUESTION, says("assistant", "Dry.")], variables={"drop_thinking": False}),
    dict(messages=[QUESTION, ANSWER, QUESTION, ANSWER]),
    dict(messages=[QUESTION, *CALLING], tools=TOOLS),
    dict(messages=[SYSTEM, QUESTION, *CALLING, ANSWER, QUESTION]),
    dict(messages=[SYSTEM, QUESTION, ANSWER, QUESTION], tools=TOOLS, schema=SCHEMA),
]


@pytest.mark.parametrize(("name", "keys"), [("deepseek4", {}), ("deepseek4-0731", {"dspark_block_size": 5})])
def test_deepseeks_built_in_template_writes_the_prompts_of_llama_cpps(name, keys, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(tiny_deepseek().hf / "model.safetensors")
    config = json.loads((tiny_deepseek().hf / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | keys))
    theirs = chat_templates.chat_format(name)
    ours = ChatFormat(load_template(open_checkpoint(tmp_path), chat_templates.template(name).tokenizer))
    for fields in CONVERSATIONS:
        for effort in (None, "none", "low", "medium", "high", "xhigh", "max"):
            conversation = Conversation(**fields, allowed_tools=fields.get("tools", ()), effort=effort)
            assert ours.render(conversation) == theirs.render(conversation), (fields, effort)
