"""The optional inputs of the CUDA attention kernels. A kernel is compiled without those that it is not given."""

from torch import Tensor


def optional_inputs(*inputs: Tensor | None) -> tuple[str, tuple[Tensor | None, ...]]:
    """Return the template arguments and the launch arguments to append. Both are empty if no input is given."""
    if all(each is None for each in inputs):
        return "", ()
    return "".join(f", {int(each is not None)}" for each in inputs), inputs
