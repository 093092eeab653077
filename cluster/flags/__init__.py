"""Parses command lines written for Tandem, llama-server, vLLM or ds4.

Each other server has a module with its `RULES`, and a `finish` function that resolves flags that depend on each other.
"""
