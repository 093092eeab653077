"""Renders a conversation with the model's chat template, and parses the model's output."""
