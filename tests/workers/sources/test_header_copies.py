"""`tandem plan` on a repository gives the plan of the same files on disk, and reads only their headers."""

import json
import os

import numpy as np
import pytest

from support.draft_models.drafters import tiny_drafter
from support.machines.hub import Hub
from support.models.gguf_files import write_gguf
from support.models.tiny import tiny_model
from tandem.workers.sources.header_copies import HeaderCopies
from tandem.workers.sources.opening import open_checkpoint

PLAN = """
import sys
from tandem.cluster.cli import main
sys.stderr = sys.stdout
for line in sys.argv[1:]:
    main(["plan", "--gpus", "2x16GiB", "--json", *line.split()])
"""


@pytest.mark.slow
def test_a_plan_reads_only_headers_and_equals_that_of_the_local_files(tmp_path):
    model = tiny_model("qwen3")
    drafter = tiny_drafter("eagle3", tiny_model("qwen3", 2)).gguf
    repositories = {
        "org/gguf": {"M-Q8_0.gguf": model.gguf},
        "org/folder": {each.name: each for each in model.hf.iterdir()},
        "org/drafted": {"M.gguf": tiny_model("qwen3", 2).gguf, "eagle3-M.gguf": drafter},
        "org/cut": {"M.gguf": model.gguf.read_bytes()[:-1000]},
        "org/gated": {"M.gguf": None},
    }
    local = {
        "org/gguf/M-Q8_0.gguf": model.gguf,
        "org/folder": model.hf,
        "org/drafted/M.gguf": tiny_model("qwen3", 2).gguf,
        "org/drafted/eagle3-M.gguf": drafter,
    }
    lines = [
        *("-hf org/gguf", f"-m {model.gguf}", "-hf org/folder", f"-m {model.hf}"),
        *("-hf org/drafted --spec-type draft-eagle3", f"-m {local['org/drafted/M.gguf']} -md {drafter}"),
        *("-hf org/cut", "-hf org/gated"),
    ]
    (scratch := tmp_path / "tmp").mkdir()
    hub = Hub(tmp_path, repositories)
    try:
        *plans, cut, gated = hub.run(PLAN, *lines, TMPDIR=scratch)
    finally:
        hub.stop()
    for remote, expected in zip(plans[::2], plans[1::2], strict=True):
        for name, path in local.items():
            remote = remote.replace(json.dumps(name), json.dumps(str(path)))
        assert json.loads(remote) == json.loads(expected)
    assert cut.startswith("tandem plan: org/cut/M.gguf is truncated") and "org/gated is gated" in gated
    assert not [name for name in hub.downloads if name.endswith((".gguf", ".safetensors"))]
    assert hub.range_bytes <= 5 << 18 < model.gguf.stat().st_size / 10
    assert not list(scratch.glob("tandem-*"))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_long_header_is_read_in_several_ranges(honours_ranges, tmp_path):
    words = [f"word {number}" for number in range(60_000)]
    path = write_gguf(tmp_path / "m.gguf", {"words": words}, {"w": ("F32", np.ones((8, 1 << 20), np.uint8))})
    script = """
from tandem.workers.sources import header_copies, locate, opening
with header_copies.HeaderCopies() as headers:
    checkpoint = opening.open_checkpoint(locate.locate("org/m:a b+c.gguf", headers))
    print(checkpoint.metadata["words"][-1], checkpoint.read("w", (7, 8), (0, 1)).sum())
"""
    hub = Hub(tmp_path, {"org/m": {"a b+c.gguf": path}})
    hub.honours_ranges = honours_ranges
    try:
        assert hub.run(script) == ["word 59999 0"]
    finally:
        hub.stop()
    assert hub.range_bytes == (2 << 20) * honours_ranges


def test_a_copy_never_writes_through_a_link_to_the_cache(tmp_path):
    cached = write_gguf(tmp_path / "m.gguf", {"name": "cached"})
    with HeaderCopies() as headers:
        headers.link("org/m/m.gguf", cached)
        copy = headers.copy("org/m/m.gguf", lambda start, stop: (b"other", 5))
        assert copy.read_bytes() == b"other"
    assert open_checkpoint(cached).metadata["name"] == "cached" and not os.path.exists(copy)
