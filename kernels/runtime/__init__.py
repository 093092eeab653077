"""Compiles, caches, launches and times kernels."""
