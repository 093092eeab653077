"""A causal convolution along each block of draft tokens."""
