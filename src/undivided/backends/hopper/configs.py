"""Which kernel runs a call. A config is at once a kernel's compile-time constants, its cache key and its name."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from undivided.problem import Options

GROUP_ROWS = 64  # rows of one warpgroup's product
WARPGROUP = 128
_SHARED_LIMIT = 227 * 1024
_SHARED_FOR_BARRIERS = 1024
_MOST_ACCUMULATORS = 208  # of a consumer's 232 registers
_THIRD_GROUP_GAIN = 1.19
_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def round_up(x: int, step: int) -> int:
    return -(-x // step) * step


def _matrix_bytes(rows: int, columns: int) -> int:
    return rows * round_up(columns, 64) * 2


def needs_prescale(scale: float) -> bool:
    """Whether the softmax cannot take the scale into its exponent."""
    return not 1e-20 < scale < 1e20


@dataclass(frozen=True, kw_only=True)
class Config:
    file: ClassVar[str]

    dtype: str
    dim: int  # the head sizes, rounded up to the depth of a product; TMA fills the rest with zeros
    dim_v: int
    packed: bool = False
    prescale: bool = False
    watchdog: bool = field(default_factory=lambda: os.environ.get("UNDIVIDED_WATCHDOG") == "1")

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def widths(self) -> set[int]:
        """Of the kernel's products."""
        return set()


@dataclass(frozen=True, kw_only=True)
class Forward(Config):
    file = "forward.cu"

    block_q: int
    block_k: int
    stages: int = 2
    q_buffers: int = 2

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.block_q // GROUP_ROWS)

    @property
    def shared_bytes(self) -> int:
        queries = _matrix_bytes(self.block_q, max(self.dim, self.dim_v) if self.q_buffers == 2 else self.dim)
        stage = _matrix_bytes(self.block_k, self.dim) + _matrix_bytes(self.block_k, self.dim_v)
        return self.q_buffers * queries + self.stages * stage + _SHARED_FOR_BARRIERS

    @property
    def widths(self) -> set[int]:
        return {self.block_k, self.dim_v}


@dataclass(frozen=True, kw_only=True)
class Backward(Config):
    """One pass; backward.cu says what the flags mean."""

    file = "backward.cu"
    tile_rows: ClassVar[int] = 2 * GROUP_ROWS

    by_keys: bool
    want_dx: bool = True
    want_dv: bool = False
    fused: bool = False
    block: int
    stages: int = 2
    x_buffers: int = 1

    @property
    def threads(self) -> int:
        return 3 * WARPGROUP

    @property
    def shared_bytes(self) -> int:
        tile = self.x_buffers * _matrix_bytes(self.tile_rows, self.dim)
        tile += self.want_dx * _matrix_bytes(self.tile_rows, self.dim_v)
        stage = _matrix_bytes(self.block, self.dim) + _matrix_bytes(self.block, self.dim_v)
        for_dq = 2 * _matrix_bytes(self.tile_rows, self.block) + 4 * self.tile_rows * 64
        statistics = 12 * (self.stages * self.block if self.by_keys else self.tile_rows)
        return round_up(tile + self.stages * stage + self.fused * for_dq + statistics + _SHARED_FOR_BARRIERS, 1024)

    @property
    def accumulators(self) -> int:
        """Registers that a thread needs for results at its busiest."""
        return (self.want_dx * (self.dim + self.block) + self.want_dv * self.dim_v + self.block) // 2

    @property
    def widths(self) -> set[int]:
        return {self.block, self.dim, self.dim_v, 64}


@dataclass(frozen=True, kw_only=True)
class QueryRows(Config):
    file = "query_rows.cu"

    finish: bool
    rows: int = 32

    @property
    def threads(self) -> int:
        return 8 * self.rows


def _common(dtype: torch.dtype, dim: int, dim_v: int) -> dict[str, Any]:
    return {"dtype": _DTYPE_NAMES[dtype], "dim": round_up(dim, 16), "dim_v": round_up(dim_v, 16)}


def _three_groups_pay(seq_q: int, seq_k: int, options: Options) -> bool:
    """At head size 64, a third warpgroup hides more exponentials, but its taller tile wastes more at the edges."""
    if options.deterministic:
        return False  # the tile's shape affects rounding, so it must not depend on the batch
    if options.right is None:
        return round_up(seq_q, 192) < _THIRD_GROUP_GAIN * round_up(seq_q, 128)
    reach = seq_k if options.left is None else min(seq_k, 2 * (options.left + options.right))
    return min(seq_q, reach) > 2048


@functools.lru_cache(1024)
def forward(
    dtype: torch.dtype, dim: int, dim_v: int, seq_q: int, seq_k: int, packed: bool, options: Options
) -> Forward:
    """For packed sequences, the lengths are typical ones."""
    make = functools.partial(
        Forward, **_common(dtype, dim, dim_v), packed=packed, prescale=needs_prescale(options.scale)
    )
    if max(dim, dim_v) <= 64:
        return make(block_q=192 if _three_groups_pay(seq_q, seq_k, options) else 128, block_k=128, stages=3)
    widths = (128, 96, 64) if dim_v <= 128 else (96, 64) if dim_v <= 192 else (64,)
    choices = (make(block_q=128, block_k=keys, q_buffers=buffers) for keys in widths for buffers in (2, 1))
    return next(config for config in choices if config.shared_bytes <= _SHARED_LIMIT)


@functools.lru_cache(1024)
def backward(dtype: torch.dtype, dim: int, dim_v: int, packed: bool, options: Options) -> tuple[Backward, ...]:
    """The passes that together give dQ, dK and dV."""
    make = functools.partial(
        Backward, **_common(dtype, dim, dim_v), packed=packed, prescale=needs_prescale(options.scale)
    )
    if not options.deterministic and max(dim, dim_v) <= 64:
        return (make(by_keys=True, want_dv=True, fused=True, block=128, x_buffers=2),)
    if not options.deterministic and 64 < dim <= 128 and dim_v <= 128:
        return (make(by_keys=True, want_dv=True, fused=True, block=64, x_buffers=2),)

    def widest(**flags: bool) -> Backward | None:
        choices = (make(**flags, block=block, stages=stages) for block in (128, 96, 64, 48) for stages in (3, 2))
        fitting = (c for c in choices if c.shared_bytes <= _SHARED_LIMIT and c.accumulators <= _MOST_ACCUMULATORS)
        return next(fitting, None)

    together = widest(by_keys=True, want_dv=True)
    for_keys = [together] if together else [widest(by_keys=True), widest(by_keys=True, want_dx=False, want_dv=True)]
    return tuple(config for config in (widest(by_keys=False), *for_keys) if config)


@functools.cache
def query_rows(dtype: torch.dtype, dim: int, dim_v: int, finish: bool) -> QueryRows:
    return QueryRows(**_common(dtype, dim, dim_v), finish=finish)
