"""Harmony, the chat format of gpt-oss, in which reasoning, answers and calls are messages on different channels."""
