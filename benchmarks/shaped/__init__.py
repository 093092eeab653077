"""The model descriptions and random tensors that `shaped_gguf.py` writes."""
