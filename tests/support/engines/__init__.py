"""Helpers that plan, load and run an engine without Ray, and check its output."""
