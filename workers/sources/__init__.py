"""Finds a model on disk or on Hugging Face, and opens it as a checkpoint of a supported format."""
