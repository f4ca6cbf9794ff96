"""An H100 that runs nothing. CPU tensors count as lying on it, and its driver records what each launch would get."""

import contextlib
import ctypes
import functools
import struct
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from undivided import jit
from undivided.api import shortcuts
from undivided.backends import dispatch
from undivided.backends.hopper import appends, arguments, helper_arguments, launch, merges, rotated_appends
from undivided.backends.hopper.short import arguments as short_arguments
from undivided.backends.hopper.short import tiles as short_tiles
from undivided.backends.hopper.topk import arguments as topk_arguments
from undivided.core import devices, torch_internals
from undivided.jit import driver

_ARGUMENTS = {
    "forward": arguments.ForwardArguments,
    "tree_depths": arguments.TreeDepthsArguments,
    "fp8_values": arguments.Fp8ValuesArguments,
    "backward": arguments.BackwardArguments,
    "short_forward": short_arguments.ShortForwardArguments,
    "short_backward": short_arguments.ShortBackwardArguments,
    "compact": topk_arguments.CompactArguments,
    "topk_backward": topk_arguments.TopkBackwardArguments,
    "bias_total": short_arguments.BiasTotalArguments,
    "pre_post": arguments.PrePost,
    "sum_parts": arguments.SumPartsArguments,
    "mask_bits": arguments.MaskBitsArguments,
    "mask_plan": arguments.MaskPlanArguments,
    "append": helper_arguments.AppendArguments,
    "rotate_append": helper_arguments.RotateAppendArguments,
    "merge_parts": helper_arguments.MergePartsArguments,
}
_MAP = struct.Struct("Q4Q3Q4II")  # the address, sizes, strides, box and L2's fetch


class Launched(NamedTuple):
    name: str
    blocks: int
    stream: int
    argument: bytes
    allocations: int = 0  # made before it
    starts_early: bool = False

    def fields(self):
        """By dotted names, each with whether it is an address."""
        (kind,) = (kind for file, kind in _ARGUMENTS.items() if self.name.startswith(f"undivided_{file}_"))
        return dict(_flattened(kind.from_buffer_copy(self.argument.ljust(ctypes.sizeof(kind), b"\0")), ""))


def _flattened(instance, prefix):
    if isinstance(instance, driver.TensorMap):
        address, *geometry = _MAP.unpack_from(bytes(instance))
        yield from ((f"{prefix}address", (address, True)), (f"{prefix}geometry", (geometry, False)))
        return
    for field in instance.FIELDS:
        value = getattr(instance, field.name)
        if hasattr(value, "FIELDS"):
            yield from _flattened(value, f"{prefix}{field.name}.")
        elif field.length and hasattr(value[0], "FIELDS"):
            for index, item in enumerate(value):
                yield from _flattened(item, f"{prefix}{field.name}.{index}.")
        else:
            yield prefix + field.name, (list(value) if field.length else value, field.cpp_type.endswith("*"))


class FakeGpu:
    """Stands in for libcuda. `context`, `stream` and `capture` are the current ones."""

    def __init__(self):
        self.launches, self.allocations, self.encoded_maps = [], [], 0
        self.context, self.stream, self.status, self._names = 1, 0, 0, [None]
        self.capture = None

    def __getattr__(self, name):
        return lambda *_: 0

    def empty(self, shape, strides, dtype):
        assert type(shape) is type(strides) is tuple, "PyTorch's allocator takes no list and no torch.Size"
        self.allocations.append(torch.empty_strided(shape, strides, dtype=dtype).zero_())
        return self.allocations[-1]

    def cuCtxGetCurrent(self, result):  # noqa: N802
        result._obj.value = self.context

    def cuDeviceGetAttribute(self, result, attribute, _):  # noqa: N802
        result._obj.value = {36: 2_619_000, 37: 5120}[attribute]  # the memory's clock and the width of its bus

    def cuStreamGetCaptureInfo_v2(self, _stream, status, identity, *_):  # noqa: N802
        status._obj.value, identity._obj.value = self.capture is not None, self.capture or 0

    def cuLibraryLoadData(self, result, *_):  # noqa: N802
        result._obj.value = 1

    def cuLibraryGetKernel(self, result, _, name):  # noqa: N802
        result._obj.value = len(self._names)
        self._names.append(name.decode())

    def cuGetErrorName(self, status, result):  # noqa: N802
        result._obj.value = b"error %d" % status

    def cuTensorMapEncodeTiled(self, target, _type, _rank, address, sizes, *rest):  # noqa: N802
        self.encoded_maps += 1
        _MAP.pack_into(target._obj, 0, address.value, *struct.unpack("4Q3Q4I", sizes._obj.raw), rest[-2])

    def cuTensorMapReplaceAddress(self, target, address):  # noqa: N802
        target._obj.opaque[0] = address.value

    def cuLaunchKernelEx(self, config, kernel, parameters, _):  # noqa: N802
        name = self._names[kernel.value]
        (kind,) = (kind for file, kind in _ARGUMENTS.items() if name.startswith(f"undivided_{file}_"))
        argument = ctypes.string_at(parameters[0], ctypes.sizeof(kind))
        blocks, stream, starts_early = config._obj.grid_x, config._obj.stream, bool(config._obj.attribute_count)
        self.launches.append(Launched(name, blocks, stream, argument, len(self.allocations), starts_early))
        return self.status


def forget_plans():
    dispatch._takers.clear()
    shortcuts.forget()
    for cached in (appends._plan, merges._plan, rotated_appends._plan, rotated_appends.has_kernel):
        cached.cache_clear()


@contextlib.contextmanager
def hopper_kernels(forward, backward=None):
    """Each is "short" or "general", for calls of any length."""
    with mock.patch.multiple(
        short_tiles,
        LONGEST=2**31,
        forward_pays=lambda *_: forward == "short",
        backward_pays=lambda *_: (backward or forward) == "short",
    ):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


@contextlib.contextmanager
def fake_gpu():
    gpu = FakeGpu()
    card = devices.typical("sm_90")
    patches = [
        (devices, "describe", functools.cache(lambda _: card)),
        (jit, "compiler_obstacle", lambda: None),
        (jit, "obstacle", lambda: None),
        (driver, "_library", lambda: gpu),
        (driver, "_device", lambda _: 0),
        (torch_internals, "current_device", lambda: None),
        (torch_internals, "current_stream", lambda _: gpu.stream),
        (torch_internals, "empty_strided_cuda", gpu.empty),
        (launch, "_cubin", lambda _: b""),
        (launch, "_spilled", lambda _: 0),
        (launch, "_started", {}),
        (launch, "_compilers", SimpleNamespace(submit=lambda *_: None)),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        for forget in (forget_plans, launch._kernel.cache_clear):
            forget()
            stack.callback(forget)
        yield gpu
