"""Tiny models, and the files and folders that hold them. A `_maker` module runs as a script."""
