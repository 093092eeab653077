"""Tiny drafters, and what their authors' code proposes with them."""
