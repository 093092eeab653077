"""The autotuner, which chooses the GPU matmuls' configs by timing them."""
