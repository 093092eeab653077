"""Reads the quantisation schemes of safetensors folders. Each matrix is repacked, without loss, as it is read."""
