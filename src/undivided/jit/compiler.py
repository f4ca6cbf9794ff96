"""NVRTC. Needs no GPU."""

import contextlib
import ctypes
import os
import sys
from typing import Any

import cuda.bindings

from undivided.jit.source import Source


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def version() -> tuple[int, int]:
    """Importing NVRTC's bindings takes 60 ms, which a kernel from the cache is spared if PyTorch has loaded NVRTC."""
    if sys.platform == "linux":
        # The bindings too prefer a library that is loaded already. Finding any other is left to them.
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(f"libnvrtc.so.{cuda.bindings.__version__.partition('.')[0]}", os.RTLD_NOLOAD)
            major, minor = ctypes.c_int(), ctypes.c_int()
            library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
            return major.value, minor.value
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcVersion()[1:]


def build(source: Source) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    from cuda.bindings import nvrtc

    names = [name.encode() for name, _ in source.headers]
    texts = [text.encode() for _, text in source.headers]
    file_name = f"{source.name}.cu".encode()
    program = _checked(nvrtc.nvrtcCreateProgram(source.main.encode(), file_name, len(names), texts, names))
    try:
        options = [option.encode() for option in source.options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile {source.name} ({status.name}):\n{log}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build_verbosely(source: Source) -> tuple[bytes, str]:
    """The same code, with the assembler's account of registers and spills in the log."""
    # From 12.9, NVRTC keeps a cache of its own, and a hit there has no such account.
    fresh = ("--no-cache",) if version() >= (12, 9) else ()
    return build(source._replace(options=(*source.options, "--ptxas-options=-v", *fresh)))
