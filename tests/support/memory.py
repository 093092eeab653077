"""What a loaded model holds."""

import torch


def tensors_in(value, seen):
    """Whatever can be reached through containers, attributes and closures."""
    if id(value) in seen or isinstance(value, type):
        return []
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        inner = value
    elif closure := getattr(value, "__closure__", None):
        inner = [cell.cell_contents for cell in closure]
    else:
        inner = getattr(value, "__dict__", {}).values()
    return [tensor for each in inner for tensor in tensors_in(each, seen)]
