"""Compiles CUDA C++ at first use, keeps the cubins on disk and launches them. Knows nothing of attention.

`compiler`, `cache` and `driver` import NVIDIA's bindings, so import them only once `obstacle` has returned None.
"""

import functools
import os
from pathlib import Path

import torch

OLDEST_NVRTC = (12, 8)


def directory() -> Path:
    """Where compiled kernels are kept. It need not exist."""
    return Path(os.environ.get("UNDIVIDED_CACHE_DIR") or Path(torch.hub.get_dir(), "undivided"))


@functools.cache
def obstacle() -> str | None:
    """Why kernels cannot be compiled and loaded in this process, and what would help."""
    major = (torch.version.cuda or "13").split(".")[0]
    advice = f"install Undivided's `cuda{major}` extra, which brings cuda-bindings and NVRTC"
    try:
        from undivided.jit import compiler, driver

        version = compiler.version()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC is not available ({str(error).splitlines()[0]}): {advice}"
    if version < OLDEST_NVRTC:
        return "NVRTC {}.{} is older than {}.{}: {}".format(*version, *OLDEST_NVRTC, advice)
    try:
        supported = driver.cuda_major()
    except RuntimeError as error:
        return f"the CUDA driver is not available ({error})"
    if supported < version[0]:
        return f"the driver is for CUDA {supported} and cannot load NVRTC {version[0]}'s kernels: {advice}"
    return None
