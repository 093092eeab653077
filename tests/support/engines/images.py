"""Helpers that plan a tiny vision model from a server's settings, and make requests with its pictures."""

import base64
import contextlib

from msgspec.structs import replace

from support.engines.engine import request
from support.models.vision import MAX_TOKENS, MIN_TOKENS, PLACEHOLDER
from support.servers.api import serving
from tandem.cluster.config import Config
from tandem.cluster.planning.models import Models
from tandem.placement.schema.devices import DeviceBudget
from tandem.workers.protocol.images import PromptImage

OPENING = 3


def config_for(model, /, **settings):
    defaults = dict(model=model.gguf, mmproj=model.mmproj, image_min_tokens=MIN_TOKENS, image_max_tokens=MAX_TOKENS)
    return Config.parse(defaults | dict(ctx_size=1024, cache_ram=0) | settings)


def plan_with_images(model, /, devices=1, kind="cpu", **settings):
    """On `cuda`, all ranks share the first GPU."""
    defaults = dict(split_mode="tensor" if devices > 1 else "none", cache_type_k="f32" if kind == "cpu" else "f16")
    budgets = [DeviceBudget(f"cpu:{i}" if kind == "cpu" else "cuda:0", 8 << 30) for i in range(devices)]
    return Models(config_for(model, **defaults | dict(ctx_checkpoints=8) | settings)).plan(budgets)


def processor_for(model, /, **settings):
    models = Models(config := config_for(model, **settings))
    return models.vision.processor(config, models.load_text()[0])


def image_request(model, pictures=None, before=(), after=(), **fields):
    """Return transformers' chat with these pictures in the place of its own, and with more tokens around it."""
    processor = processor_for(model)
    prompt = [*before, *(processor.placeholder if each == PLACEHOLDER else each for each in model.case.prompt), *after]
    starts = [index + 1 for index, token in enumerate(prompt) if token == OPENING]
    loaded = (processor.load(processor.measure(file, False, "")) for file in pictures or model.pictures)
    images = [PromptImage(start, image) for start, image in zip(starts, loaded, strict=True)]
    return replace(request(prompt, logprobs=5), images=images, **fields)


@contextlib.contextmanager
def serving_images(model, plan, channel, **settings):
    with serving(plan, channel, images=processor_for(model, **settings)) as api:
        yield api


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"
