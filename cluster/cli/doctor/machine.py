"""The checks of the host, the driver and the GPUs. They start no worker."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence

import torch

from tandem.cluster.cli.doctor.finding import Finding, fault, ok, warning
from tandem.cluster.process.paths import cache_folder
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.runtime.cpu_build import NoCompiler
from tandem.kernels.runtime.folders import make_private
from tandem.kernels.runtime.launch import MIN_CAPABILITY
from tandem.placement.hardware.host_memory import available_host_bytes
from tandem.placement.hardware.nvml import driver_versions, properties_of
from tandem.placement.hardware.survey import GpuInfo
from tandem.placement.schema.devices import GIB, MIB, format_bytes
from tandem.workers.actors.ray_actors import usable_cores
from tandem.workers.device.devices import is_wsl

_MIN_HOST_BYTES = 2 * GIB  # Ray, the replica and one worker need this much before any weights.
_SHARED_BYTES_PER_GPU = 256 * MIB  # NCCL needs this for GPUs that communicate through the host.
_IDLE_SHARE = 0.9  # A desktop leaves about this fraction of a GPU's memory free.
_MIN_LANES = 8


def host(gpu_count: int) -> Iterator[Finding]:
    available = available_host_bytes()
    text = f"{usable_cores()} cores, {format_bytes(available)} of memory to use"
    if available < _MIN_HOST_BYTES:
        yield warning("host", text, "Stop other programs, or raise the container's memory limit.")
    else:
        yield ok("host", text)
    if gpu_count and is_wsl():
        text = "when a GPU's memory runs short, Windows may move part of it to the host's, without an error"
        yield warning("WSL2", text, "If decode becomes slow, leave more for the desktop with --device-memory.")
    yield _cache()
    if os.path.isdir("/dev/shm"):
        yield shared_memory(shutil.disk_usage("/dev/shm").free, gpu_count)


def shared_memory(free: int, gpu_count: int) -> Finding:
    needed = _SHARED_BYTES_PER_GPU * max(gpu_count, 1)
    text = f"{format_bytes(free)} free in /dev/shm"
    if free >= needed:
        return ok("shared memory", text)
    remedy = f"Give it {format_bytes(needed)}: `docker run --shm-size={needed // MIB}m`, or an emptyDir in memory."
    return warning("shared memory", text, remedy)


def cpu_kernels() -> Finding:
    try:
        CpuKernels(1)
    except NoCompiler as error:
        return warning("CPU kernels", "they cannot be built, so far slower ones will run", str(error))
    return ok("CPU kernels", "built")


def no_gpus() -> Finding:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        remedy = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}; unset it to see every GPU."
    else:
        remedy = "If there is an NVIDIA GPU, install its driver; give a container `--gpus all`."
    return warning("GPUs", "none found, so models run on the CPU", remedy)


def _driver_remedy(torch_cuda: str, newest: int) -> str:
    """After 2.11, torch's builds for CUDA 12 lack the RTX 50 series, or do not exist."""
    needed = torch_cuda.partition(".")[0]
    update = "Install driver 580 or later" if needed == "13" else f"Install a driver for CUDA {needed}"
    return f"{update}, or torch 2.11 for CUDA 12.8." if newest // 1000 == 12 else f"{update}."


def driver(torch_cuda: str | None = torch.version.cuda) -> Iterator[Finding]:
    version, newest = driver_versions()
    text = f"{version}, for CUDA up to {newest // 1000}.{newest % 1000 // 10}" if newest else "version unknown"
    if torch_cuda and newest and newest // 1000 < int(torch_cuda.partition(".")[0]):
        remedy = _driver_remedy(torch_cuda, newest)
        yield fault("driver", f"{text}, but torch is built for CUDA {torch_cuda}", remedy)
    else:
        yield ok("driver", text)
    if torch_cuda:
        yield ok("torch", f"{torch.__version__}, for CUDA {torch_cuda}")
    else:
        remedy = "Install a CUDA build: `pip install --force-reinstall torch`."
        yield fault("torch", f"{torch.__version__} is built without CUDA", remedy)


def gpu(found: GpuInfo, among_several: bool) -> Iterator[Finding]:
    name, properties = f"cuda:{found.ordinal}", properties_of(found.uuid)
    yield ok(name, f"{properties.name}, {format_bytes(found.free_bytes)} free of {format_bytes(found.total_bytes)}")
    if properties.capability and properties.capability < MIN_CAPABILITY:
        text = "compute capability {}.{} is below {}.{}".format(*properties.capability, *MIN_CAPABILITY)
        yield fault(name, text, "Leave this GPU out, with --device.")
    if found.free_bytes < _IDLE_SHARE * found.total_bytes:
        text = f"other programs hold {format_bytes(found.total_bytes - found.free_bytes)}"
        yield warning(name, text, "`nvidia-smi` lists them. Stop them, or plan for what is left.")
    if properties.lanes:
        text = f"PCIe {properties.generation}.0, {properties.lanes} of {properties.max_lanes} lanes"
        if among_several and properties.lanes < _MIN_LANES:
            remedy = (
                "An idle GPU may report fewer. If `nvidia-smi -q` shows the same under load, move it to a wider slot, "
                "or use --split-mode layer, which moves far less."
            )
            yield warning(name, text, remedy)
        else:
            yield ok(name, text)


def peer_access(gpus: Sequence[GpuInfo]) -> Finding:
    apart = [
        f"cuda:{one.ordinal} and cuda:{other.ordinal}"
        for at, one in enumerate(gpus)
        for other in gpus[at + 1 :]
        if other.ordinal not in one.peers
    ]
    if not apart:
        return ok("peer access", "between all GPUs")
    remedy = (
        "GeForce drivers have none; on other GPUs, turn off ACS in the firmware. Tensors go through the host "
        "meanwhile, so compare --split-mode tensor and layer with `tandem bench`."
    )
    return warning("peer access", f"none between {'; '.join(apart)}", remedy)


def _cache() -> Finding:
    folder = cache_folder()
    try:
        make_private(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        text = f"cannot write to {folder}: {error.strerror}"
        return warning("kernel cache", text, "Set TANDEM_CACHE to a folder that you can write to.")
    return ok("kernel cache", str(folder))
