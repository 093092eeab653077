"""Fuzzes command lines, `--gpus`, vLLM's `--config` file, Serve configs and the key file."""

import contextlib
import json
import shlex
import tempfile
from pathlib import Path
from unittest import mock

from fuzz.mutation import parsed, spelled
from tandem.cluster.cli.serve_config import read_serve_config
from tandem.cluster.config import AppConfig, Config, ServerConfig
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags import ds4, llama_cpp, vllm
from tandem.cluster.flags.parser import flag_of, parse_command_line
from tandem.cluster.planning.gpu_specs import budgets_without_ray, parse_gpus
from tandem.placement.schema.options import PlanRefused
from tandem.workers.checkpoint.base import CheckpointError

WORDS = [spelling for dialect in (llama_cpp, vllm, ds4) for rule in dialect.RULES for spelling in rule.spellings]
WORDS += [word for name in ServerConfig.model_fields for word in (name, flag_of(name), *ServerConfig.aliases(name))]
WORDS += [
    "16GB",
    "2x16g",
    "32k",
    "1.5m",
    "-1",
    "auto",
    "none",
    ",",
    "=",
    "\u2013",
    "&a [*a]",
    "2001-13-45",
    "!!set",
    ": ",
]

_SCRATCH = tempfile.TemporaryDirectory(prefix="fuzz-")
_FILE = Path(_SCRATCH.name) / "file"
_LINES = [
    "-m m.gguf -md d.gguf -c 32k --device CUDA0,CUDA1 --device-memory 2x15.5GiB -ts 3,2 --port 80 --temp 0.5",
    "llama-server -hf a/b -hff c.gguf -ngl 99 -sm none -mg 1 -ctk q5_0 -ctv f16 -np -1 --spec-type ngram-mod",
    """llama-server -m m -a x,y --api-key k --chat-template-kwargs '{"a": 1}' -rea off --cors-origins * -s 1""",
    """vllm serve a/b --max-model-len 1.5k -sc '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3}'""",
    """vllm serve --config file -tp 2 --override-generation-config '{"temperature": 1}' -sc.method=ngram""",
    "ds4-server --ctx 8k --batched-session 2 --gpu-devices 0,1 --gpu-vram 20,20 --cuda-tensor-parallel --mtp d.gguf",
    "-m m --device cuda:0@10.0.0.2,CUDA1 --replicas 2 --dense-weights split",
]
_YAML = "model: m\nmax-model-len: 8192\nserved-model-name: [a, b]\nenforce_eager: true\nsc: {method: ngram}\n"
_ARGS = {"model": "~/m", "ctx_size": "8k", "device": ["cpu:0"], "device_memory": "1g", "listen": "[::1]:80", "top_k": 4}
_ARGS |= {"tensor_split": [1], "cors_origins": ["*"], "chat_template_kwargs": '{"a": 1}', "spec_type": "ngram"}
_APPLICATION = {"import_path": "tandem.cluster.app:build", "args": _ARGS}
_OTHERS = [
    {"args": _ARGS},
    {"file": "key\r\n"},
    {"gpus": "2x96GiB:1792GB/s:nvlink=a,24g:pcie3x4+2x48GiB"},
    {"deploy": True, "file": {"http_options": {"host": "127.0.0.1", "port": 8000}, "applications": [_APPLICATION]}},
    {"deploy": True, "file": "applications:\n  - import_path: tandem.cluster.app:build\n    args:\n      model: m\n"},
]


def seeds():
    lines = [{"words": shlex.split(line)} for line in _LINES]
    lines[4]["file"] = _YAML.replace("sc:", "speculative-config:")
    return spelled([*lines, *_OTHERS])


def run(data):
    if (case := parsed(data)) is None:
        return False
    if "file" in case:
        _FILE.unlink(missing_ok=True)
        text = case["file"] if isinstance(case["file"], str) else json.dumps(case["file"])
        _FILE.write_bytes(text.encode(errors="surrogatepass"))
    with contextlib.suppress(ConfigError, CheckpointError, PlanRefused):
        if isinstance(case.get("words"), list):
            _use(_from_words([str(word) for word in case["words"]]))
        elif isinstance(case.get("args"), dict):
            _use(AppConfig.parse(case["args"]))
        elif isinstance(case.get("gpus"), str):
            _describe(case["gpus"])
        elif case.get("deploy"):
            proxy = read_serve_config(str(_FILE))["http_options"]
            assert isinstance(proxy["host"], str) and 0 < proxy["port"] < 2**16
        else:
            Config(model="m", api_key_file=str(_FILE)).read_api_key()
        return True
    return False


def _from_words(words):
    # A shell passes no NUL, and bytes that are not UTF-8 arrive as these surrogates.
    words = [word.replace("\0", "").encode(errors="surrogatepass").decode(errors="surrogateescape") for word in words]
    words_of_file = vllm.words_of_file
    with mock.patch.object(vllm, "words_of_file", lambda _: words_of_file(str(_FILE))):  # No other file is read.
        return ServerConfig.parse(parse_command_line(words).settings, flag_of)


def _describe(gpus):
    try:
        machines = parse_gpus(gpus)
    except ValueError as error:
        assert type(error) is ValueError and "invalid literal" not in str(error)
        raise ConfigError from error
    assert budgets_without_ray(Config(model="m"), machines)


def _use(config):
    """`tandem serve` hands its settings on to the replica, which must take them as they are."""
    assert config.model_name is not None and config.request_defaults is not None
    settings = {name: getattr(config, name) for name in Config.model_fields}
    try:
        again = AppConfig.parse(settings)
    except ConfigError as error:
        raise AssertionError(f"settings that were accepted are refused: {error}") from None
    assert again.device_memory == config.device_memory and again.ctx_size == config.ctx_size
