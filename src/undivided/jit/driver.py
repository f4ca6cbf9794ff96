"""The CUDA driver: kernels, launches and tensor maps.

It is called through ctypes, on memory that is filled in place. That is quicker than NVIDIA's bindings, and unlike
them it always takes stream 0 for the legacy default stream, as PyTorch does.
"""

import ctypes
import functools
import os
from struct import Struct
from typing import Annotated, Any

from undivided.jit import structs
from undivided.jit.structs import I32, U32, struct

Handle = Annotated[int, "void*"]

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_CACHE_PREFER_SHARED = 1
_MEMORY_CLOCK_RATE, _GLOBAL_MEMORY_BUS_WIDTH = 36, 37
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_DATA_TYPE_UINT16, _INTERLEAVE_NONE, _SWIZZLE_128B, _OOB_FILL_NONE = 1, 0, 3, 0
_L2_PROMOTION = {64: 1, 128: 2, 256: 3}


@functools.cache
def _library() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError(str(error)) from None


def _failure(status: int) -> RuntimeError:
    name = ctypes.c_char_p()
    _library().cuGetErrorName(status, ctypes.byref(name))
    return RuntimeError(f"the CUDA driver failed with {(name.value or b'an unknown error').decode()}")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise _failure(status)


def _ask(name: str, kind: Any, *arguments: Any) -> int:
    """For the functions that return their result through their first argument."""
    result = kind()
    _call(name, ctypes.byref(result), *arguments)
    return result.value


def cuda_major() -> int:
    """The newest major version of CUDA that the driver supports."""
    return _ask("cuDriverGetVersion", ctypes.c_int) // 1000


def memory_bandwidth(device: int) -> int:
    """The peak, in bytes a second. PyTorch 2.9 does not tell it."""
    attributes = _MEMORY_CLOCK_RATE, _GLOBAL_MEMORY_BUS_WIDTH
    kilohertz, bits = (_ask("cuDeviceGetAttribute", ctypes.c_int, x, _device(device)) for x in attributes)
    return 2 * 1000 * kilohertz * bits // 8  # two transfers in each cycle


class Context:
    """Tells one thread which context is current. It may be a green one, in which stream 0 is another stream."""

    def __init__(self) -> None:
        self.current = ctypes.c_uint64()  # as of the last `read`
        self.read = functools.partial(_library().cuCtxGetCurrent, ctypes.byref(self.current))

    def require(self, device: int) -> int:
        """Makes the device's primary context current, as CUDA's runtime would, unless one of that device is."""
        if not self.current.value or _ask("cuCtxGetDevice", ctypes.c_int) != _device(device):
            _call("cuCtxSetCurrent", ctypes.c_void_p(_primary_context(device)))
            self.read()
        return self.current.value


def _device(index: int) -> int:
    return _ask("cuDeviceGet", ctypes.c_int, index)


@functools.cache
def _primary_context(device: int) -> int:
    return _ask("cuDevicePrimaryCtxRetain", ctypes.c_void_p, _device(device))


def capture_id(stream: int) -> int:
    """Unique in the process to the capture that the stream is part of, and 0 outside any."""
    status, identity = ctypes.c_int(), ctypes.c_uint64()
    results = ctypes.byref(status), ctypes.byref(identity)
    _call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *results, None, None, None)
    return identity.value + 1 if status.value else 0


def clear(address: int, words: int, stream: int) -> None:
    """Zeroes so many words of 32 bits."""
    _call("cuMemsetD32Async", ctypes.c_uint64(address), 0, ctypes.c_size_t(words), ctypes.c_void_p(stream))


