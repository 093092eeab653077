"""lm-evaluation-harness gives real weights the same scores through the server as through transformers."""

import json
import os
import subprocess

import pytest
from huggingface_hub import snapshot_download

from support.oracles import lm_eval
from support.servers.server import DRAFT, Server

pytestmark = pytest.mark.external

# The preamble is longer than a page, so all prompts but the first have a cached prefix.
PREAMBLE = "Each of these sentences states a simple fact about the world, and each has one right ending. " * 5
QUESTIONS = [
    ("The capital of France is", ["Paris", "a small fish", "Berlin"], 0),
    ("Water freezes when it is very", ["hot", "cold", "loud and green"], 1),
    ("A week has", ["forty days", "two hundred days", "seven days"], 2),
    ("Bees make", ["honey", "bicycles", "crème brûlée"], 0),
    ("The opposite of tall is", ["wide", "short", "東京"], 1),
    ("Seventeen times three is", ["41", "54", "51"], 2),
    ("The smallest prime above 89 is", ["97", "91", "93"], 0),
    ("A spider has", ["six legs", "eight legs", "four wheels"], 1),
]


def evaluate(folder, backend, **arguments):
    """Return the metrics, and each choice's log-likelihood and whether greedy decoding gives it."""
    out, settings = folder / backend, ",".join(f"{name}={value}" for name, value in arguments.items())
    options = ["--include_path", folder, "--tasks", "facts", "--log_samples", "--output_path", out, "--device", "cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "NO_PROXY": "*"}
    command = [*lm_eval.command(), "--model", backend, "--model_args", settings, "--batch_size", "4", *options]
    subprocess.run(command, check=True, env=environment, cwd=folder)
    samples = map(json.loads, next(out.rglob("samples_*.jsonl")).read_text().splitlines())
    choices = [each for sample in samples for each in sample["filtered_resps"]]
    metrics = json.loads(next(out.rglob("results_*.json")).read_text())["results"]["facts"]
    return metrics, [float(score) for score, _ in choices], [greedy for _, greedy in choices]


def test_the_scores_match_those_of_the_transformers_back_end(tmp_path):
    rows = [dict(text=PREAMBLE + text, endings=endings, right=right) for text, endings, right in QUESTIONS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = dict(
        task="facts",
        dataset_path="json",
        dataset_kwargs={"data_files": {"test": str(tmp_path / "facts.jsonl")}},
        test_split="test",
        output_type="multiple_choice",
        doc_to_text="text",
        doc_to_choice="endings",
        doc_to_target="right",
        metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
    )
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    weights = snapshot_download(DRAFT, allow_patterns=["*.json", "model.safetensors"])
    with Server("-m", weights, "--device", "cpu:0", "-ctk", "f32", "-c", "2048") as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        ours = evaluate(tmp_path, "local-completions", model="any", base_url=url, tokenizer=weights)
    theirs = evaluate(tmp_path, "hf", pretrained=weights, dtype="float32")
    assert ours[1] == pytest.approx(theirs[1], abs=2e-3)
    assert (ours[0], ours[2]) == (theirs[0], theirs[2])
    assert len(ours[1]) == 24 and len(set(ours[2])) == 2
