"""`repo@revision` and vLLM's --revision, with the real hub client against a small hub on loopback."""

import pytest

from support.machines.hub import COMMIT, Hub
from tandem.cluster.flags.parser import parse_command_line

CLIENT = """
import sys
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.locate import locate
for name in sys.argv[1:]:
    try:
        print(locate(name).name)
    except CheckpointError as error:
        print("refused")
"""


def test_the_flag_pins_a_repository_and_keeps_its_name():
    def settings(line):
        given = parse_command_line(f"vllm serve {line}".split()).settings
        return given["model"], given.get("alias")

    assert settings("org/m:Q8_0 --revision v1.0") == ("org/m@v1.0:Q8_0", "org/m:Q8_0")
    assert settings("org/m --revision main") == ("org/m", None)
    assert settings("/a/folder --revision v1.0") == ("/a/folder", None)


@pytest.mark.slow
def test_only_that_revision_is_taken_from_the_hub_or_the_cache(tmp_path):
    hub = Hub(
        str(tmp_path), {"org/m": {"new.gguf": None, "old.gguf": None}, f"org/m/revision/{COMMIT}": {"old.gguf": None}}
    )
    try:
        names = f"org/m@{COMMIT}", f"org/m@{'b' * 40}"
        assert hub.run(CLIENT, *names, "org/m") == ["old.gguf", "refused", "new.gguf"]
        assert hub.run(CLIENT, names[1], f"{names[0]}:old.gguf", HF_HUB_OFFLINE="1") == ["refused", "old.gguf"]
    finally:
        hub.stop()
