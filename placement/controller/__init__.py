"""Reserves a Ray cluster's GPUs for a plan."""
