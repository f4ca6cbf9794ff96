"""The buffers in a kernel's dynamic shared memory. One list gives both the members of `struct Shared` and its size."""

import functools
import math
from typing import NamedTuple

from undivided.backends.hopper.configs import GROUP_ROWS, WARP_ROWS, Backward, Config, Forward, MainLoop, round_up
from undivided.backends.hopper.short.configs import Short
from undivided.backends.hopper.topk.configs import TopkBackward

LIMIT = 227 * 1024

_LINE_BYTES = 128  # over which the swizzle works
_MATRIX_ALIGNMENT = 1024
_WARPS = 4  # in a warpgroup


class _Type(NamedTuple):
    cpp: str
    size: int
    alignment: int = _MATRIX_ALIGNMENT


_VECTOR = _Type("float4", 16, 16)

# A name, a type, and either the lengths of a plain array of that, or the count of an `Array`, which may be 0.
_Buffer = tuple[str, _Type, tuple[int, ...] | int]


def size(config: Config) -> int:
    """In bytes. An empty buffer still takes one, so a matrix after it would cost 1 KiB of alignment."""
    if isinstance(config, Short):
        return LIMIT  # each launch asks for what its tiles need
    end = 0
    for _, item, shape in _buffers(config):
        count = shape if isinstance(shape, int) else math.prod(shape)
        end = round_up(end, item.alignment) + count * item.size if count else end + 1
    return end and round_up(end + _allowance(config), _MATRIX_ALIGNMENT)


def _allowance(config: Config) -> int:
    """Bytes for the barriers and the board, which memory.cuh declares after the buffers."""
    if isinstance(config, TopkBackward):
        return 16
    if not isinstance(config, Backward):
        return 1900
    # The backward has none to spare. A pair's widest kernels fit only if each stage's four barriers are counted.
    return 1384 + 32 * config.stages if config.paired else 1504


def cpp_members(config: Config) -> str:
    """With checks that the compiler gives each type the size and the alignment that `size` counts on."""
    members = []
    for name, item, shape in _buffers(config):
        if isinstance(shape, int):
            members.append(f"Array<{item.cpp}, {shape}> {name};")
        else:
            members.append(f"{item.cpp} {name}{''.join(f'[{length}]' for length in shape)};")
        if shape:
            is_as_declared = f"sizeof({item.cpp}) == {item.size} && alignof({item.cpp}) == {item.alignment}"
            members.append(f'static_assert({is_as_declared}, "shared_memory.py is wrong about {name}");')
    return " ".join(members)


def _buffers(config: Config) -> list[_Buffer]:
    if isinstance(config, Forward):
        return sorted(_of_forward(config), key=lambda buffer: not buffer[2])  # the empty ones last
    if isinstance(config, TopkBackward):
        return _of_topk_backward(config)
    return _of_backward(config) if isinstance(config, Backward) else []


def _of_forward(c: Forward) -> list[_Buffer]:
    row_groups, fp8_stages = c.block_q // GROUP_ROWS, c.fp8_stages * (c.fp8_cache and not c.v_in_k)
    q_or_output = _matrix(GROUP_ROWS, max(c.depth, c.dim_v) if c.staged else c.depth)
    values = _matrix(c.dim_v, c.block_k // 2) if c.fp8_mma else _matrix(c.block_k, c.dim_v)  # see fp8_values.cu
    return [
        ("q", q_or_output, (c.q_buffers, row_groups)),
        ("k", _matrix(c.block_k, c.depth), (c.stages,)),
        ("v", values, 0 if c.v_in_k else c.stages),
        ("fp8_k", _matrix(c.block_k, c.dim // 2), (not c.fp8_qk) * fp8_stages),
        ("fp8_v", _matrix(c.block_k, c.dim_v // 2), fp8_stages),
        ("bias", _bias_block(c.block_k, False, c.bias_bits), bool(c.bias_bits) * row_groups * c.bias_stages),
        ("ones", _Type("Ones", 8 * _LINE_BYTES), int(c.rounded_sums)),
        ("p", _VECTOR, (c.halves - 1) * GROUP_ROWS * (c.block_k // 8 + 1)),
        *_inboxes(c.block_k, c.paired * row_groups),
        *_score_values(c, c.block_k, row_groups),
    ]


def _of_backward(c: Backward) -> list[_Buffer]:
    groups = c.tile_rows // GROUP_ROWS
    queries, copies = (c.block, c.stages) if c.by_keys else (GROUP_ROWS, groups)
    return [
        ("qk_tile", _matrix(GROUP_ROWS, c.dim), (c.qk_buffers, groups)),
        ("qk_block", _matrix(c.block, c.dim), (c.stages,)),
        ("vdo_block", _matrix(c.block, c.dim_v), (c.stages,)),
        ("vdo_tile", _matrix(GROUP_ROWS, c.dim_v), c.needs_ds * groups),
        *_inboxes(c.block, c.paired * groups * (1 + c.needs_ds)),
        ("ds", _matrix(c.tile_rows, c.block), c.fused * 2),
        ("dq", _Type("SumStage", 16 * 64 * 4, 128), c.fused * groups * _WARPS),
        ("queues", _Type("BackgroundQueue", 1024 * c.queue_depth, 16), bool(c.queue_depth) * _WARPS),
        ("bias", _bias_block(c.block, c.by_keys, c.bias_bits), bool(c.bias_bits) * groups * c.bias_stages),
        ("statistics", _Type("Statistics", 3 * 4 * queries + 8, 8), (copies,)),
        *_score_values(c, c.block, groups),
    ]


def _of_topk_backward(c: TopkBackward) -> list[_Buffer]:
    buffers: list[_Buffer] = [
        ("qk_tile", _matrix(GROUP_ROWS, c.dim), (1,)),
        ("vdo_tile", _matrix(GROUP_ROWS, c.dim_v), (1,)),
        ("qk_block", _matrix(c.block, c.dim), (2,)),
        *((name, _matrix(c.block, GROUP_ROWS), (2,)) for name in ("p", "ds")),
        ("vdo_block", _matrix(c.block, c.dim_v), 0 if c.v_in_k else 2),
    ]
    return [*buffers, ("columns", _Type("Column", 24, 8), (2, c.block))]


def _score_values(c: MainLoop, width: int, groups: int) -> list[_Buffer]:
    of_column, of_diagonal = c.shared_words
    words = of_column * width + of_diagonal * (width + c.shared_rows)
    copies = groups * _WARPS if c.shared_rows == WARP_ROWS else c.stages + 2  # see shared_values.cuh
    return [("score_values", _Type(f"SharedValues<{width}>", 4 * words, 8), (copies,))] if words else []


def _inboxes(width: int, count: int) -> list[_Buffer]:
    return (
        [("inboxes", _Type(f"Inbox<ScoreParts<{width // 2}>>", GROUP_ROWS * width * 4 + 16, 16), (count,))]
        if count
        else []
    )


@functools.cache
def _matrix(rows: int, columns: int) -> _Type:
    """Columns count elements of 16 bits: two FP8 numbers, or half a float."""
    return _Type(f"Matrix<{rows}, {columns}>", rows * round_up(2 * columns, _LINE_BYTES))


@functools.cache
def _bias_block(width: int, by_keys: bool, bits: int) -> _Type:
    queries, keys = (width, GROUP_ROWS) if by_keys else (GROUP_ROWS, width)
    return _Type(f"BiasBlock<{width}, {int(by_keys)}>", _matrix(queries, keys * bits // 16).size)
