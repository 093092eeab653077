"""Chooses between the two kinds of chat format: one turn with tags inside it, and Harmony's series of messages."""

from tandem.cluster.text.chat.chat_format import ChatFormat
from tandem.cluster.text.chat.harmony.format import HarmonyFormat
from tandem.cluster.text.chat.harmony.output import ANALYSIS, FINAL, HarmonyOutputParser, HarmonySpec
from tandem.cluster.text.chat.output_parser import OutputParser
from tandem.cluster.text.chat.output_spec import OutputSpec
from tandem.cluster.text.chat.template import ChatTemplate


def chat_format_for(template: ChatTemplate) -> ChatFormat:
    is_harmony = ANALYSIS in template.source and FINAL in template.source
    return HarmonyFormat(template) if is_harmony else ChatFormat(template)


def output_parser_for(spec: OutputSpec) -> OutputParser:
    return HarmonyOutputParser(spec) if isinstance(spec, HarmonySpec) else OutputParser(spec)
