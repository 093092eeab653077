"""Embeddings through the official client, for a model that is saved as Qwen3-Embedding is."""

import json
import shutil
import subprocess
import sys

import openai
import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import AutoModel, AutoTokenizer

from support.engines.engine import start_engine
from support.oracles import llama_cpp
from support.servers.api import serving
from tandem.cluster.config import Config
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.generation_config import request_defaults
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.opening import open_checkpoint

TEXTS = ["ba", "What is the capital of China? 北京", "ba c " * 60]
MODULES = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]


def write_modules(folder, modules, **pooling):
    listed = [
        dict(idx=i, path=path, type=f"sentence_transformers.models.{kind}") for i, (path, kind) in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    """It has no LM head, its tensors have no `model.` prefix, and its tokenizer ends every text with a token."""
    folder = tmp_path_factory.mktemp("embedding")
    shutil.copytree(model.hf, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
    AutoModel.from_pretrained(model.hf).save_pretrained(folder)
    shutil.copy(model.hf / "config.json", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_modules(folder, MODULES, pooling_mode_mean_tokens=False, pooling_mode_lasttoken=True, include_prompt=True)
    return folder


def expected(folder, text, dimensions=None, **options):
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", **options).input_ids
    assert tokens[0, -1] == 1
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(folder)(tokens).last_hidden_state[0, -1, :dimensions]
    return pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-4)


def settings(path, line="m"):
    return request_defaults(Config.parse(parse_command_line(line.split()).settings), open_checkpoint(path))


@pytest.mark.parametrize("container", ["folder", pytest.param("gguf", marks=pytest.mark.slow)])
def test_embeddings_match_transformers(folder, tmp_path, container):
    path = folder if container == "folder" else tmp_path / "model.gguf"
    if container == "gguf":  # The converter knows a tokenizer by a hash, which the tiny one lacks.
        script = "import sys, runpy, conversion.base as b; b.TextModel.get_vocab_base_pre = lambda *a: 'qwen2'; "
        script += "runpy.run_path('convert_hf_to_gguf.py', run_name='__main__')"
        options = [folder, "--outtype", "f32", "--outfile", path]
        subprocess.run([sys.executable, "-c", script, *options], check=True, cwd=llama_cpp.source())
    with start_engine(path) as engine, serving(engine.plan, engine.channel, defaults=settings(path)) as api:
        answer = api.client.embeddings.create(model="m", input=TEXTS)
        assert [each.embedding for each in answer.data] == [expected(folder, text) for text in TEXTS]
        assert answer.usage.prompt_tokens == sum(map(len, AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids))
        cut = dict(dimensions=16, encoding_format="float", extra_body={"truncate_prompt_tokens": 9})
        (short,) = api.client.embeddings.create(model="m", input=TEXTS[2], **cut).data
        assert short.embedding == expected(folder, TEXTS[2], 16, truncation=True, max_length=9)
        (native,) = api.http.post("/embedding", json={"content": "ba", "embd_normalize": 1}).json()
        assert sum(map(abs, native["embedding"][0])) == pytest.approx(1)
        for fields, message in [
            (dict(input="ba", dimensions=9999), "dimensions"),
            (dict(input=[[512]]), "vocabulary"),
            (dict(input=[]), "empty"),
            (dict(input="ba c " * 999), "maximum context length"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                api.client.embeddings.create(model="m", **fields)
        if container == "folder":
            assert api.http.post("/v1/completions", json={"prompt": "ba"}).json()["error"]["code"] == "embeddings_only"


@pytest.mark.parametrize(
    ("line", "pooling"),
    [
        ("m", None),
        ("llama-server -m m --embedding", "last"),
        ("llama-server -m m --embeddings --pooling mean", "mean"),
        ("vllm serve m --task embed", "last"),
        ('vllm serve m --runner pooling --pooler-config {"pooling_type":"CLS"}', "cls"),
    ],
)
def test_flags_choose_the_pooling_of_any_model(model, line, pooling):
    assert settings(model.gguf, line).get("pooling") == pooling


def test_a_model_without_a_pooling_names_the_flag(api):
    assert "--embeddings" in api.http.post("/v1/embeddings", json={"input": "ba"}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("modules", "pooling", "message"),
    [
        ([*MODULES, ("3_Dense", "Dense")], {"pooling_mode": "mean"}, "'Dense' is not supported"),
        (MODULES, {"pooling_mode_weightedmean_tokens": True}, "'weightedmean_tokens' is not supported"),
        (MODULES[:1], {}, "no lm_head.weight"),
    ],
)
def test_a_folder_that_embeds_in_another_way_is_refused(folder, tmp_path, modules, pooling, message):
    write_modules(shutil.copytree(folder, tmp_path / "copy"), modules, **pooling)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path / "copy")
