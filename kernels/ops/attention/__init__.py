"""RoPE and attention over a paged KV cache."""
