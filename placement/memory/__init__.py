"""Counts the bytes that a given split of a model takes on each device."""
