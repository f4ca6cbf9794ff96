"""The suites: which cases, against whom, measured how."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from undivided.cli.bench import clocks, first_calls
from undivided.cli.bench import contenders as run
from undivided.cli.bench.cases import LAYOUTS, Case
from undivided.cli.bench.compare import compare
from undivided.cli.bench.contenders import Contender
from undivided.cli.bench.report import Row

UNITS: dict[str, Callable[[Case, float], float]] = {
    "TFLOP/s": lambda case, seconds: case.flops / seconds / 1e12,
    "GFLOP/s": lambda case, seconds: case.flops / seconds / 1e9,
    "milliseconds": lambda _, seconds: seconds * 1e3,
    "microseconds": lambda _, seconds: seconds * 1e6,
}


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Sequence[Case]
    contenders: Mapping[str, Contender]  # the first is ours, and is set against the fastest of the others
    unit: str = "TFLOP/s"
    method: Callable[[Case, Mapping[str, Contender], torch.device], Row] = compare
    device: str = "cuda"

    def measure(self, case: Case) -> Row:
        device = torch.device(self.device)
        row = self.method(case, self.contenders, device)
        row.figures = {name: UNITS[self.unit](case, seconds) for name, seconds in row.figures.items()}
        if next(iter(self.contenders)) in row.figures:
            row.backend = run.our_backend(case, device)
        return row


TOKENS = 16384  # in each batch of the grid
WIDTH = 2048  # heads times head size


def _plain(batch: int, seq: int, heads: int, dim: int, causal: bool = False) -> Case:
    return Case(batch, seq, heads, heads, dim, dim, causal)


def _backward(cases: Sequence[Case]) -> list[Case]:
    return [replace(case, backward=True) for case in cases]


def _packed(lengths: Sequence[int]) -> list[Case]:
    shuffled = tuple(random.Random(0).sample(lengths, len(lengths)))
    return [
        replace(_plain(1, sum(lengths), WIDTH // dim, dim, causal), lengths=shuffled)
        for dim in (64, 128)
        for causal in (False, True)
    ]


def _mixed_lengths(count: int = 24, shortest: int = 64, longest: int = 8192) -> list[int]:
    """Both ends, and the rest drawn evenly on a log scale."""
    uniform = random.Random(0).random
    return [shortest, longest, *(round(shortest * (longest / shortest) ** uniform()) for _ in range(count - 2))]


SHORT = [
    replace(_plain(16, seq, heads, dim), dtype=dtype)
    for seq, heads, dim in ((256, 32, 128), (512, 16, 64))
    for dtype in ("float16", "bfloat16")
]
GRID = [
    *(
        _plain(TOKENS // seq, seq, WIDTH // dim, dim, causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for seq in (1024, 4096, 16384)
    ),
    replace(_plain(2, 8192, 32, 128, causal=True), kv_heads=8),
    replace(_plain(2, 8192, 16, 192, causal=True), dim_v=128),
]
# About as many tokens of each length, so that every dense batch fills the GPU.
FEW_LENGTHS = _packed([length for length in (64, 500, 2000, 8192) for _ in range(8192 // length)])
STRIDED = [
    replace(case, layout=layout)
    for case in (_plain(16, 1024, 32, 64), _plain(4, 4096, 16, 128, causal=True))
    for layout in LAYOUTS
    if layout != "bshd"
]
SMALL = [
    replace(_plain(batch, seq, 8, 64, causal), dtype="float32")
    for batch, seq in ((8, 256), (1, 1024))
    for causal in (False, True)
]

PEERS: dict[str, Contender] = {
    "undivided": run.ours,
    "cudnn": partial(run.sdpa, kernel=SDPBackend.CUDNN_ATTENTION),
    "fa3": run.fa3,
    "fa2": partial(run.sdpa, kernel=SDPBackend.FLASH_ATTENTION),
    "efficient": partial(run.sdpa, kernel=SDPBackend.EFFICIENT_ATTENTION),
}

# Asking for "packed" gives every suite named "packed/...".
SUITES = {
    "short": Suite("Forward, short sequences", SHORT, PEERS),
    "forward": Suite("Forward", GRID, PEERS),
    "backward": Suite("Backward", _backward(GRID), PEERS),
    "packed/peers": Suite(
        "Packed sequences of 64 to 8,192 tokens",
        _packed(_mixed_lengths()),
        {"undivided": run.ours, "fa3": run.fa3, "fa2": run.fa2_varlen},
    ),
    "packed/dense": Suite(
        "Packed sequences against dense batches of the same lengths",
        FEW_LENGTHS + _backward(FEW_LENGTHS),
        {"packed": run.ours, "dense": run.ours_dense},
    ),
    "layouts": Suite(
        "Other layouts against contiguous bshd", STRIDED, {"strided": run.ours, "contiguous": run.ours_contiguous}
    ),
    "deterministic": Suite(
        "Deterministic against ordinary backward",
        _backward(GRID),
        {"deterministic": partial(run.ours, deterministic=True), "ordinary": run.ours},
    ),
    "latency/host": Suite(
        "Host time of a repeated call",
        [_plain(1, 128, 8, 64), _plain(2, 1024, 16, 128, causal=True)],
        PEERS,
        "microseconds",
        partial(compare, clock=clocks.host_seconds),
    ),
    "latency/length": Suite(
        "Extra host time of the first call of a new length",
        [_plain(2, seq, 16, 128, causal=True) for seq in (777, 3000, 12345)],
        PEERS,
        "microseconds",
        first_calls.new_length,
    ),
    "latency/kernel": Suite(
        "First call in a new process",
        [_plain(2, 1024, 16, 128, causal=True)],
        {"empty cache": run.ours, "disk cache": run.ours},
        "milliseconds",
        first_calls.new_process,
    ),
    "cpu": Suite(
        "On the CPU", SMALL + _backward(SMALL), {"undivided": run.ours, "pytorch": run.sdpa}, "GFLOP/s", device="cpu"
    ),
}