class Kernel:
    """A cubin or PTX, loaded for the life of the process and bound to no context: a launch runs in that of its stream.

    With `starts_early`, it is launched as a programmatic dependent: it may start before the stream's previous kernel
    has ended, and must execute `griddepcontrol.wait` before it touches global memory.
    """

    def __init__(
        self, code: bytes, name: str, device: int, threads: int, shared_bytes: int, *, starts_early: bool
    ) -> None:
        self.threads, self.shared_bytes, self.starts_early = threads, shared_bytes, starts_early
        library = _ask("cuLibraryLoadData", ctypes.c_void_p, code, None, None, 0, None, None, 0)
        self.handle = ctypes.c_void_p(
            _ask("cuLibraryGetKernel", ctypes.c_void_p, ctypes.c_void_p(library), name.encode())
        )
        _call("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes, self.handle, _device(device))

    def prefer_shared_memory(self, device: int) -> None:
        """Over the L1 cache, which is cut from the same memory."""
        _call("cuKernelSetCacheConfig", self.handle, _CACHE_PREFER_SHARED, _device(device))


@struct
class _LaunchAttribute:
    id: I32
    padding: I32
    value: Annotated[Any, "int", 16]


@struct
class _LaunchConfig:
    grid_x: U32
    grid_y: U32
    grid_z: U32
    block_x: U32
    block_y: U32
    block_z: U32
    shared_bytes: U32
    stream: Handle
    attributes: Handle
    attribute_count: U32


class Launch:
    """A kernel, and the addresses of its parameters. A call copies what they hold then. It serves one thread."""

    def __init__(self, kernel: Kernel, *parameters: int, may_start_early: bool = True) -> None:
        self._early = early = structs.new(_LaunchAttribute)
        early.id, early.value[0] = _PROGRAMMATIC_STREAM_SERIALIZATION, 1
        self._config = config = structs.new(_LaunchConfig)
        config.grid_y = config.grid_z = config.block_y = config.block_z = 1
        config.block_x, config.shared_bytes = kernel.threads, kernel.shared_bytes
        config.attributes, config.attribute_count = structs.address(early), kernel.starts_early and may_start_early
        pointers = (ctypes.c_void_p * len(parameters))(*parameters)
        self._launch = functools.partial(
            _library().cuLaunchKernelEx, structs.reference(config), kernel.handle, pointers, None
        )

    def reshape(self, threads: int, shared_bytes: int) -> None:
        """For a kernel that takes any number of threads, and up to its own `shared_bytes`."""
        self._config.block_x, self._config.shared_bytes = threads, shared_bytes

    def __call__(self, blocks: int, stream: int) -> None:
        config = self._config
        config.grid_x, config.stream = blocks, stream
        if status := self._launch():
            raise _failure(status)


@struct
class TensorMap:
    """A TMA descriptor."""

    ALIGNMENT = 64
    opaque: Annotated[Any, "u64", 16]


class TensorMapWriter:
    """Writes a descriptor of four axes of 16-bit elements, with the 128-byte swizzle, for one thread."""

    _GEOMETRY = Struct("4Q3Q4I")

    def __init__(self, target: TensorMap) -> None:
        self._address, self._fetch = ctypes.c_void_p(), 0
        self._packed = packed = ctypes.create_string_buffer(self._GEOMETRY.size)
        sizes, strides, box = (ctypes.byref(packed, offset) for offset in (0, 32, 56))
        tensor = structs.reference(target), _DATA_TYPE_UINT16, 4, self._address, sizes, strides
        tiling = box, (ctypes.c_uint32 * 4)(1, 1, 1, 1), _INTERLEAVE_NONE, _SWIZZLE_128B
        self._encode = functools.partial(_library().cuTensorMapEncodeTiled, *tensor, *tiling)
        self._replace = functools.partial(
            _library().cuTensorMapReplaceAddress, structs.reference(target), self._address
        )
        self._points_at: int | None = None  # once it is encoded
        self._bytes = memoryview(target).cast("B"), memoryview(packed).cast("B")  # type: ignore[arg-type]

    def lay_out(self, geometry: tuple[int, ...], fetch: int) -> None:
        """Takes four sizes, three strides in bytes and four sizes of the box, each with the innermost axis first.

        That axis is dense, and has no stride. L2 fetches `fetch` bytes at a time: 64, 128 or 256.
        """
        self._GEOMETRY.pack_into(self._packed, 0, *geometry)
        self._fetch, self._points_at = fetch, None

    def copy_from(self, other: "TensorMapWriter") -> None:
        """In a fraction of the time that encoding the same again would take."""
        (descriptor, geometry), others = self._bytes, other._bytes
        descriptor[:], geometry[:] = others
        self._fetch, self._points_at = other._fetch, other._points_at

    def point_at(self, address: int) -> None:
        """Completes the descriptor. It needs a current context."""
        if address != self._points_at:
            is_encoded, self._points_at, self._address.value = self._points_at is not None, None, address
            if status := self._replace() if is_encoded else self._encode(_L2_PROMOTION[self._fetch], _OOB_FILL_NONE):
                raise _failure(status)
            self._points_at = address
