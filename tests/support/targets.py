"""Runs a call through the public API on one device and back end."""

import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

import undivided as ud
from support.cases import FP8

DROPOUT_SEED = 1234
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_MIB = 2**20


class Mode(NamedTuple):
    """A back end may accept some of these and refuse others, and may take another kernel for each."""

    name: str
    lse: bool
    gradients: bool


OUT, LSE = Mode("out", False, False), Mode("lse", True, False)
GRAD, LSE_GRAD = Mode("grad", False, True), Mode("lse_grad", True, True)
MODES = (OUT, LSE, GRAD, LSE_GRAD)


def in_hopper_scope(call, mode):
    """What the Hopper kernels promise to run."""
    dim, dim_v, fp8 = call.q.shape[-1], call.v.shape[-1], call.k.dtype == FP8
    serves = fp8 or call.options.keys() & {"block_table", "tree_mask"}
    if max(dim, dim_v) > (256 if serves else 512) and (mode.gradients or call.options.keys() & {"mask", "bias"}):
        return False
    if "tree_mask" in call.options and mode.gradients:
        return False
    sizes_fit = dim <= 576 and dim_v <= 512 and all(size % (16 if fp8 else 8) == 0 for size in (dim, dim_v))
    return sizes_fit and call.out_dtype in (torch.float16, torch.bfloat16)


def in_triton_scope(call, mode):
    """What the Triton kernels promise to run on every GPU."""
    if mode.gradients and "tree_mask" in call.options:
        return False
    widest = 576 if not mode.gradients else 256 if call.out_dtype == torch.float32 else 512
    return max(call.q.shape[-1], call.v.shape[-1]) <= widest and call.out_dtype != torch.float64


class Target(NamedTuple):
    device: str
    backend: str
    kernels: str = ""  # "short" or "general": conftest.py gives a test with this `target` those of Hopper's if it can

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def ours(self):
        return self.backend in ("hopper", "triton", "blockwise", "math")

    @property
    def marks(self):
        return [pytest.mark.gpu] if self.device == "cuda" else []

    @property
    def dtype(self):
        """For tests that need no particular one: the most precise that all back ends of the device take."""
        return torch.float16 if self.device == "cuda" else torch.float32

    def refusal(self, call, mode):
        """Why the back end will not run the call, or "". Fails the test if it has promised to."""
        with torch.set_grad_enabled(mode.gradients):
            tensors, options = self._arguments(call, mode, _leaves(call, mode))
            reasons = "; ".join(ud.explain(*tensors, **options).reasons[self.backend])
        if reasons and self.ours:
            excused = self.backend == "hopper" and not (in_hopper_scope(call, mode) and _on_hopper())
            excused |= self.backend == "triton" and not (in_triton_scope(call, mode) and _runs_triton(self.device))
            assert excused, f"{self.backend} must run this call, but says: {reasons}"
        return reasons

    def run(self, call, mode, poison=True):
        """The results by name: "out", "lse", "max", and gradients such as "dq". A refusal skips the test."""
        if reasons := self.refusal(call, mode):
            pytest.skip(f"{self.backend}: {reasons}")
        poison = poison and call.q.is_cuda
        leaves = _leaves(call, mode)
        tensors, options = self._arguments(call, mode, leaves)
        if "dropout" in options:
            torch.manual_seed(DROPOUT_SEED)
        if poison:
            poison_free_memory()
        with torch.set_grad_enabled(mode.gradients):
            returned = function_of(call)(*tensors, **options)
            results = _by_name(returned, options)
            out = results["out"] = _swap_layout(results["out"], call)
        if mode.gradients:
            upstream = [torch.ones_like(out) if call.d_out is None else call.d_out]
            if mode.lse:
                upstream.append(torch.zeros_like(results["lse"]) if call.d_lse is None else call.d_lse)
            if poison:
                poison_free_memory()
            outputs = [x for name, x in results.items() if name != "max"]
            gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
            results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {name: x.detach() for name, x in results.items()}

    def run_into(self, call, out):
        """As `run` with the LSE, but `out` gets the output. It has the axes of the call's q."""
        tensors, options = self._arguments(call, LSE, _leaves(call, LSE))
        given = _swap_layout(out, call)
        if "dropout" in options:
            torch.manual_seed(DROPOUT_SEED)
        results = _by_name(function_of(call)(*tensors, **options, out=given), options)
        assert results["out"] is given
        return results | {"out": out}

    def _arguments(self, call, mode, leaves):
        options = call.options_with(leaves) | {"return_lse": mode.lse, "backend": self.backend}
        tensors = [_swap_layout(options.pop(name), call) for name in "qkv"]
        return tensors, options if call.new is None else options | dict(zip("kv", call.new, strict=True))


# With TRITON_INTERPRET=1, every test of the Triton kernels runs on the CPU instead.
TRITON = Target("cpu" if INTERPRETED else "cuda", "triton")
GENERAL, SHORT = (Target("cuda", "hopper", kernels) for kernels in ("general", "short"))
TARGETS = [*(Target("cpu", name) for name in ("blockwise", "flash")), GENERAL, SHORT]
TARGETS += [Target("cuda", name) for name in ("cudnn", "flash", "efficient", "blockwise")] + [TRITON]


def on(targets):
    """Parametrises a test by `target`."""
    return pytest.mark.parametrize("target", [pytest.param(t, id=str(t), marks=t.marks) for t in targets])


def in_modes(*modes):
    return pytest.mark.parametrize("mode", modes, ids=[mode.name for mode in modes])


def _on_hopper():
    return torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)


def _runs_triton(device):
    from_ampere_on = device == "cpu" or (torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 0))
    return from_ampere_on and importlib.util.find_spec("triton") is not None


def function_of(call):
    if "cache_lengths" in call.options:
        return ud.attention_with_cache
    return ud.attention_varlen if call.packed else ud.attention


def _by_name(returned, options):
    names = ["out", *(name for name in ("lse", "max") if options.get(f"return_{name}"))]
    return dict(zip(names, returned if len(names) > 1 else [returned], strict=True))


def _leaves(call, mode):
    return {name: x.detach().requires_grad_(mode.gradients) for name, x in call.differentiable_inputs().items()}


def _swap_layout(x, call):
    return x.transpose(-2, -3) if call.options.get("layout") == "bhsd" else x


def poison_free_memory():
    """Sets every bit of the allocator's free blocks: NaN in an output that is not written, -1 in a stale counter."""

    def allocate(sizes):
        return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]

    # Fresh memory from the driver is usually zero, so see that both of the allocator's pools have blocks to give.
    allocate([128 * _MIB] + [_MIB] * 8)
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] == torch.cuda.current_stream().cuda_stream:
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                # A request for over 1 MiB would go to the other pool.
                sizes += [_MIB, size - _MIB] if segment["segment_type"] == "small" and size > _MIB else [size]
    for block in allocate(sorted(sizes, reverse=True)):
        block.fill_(0xFF)
