"""Turns a config into CUDA source: the files in kernels/, and its constants, arguments, buffers and products."""

import dataclasses
import functools
import re
from pathlib import Path

from undivided.backends.hopper import arguments, helper_arguments, shared_memory
from undivided.backends.hopper.configs import Config, MainLoop
from undivided.backends.hopper.short import arguments as short_arguments
from undivided.backends.hopper.topk import arguments as topk_arguments
from undivided.jit import structs
from undivided.jit.source import Source

STREAM_SLOTS = 4096  # streams and captures for which a loaded kernel keeps counters

_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--use_fast_math", "--device-as-default-execution-space")
_DESCRIPTOR_HIGH = "0x40000040"  # the 128-byte swizzle, and 1,024 bytes between groups of 8 rows


@functools.cache
def _files() -> dict[str, str]:
    paths = sorted(Path(__file__).with_name("kernels").glob("*/*.cu*"))
    return {f"{path.parent.name}/{path.name}": path.read_text(encoding="utf-8") for path in paths}


@functools.cache
def _included(file: str) -> frozenset[str]:
    """The files that one includes, directly or not. An edit of any other leaves its kernels in the cache."""
    direct = re.findall(r'^#include "(\w+/[\w.]+)"', _files()[file], re.MULTILINE)
    return frozenset(direct).union(*map(_included, direct))


@functools.cache
def _fields() -> str:
    declared = vars(arguments) | vars(helper_arguments) | vars(short_arguments) | vars(topk_arguments)
    kinds = {name: kind for name, kind in declared.items() if hasattr(kind, "FIELDS")}
    macros = (f"#define FIELDS_{name} {structs.cpp_fields(kind)}\n" for name, kind in kinds.items())
    return "".join(("#pragma once\n#define FIELDS(name) FIELDS_##name\n", *macros))


def _mma(width: int, dtype: str, a_in_registers: bool) -> str:
    """One product, 64 x width and 32 bytes deep. Inline PTX names every register, so no C++ template could do this."""
    count = width // 2
    accumulators = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    add, b, transpose_b, *a = (f"%{count + i}" for i in range(7))
    setup = f".reg .pred p; .reg .b64 a, b; setp.ne.b32 p, {add}, 0; mov.b64 b, {{{b}, {_DESCRIPTOR_HIGH}}};"
    if a_in_registers:
        template, a_type, a_inputs = "int TRANSPOSE_B", "const u32*", ", ".join(f'"r"(a[{i}])' for i in range(4))
        operands, transposes = f"{{{', '.join(a)}}}, b, p", f", {transpose_b}"
    else:
        template, a_type, a_inputs = "int TRANSPOSE_A, int TRANSPOSE_B", "u32", '"r"(a), "n"(TRANSPOSE_A)'
        setup += f" mov.b64 a, {{{a[0]}, {_DESCRIPTOR_HIGH}}};"
        operands, transposes = "a, b, p", f", {a[1]}, {transpose_b}"
    depth = 32 if dtype == "e4m3" else 16
    operands += ", 1, 1" + ("" if dtype == "e4m3" else transposes)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{dtype}.{dtype}"
    return (
        f"template <{template}> DEVICE void mma(float (&d)[{count}], {a_type} a, u32 b, bool add) {{\n"
        f'  asm volatile("{{ {setup} {instruction} {{{accumulators}}}, {operands}; }}"\n'
        f'               : {outputs} : "r"(int(add)), "r"(b), "n"(TRANSPOSE_B), {a_inputs});\n'
        "}\n"
    )


def source(config: Config) -> Source:
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    dtype = fields.pop("dtype")
    if "score" in fields:  # its code is a header
        fields["score"] = fields["score"] is not None
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    given = {key: value for key, value in fields.items() if value and value != defaults[key]}
    parts = [key if value is True else f"{key}{value}" for key, value in given.items()]
    name = "_".join(["undivided", Path(config.file).stem, dtype, *parts])
    fields |= config.derived | {
        "threads": config.threads,
        "shared_bytes": shared_memory.size(config),
        "stream_slots": STREAM_SLOTS,
    }
    constants = f'#define KERNEL {name}\n#define DTYPE "{dtype}"\n'
    constants += f"#define CLUSTER {'__cluster_dims__(2, 1, 1)' * config.paired}\n"
    constants += f"#define SHARED_BUFFERS {shared_memory.cpp_members(config)}\n"
    constants += "".join(f"constexpr int {key.upper()} = {int(value)};\n" for key, value in fields.items())
    products = "".join(
        _mma(width, config.operand_types[registers], registers)
        for width in sorted(config.widths)
        for registers in (False, True)
    )
    headers = {file: _files()[file] for file in sorted(_included(config.file))}
    headers |= {"config.cuh": constants, "fields.cuh": _fields(), "mma.cuh": products}
    if isinstance(config, MainLoop):
        headers["score_code.cuh"] = config.score_code.text
    return Source(name, _files()[config.file], tuple(headers.items()), _OPTIONS)
