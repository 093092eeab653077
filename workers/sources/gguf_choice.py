"""Chooses a model, its drafter and its mmproj among a repository's GGUF files, by their names, as llama.cpp does."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from tandem.workers.checkpoint.gguf_model import models_among, part_names

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
# A drafter's file name holds the keyword of its `--spec-type`. Without that flag, the first one found is used.
DRAFTER_KEYWORDS = {
    "draft-mtp": "mtp-",
    "draft-dspark": "dspark-",
    "draft-dflash": "dflash-",
    "draft-dflash2": "dflash-",
    "draft-eagle3": "eagle3-",
}

_KEYWORDS = tuple(DRAFTER_KEYWORDS.values())


def models_in(names: Sequence[str]) -> list[str]:
    """Return the first part of each model, in order. Those that llama.cpp would pass over come last."""
    models = [name for name in models_among(names) if not _base(name).startswith(_KEYWORDS)]
    return sorted(models, key=lambda name: any(word in _base(name) for word in (*_KEYWORDS, "imatrix")))


def named_file(names: Sequence[str], tag: str) -> str | None:
    """Return the first part of the GGUF that `tag` names in full, with or without its folder."""
    found = [name for name in names if name == tag] or [name for name in names if _base(name).lower() == tag.lower()]
    return part_names(found[0])[0] if found and tag.lower().endswith(".gguf") else None


def tagged(models: Sequence[str], quant: str) -> list[str]:
    """Return the models whose names hold this quantisation as a whole word, so F16 does not match BF16."""
    for before, after in (("(^|[-./])", "[-.]"), ("(?<![a-z0-9])", r"(?!\w)")):  # llama.cpp has only the first rule.
        pattern = re.compile(before + re.escape(quant) + after, re.IGNORECASE)
        if matches := [name for name in models if pattern.search(name)]:
            return matches
    return []


def choose_model(names: Sequence[str], tag: str | None) -> str | None:
    return named_file(names, tag or "") or _by_tag(models_in(names), tag)


def choose_drafter(names: Sequence[str], keyword: str, model: str | None, tag: str | None) -> str | None:
    """Prefer the file nearest to the model's folder, then one with the same tag, then the closest number of bits."""
    quant = tag.upper() if tag and not tag.lower().endswith(".gguf") else ""
    bits, folder = _bits(quant or _quant_of(model or "")), PurePosixPath(model or "").parent

    def rank(name: str) -> tuple[int, bool, int]:
        same_tag = bool(quant) and bool(tagged([name], quant))
        return -name.count("/"), not same_tag, abs(_bits(_quant_of(name)) - bits)

    # A model whose own name holds the keyword has no drafter in its other quantisations.
    holds = str.startswith if model and keyword in _base(model) else str.__contains__
    found = [name for name in models_among(names) if name != model and holds(_base(name), keyword)]
    if not model and (own := _by_tag(found, tag)):  # Without a model beside it, a drafter is chosen as a model is.
        return own
    return min((name for name in found if folder.is_relative_to(PurePosixPath(name).parent)), key=rank, default=None)


def choose_projector(names: Sequence[str], model: str | None) -> str | None:
    """Prefer the mmproj nearest to the model's folder, and then the one with the closest number of bits."""
    found = sorted(name for name in names if re.fullmatch(r"(?!\.).*mmproj.*\.gguf", _base(name), re.IGNORECASE))
    above = [name for name in found if not model or PurePosixPath(model).is_relative_to(PurePosixPath(name).parent)]
    bits = _bits(_quant_of(model)) if model else 16
    return min(above, key=lambda name: (-name.count("/"), abs((_bits(_quant_of(name)) or 16) - bits)), default=None)


def _by_tag(files: list[str], tag: str | None) -> str | None:
    matches = [name for quant in ([tag] if tag else DEFAULT_QUANTS) for name in tagged(files, quant)]
    return next(iter(matches if tag else matches + files), None)


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _quant_of(name: str) -> str:
    match = re.search(r"[-.](\w+)$", re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name))
    return match[1] if match else ""


def _bits(quant: str) -> int:
    match = re.search(r"\d{1,9}", quant)
    return int(match[0]) if match else 0
