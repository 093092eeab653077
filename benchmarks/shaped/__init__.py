"""The parts of `shaped_gguf.py`."""
