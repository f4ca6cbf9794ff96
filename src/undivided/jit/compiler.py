"""NVRTC. Needs no GPU."""

from typing import Any

from cuda.bindings import nvrtc

from undivided.jit.source import Source


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def build(source: Source) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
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
