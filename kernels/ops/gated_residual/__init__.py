"""The gated residual streams of Qwen3.8-Flash-Next."""
