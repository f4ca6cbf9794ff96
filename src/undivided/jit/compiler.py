"""NVRTC, through ctypes. Needs no GPU."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from undivided.jit.source import Source


@functools.cache
def _library() -> Any:
    """The one that a CUDA build of PyTorch has brought. Finding any other is left to NVIDIA's pathfinder."""
    if torch.version.cuda:
        major = torch.version.cuda.partition(".")[0]
        with contextlib.suppress(OSError):
            return ctypes.CDLL(f"nvrtc64_{major}0_0.dll" if os.name == "nt" else f"libnvrtc.so.{major}")
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    # Off the loader's path, NVRTC 13.0 fails to find this for a thread that compiles during another's first compile.
    for builtins in Path(str(path)).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(path)


def _error(status: int) -> str:
    describe = _library().nvrtcGetErrorString
    describe.restype = ctypes.c_char_p
    return describe(status).decode()


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"NVRTC failed with {_error(status)}")


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _result(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    _call(f"nvrtcGet{kind}", program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def build(source: Source) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    program, headers = ctypes.c_void_p(), dict(source.headers)
    main = source.main.encode(), f"{source.name}.cu".encode()
    _call("nvrtcCreateProgram", ctypes.byref(program), *main, len(headers), *map(_strings, (headers.values(), headers)))
    try:
        status = _library().nvrtcCompileProgram(program, len(source.options), _strings(source.options))
        log = _result(program, "ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC could not compile {source.name} ({_error(status)}):\n{log}")
        return _result(program, "CUBIN"), log
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def build_verbosely(source: Source) -> tuple[bytes, str]:
    """The same code, with the assembler's account of registers and spills in the log."""
    # From 12.9, NVRTC keeps a cache of its own, and a hit there has no such account.
    fresh = ("--no-cache",) if version() >= (12, 9) else ()
    return build(source._replace(options=(*source.options, "--ptxas-options=-v", *fresh)))
