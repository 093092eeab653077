"""Reads the files of drafters that have weights, and loads them. The `drafters` package runs them."""
