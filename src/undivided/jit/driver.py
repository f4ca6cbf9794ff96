"""The CUDA driver: modules, launches and tensor maps, in the primary context that PyTorch uses too."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

_SUCCESS = cuda.CUresult.CUDA_SUCCESS
_NOT_CAPTURING = cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_TENSOR_MAP_BYTES = 128
_LARGEST_ALIGNMENT = 64
_OneArgument = ctypes.c_char_p * 1


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


def cuda_major() -> int:
    """The newest major version of CUDA that the driver supports."""
    return int(_checked(cuda.cuDriverGetVersion())) // 1000


class _Context:
    """Makes a device current for a `with` block. Another may be, and in a new thread none is."""

    def __init__(self, device: int) -> None:
        self._handle = _checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(device))))
        self.address = int(self._handle)

    def __enter__(self) -> None:
        _checked(cuda.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        cuda.cuCtxPopCurrent()


_context = functools.cache(_Context)


class Kernel:
    """A kernel of one argument, loaded on one device for the life of the process.

    It is launched as a programmatic dependent: it may start before the stream's previous kernel has ended, and must
    execute `griddepcontrol.wait` before it touches global memory.
    """

    def __init__(self, cubin: bytes, name: str, device: int, threads: int, shared_bytes: int) -> None:
        self._context = _context(device)
        self._shape = threads, shared_bytes
        with self._context:
            module = _checked(cuda.cuModuleLoadData(cubin))
            self._function = _checked(cuda.cuModuleGetFunction(module, name.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cuda.cuFuncSetAttribute(self._function, limit, shared_bytes))
            self._argument_bytes = _checked(cuda.cuFuncGetParamInfo(self._function, 0))

    def prepare(self, blocks: int, stream: int, argument: bytes, holding: object = None) -> "Launch":
        """`argument` may leave out the padding at its end. `holding` stays alive as long as the launch."""
        if not 0 <= self._argument_bytes - len(argument) < _LARGEST_ALIGNMENT:
            raise RuntimeError(f"the kernel takes {self._argument_bytes} bytes, not {len(argument)}")
        pointers = _OneArgument(argument.ljust(self._argument_bytes, b"\0"))
        arguments = _launch_config(blocks, stream, *self._shape), self._function, ctypes.addressof(pointers), 0
        return Launch(self._context, arguments, (pointers, holding))


class Launch(NamedTuple):
    """Can be run any number of times."""

    context: _Context
    arguments: tuple[Any, ...]
    holding: object

    def run(self) -> None:
        if int(cuda.cuCtxGetCurrent()[1]) == self.context.address:
            _checked(cuda.cuLaunchKernelEx(*self.arguments))
        else:
            with self.context:
                _checked(cuda.cuLaunchKernelEx(*self.arguments))


def is_capturing(stream: int) -> bool:
    return bool(_checked(cuda.cuStreamIsCapturing(stream)) != _NOT_CAPTURING)


@functools.lru_cache(1024)
def _launch_config(blocks: int, stream: int, threads: int, shared_bytes: int) -> Any:
    overlap = cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cuda.CUstream(stream)
    config.attrs = [overlap]
    config.numAttrs = 1
    return config


def tensor_map(
    device: int, address: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], fetch: int
) -> bytes:
    """A TMA descriptor of 16-bit elements with the 128-byte swizzle.

    Axes are given innermost first. Strides are in bytes and leave out the innermost axis, which is dense. L2 fetches
    `fetch` bytes at a time: 64, 128 or 256.
    """
    with _context(device):
        encoded = _checked(
            cuda.cuTensorMapEncodeTiled(
                cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                len(sizes),
                address,
                [cuda.cuuint64_t(size) for size in sizes],
                [cuda.cuuint64_t(stride) for stride in strides],
                [cuda.cuuint32_t(size) for size in box],
                [cuda.cuuint32_t(1)] * len(sizes),
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch}B"),
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
