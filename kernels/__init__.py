"""Tensor operations, each with a plain torch reference and tuned CPU and CUDA kernels.

Each of these imports only later ones: backends, tuning, ops, runtime, quant, batch.
"""
