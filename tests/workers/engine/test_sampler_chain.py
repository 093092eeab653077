"""DRY, XTC, typical and reordered samplers, from a request's fields to the token that is drawn."""

import random
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from support.models.tiny import tiny_model
from support.oracles.llama_samplers import LlamaSamplers
from support.servers.api import model_with
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.generation.samplers import divide_samplers
from tandem.cluster.config.request_defaults import TEMPERATURE_LAST
from tandem.cluster.text.chat.template import load_template
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.kernels.ops.sampling.reference import gumbel_noise
from tandem.workers.device.devices import kernels_for
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.engine.grammar import GrammarCompiler
from tandem.workers.engine.logits_processors import LogitsProcessors
from tandem.workers.protocol.messages import Request
from tandem.workers.protocol.step import NewSequence
from tandem.workers.runner.sampler import Sampler
from tandem.workers.sources.opening import open_checkpoint

SIZE = 512


@pytest.fixture(scope="module")
def served():
    checkpoint = open_checkpoint(tiny_model("qwen3", 2).gguf)
    return model_with(load_template(checkpoint, load_tokenizer(checkpoint)))


def run(served, fields, prompt, draft, logits, seed=0):
    """Return the logits that the chain leaves after the prompt and after each draft token, and the tokens drawn."""
    sampling, chain = divide_samplers(fields, "llama.cpp", served.tokenizer)
    request = Request(id=0, prompt=prompt, max_tokens=9, sampling=replace(sampling, seed=seed), chain=chain)
    request = replace(request, stop_tokens=served.tokenizer.stop_tokens)
    device, grammars, tokens = logits.device, GrammarCompiler(logits.shape[1]), prompt + draft
    sampler = Sampler(SimpleNamespace(kernels=kernels_for(device, 1), collectives=Collectives()), 1, len(tokens))
    sampler.add_sequences([NewSequence(0, len(prompt), request.sampling, tokens)])
    grammars.set_vocab(served.grammar_vocab())
    logits, position = logits.clone(), len(prompt) - 1
    LogitsProcessors(request, grammars).apply(
        logits, draft, position, lambda *rest: sampler.penalise(0, position, *rest)
    )
    positions = torch.arange(position, len(tokens), dtype=torch.int32, device=device)
    return logits, sampler.sample(logits, torch.zeros_like(positions), positions).tolist()


def random_case(served, seed, size=SIZE):
    rng, encode = random.Random(seed), lambda text: served.tokenizer.encode(text, add_special=False)
    words = [encode(each) for each in ("ba", " b", "c", "d e", "\n", ":", "<|im_end|>", "q", "x", "qx")]
    weights = [8, 8, 8, 4, 1, 1, 1, 1, 1, 1]
    phrases = [sum(rng.choices(words, weights, k=rng.randint(1, 8)), []) for _ in range(3)]  # noqa: RUF017
    tokens = [token for phrase in rng.choices(phrases, k=30) for token in phrase]
    options = dict(
        temperature=[0.6, 1, 1.7],
        top_k=[0, 0, 5, 40, 300],
        top_p=[1, 0.6, 0.95],
        min_p=[0, 0.02, 0.2],
        typical_p=[1, 0.2, 0.9],
        xtc_probability=[0, 1],
        xtc_threshold=[0.02, 0.1, 0.6],
        repeat_penalty=[1, 1.3],
        presence_penalty=[0, 0.7],
        dry_multiplier=[0, 0.8, 0.8, 4],
        dry_base=[1, 1.1, 1.75],
        dry_allowed_length=[0, 1, 2, 2, 5],
        dry_penalty_last_n=[0, 8, 64, -1, -1],
        dry_sequence_breakers=[["\n", ":", '"', "*"], [], ["qx", "<|im_end|>", "c b"]],
        samplers=[TEMPERATURE_LAST, rng.sample(TEMPERATURE_LAST, rng.randint(2, 8))],
    )
    fields = GenerationFields.model_validate({name: rng.choice(values) for name, values in options.items()})
    logits = torch.randn(4, size, generator=torch.Generator().manual_seed(seed)) * rng.choice([1, 3])
    logits[:, tokens] += 4  # Repeats are likely, so their penalties matter.
    return fields, tokens[:-3], tokens[-3:], logits


@pytest.mark.external
def test_llama_cpp_leaves_the_same_logits_and_so_the_same_draw(served):
    theirs, chained = LlamaSamplers(tiny_model("qwen3", 2).gguf), 0
    for seed in range(600):
        fields, prompt, draft, logits = random_case(served, seed)
        ours, drawn = run(served, fields, prompt, draft, logits, seed)
        chain = divide_samplers(fields, "llama.cpp", served.tokenizer)[1]
        for row, token in enumerate(drawn):
            history = prompt + draft[:row]

            def after(samplers):
                settings = fields.model_copy(update={"samplers": samplers})  # noqa: B023
                return torch.from_numpy(theirs.apply(settings, history, logits[row].numpy()))  # noqa: B023

            if fields.typical_p < 1 and "typ_p" in fields.samplers:
                given = after(fields.samplers[: fields.samplers.index("typ_p")])
                if not given.softmax(0)[given.isfinite()].all():
                    continue  # A probability underflows to 0, which makes llama.cpp's entropy NaN.
            noise = gumbel_noise(seed, torch.tensor(len(history) - 1), torch.arange(SIZE))
            assert token == (after(fields.samplers) + noise).argmax(), (seed, row)
            if chain:
                expected = after(chain.order)
                assert torch.equal(ours[row].isfinite(), expected.isfinite()), (seed, row)
                assert torch.allclose(ours[row].clamp(min=-1e20), expected.clamp(min=-1e20), 1e-4, 1e-4), (seed, row)
                chained += 1
    assert chained > 1000


