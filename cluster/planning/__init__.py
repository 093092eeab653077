"""Turns the settings and the model's files into a plan, a chat template and request defaults, without Ray."""
