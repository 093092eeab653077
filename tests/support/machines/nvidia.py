"""Fakes of NVIDIA's driver library and NVML, which a child process loads through LD_LIBRARY_PATH.

GPU N has a UUID of bytes 0xNN, is 10 N% busy, and has N of its 8 GiB free. It has nothing free while a process holds a
lock on $TAKEN/N. CUDA sees the GPUs in $ORDER. GPUs 1 and 3 are NVLink peers with an RTX 3090's memory. GPU 2 is a
Turing on four lanes that hides its bus width, GPU 4 is unknown to NVML, and GPU 5 uses the host's memory.
The GPU in $DESKTOP drives a display.
"""

import hashlib
import os
import shutil
import subprocess
import sys

import pytest

from support.cache import cached

_SOURCE = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>
static int card(int ordinal) { return getenv("ORDER")[ordinal] - '0'; }
static int is_taken(long card) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld", getenv("TAKEN") ?: "/nowhere", card);
    int file = open(path, O_RDONLY), taken = file >= 0 && flock(file, LOCK_EX | LOCK_NB);
    close(file);
    return taken;
}
int cuInit(unsigned flags) { return atoi(getenv("INIT_STATUS") ?: "0"); }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("ORDER")); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0x11 * card(device), 16); return 0; }
int cuDeviceCanAccessPeer(int *can, int a, int b) { *can = card(a) * card(b) == 3; return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { strcpy(text, "570.86"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12080; return 0; }
int nvmlDeviceGetCount_v2(int *count) { return cuDeviceGetCount(count); }
int nvmlDeviceGetHandleByIndex_v2(int index, long *handle) { *handle = card(index); return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) { *handle = uuid[4] - '0'; return *handle == 4 ? 6 : 0; }
int nvmlDeviceGetName(long handle, char *text, unsigned room) { sprintf(text, "NVIDIA Card %ld", handle); return 0; }
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = handle == 2 ? 7 : 8, *minor = handle == 2 ? 5 : 6;
    return 0;
}
int nvmlDeviceGetDisplayActive(long handle, int *active) {
    *active = handle == atoi(getenv("DESKTOP") ?: "9");
    return handle == 2 ? 3 : 0;
}
int nvmlDeviceGetCurrPcieLinkWidth(long handle, int *lanes) { *lanes = handle == 2 ? 4 : 16; return 0; }
int nvmlDeviceGetMaxPcieLinkWidth(long handle, int *lanes) { *lanes = 16; return 0; }
int nvmlDeviceGetMaxPcieLinkGeneration(long handle, int *generation) { *generation = 4; return 0; }
int nvmlDeviceGetMaxClockInfo(long handle, int clock, int *megahertz) { *megahertz = 9751; return clock == 2 ? 0 : 2; }
int nvmlDeviceGetMemoryBusWidth(long handle, int *bits) { *bits = 384; return handle == 2 ? 3 : 0; }
int nvmlDeviceGetP2PStatus(long a, long b, int kind, int *status) {
    *status = kind == 2 && a * b == 3 ? 0 : 5;
    return 0;
}
int nvmlDeviceGetUtilizationRates(long handle, int *busy) { busy[0] = 10 * handle, busy[1] = 0; return 0; }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *total_free_used) {
    long free = is_taken(handle) ? 0 : handle;
    total_free_used[0] = 8ull << 30, total_free_used[1] = free << 30, total_free_used[2] = (8 - free) << 30;
    return handle == 5 ? 3 : 0;
}
"""

_BINDING = """
import fcntl, os, sys
if any("default_worker" in word for word in sys.orig_argv):
    import torch
    from tandem.workers.device import devices

    def bind_device(device, threads):
        fcntl.flock(os.open(f"{os.environ['TAKEN']}/{device.uuid[4]}", os.O_CREAT), fcntl.LOCK_SH)
        torch.set_grad_enabled(False)
        return torch.device("cpu")

    devices.bind_device = bind_device
"""


def environment(**variables):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")

    def build(folder):
        library = folder / "libcuda.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=_SOURCE, text=True, check=True)
        shutil.copy(library, folder / "libnvidia-ml.so.1")

    folder = cached(f"nvidia-{hashlib.sha256(_SOURCE.encode()).hexdigest()[:12]}", build)
    return {name: str(value) for name, value in (variables | {"LD_LIBRARY_PATH": folder}).items()}


def computing_on_the_cpu(folder, **settings):
    """Return an environment in which a Ray actor computes on the CPU, and its fake GPU is full while it lives."""
    (folder / "sitecustomize.py").write_text(_BINDING)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return environment(TAKEN=folder, PYTHONPATH=path, **settings)