@pytest.mark.external
def test_llama_cpps_infill_sampler_keeps_the_same_tokens(served):
    theirs, outcomes = LlamaSamplers(tiny_model("qwen3", 2).gguf), set()
    fields = GenerationFields(top_k=12, top_p=0.95, samplers="top_k;top_p;infill")
    similar = [token for token in range(SIZE) if served.tokenizer.token_bytes(token)[:1] in (b"b", b"k")]
    for seed in range(300):
        logits = torch.randn(1, SIZE, generator=torch.Generator().manual_seed(seed)) * 2
        logits[0, similar] += seed % 5
        logits[0, :2] += seed % 7
        ours = run(served, fields, [5], [], logits)[0][0].isfinite().nonzero()[:, 0].tolist()
        wanted = torch.from_numpy(theirs.apply(fields, [5], logits[0].numpy())).isfinite().nonzero()[:, 0].tolist()
        assert ours == wanted, seed
        outcomes.add((len(ours), ours[0] in served.tokenizer.stop_tokens))
    assert len(outcomes) > 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_row_does_not_depend_on_the_draft_that_follows_it(served, device):
    for seed in range(30):
        fields, prompt, draft, logits = random_case(served, seed, SIZE if device == "cpu" else 248_320)
        logits = logits.mul(8).round().div(8).to(device)  # Ties are the hard case.
        together, drawn = run(served, fields, prompt, draft, logits, seed)
        for row, token in enumerate(drawn):
            alone = run(served, fields, prompt + draft[:row], [], logits[row : row + 1], seed)
            assert torch.equal(alone[0][0], together[row]) and alone[1] == [token]


def test_typical_sampling_keeps_what_transformers_keeps(served):
    from transformers import TypicalLogitsWarper

    logits = torch.randn(4, SIZE, generator=torch.Generator().manual_seed(0)) * 3
    for mass in (0.1, 0.5, 0.95):
        ours, _ = run(served, GenerationFields(typical_p=mass), [3], [4, 5, 6], logits)
        assert torch.equal(ours, TypicalLogitsWarper(mass)(None, logits))


def test_dry_grows_with_the_repeat_and_ends_at_a_breaker(served):
    a, b, c, d, colon = (served.tokenizer.encode(each, add_special=False)[0] for each in "abcd:")
    fields, zeros = GenerationFields(dry_multiplier=0.5, dry_base=3, dry_penalty_last_n=-1), torch.zeros(3, SIZE)
    logits, _ = run(served, fields, [a, b, c, d, 9, a], [b, c], zeros)
    assert logits.nonzero().tolist() == [[1, c], [2, d]]
    assert logits[logits != 0].tolist() == [-0.5, -1.5]
    assert not run(served, fields, [a, colon, c, d, 9, a], [colon, c], zeros)[0].any()
    assert run(served, fields, [a] * 20_000, [a, a], zeros)[0].isfinite().all()


def test_xtc_acts_as_often_as_it_is_asked_to(served):
    logits = torch.full((400, SIZE), -20.0)
    logits[:, :3] = torch.tensor([0.6, 0.3, 0.1]).log()
    fields = GenerationFields(xtc_probability=0.25, xtc_threshold=0.2, temperature=0, samplers=TEMPERATURE_LAST)
    drawn = run(served, fields, [3], [4] * 399, logits)[1]
    assert set(drawn) == {0, 1} and 70 < sum(drawn) < 130


@pytest.mark.parametrize(
    ("fields", "chained"),
    [
        (dict(samplers=TEMPERATURE_LAST, top_k=40, top_p=0.9, repeat_penalty=1.1), None),
        (dict(samplers="top_k;top_p;min_p;temperature;dry;typ_p;xtc", top_k=40, temperature=0.6), None),
        (dict(dry_multiplier=1, dry_penalty_last_n=0, xtc_probability=1, xtc_threshold=0.6), None),
        (dict(temperature=0, typical_p=0.5), None),
        (dict(samplers=TEMPERATURE_LAST, dry_multiplier=1, top_k=40, repeat_penalty=1.1), ("penalties", "dry")),
        (dict(samplers="min_p;top_k", top_k=40, min_p=0.1), ("min_p",)),
    ],
)
def test_the_kernel_runs_all_that_it_can(served, fields, chained):
    _, chain = divide_samplers(GenerationFields(**fields), "llama.cpp", served.tokenizer)
    assert (chain and chain.order) == chained
