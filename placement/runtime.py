"""What a process takes on its device before it holds any tensor."""

from typing import Literal

from tandem.placement.devices import MIB

CUDA_PROCESS_BYTES = 768 * MIB  # the context, cuBLAS, loaded kernels and graphs
NCCL_COMMUNICATOR_BYTES = 256 * MIB
CPU_PROCESS_BYTES = 512 * MIB


def runtime_bytes(kind: Literal["cpu", "cuda"], tiers: int = 1, ranks_in_tier: int = 1) -> int:
    if kind == "cpu":
        return CPU_PROCESS_BYTES
    # One communicator spans all shards; a tier needs its own only where it is some of them, and more than one.
    communicators = (tiers > 1) + (ranks_in_tier > 1)
    return CUDA_PROCESS_BYTES + communicators * NCCL_COMMUNICATOR_BYTES
