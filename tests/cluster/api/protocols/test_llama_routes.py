"""llama.cpp's /completion, /infill, /props and /apply-template."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest

from support.engines.engine import plan_for, start_engine
from support.models.gguf_files import with_keys
from support.oracles import llama_cpp
from support.servers.api import Script, events, serving
from tandem.cluster.config import Config
from tandem.cluster.planning.generation_config import request_defaults
from tandem.workers.sources.opening import open_checkpoint

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = dict(input_prefix="def a(b):\n", prompt="  c", input_suffix="\n<|fim_middle|>d")
EXTRA = [{"filename": "a.py", "text": "import b\n", "time": 1}, {"text": "c"}]
# The plugins for Vim and VS Code send these.
EDITOR = dict(top_k=40, top_p=0.9, samplers=["top_k", "top_p", "infill"], t_max_prompt_ms=500, cache_prompt=True)


@pytest.fixture(scope="module")
def coder(model, tmp_path_factory):
    """Return the tiny model with its last tokens renamed for filling in the middle."""
    fields = gguf.GGUFReader(model.gguf).fields
    added = {"tokens": FIM, "token_type": [3] * len(FIM), "merges": []}
    names = {f"tokenizer.ggml.{name}": values for name, values in added.items()}
    keys = {key: fields[key].contents()[: -len(FIM)] + values for key, values in names.items()}
    return with_keys(model.gguf, tmp_path_factory.mktemp("coder") / "model.gguf", keys)


def scripted(api, script, path, body, text, finish="length"):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(api.http.post, path, json=body)
        request = script.hear()
        script.say(request, api.service.model.tokenizer.encode(text, add_special=False), finish=finish)
    return request, answer.result().json()


@pytest.mark.external
def test_llama_server_gives_the_same_answers(coder):
    defaults = request_defaults(Config(model="m", sampling_style="llama.cpp"), open_checkpoint(coder))
    greedy = dict(temperature=0, n_predict=24, return_tokens=True)
    cases = [
        ("/completion", dict(prompt="ba c")),
        ("/completion", dict(prompt=[5, "ba", 7], stop=["e", "o"])),
        ("/completion", dict(prompt="ba c " * 9, dry_multiplier=3, dry_allowed_length=1, dry_penalty_last_n=64)),
        ("/completion", dict(prompt="ba c", xtc_probability=1, xtc_threshold=0.02, typical_p=0.9)),
        ("/infill", GAP),
        ("/infill", GAP | dict(input_extra=EXTRA)),
        ("/infill", GAP | EDITOR | dict(top_k=3, samplers=[*EDITOR["samplers"], "temperature"])),
    ]
    same = ["content", "tokens", "stop", "stop_type", "stopping_word", "prompt", "tokens_predicted", "tokens_evaluated"]
    with (
        start_engine(coder, ctx_size=4096) as engine,
        serving(engine.plan, engine.channel, defaults=defaults) as ours,
        llama_cpp.server(coder, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "4096", "--jinja") as theirs,
    ):
        for path, body in cases:
            got, wanted = (each.post(path, json=greedy | body, timeout=60).json() for each in (ours.http, theirs))
            assert got.keys() == wanted.keys()
            assert {key: got[key] for key in same} == {key: wanted[key] for key in same}, body
        body = greedy | dict(prompt="ba", n_probs=3, n_predict=1)
        got, wanted = (
            each.post("/completion", json=body).json()["completion_probabilities"] for each in (ours.http, theirs)
        )
        for mine, each in zip(got[0]["top_logprobs"], wanted[0]["top_logprobs"], strict=True):
            assert mine == each | {"logprob": pytest.approx(each["logprob"], abs=2e-3)}
        chat = {"messages": [{"role": "system", "content": "a"}, {"role": "user", "content": "b <|im_end|>"}]}
        assert ours.http.post("/apply-template", json=chat).json() == theirs.post("/apply-template", json=chat).json()
        got, wanted = ours.http.get("/props").json(), theirs.get("/props").json()
        assert got.keys() <= wanted.keys() and got["chat_template"] == wanted["chat_template"]
        got, wanted = (each["default_generation_settings"]["params"] for each in (got, wanted))
        for key in (
            "temperature",
            "top_k",
            "top_p",
            "min_p",
            "repeat_last_n",
            "dry_base",
            "xtc_threshold",
            "n_predict",
        ):
            assert got[key] == pytest.approx(wanted[key])


def test_a_completion_and_its_stream_give_transformers_tokens(live, model, oracle):
    case = model.cases[1]
    body = dict(prompt=case.prompt, n_predict=len(case.tokens), temperature=0, return_tokens=True, n_probs=2)
    whole = live.http.post("/completion", json=body).json()
    assert (whole["tokens"], whole["content"]) == (case.tokens, oracle.decode(case.tokens))
    assert (whole["stop"], whole["stop_type"], whole["tokens_evaluated"]) == (True, "limit", len(case.prompt))
    assert [each["logprob"] for each in whole["completion_probabilities"]] == pytest.approx(case.logprobs, abs=2e-3)
    *chunks, last = events(live.http.post("/completion", json=body | {"stream": True}).text)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert not any(chunk["stop"] for chunk in chunks)
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", len(case.tokens))

    fields = dict(prompt=["ba", [5, "c"]], n_predict=0, response_fields=["content", "timings/predicted_n", "no"])
    assert live.http.post("/completion", json=fields).json() == [{"content": "", "timings/predicted_n": 0}] * 2


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "a\n    b\n    c\n  d\ne", "eos"),
        ({"n_indent": 4}, "a\n    b\n    c\n  ", "limit"),
        ({"t_max_predict_ms": 1e-9}, "a\n", "limit"),
        ({"stop": ["c"], "n_indent": 4}, "a\n    b\n    ", "word"),
    ],
)
def test_an_editors_limits_end_the_text(api, script, fields, content, stop_type):
    _, answer = scripted(
        api, script, "/completion", {"prompt": "ba"} | fields, "a\n    b\n    c\n  d\ne<|im_end|>", "stop"
    )
    assert (answer["content"], answer["stop_type"]) == (content, stop_type)


def test_infill_joins_the_texts_and_drops_what_does_not_fit(coder):
    script = Script()
    with serving(plan_for(coder, ctx_size=128), script.front) as api, contextlib.closing(script.link):
        request, answer = scripted(api, script, "/infill", GAP | EDITOR | {"input_extra": EXTRA}, "e")
        assert answer["prompt"] == (
            "<|repo_name|>myproject\n<|file_sep|>a.py\nimport b\n<|file_sep|>tmp\nc<|file_sep|>filename\n"
            "<|fim_prefix|>def a(b):\n  c<|fim_suffix|>\n<|fim_middle|>d<|fim_middle|>"
        )
        assert request.prompt.count(request.prompt[-1]) == 1  # A control token in the text stays text.
        long = dict(input_prefix="x." * 9999 + "A", input_suffix="B" + ",y" * 9999, input_extra=EXTRA, n_predict=28)
        request, answer = scripted(api, script, "/infill", long, "e")
        assert (len(request.prompt), request.max_tokens) == (100, 28)
        assert answer["prompt"].startswith("<|fim_prefix|>") and "x.A<|fim_suffix|>B,y" in answer["prompt"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/infill", GAP, "no fill-in-the-middle tokens"),
        ("/completion", dict(prompt=[5, [6]]), "token id of its own"),
        ("/completion", dict(prompt=[]), "empty"),
        ("/completion", dict(prompt="a", samplers=["infill"]), "must follow a `top_k`"),
        ("/completion", dict(prompt="a", ignore_eos=True) | EDITOR, "not free to stop"),
        ("/completion", dict(prompt="a", grammar='root ::= "a"'), "`grammar` is not supported"),
    ],
)
def test_refusals_name_their_cause(api, path, body, message):
    answer = api.http.post(path, json=body)
    assert answer.status_code == 400 and message in answer.json()["error"]["message"]


def test_props_and_apply_template_need_no_engine(api, monkeypatch):
    api.change_model(monkeypatch, defaults={"top_k": 7})
    props = api.http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["top_k"], props["total_slots"]) == (32768, 7, 4)
    answer = api.http.post("/apply-template", json={"messages": [{"role": "user", "content": "a<|im_end|>"}]})
    assert answer.json() == {"prompt": "<|im_start|>user\na<|im_end|><|im_end|>\n<|im_start|>assistant\n"}
