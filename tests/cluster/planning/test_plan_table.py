"""The table that `tandem plan` prints."""

from support.engines.footprints import dense, idle_gpus, small_drafter
from tandem.cluster.planning.plan_table import format_plan
from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import GIB
from tandem.placement.schema.options import PlanOptions
from tandem.placement.schema.plan import EngineConfig


def test_the_table_shows_every_process_the_free_memory_and_the_largest_context():
    options = PlanOptions(
        EngineConfig(parallel=4, prefill_chunk=256), "draft-simple", "layer", tensor_split=[1, 2], ctx_size=32768
    )
    plan = make_plan(dense(), small_drafter(), idle_gpus([8 * GIB, 24 * GIB]), options)
    table = format_plan(plan)
    rows = [line.split() for line in table.splitlines() if line.startswith("cuda")]

    assert [row[:4] for row in rows[:2]] == [["cuda:0", "shard", "0", "0-11"], ["cuda:1", "shard", "1", "12-35"]]
    # That is 12 layers of 8 KV heads of size 128, with keys and values in f16.
    assert rows[0][6:8] == ["1.50", "GiB"]
    assert rows[2][:3] == ["cuda:1", "drafter", "0-27"]
    assert rows[2][-2] == f"{23.5 - (plan.shards[1].total_bytes + plan.draft.parts[0].total_bytes) / GIB:.2f}"
    assert "layer split over 2 devices" in table and "draft.gguf (draft-simple)" in table
    assert table.endswith(f"(-c {plan.largest_ctx_size})")
