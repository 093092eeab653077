"""The tokenizer, which is loaded from a GGUF file's metadata or from a Hugging Face folder."""
