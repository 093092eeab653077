"""Names everything, apart from the tokens, that determines the bytes of a process's KV cache."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tandem.kernels import batch
from tandem.placement.schema.plan import Plan, Process
from tandem.workers.sources.stamps import stamps_of

# These settings change no byte of a page. Every other one, including any that is added later, is part of the identity.
_IRRELEVANT = (
    *("parallel", "snapshots", "host_pages", "cache_disk", "cache_disk_bytes"),
    *("decode_share", "eager", "adaptive", "draft_min", "vision"),
)


def cache_identity(plan: Plan, role: str, parts: Sequence[Process]) -> bytes:
    """Return the identity under which a process keeps its files on disk. Without a disk cache it is empty."""
    if not plan.engine_config.cache_disk:
        return b""
    models = [plan.model, plan.draft.model if plan.draft else plan.sharded_draft]
    models.append(vision.mmproj if (vision := plan.engine_config.vision) else None)
    weights = {name: stamp for name, (_, stamp) in stamps_of([Path(each) for each in models if each]).items()}
    config = replace(plan.engine_config, **dict.fromkeys(_IRRELEVANT))
    split = [(plan.devices[part.device].kind, part.layers, part.slices) for part in parts]
    described = msgspec.msgpack.encode((role, weights, plan.spec_type, config, split, _source_digest()), order="sorted")
    return hashlib.sha256(described).digest()


def _source_digest() -> bytes:
    """Hash the models' and kernels' source, because any change to it may change a page's layout or meaning."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(batch.__file__).parent):
        for file in sorted(package.rglob("*")):
            if file.suffix in (".py", ".cu", ".cuh", ".c", ".cpp", ".h"):
                digest.update(file.read_bytes())
    return digest.digest()
