"""Starts a model's worker actors and keeps them running. It knows nothing of the HTTP API."""
