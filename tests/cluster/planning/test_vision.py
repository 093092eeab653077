"""Where the vision tower comes from, and what it does to a plan."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from support.engines.images import plan_with_images
from support.machines.hub import Hub
from support.models.vision import vision_model
from tandem.cluster.config import Config
from tandem.cluster.deployments.router.prefix_hashes import prefix_hashes
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.gpu_specs import budgets_without_ray, parse_gpus
from tandem.cluster.planning.models import Models
from tandem.cluster.planning.plan_table import format_plan
from tandem.cluster.planning.vision import Vision, plan_with_vision
from tandem.placement.schema.options import PlanRefused
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.gguf_choice import choose_projector

write = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/shaped_gguf.py"))["write"]
UNASKED = dict(mmproj=None, image_min_tokens=None, image_max_tokens=None)


@pytest.fixture(scope="module")
def plan_27b(tmp_path_factory):
    """Plan headers of the real shapes, which lie in a folder of Hugging Face's cache."""
    folder = tmp_path_factory.mktemp("cache") / "models--org--name/snapshots/0"
    folder.mkdir(parents=True)
    write("qwen3.8-27b", folder / "model.gguf", header_only=True)
    write("qwen3.8-27b-mmproj", folder / "mmproj-F16.gguf", header_only=True)

    write("qwen3.8-27b-dflash2", folder / "dflash2.gguf", header_only=True)

    def plan(gpus, drafter=False, **settings):
        config = Config(
            model=str(folder / "model.gguf"), model_draft=str(folder / "dflash2.gguf") if drafter else None, **settings
        )
        made = Models(config).plan(budgets_without_ray(config, parse_gpus(gpus)))
        assert all(device.total_bytes <= device.usable_bytes for device in made.devices)
        return made

    return plan


@pytest.mark.slow
def test_the_tower_goes_to_one_rank_and_leaves_an_even_split_as_it_is(plan_27b):
    plan, text = (plan_27b("2x16GiB", ctx_size=32768, no_mmproj=off) for off in (False, True))
    assert [each.slices for each in plan.shards] == [each.slices for each in text.shards]
    assert [round(each.tower_bytes / 2**20) for each in plan.shards] == [0, 965]
    assert [a.weight_bytes - b.weight_bytes for a, b in zip(plan.shards, text.shards, strict=True)] == [
        each.tower_bytes for each in plan.shards
    ]
    assert "965 MiB of shard 1's weights, which --no-mmproj saves" in format_plan(plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "settings", "rank"),
    [
        ("2x24GiB", dict(tensor_split="1,3"), 0),
        ("2x24GiB", dict(tensor_split="3,1"), 1),
        ("2x16GiB", dict(split_mode="layer"), 0),
    ],
)
def test_the_tower_goes_where_the_first_tier_has_room(plan_27b, gpus, settings, rank):
    assert [bool(each.tower_bytes) for each in plan_27b(gpus, **settings).shards] == [rank == 0, rank == 1]


@pytest.mark.slow
def test_the_tower_takes_the_room_that_a_drafter_leaves_on_the_other_gpu(plan_27b):
    plan, text = (plan_27b("2x16GiB", drafter=True, cache_type_k="q4_0", no_mmproj=off) for off in (False, True))
    assert not plan.shards[plan.draft.parts[0].device].tower_bytes
    assert plan.engine_config.vision and plan.ctx_size > 0.95 * text.ctx_size


@pytest.mark.slow
def test_a_plan_that_fits_only_without_the_tower_still_fits(plan_27b):
    largest = plan_27b("24GiB", no_mmproj=True).largest_ctx_size
    plan = plan_27b("24GiB", ctx_size=largest)
    assert plan.engine_config.vision is None and "only text is served, because the vision tower" in format_plan(plan)
    with pytest.raises(PlanRefused, match=r"(?s)-c \d+.*also fits without the vision tower: use --no-mmproj"):
        plan_27b("24GiB", ctx_size=largest, image_max_tokens=4096)
    assert plan_27b("24GiB").engine_config.vision
    tight = plan_27b("24GiB", device_memory="19GiB")
    assert tight.engine_config.vision is None and "would leave a context of" in format_plan(tight)


def test_a_prefill_chunk_holds_a_whole_image_of_gemma():
    model = vision_model("gemma4")
    assert plan_with_images(model, model=model.hf, ubatch_size=50, **UNASKED).engine_config.vision.max_tokens == 50
    with pytest.raises(ConfigError, match="-ub must be at least 70"):
        plan_with_images(model, ubatch_size=50)
    with pytest.raises(ConfigError, match="at most 85 tokens"):
        plan_with_images(model, image_max_tokens=86)


