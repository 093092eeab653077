"""The model families, and `Model`, which runs one rank's part of any of them."""
