"""Decides which device holds what, and reserves those devices through Ray."""
