"""Choosing a repository's files. A model is the one that llama.cpp's common/download.cpp picks."""

from pathlib import Path

import pytest

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.snapshot import Snapshot

DRAFTED = "M-Q8_0.gguf M-Q4_0.gguf dflash-M-BF16.gguf dflash-M-Q4_K_M.gguf dflash-M-Q8_0.gguf eagle3-M-Q4_K_M.gguf"
NESTED = "Q4_K_M/M-Q4_K_M.gguf Q8_0/M-Q8_0.gguf Q8_0/mtp-M-BF16.gguf mtp-M-Q8_0.gguf other/mtp-M-Q4_K_M.gguf"


def snapshot(names, fetched=None):
    return Snapshot("org/repo", names.split(), lambda name: fetched.append(name) if fetched is not None else Path(name))


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("M-Q8_0.gguf eagle3-M-Q4_K_M.gguf mmproj-Q4_K_M.gguf", None, "M-Q8_0.gguf"),
        ("M-BF16.gguf M-Q8_0.gguf", None, "M-Q8_0.gguf"),
        ("M-Q6_K.gguf M-BF16.gguf", None, "M-BF16.gguf"),
        ("M-UD-Q4_K_M.gguf M-Q4_K_M.gguf M-Q8_0.gguf", None, "M-Q4_K_M.gguf"),
        ("m-7b-Q4_K_M.gguf m-13b-Q4_K_M.gguf", None, "m-13b-Q4_K_M.gguf"),
        ("M-BF16.gguf M-F16.gguf", "f16", "M-F16.gguf"),
        ("M-IQ4_XS.gguf M-Q4_XS.gguf", "Q4_XS", "M-Q4_XS.gguf"),
        ("M-MTP-Q4_K_M.gguf M-Q8_0.gguf", None, "M-MTP-Q4_K_M.gguf"),
        ("A-imatrix-Q4_K_M.gguf M-Q4_K_M.gguf", None, "M-Q4_K_M.gguf"),
        ("M-Q4_K_M.gguf M-chat-imatrix.gguf", "M-chat-imatrix.gguf", "M-chat-imatrix.gguf"),
        ("M-Q4_K_M.gguf d/M-Q4_K_M.gguf", "d/M-Q4_K_M.gguf", "d/M-Q4_K_M.gguf"),
        # llama.cpp finds nothing in these.
        ("M-IQ2_XXS-imatrix.gguf imatrix.gguf", None, "M-IQ2_XXS-imatrix.gguf"),
        ("m-mtp-q8_0.gguf", None, "m-mtp-q8_0.gguf"),
        ("M_Q4_0.gguf M_Q5_0.gguf", "q5_0", "M_Q5_0.gguf"),
        ("d/M-1.gguf d/M-2.gguf", "m-2.gguf", "d/M-2.gguf"),
    ],
)
def test_the_model(names, tag, chosen):
    assert snapshot(names).model(tag) == (Path(chosen), None)


@pytest.mark.parametrize(
    ("names", "tag", "spec_type", "chosen"),
    [
        (DRAFTED, None, "draft-dflash", "dflash-M-Q8_0.gguf"),
        (DRAFTED, "q4_0", "draft-dflash2", "dflash-M-Q4_K_M.gguf"),
        (DRAFTED, "M-Q4_0.gguf", "draft-dflash", "dflash-M-Q4_K_M.gguf"),
        (DRAFTED, None, "draft-eagle3", "eagle3-M-Q4_K_M.gguf"),
        (DRAFTED, None, "draft-mtp", None),
        (DRAFTED, None, "ngram", None),
        ("M-Q4_K_S.gguf dspark-M-Q4_0.gguf dspark-M-Q4_K_S.gguf", "Q4_K_S", "draft-dspark", "dspark-M-Q4_K_S.gguf"),
        (NESTED, "Q8_0", "draft-mtp", "Q8_0/mtp-M-BF16.gguf"),
        (NESTED, None, "draft-mtp", "mtp-M-Q8_0.gguf"),
        ("m-mtp-q4_k_m.gguf m-mtp-q8_0.gguf", None, "draft-mtp", None),
    ],
)
def test_the_drafter_beside_the_model(names, tag, spec_type, chosen):
    assert snapshot(names).model(tag, spec_type)[1] == (chosen and Path(chosen))


@pytest.mark.parametrize(
    ("names", "tag", "spec_type", "chosen"),
    [
        (DRAFTED, None, None, "dflash-M-Q8_0.gguf"),
        (DRAFTED, "BF16", None, "dflash-M-BF16.gguf"),
        (DRAFTED, None, "draft-eagle3", "eagle3-M-Q4_K_M.gguf"),
        (DRAFTED, None, "draft-simple", "M-Q8_0.gguf"),
        (DRAFTED, "eagle3-M-Q4_K_M.gguf", None, "eagle3-M-Q4_K_M.gguf"),
        ("dflash-M-BF16.gguf dflash-M-Q8_0.gguf", None, None, "dflash-M-Q8_0.gguf"),
        ("dflash-M-Q2_K.gguf dflash-M-Q4_K_M.gguf dflash-M-Q8_0.gguf", None, None, "dflash-M-Q4_K_M.gguf"),
        ("eagle3-M.IQ4_XS.gguf eagle3-M.Q4_K_M.gguf", "Q4_K_M", None, "eagle3-M.Q4_K_M.gguf"),
        ("M.Q4_K_M.gguf mtp-M.Q4_0.gguf mtp-M.Q4_K_M.gguf", "Q4_K_M", None, "mtp-M.Q4_K_M.gguf"),
        ("BF16/dflash-M-BF16.gguf Q8_0/dflash-M-Q8_0.gguf", "Q8_0", None, "Q8_0/dflash-M-Q8_0.gguf"),
        ("M-DFlash2-BF16.gguf M-DFlash2-Q4_K_M.gguf", None, "draft-dflash", "M-DFlash2-Q4_K_M.gguf"),
    ],
)
def test_the_drafter_of_a_repository_of_its_own(names, tag, spec_type, chosen):
    assert snapshot(names).drafter(tag, spec_type) == Path(chosen)


@pytest.mark.parametrize(
    ("names", "spec_type", "cause"),
    [
        (DRAFTED, "draft-dspark", r"needs --model-draft, because org/repo has no dspark-\*.gguf"),
        ("dflash-M-Q8_0.gguf", None, "has only drafters"),
        ("M-00001-of-00002.gguf", None, "is missing M-00002-of-00002.gguf"),
        ("../M.gguf /M.gguf a/../../M.gguf", None, "holds no model"),
    ],
)
def test_a_refusal_comes_before_any_download(names, spec_type, cause):
    with pytest.raises(CheckpointError, match=cause):
        snapshot(names, fetched := []).model(None, spec_type)
    assert fetched == []


def test_only_a_repository_may_leave_out_the_drafter():
    assert Config.parse(dict(model="org/repo:Q8_0", spec_type="draft-dflash", draft_inline=True)).model_draft is None
    for model, spec_type in [("models/m.gguf", "draft-dflash"), ("org/repo", "draft-simple")]:
        with pytest.raises(ConfigError, match="needs --model-draft"):
            Config.parse(dict(model=model, spec_type=spec_type))
