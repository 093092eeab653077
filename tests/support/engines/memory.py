"""Finds the tensors that a loaded model holds."""

import torch


def tensors_in(value, seen):
    """Return every tensor that can be reached through sequences and attributes."""
    if id(value) in seen or isinstance(value, type):
        return []
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return [value]
    inner = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return [tensor for each in inner for tensor in tensors_in(each, seen)]
