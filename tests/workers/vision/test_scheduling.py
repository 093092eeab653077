"""What the scheduler tells the ranks of a prompt's images, without any model."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from support.engines.engine import make_scheduler, request
from support.engines.images import image_request
from support.models.vision import vision_model
from tandem.placement.schema.plan import EngineConfig, VisionConfig
from tandem.workers.kv_cache.encoder_cache import EncoderCache
from tandem.workers.kv_cache.page_pool import PageHashes
from tandem.workers.protocol.images import Image, ImageStore, PromptImage
from tandem.workers.vision import positions


def image(name, rows=10, columns=28):
    return Image(rows, columns, bytes([name]) * 32, bytes([name]) * rows * columns * 3)


def scheduler_for(chunk, bidirectional=False, snapshots=8, cache_rows=1000):
    vision = VisionConfig(mmproj="", max_tokens=280, token_side=1, bidirectional=bidirectional, cache_rows=cache_rows)
    config = EngineConfig(parallel=2, prefill_chunk=chunk, reuse_prefixes=True, snapshots=snapshots, vision=vision)
    return make_scheduler(config, 65536)


def prefill_spans(scheduler, length, images):
    scheduler.add(replace(request([7] * length, 1), images=images))
    spans = []
    while scheduled := scheduler.schedule():
        scheduler.update_from_output(scheduled, [7])
        spans += scheduled.step.spans
    return spans


def encoded(spans):
    return [each.image.digest[0] for span in spans if span.images for each in span.images.images if each.image.pixels]


@pytest.mark.parametrize("chunk", [1, 7, 64, 1000])
def test_rope_positions_are_transformers(chunk):
    chat, expected = image_request(model := vision_model("qwen35")), model.expected["positions"][:, 0].T
    spans = prefill_spans(scheduler_for(chunk), len(chat.prompt), chat.images)
    np.testing.assert_array_equal(np.concatenate([positions.rope_positions(span) for span in spans]), expected)
    assert len(chat.prompt) + positions.rope_offset(spans[-1]) == expected.max() + 1


def test_the_tower_runs_once_for_an_image_and_not_for_a_cached_one():
    scheduler, images = scheduler_for(100, cache_rows=280), [PromptImage(5, image(1)), PromptImage(400, image(2))]
    assert encoded(prefill_spans(scheduler, 690, images)) == [1, 2]
    # The next turn resumes inside the second image, whose rows are still in the encoder cache.
    spans = prefill_spans(scheduler, 1300, [*images, PromptImage(900, image(3))])
    assert spans[0].start == 640 and encoded(spans) == [3]
    # Another chat has the first image, whose rows have been overwritten.
    assert encoded(prefill_spans(scheduler, 400, [PromptImage(9, image(1))])) == [1]


def test_the_encoder_cache_never_names_rows_that_another_image_has_overwritten():
    rng, cache, rows = random.Random(0), EncoderCache(100), [None] * 100
    images, hits = [image(name, 1, rng.randint(1, 60)) for name in range(8)], 0
    for chosen in rng.choices(images, k=1000):
        span = cache.for_span([PromptImage(1, chosen)], 0, 2)
        held = slice(span.cache_rows[0], span.cache_rows[0] + chosen.num_tokens)
        if span.images[0].image.pixels:
            rows[held] = [chosen] * chosen.num_tokens
        hits += not span.images[0].image.pixels
        assert rows[held] == [chosen] * chosen.num_tokens and len(rows) == 100
    assert hits > 100


@pytest.mark.parametrize("seed", range(10))
def test_no_chunk_begins_or_ends_inside_an_image_whose_tokens_see_each_other(seed):
    """The prompts share prefixes, and cross the position of a periodic snapshot."""
    rng = random.Random(seed)
    scheduler, images, end = scheduler_for(rng.choice([280, 320, 2048]), bidirectional=True), [], 7000
    for turn in range(8):
        images = images[:-1] if (edited := turn % 3 == 0) else [*images]
        for name in range(rng.randint(1, 3)):
            images.append(PromptImage(end + rng.choice([2, 2, 30, 400]), image(3 * turn + name, rng.randint(1, 10))))
            end = images[-1].end
        spans = prefill_spans(scheduler, end := end + rng.randint(1, 90), images)
        assert spans[-1].end == end and (edited or spans[0].start > 6000)
        assert not [edge for s in spans for edge in (s.start, s.end) for each in images if each.start < edge < each.end]


def test_a_pages_hash_covers_the_pixels_the_grid_and_the_place():
    variants = [[], *([PromptImage(*each)] for each in ((70, image(1)), (70, image(2)), (71, image(1))))]
    variants.append([PromptImage(70, image(1, 28, 10))])
    hashes = [PageHashes([7] * 640, "", images) for images in variants]
    assert [len({each[page] for each in hashes}) for page in (0, 1, 2, 9)] == [1, 5, 5, 5]


def test_a_connection_carries_recent_pixels_only_once():
    rng, sender, receiver = random.Random(0), ImageStore(3000), ImageStore(3000)
    sent = total = 0
    for _ in range(300):
        images = [PromptImage(1, image(name)) for name in rng.choices(range(7), k=rng.randint(1, 6))]
        for choice in range(2):
            carried = sender.for_sending(images)
            assert receiver.received(carried) == images
            assert not choice or not any(each.image.pixels for each in carried)
            sent, total = sent + sum(bool(each.image.pixels) for each in carried), total + len(images)
    assert 7 < sent < total / 3
