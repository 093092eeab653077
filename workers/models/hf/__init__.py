"""Translates each family's safetensors folders into GGUF's keys and tensor names."""
