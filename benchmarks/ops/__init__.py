"""Checks and timings of single kernel operations."""
