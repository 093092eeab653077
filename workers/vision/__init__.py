"""Vision towers, which turn an image's pixels into rows of embeddings for the language model."""
