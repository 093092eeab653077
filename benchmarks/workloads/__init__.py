"""Timings of a server under one kind of work each."""
