"""Finds out what GPUs and memory one machine has. It needs no Ray."""
