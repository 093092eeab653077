"""The benchmark files must have the real models' sizes, and load."""

import math
import re
import runpy
from pathlib import Path

import gguf
import pytest

from tandem.cluster.text.tokenizer.tokenizer import check_same_vocabulary, load_tokenizer
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

write = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shaped_gguf.py"))["write"]


def test_the_target_has_the_published_size_and_the_drafter_its_vocabulary(tmp_path):
    write("qwen3-8b", tmp_path / "target.gguf", header_only=True)
    write("qwen3-0.6b", tmp_path / "draft.gguf", layers=1)
    target, draft = open_checkpoint(tmp_path / "target.gguf"), open_checkpoint(tmp_path / "draft.gguf")
    assert sum(math.prod(info.shape) for info in target.tensors.values()) == 8_190_735_360
    assert target.path.stat().st_size == pytest.approx(5.03e9, rel=0.002)
    assert describe(target).vocabulary_size == describe(draft).vocabulary_size == 151936
    check_same_vocabulary(load_tokenizer(target), load_tokenizer(draft))
    for name in ("blk.0.attn_q.weight", "blk.0.attn_v.weight"):
        kind = gguf.GGMLQuantizationType[draft.tensors[name].type]
        values = gguf.dequantize(draft.read(name, (0, 1024), (0, 1024)), kind)
        assert (values.mean(), values.std()) == pytest.approx((0, 1024**-0.5), abs=0.003)


def test_nvfp4_matrices_have_scales_that_keep_a_unit_input_at_unit_size(tmp_path):
    write("qwen3-0.6b", tmp_path / "model.gguf", "nvfp4", layers=1)
    model = open_checkpoint(tmp_path / "model.gguf")
    down = describe(model).layers[0][1].down_proj
    values = gguf.dequantize(model.read(down.name, (0, 1024), (0, 3072)), gguf.GGMLQuantizationType.NVFP4)
    assert values.std() * model.read(down.scale, (0, 1), (0, 1)).view("<f4").item() == pytest.approx(3072**-0.5, 0.05)


def weights_in(checkpoint, leaving_out="scale"):
    return sum(math.prod(info.shape) for name, info in checkpoint.tensors.items() if not re.search(leaving_out, name))


@pytest.mark.parametrize("quant", ["q4_k_m", "nvfp4"])
def test_the_27b_has_the_weights_that_transformers_counts_and_an_mtp_block(tmp_path, quant):
    write("qwen3.8-27b", tmp_path / "target.gguf", quant, header_only=True)
    target = open_checkpoint(tmp_path / "target.gguf")
    assert weights_in(target, r"scale|blk\.64\.") == 26_895_998_464
    assert target.tensors["blk.64.nextn.eh_proj.weight"].shape == (5120, 10240)
    assert len(describe(target).layers) == 64


def test_its_dflash2_drafter_has_the_published_size_and_fits_a_shortened_target(tmp_path):
    write("qwen3.8-27b-dflash2", tmp_path / "draft.gguf", layers=16, header_only=True)
    draft = open_checkpoint(tmp_path / "draft.gguf")
    assert weights_in(draft) == 1_924_404_480
    assert draft.metadata["dflash.target_layers"] == [1, 5, 8, 12, 15]
