"""The hashed n-gram embedding of Qwen3.8-Flash-Next."""
