"""The trainer must compute what transformers, DFlash2's authors and the engine do, or the engine could not use it."""

import importlib
import runpy
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.draft_models.drafters import reference_proposals, tiny_drafter
from support.engines.engine import request, start_engine
from support.models.tiny import tiny_model
from tandem.cluster.text.tokenizer.tokenizer import check_same_vocabulary, load_tokenizer
from tandem.workers.sources.opening import open_checkpoint

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
script, acceptance = (runpy.run_path(str(BENCHMARKS / f"{name}.py")) for name in ("train_drafter", "acceptance"))
corpus, dflash2, prompts = (importlib.import_module(f"training.{name}") for name in ("corpus", "dflash2", "prompts"))


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that share such small operations only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@torch.no_grad()
def test_answers_and_hidden_states_match_transformers():
    model, aux_layers = tiny_model("llama", 2), (0, 3)
    target = AutoModelForCausalLM.from_pretrained(model.hf)
    short, long = model.cases[:2]
    made = corpus.Corpus.empty(2, 40, 2 * target.config.hidden_size, target.lm_head.weight)
    corpus.generate(target, [short.prompt, long.prompt], aux_layers, short.tokens[4], made)
    run = target(made.tokens, output_hidden_states=True)
    torch.testing.assert_close(
        made.aux_states, torch.cat([run.hidden_states[i] for i in aux_layers], -1), atol=1e-4, rtol=0
    )
    assert made.tokens[0, :19].tolist() == short.prompt + short.tokens and made.tokens[1, :17].tolist() == long.prompt
    assert made.greedy[0].nonzero().flatten().tolist() == list(range(3, 4 + short.tokens.index(short.tokens[4])))
    assert (run.logits.argmax(-1)[:, :-1] == made.tokens[:, 1:])[made.greedy[:, 1:]].all()
    highest, top_tokens = run.logits[:, :-1].topk(8)
    assert (made.top_tokens[:, 1:] == top_tokens).all()
    torch.testing.assert_close(made.top_probs[:, 1:], (2 * highest).softmax(-1), atol=1e-3, rtol=0)


@torch.no_grad()
def test_packed_blocks_draft_what_the_authors_code_does():
    model = tiny_model("qwen35")
    drafter, target = tiny_drafter("dflash2", model), AutoModelForCausalLM.from_pretrained(model.hf)
    weights = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(drafter.gguf).tensors}
    sizes = dflash2.Sizes(256, (1, 3), 80, 2, layers=2, heads=6, kv_heads=3, head_dim=128, theta=700.0)
    ours = dflash2.DFlash2(sizes, weights, target.model.embed_tokens.weight, target.lm_head.weight)
    tokens, starts = torch.tensor([model.cases[2].prompt]), [110, 5, 90, 91]
    states = target(tokens, output_hidden_states=True).hidden_states
    asked = torch.tensor([starts]), torch.tensor([sizes.window])
    hidden = ours.hidden(tokens, torch.cat([states[layer] for layer in sizes.aux_layers], -1), *asked)[0]
    expected = [each.tokens for each in reference_proposals(drafter, model, tokens[0], [(n, 7) for n in starts])]
    previous = torch.cat([tokens[0, starts, None], torch.tensor(expected)[:, :-1]], 1)
    candidates, scores = ours.select(hidden, ours.logits(hidden), previous)
    assert candidates.gather(-1, scores.argmax(-1, keepdim=True))[..., 0].tolist() == expected


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    options = "--device cpu --seconds 1 --sequences 4 --generate-batch 4 --batch 2 --drafts 14 --length 96"
    with torch.enable_grad():
        arguments = script["parse_arguments"]([str(folder), "-m", str(tiny_model("llama", 2).hf), *options.split()])
        return folder, script["train"](arguments)


@pytest.mark.parametrize("kind", ["dflash2", "eagle3"])
def test_the_file_has_the_converters_keys_and_the_targets_vocabulary(trained, kind):
    ours = open_checkpoint(trained[0] / f"{kind}.gguf")
    converted = open_checkpoint(tiny_drafter(kind, tiny_model("qwen35")).gguf)
    keys = [{key for key in each.metadata if key.startswith(f"{each.architecture}.")} for each in (ours, converted)]
    assert keys[0] == keys[1] - {"dflash.rope.dimension_sections"}
    assert {name for name in ours.tensors if not name.startswith("blk.2.")} == converted.tensors.keys()
    check_same_vocabulary(load_tokenizer(open_checkpoint(tiny_model("llama", 2).gguf)), load_tokenizer(ours))


@pytest.mark.parametrize("kind", ["dflash2", "eagle3"])
@torch.no_grad()
def test_the_engine_drafts_what_was_trained_within_the_files_window(trained, kind, monkeypatch):
    """Each draft is given the engine's earlier ones."""
    monkeypatch.setenv("TANDEM_KERNELS", "reference")
    model, drafter = tiny_model("llama", 2), trained[1][kind]
    for name, tensor in open_checkpoint(trained[0] / f"{kind}.gguf").tensors.items():  # Round as the file does.
        stored = gguf.GGMLQuantizationType[tensor.type]
        rounded = gguf.dequantize(gguf.quantize(drafter.weights[name].detach().numpy(), stored), stored)
        drafter.weights[name] = torch.tensor(rounded)
    tokens, drafts = list(model.cases[3].prompt), {}
    assert len(tokens) > 2 * drafter.window
    limits = dict(synthetic_length=2, draft_max=drafter.drafts, draft_min=drafter.drafts)
    with start_engine(model.gguf, trained[0] / f"{kind}.gguf", limits=limits, draft_inline=True) as engine:
        for _, step in engine.stream([request(tokens, 40)]):
            if len(step.draft) == drafter.drafts:
                drafts[len(tokens) - 1] = step.draft
            tokens += step.tokens
    states = AutoModelForCausalLM.from_pretrained(model.hf)(torch.tensor([tokens]), output_hidden_states=True)
    aux_states, clear = torch.cat([states.hidden_states[layer] for layer in drafter.sizes.aux_layers], -1), []
    for start, draft in drafts.items():
        text = torch.tensor([tokens[: start + 1] + draft])
        seen = torch.nn.functional.pad(aux_states[:, :start], (0, 0, 0, 1 + len(draft)))
        hidden = drafter.hidden(text, seen, torch.tensor([[start]]), torch.tensor([drafter.window]))[0, 0]
        logits = drafter.logits(hidden)
        candidates, scores = drafter.select(hidden, logits, text[0, start:-1])
        best, second = (scores if kind == "dflash2" else logits).topk(2).values.T
        chosen = candidates.gather(-1, scores.argmax(-1, keepdim=True))[:, 0]
        clear += (chosen == torch.tensor(draft))[best - second > 0.01].tolist()
    assert len(clear) >= 20 and all(clear)


@pytest.mark.parametrize("kind", prompts.KINDS)
def test_unseen_prompts_are_plenty_and_never_trained_on(kind):
    unseen = prompts.unseen_prompts(kind)
    assert len(unseen) > 100
    assert not set(unseen) & set(prompts.training_prompts(20000, ["black", "lighthouses", "wolves", "inflation"]))


def test_a_loop_is_detected_but_slightly_repetitive_code_is_not():
    assert acceptance["loops"]("Bees are insects. " + "They live in a hive and they make honey. " * 3)
    assert not acceptance["loops"]("for i in range(n):\n  for j in range(n):\n    c[i][j] = a[i][j] + b[i][j]")
