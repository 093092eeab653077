"""Helpers that run the CPU and CUDA kernels, and inputs for them."""
