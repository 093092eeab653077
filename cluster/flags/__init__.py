"""Command lines: Tandem's own, and those written for llama-server, vLLM or ds4."""
