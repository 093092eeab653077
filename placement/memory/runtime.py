"""The memory that a process takes on its device before it holds any tensor."""

from collections.abc import Sequence
from typing import Literal

from tandem.placement.schema.devices import GIB, MIB, DeviceBudget

CUDA_PROCESS_BYTES = 832 * MIB  # This covers the CUDA context, cuBLAS, loaded kernels and graphs.
NCCL_COMMUNICATOR_BYTES = 384 * MIB  # This covers the few channels of PCIe, a network or an NVLink bridge.
CPU_PROCESS_BYTES = 512 * MIB
CUDA_HOST_BYTES = GIB  # A GPU's process is assumed to take this much host memory, beside the weights that it pins.

# These are derived from NCCL's source, and are not measured. Over a data-centre GPU's many NVLinks, NCCL opens up to 32
# channels, and each takes 12 MiB for a connection. A pair has one connection. A tier has three, for ring and tree, and
# as much again as one for all-reduces inside the switch.
NVLINK_PAIR_BYTES = 32 * 12 * MIB
NVLINK_TIER_BYTES = 4 * NVLINK_PAIR_BYTES
_MIN_DATA_CENTRE_BYTES = 36 * GIB


def runtime_bytes(kind: Literal["cpu", "cuda"]) -> int:
    return CPU_PROCESS_BYTES if kind == "cpu" else CUDA_PROCESS_BYTES


def shard_runtime_bytes(tiers: Sequence[Sequence[DeviceBudget]], index: int) -> int:
    """Return the runtime memory of each rank in the tier with this index."""
    tier = tiers[index]
    if tier[0].kind == "cpu":
        return CPU_PROCESS_BYTES
    # torch makes a communicator for every pair that sends, and a rank sends to several where the next tier is wider.
    receivers = -(-len(tiers[index + 1]) // len(tier)) if index + 1 < len(tiers) else 1
    pairs, all_reduces = min(len(tiers) - 1, 2) + receivers - 1, len(tier) > 1
    total = CUDA_PROCESS_BYTES + (pairs + all_reduces) * NCCL_COMMUNICATOR_BYTES
    if any(gpu.bandwidth.nvlink_group is not None and gpu.gpu_bytes >= _MIN_DATA_CENTRE_BYTES for gpu in tier):
        total += pairs * NVLINK_PAIR_BYTES + all_reduces * NVLINK_TIER_BYTES
    return total
