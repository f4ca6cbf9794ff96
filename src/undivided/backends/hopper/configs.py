"""Which kernel runs a call. A config is at once a kernel's compile-time constants, its cache key and its name."""

import functools
import os
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from undivided.problem import Options

GROUP_ROWS = 64  # rows of one warpgroup's product
WARPGROUP = 128
_SHARED_LIMIT = 227 * 1024
_SHARED_FOR_BARRIERS = 1024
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
    tune: int = 0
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
    turns: bool = True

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


@functools.lru_cache(1024)
def forward(
    dtype: torch.dtype, dim: int, dim_v: int, seq_q: int, seq_k: int, packed: bool, options: Options
) -> Forward:
    dim, dim_v = round_up(dim, 16), round_up(dim_v, 16)
    make = functools.partial(
        Forward,
        dtype=_DTYPE_NAMES[dtype],
        dim=dim,
        dim_v=dim_v,
        packed=packed,
        prescale=needs_prescale(options.scale),
        block_q=128,
    )
    if max(dim, dim_v) <= 64:
        return make(block_q=192, block_k=128, stages=3)
    widest = 128 if dim_v <= 128 else 96 if dim_v <= 192 else 80
    fitting = (make(block_k=keys, q_buffers=buffers) for keys in range(widest, 0, -16) for buffers in (2, 1))
    return next(config for config in fitting if config.shared_bytes <= _SHARED_LIMIT)
