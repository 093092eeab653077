"""A repository's file names, and the first bytes that range requests bring of the chosen GGUF."""

from fuzz import headers
from fuzz.mutation import parsed, spelled
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.gguf_choice import DRAFTER_KEYWORDS
from tandem.workers.sources.header_copies import HeaderCopies
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.sources.snapshot import Snapshot

WORDS = [*DRAFTER_KEYWORDS, *DRAFTER_KEYWORDS.values(), "../", "imatrix", "mmproj", "-00000-of-00000", ".GGUF"]
WORDS += ["config.json", "model.safetensors", "model.safetensors.index.json"]

_NAMES = ["M-Q4_K_M.gguf", "Q8_0/M-Q8_0.gguf", "dflash-M-BF16.gguf", "Q8_0/mtp-M-Q4_0.gguf", "mmproj-F16.gguf"]


def seeds():
    content = headers.seeds()[0].decode("latin-1")
    asks = [
        (None, None, False),
        ("q8_0", "draft-mtp", False),
        ("M-Q4_K_M.gguf", "draft-dflash", False),
        ("BF16", None, True),
    ]
    return spelled(
        [dict(names=_NAMES, content=content, tag=tag, kind=kind, drafts=drafts) for tag, kind, drafts in asks]
    )


def run(data):
    if (case := parsed(data, names=list, content=str)) is None:
        return False
    tag, kind = (each if isinstance(each := case.get(key), str) else None for key in ("tag", "kind"))
    content = case["content"].encode("latin-1", "replace")

    def get(name):
        assert name in case["names"]
        try:
            path = copies.copy(f"org/repo/{name}", lambda start, stop: (content[start:stop], len(content)))
        except OSError as error:  # The hub's module reports these, such as a name that is too long.
            raise CheckpointError(f"org/repo: {error}") from None
        assert copies.with_remote_names(str(path.resolve())) == f"org/repo/{name}"
        return path

    try:
        with HeaderCopies() as copies:
            snapshot = Snapshot("org/repo", case["names"], get)
            paths = [snapshot.drafter(tag, kind)] if case.get("drafts") else snapshot.model(tag, kind)
            assert len(set(paths)) == len(paths), "the model is its own drafter"
            open_checkpoint(paths[0])
    except CheckpointError as error:
        assert "org/repo" in str(error), f"no repository is named: {error}"
        return False
    return True
