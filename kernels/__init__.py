"""Tensor operations: one interface, a plain torch reference, and tuned CPU and CUDA versions."""
