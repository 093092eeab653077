"""Searches the layouts for the fastest one that fits. It reads no file and queries no device."""
