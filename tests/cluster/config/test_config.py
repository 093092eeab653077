"""Parsing and validation of the settings."""

import re
from pathlib import Path

import pytest

from tandem.cluster.config import AppConfig, Config, ServerConfig
from tandem.cluster.deployments.ports import exposure_warnings
from tandem.cluster.errors import ConfigError
from tandem.workers.checkpoint.documents import read_text

GIB = 2**30


def parse(**settings):
    return Config.parse({"model": "m.gguf"} | settings)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("device_memory", "16GB", (16 * GIB,)),
        ("device_memory", "15.5GiB", (31 * GIB // 2,)),
        ("device_memory", " 16 g, 512M ", (16 * GIB, 2**29)),
        ("device_memory", "2X8gib,4gb", (8 * GIB, 8 * GIB, 4 * GIB)),
        ("device_memory", ["8g", 4 * GIB], (8 * GIB, 4 * GIB)),
        ("ctx_size", "32k", 32768),
        ("ctx_size", "1.5K", 1536),
        ("ctx_size", "32,768", 32768),
        ("ctx_size", 4096, 4096),
        ("device", "CUDA0, cuda:1", ("cuda:0", "cuda:1")),
        ("device", "CPU", ("cpu:0",)),
        ("device", ["cuda:0", "cuda:0"], ("cuda:0", "cuda:0")),
        ("tensor_split", "3/1.5", (3, 1.5)),
        ("split_mode", "Tensor", "tensor"),
        ("cache_type_k", "FP16", "f16"),
        ("cache_type_k", "Q4_0", "q4_0"),
        ("alias", 7, "7"),
        ("cors_origins", "https://Chat.example/, localhost", ("https://chat.example", "localhost")),
        ("cors_origins", '["*", "http://[::1]:3000"]', ("*", "http://[::1]:3000")),
        ("cors_origins", "http://[::1]", ("http://[::1]",)),
    ],
)
def test_values_are_accepted_as_people_write_them(name, typed, meant):
    assert getattr(parse(**{name: typed}), name) == meant


def test_a_tilde_is_the_users_home_also_where_ray_has_its_own(monkeypatch):
    assert parse(model="~/m.gguf").model == f"{Path.home()}/m.gguf"
    monkeypatch.setenv("TANDEM_USER_HOME", "/home/someone")
    assert parse(model="~/m.gguf").model == "/home/someone/m.gguf"


def test_args_take_vllms_names():
    config = parse(max_num_seqs="8", served_model_name="mine", **{"max-model-len": "2k"})
    assert (config.parallel, config.model_name, config.max_model_len) == (8, "mine", 2048)


def test_names_take_any_case_and_a_host_its_brackets():
    config = ServerConfig.parse({"Model": "m", "MAX-NUM-SEQS ": 3, "host": " [::1]"})
    assert (config.model, config.parallel, config.host) == ("m", 3, "::1")


def test_a_key_that_no_client_could_send_is_refused(tmp_path):
    (tmp_path / "key").write_bytes("clé".encode("cp1252"))
    with pytest.raises(ConfigError, match="in UTF-8"):
        parse(api_key_file=tmp_path / "key").read_api_key()
    with pytest.raises(ConfigError, match="one line"):
        ServerConfig.parse({"model": "m", "api_key": "a\nb"})


@pytest.mark.parametrize(
    ("host", "warned"), [("0.0.0.0", 1), ("::", 1), ("192.0.2.1", 1), ("127.0.0.1", 0), ("::1", 0), ("localhost", 0)]
)
def test_listening_beyond_loopback_warns_unless_there_is_a_key(host, warned):
    settings = {"model": "m", "listen": (host, 8000)}
    assert len(exposure_warnings(AppConfig.parse(settings), behind_proxy=False)) == warned
    assert exposure_warnings(AppConfig.parse(settings | {"api_key_file": "key"}), behind_proxy=False) == []


