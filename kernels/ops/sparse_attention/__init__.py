"""The sparse attention of Qwen3.8-Flash-Next, with its indexer."""
