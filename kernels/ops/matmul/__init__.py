"""Matmuls and embeddings with quantised weights."""