def test_a_model_is_named_after_its_file_or_repository():
    assert parse(model="/models/big.gguf").model_name == "big.gguf"
    assert parse(model="/models/big/").model_name == "big"
    assert parse(model="owner/big:Q8_0").model_name == "owner/big:Q8_0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spec_type": "guess"}, "'guess' is unknown"),
        ({"cache_type_v": "q5_1"}, "q5_1"),
        ({"cache_type_k": "f16", "cache_type_v": "f32"}, "must be the same"),
        ({"device_memory": "16"}, "needs a unit, as in 16GiB"),
        ({"device_memory": "-1g"}, "is not a size"),
        ({"device_memory": "9" * 400 + "g"}, "is not a size"),
        ({"device_memory": "16k"}, "needs a larger unit, as in 16GiB"),
        ({"ctx_size": "4t"}, "ctx_size: it should be less than"),
        ({"model": None}, "model: it is empty"),
        ({"model": ["a", "b"]}, "model: it should be text, not a list"),
        ({"model": "a\0b"}, "one line of UTF-8"),
        ({"alias": "caf\udce9"}, "one line of UTF-8"),
        ({"ctx_size": "8gb"}, "is not a whole number"),
        ({"parallel": 0}, "parallel: it should be greater than or equal to 1"),
        ({"tensor_split": "1,nan"}, "tensor_split"),
        ({"device": "gpu0"}, "'gpu0' is not a device"),
        ({"device": ""}, "device: the list is empty"),
        ({"device": "cpu:0,cuda:0"}, "cannot mix"),
        ({"device": "cpu:0,cpu:1,cpu:2", "replicas": 2}, "which 2 replicas cannot divide equally"),
        ({"device": "cuda:0,cuda:0", "data_parallel_size": 2}, "gives cuda:0 to more than one replica"),
        ({"model_draft": "d", "device_draft": "cuda:0", "replicas": 2}, "several replicas cannot share"),
        ({"spec_type": "draft-simple"}, "needs --model-draft"),
        ({"spec_type": "ngram", "model_draft": "d"}, "does not use --model-draft"),
        ({"draft_inline": True}, "need --model-draft"),
        ({"spec_synth_len": 2}, "needs a drafter"),
        ({"model_draft": "d", "spec_draft_n_min": 3, "spec_draft_n_max": 2}, "is above"),
        ({"parallel": 2, "max_num_seqs": 3}, "given twice"),
        ({"cors_origins": "chat.example"}, "'chat.example' is not an origin"),
        ({"paralel": 2}, "paralel: no such setting"),
    ],
)
def test_refusals_name_the_cause(settings, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse(**settings)


def test_serve_args_refuse_the_key_without_repeating_it():
    with pytest.raises(ConfigError, match="api_key_file") as refusal:
        AppConfig.parse({"model": "m", "api_key": "hunter2"})
    assert "hunter2" not in str(refusal.value)
    assert "hunter2" not in repr(ServerConfig(model="m", api_key="hunter2"))
    with pytest.raises(ConfigError, match="http_options"):
        AppConfig.parse({"model": "m", "port": 8000})


def test_an_empty_key_never_means_no_key(tmp_path):
    with pytest.raises(ConfigError, match="is empty"):
        ServerConfig.parse({"model": "m", "api_key": ""})
    (tmp_path / "key").write_text("\n")
    with pytest.raises(ConfigError, match="one key on one line"):
        parse(api_key_file=tmp_path / "key").read_api_key()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["secret\r\n", "# the team's key\n\nsecret\n"])
def test_a_key_file_is_read_as_editors_save_it(tmp_path, encoding, text):
    (tmp_path / "key").write_bytes(f"\N{BYTE ORDER MARK}{text}".encode(encoding))
    assert parse(api_key_file=tmp_path / "key").read_api_key() == "secret"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "t.jinja").write_text("{{ é }}\nb", encoding, newline="\r\n")
    assert read_text(tmp_path / "t.jinja") == "{{ é }}\nb"


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[3] / "docs/guide/configuration.md").read_text()
    for name in ServerConfig.model_fields:
        for flag in (f"--{name.replace('_', '-')}", *ServerConfig.aliases(name)):
            assert f"`{flag}`" in manual
