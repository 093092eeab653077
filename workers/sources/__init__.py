"""Finds a model on disk, in Ollama's store or on Hugging Face, and opens it as a checkpoint of a supported format."""
