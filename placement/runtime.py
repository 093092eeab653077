"""What a process takes on its device before it holds any tensor."""

from typing import Literal

from tandem.placement.devices import MIB

CUDA_PROCESS_BYTES = 832 * MIB  # the context, cuBLAS, loaded kernels and graphs
NCCL_COMMUNICATOR_BYTES = 384 * MIB
CPU_PROCESS_BYTES = 512 * MIB


def runtime_bytes(kind: Literal["cpu", "cuda"], tiers: int = 1, ranks_in_tier: int = 1) -> int:
    if kind == "cpu":
        return CPU_PROCESS_BYTES
    # One for the tier, and one for each neighbour: torch makes a communicator for every pair that sends.
    communicators = (ranks_in_tier > 1) + min(tiers - 1, 2)
    return CUDA_PROCESS_BYTES + communicators * NCCL_COMMUNICATOR_BYTES
