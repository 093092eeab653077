"""Kernels for CPU workers."""
