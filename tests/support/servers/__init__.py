"""Helpers that start a server, and that break one."""
