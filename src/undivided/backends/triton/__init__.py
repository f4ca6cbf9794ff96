"""Our kernels for NVIDIA GPUs from Ampere on, written in Triton, which is imported only once a GPU call may need it."""

import functools
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator

import torch

from undivided.backends.common.batches import fits_32_bits
from undivided.backends.common.expressions import tensors
from undivided.backends.common.plans import KernelPlan
from undivided.backends.triton import topk
from undivided.backends.triton.arguments import MOST_SCORE_ARGUMENTS
from undivided.backends.triton.functions.operations import has_code
from undivided.core import devices
from undivided.core.fp8 import FP8
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import FIRST_RELEASE, INDICES, MASK_BLOCKS, SCORE_FUNCTIONS, TREES, Spec

__all__ = ["FEATURES", "plan", "refusals", "size_refusals"]

OLDEST_TRITON = (3, 5)
# For each architecture, the first Triton whose ptxas knows it.
ARCHITECTURES = dict.fromkeys([(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (12, 0)], OLDEST_TRITON)
ARCHITECTURES |= {(10, 3): (3, 6), (12, 1): (3, 6), (11, 0): (3, 7), (10, 7): (3, 9)}

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, FP8)
_WIDE_FLOAT32_BYTES = 132 * 1024  # 16 rows of each of q, k, v and d_out, and a little more
_MOST_PLANNED_PAIRS = 2**38  # a mask's plan takes 12 bytes a block, which then comes to gigabytes


# Together with indices, only those that `topk` names.
FEATURES = FIRST_RELEASE | TREES | INDICES | SCORE_FUNCTIONS | MASK_BLOCKS | {"return_max"}


def refusals(spec: Spec) -> Iterator[str]:
    if reason := obstacle(spec.device):
        yield reason
    if spec.dtype not in _DTYPES:
        yield f"takes float16, bfloat16, float32 and FP8, not {spec.dtype}"
    if spec.indexed:
        yield from topk.refusals(spec)
        return
    widest, gpu = max(spec.dim, spec.dim_v), devices.describe(spec.device)
    cramped = gpu is not None and gpu.shared_bytes < _WIDE_FLOAT32_BYTES
    if widest > 576:
        yield f"takes head sizes up to 576, not {spec.dim} and {spec.dim_v}"
    elif widest > 512 and spec.options.needs_grad:
        yield f"gives gradients for head sizes up to 512, not {spec.dim} and {spec.dim_v}"
    elif widest > 256 and spec.dtype is torch.float32 and spec.options.needs_grad and cramped:
        yield "has too little shared memory on this GPU for float32 gradients at head sizes above 256"
    if spec.tree and spec.options.needs_grad:
        yield "gives no gradients with a tree_mask"
    if not reason:  # lowering a function takes a while, which a call on a CPU is spared
        yield from tensors.refusals(spec, has_code, MOST_SCORE_ARGUMENTS)


def size_refusals(problem: Problem, sizes: Sizes) -> Iterator[str]:
    if not fits_32_bits(sizes, tile_rows=16):
        yield "takes at most 2^29 rows and 2^30 tiles of 16 rows"
    if problem.indices is not None:
        yield from topk.size_refusals(problem, sizes)
    yield from tensors.size_refusals(problem)
    entries = [x.shape[:2].numel() for x in (problem.mask_intervals, problem.mask_bits) if x is not None]
    if problem.mask is not None and 1 in problem.mask.shape[-2:]:  # any other is larger than its plan
        entries.append(problem.mask.shape[:-2].numel())
    if max(entries, default=0) * sizes.seq_q * sizes.seq_k > _MOST_PLANNED_PAIRS:
        yield "plans masks of at most 2^38 pairs, since a plan is quadratic in the length: pack the sequences instead"


def plan(spec: Spec) -> KernelPlan:
    from undivided.backends.triton.backward import BackwardPass
    from undivided.backends.triton.forward import ForwardPass

    passes = topk.passes() if spec.indexed else (ForwardPass, BackwardPass)
    if devices.describe(spec.device) is not None:
        return KernelPlan(spec, *passes)
    from undivided.backends.triton.interpreter import InterpretedPlan

    return InterpretedPlan(spec, *passes)


def obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on this device, and what would help."""
    gpu, interprets = devices.describe(device), os.environ.get("TRITON_INTERPRET") == "1"
    if gpu is None and not (device.type == "cpu" and interprets):
        return f"needs an NVIDIA GPU, not {device} (with TRITON_INTERPRET=1, Triton's interpreter takes CPU tensors)"
    if gpu is not None and gpu.rocm:
        return f"needs an NVIDIA GPU, and {gpu.name} runs on ROCm"
    if gpu is not None and gpu.capability < (8, 0):
        return "needs compute capability 8.0 or later, and {} has {}.{}".format(gpu.name, *gpu.capability)
    if gpu is not None and gpu.present and interprets:
        return "takes only CPU tensors under TRITON_INTERPRET=1"
    return compile_obstacle(None) if gpu is None else compile_obstacle(gpu.capability) or _driver_obstacle(gpu)


def _driver_obstacle(gpu: devices.Gpu) -> str | None:
    if gpu.driver is None:
        return None
    try:
        needed = assembler_major(target(gpu.capability))
    except (ImportError, RuntimeError) as error:
        return f"Triton is broken ({error}): install the version that your PyTorch asks for"
    if gpu.driver < needed:
        return f"the driver is for CUDA {gpu.driver} and cannot load the kernels of Triton's ptxas {needed}: update it"
    return None


def assembler_major(capability: tuple[int, int]) -> int:
    """Triton brings several ptxas. Which one a card gets changes with its version, and with the environment."""
    from triton.backends.nvidia.compiler import get_ptxas

    ptxas = get_ptxas() if version() == (3, 5) else get_ptxas(10 * capability[0] + capability[1])
    return int(ptxas.version.partition(".")[0])


def compile_obstacle(capability: tuple[int, int] | None) -> str | None:
    """Why the installed Triton cannot build for an architecture, or with None, cannot be used at all."""
    installed = version()
    if installed is None:
        return "Triton is not installed: install the version that your PyTorch asks for"
    if installed < OLDEST_TRITON:
        return "Triton {}.{} is older than {}.{}: upgrade it together with PyTorch".format(*installed, *OLDEST_TRITON)
    if capability is not None and capability < (8, 0):
        return "needs compute capability 8.0 or later, not {}.{}".format(*capability)
    return None


def target(capability: tuple[int, int]) -> tuple[int, int]:
    """What to compile for. A card that Triton may not know gets an older one's PTX, which its driver assembles.

    Merely trying would not do, since LLVM ends the process when it meets an architecture that it lacks.
    """
    if capability in ARCHITECTURES and (version() or OLDEST_TRITON) >= ARCHITECTURES[capability]:
        return capability
    return (8, 9) if capability > (8, 9) else (8, 6)  # the PTX of later ones runs on no other card


@functools.cache
def version() -> tuple[int, int] | None:
    """Of the installed Triton. Tests replace this function."""
    spec = importlib.util.find_spec("triton")
    if spec is None:
        return None
    for distribution in ("triton", "pytorch-triton", "triton-windows"):
        for found in importlib.metadata.distributions(name=distribution):
            major, minor = found.version.split(".")[:2]
            return int(major), int(minor)
    return None
