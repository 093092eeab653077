"""The environment variables of llama.cpp and vLLM, and llama.cpp's config.ini."""

import os

import pytest

from tandem.cluster.cli import main


@pytest.fixture
def serve(monkeypatch, tmp_path, capsys):
    """Return the config that would be served, or the refusal."""
    served = []
    monkeypatch.setattr("tandem.cluster.server.serve", served.append)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def run(line, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return capsys.readouterr().err if main(line.split()) else served.pop()

    return run


@pytest.mark.parametrize("program", ["serve", "llama-server", "vllm serve", "ds4-server"])
@pytest.mark.parametrize("variable", ["TANDEM_API_KEY", "LLAMA_API_KEY", "VLLM_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
def test_every_key_variable_guards_the_server(serve, tmp_path, program, variable):
    (tmp_path / "key").write_text("hunter2\n")
    value = str(tmp_path / "key") if variable.endswith("FILE") else "hunter2"
    for flags, key in (("", "hunter2"), ("--api-key typed", "typed")):
        config = serve(f"{program} --model m {flags}", **{variable: value})
        assert (config.read_api_key() or config.api_key.get_secret_value()) == key
        assert variable not in os.environ  # Ray's processes would inherit it.


def test_two_keys_are_refused_unless_the_program_chooses(serve):
    keys = dict(LLAMA_API_KEY="hunter2", VLLM_API_KEY="hunter3")
    refusal = serve("serve m", **keys)
    assert "LLAMA_API_KEY and VLLM_API_KEY" in refusal and "hunter" not in refusal
    assert serve("vllm serve m", **keys).api_key.get_secret_value() == "hunter3"


def test_llama_server_reads_its_variables_and_flags_win(serve):
    variables = dict(MODEL="m", CTX_SIZE="4096", N_PARALLEL="3", TOP_K="7", CACHE_PROMPT="false", REASONING="0")
    variables |= dict(NO_PREFILL_ASSISTANT="1", THINK="none", CHAT_TEMPLATE="chatml", FLASH_ATTN="true", EMBEDDINGS="0")
    line = "llama-server -c 64 --reasoning-format auto --chat-template-file t.jinja"
    config = serve(line, **{f"LLAMA_ARG_{name}": value for name, value in variables.items()})
    assert (config.model, config.ctx_size, config.parallel, config.top_k) == ("m", 64, 3, 7)
    assert config.no_cache_prompt and not config.prefill_assistant
    assert (config.chat_template, config.chat_template_file) == (None, "t.jinja")
    assert config.chat_template_kwargs == {"enable_thinking": False}
    assert serve("serve other").top_k is None


@pytest.mark.parametrize(
    ("program", "variable"),
    [
        ("llama-server", "LLAMA_ARG_SSL_KEY_FILE"),
        ("llama-server", "LLAMA_ARG_RERANKING"),
        ("llama-server", "LLAMA_ARG_CONTEXT_SHIFT"),
        ("llama-server", "LLAMA_ARG_MISSPELT"),
        ("llama-server", "MODEL_ENDPOINT"),
        ("vllm serve", "VLLM_USE_MODELSCOPE"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_refused_by_name(serve, program, variable):
    assert variable in serve(f"{program} --model owner/name", **{variable: "1"})


def test_context_shift_may_be_turned_off(serve):
    assert serve("llama-server -m m --no-context-shift").model == "m"
    assert serve("llama-server -m m", LLAMA_ARG_CONTEXT_SHIFT="0").model == "m"


def test_llama_cpps_config_file_yields_to_variables_and_flags(serve, tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    text = "version = 1\n[*]\nc = 512 ; short\n  API-Key = hunter2\ntop-k = 1\ntop-p = 0.1\ncolor = on\n[big]\nnp = 9\n"
    (tmp_path / "llama.cpp/config.ini").write_text(text)
    config = serve("llama-server -m m --top-p 0.5", LLAMA_ARG_TOP_K="2")
    assert (config.ctx_size, config.top_k, config.top_p, config.parallel) == (512, 2, 0.5, None)
    assert config.api_key.get_secret_value() == "hunter2"
