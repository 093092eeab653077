"""Sampling, penalties and top-k."""
