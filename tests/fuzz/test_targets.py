"""Keeps the fuzz targets working. It needs no fuzzer."""

import importlib
import random

import pytest

from fuzz import TARGETS
from fuzz.mutation import Mutator

_SLOW = ("model_keys", "folders")  # They need a tiny file of every family and drafter.


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in _SLOW)) for name in TARGETS])
def test_its_seeds_are_accepted_and_some_changes_to_them_find_no_fault(name):
    target, rng = importlib.import_module(f"fuzz.{name}"), random.Random(0)

    def with_one_byte_changed(data):
        at = rng.randint(0, len(data))
        return data[:at] + rng.randbytes(1) + data[at + 1 :]

    seeds = target.seeds()
    assert [seed for seed in seeds if not target.run(seed)] == []
    mutator = Mutator(seeds, with_one_byte_changed, getattr(target, "WORDS", ()))
    assert not all([target.run(mutator.mutate(rng.choice(seeds), rng)) for _ in range(100)])