def test_an_unusable_tower_is_an_error_only_if_it_is_named(tmp_path, caplog):
    model = vision_model("qwen35")
    config = json.loads((shutil.copytree(model.hf, tmp_path / "hf") / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = [1]
    (tmp_path / "hf/config.json").write_text(json.dumps(config))
    assert plan_with_images(model, model=tmp_path / "hf", **UNASKED).engine_config.vision is None
    assert "Only text is served" in caplog.text
    for mmproj, message in (
        (tmp_path / "hf", "deepstack"),
        (model.gguf, "holds no vision tower"),
        ("/no.gguf", "no such"),
    ):
        with pytest.raises(CheckpointError, match=message):
            plan_with_images(model, mmproj=mmproj)
    assert plan_with_images(model, **UNASKED).engine_config.vision is None  # An mmproj beside a file is not taken.


def test_a_tokenizer_without_the_image_tokens_is_an_error_only_if_the_tower_is_named(tmp_path, caplog):
    model = vision_model("qwen35")
    for path in shutil.copytree(model.hf, folder := tmp_path / "hf").glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<|vision_start|>", "<|other|>"))
    assert plan_with_images(model, model=folder, **UNASKED).engine_config.vision is None
    assert "Only text is served: the model's tokenizer lacks <|vision_start|>" in caplog.text
    with pytest.raises(CheckpointError, match="tokenizer lacks"):
        plan_with_images(model, model=folder, mmproj=folder)


@pytest.mark.parametrize(
    ("model", "chosen"),
    [("M-Q4_K_M.gguf", "mmproj-M-Q8_0.gguf"), ("M-BF16.gguf", "mmproj-BF16.gguf"), ("big/M.gguf", "big/M.mmproj.gguf")],
)
def test_the_nearest_projector_is_chosen(model, chosen):
    names = ["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-M-Q8_0.gguf", "big/M.mmproj.gguf", "._mmproj-Q4_0.gguf"]
    assert choose_projector([*names, model], model) == chosen


FIND = """
import sys
from tandem.cluster.config import Config
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.models import Models
from tandem.workers.sources.header_copies import HeaderCopies
with HeaderCopies() as copies:
    for line in sys.argv[2:]:
        vision = Models(Config.parse(parse_command_line(line.split()).settings), sys.argv[1] and copies or None).vision
        print(vision and vision.tower.checkpoint.path.name)
"""


@pytest.mark.slow
def test_a_repository_brings_its_projector(tmp_path):
    model = vision_model("qwen35")
    files = {"Q4_K_M/M-Q4_K_M.gguf": model.gguf, "mmproj-F32.gguf": model.mmproj, "mmproj-Q8_0.gguf": model.mmproj_q8_0}
    lines = "-hf org/m --no-mmproj", "-hf org/m", "-hf org/m --mmproj org/m:F32"
    hub, expected = Hub(tmp_path, {"org/m": files}), ["None", "mmproj-Q8_0.gguf", "mmproj-F32.gguf"]
    try:
        assert (hub.run(FIND, "headers", *lines), hub.downloads) == (expected, [])
        assert (hub.run(FIND, "", lines[0]), len(hub.downloads)) == (expected[:1], 1)
        assert hub.run(FIND, "", *lines) == expected
    finally:
        hub.stop()
    assert hub.run(FIND, "", lines[1]) == expected[1:2]  # The cache has it.


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("llama-server -m m -mm p.gguf --image-min-tokens 1024", dict(mmproj="p.gguf", image_min_tokens=1024)),
        ("llama-server -m m --no-mmproj-auto", dict(wants_images=False)),
        ("llama-server -m m --no-mmproj --mmproj-auto --no-mmproj-offload", dict(wants_images=True)),
        ("vllm serve m --language-model-only", dict(wants_images=False)),
        ("""vllm serve m --limit-mm-per-prompt '{"image": 4, "video": 0}'""", dict(max_images=4)),
        ("""vllm serve m --limit-mm-per-prompt '{"image": {"count": 5, "width": 512}}'""", dict(max_images=5)),
        ("vllm serve m --limit-mm-per-prompt image=0,audio=0", dict(wants_images=False)),
        ("vllm serve m --limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 0", dict(max_images=2)),
    ],
)
def test_the_flags_of_llama_cpp_and_vllm(line, settings):
    config = Config.parse(parse_command_line(shlex.split(line)).settings)
    assert {name: getattr(config, name) for name in settings} == settings


@pytest.mark.parametrize("key", ["image_url", "source"])
def test_the_router_tells_chats_apart_by_their_images(key):
    def hashes(image, *later):
        first = {"role": "user", "content": [{"type": "text", "text": "What is this?"}, {key: {"url": image}}]}
        return prefix_hashes(json.dumps({"messages": [first, *later]}).encode())

    assert hashes("cat")[-1] not in hashes("dog")
    assert hashes("cat")[-1] in hashes("cat", {"role": "assistant", "content": "A cat."})


def test_a_tower_that_no_flag_asks_for_never_moves_experts_to_the_host():
    with_tower = plan_with_images(vision_model("qwen35"))
    without = replace(with_tower, engine_config=replace(with_tower.engine_config, vision=None))
    plans = {True: replace(with_tower, host_expert_layers=(0,)), False: without}
    for required in (False, True):
        plan = plan_with_vision(Vision(None, 1, 1, required), lambda vision: plans[vision is not None])
        assert bool(plan.engine_config.vision) == required != ("would move experts" in "".join(plan.reasons))
