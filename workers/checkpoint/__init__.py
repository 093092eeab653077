"""Reads GGUF files and safetensors folders. Both are shown under GGUF's keys and tensor names."""
