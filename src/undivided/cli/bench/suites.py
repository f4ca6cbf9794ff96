"""The table of suites: which cases, against whom, measured how."""

import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from undivided.cli.bench import first_calls, host, ours
from undivided.cli.bench.cases import FP8, LATENT, LAYOUTS, Case
from undivided.cli.bench.engine import ours as engine_ours
from undivided.cli.bench.engine import peers as engine_peers
from undivided.cli.bench.engine import rows as engine_rows
from undivided.cli.bench.engine.cases import EngineCase
from undivided.cli.bench.measuring import (
    AnySuite,
    EagerSuite,
    EngineSuite,
    LimitSuite,
    StatedSuite,
    Suite,
    TopKLimitSuite,
)
from undivided.cli.bench.models import rows as model_rows
from undivided.cli.bench.models import timing as model_timing
from undivided.cli.bench.models import topk_rows as topk_model_rows
from undivided.cli.bench.models.cases import ModelCase
from undivided.cli.bench.peers import PEERS
from undivided.cli.bench.score_functions import RELATIVE
from undivided.cli.bench.steps import Contender
from undivided.cli.bench.topk import rows as topk_rows

TOKENS = 16384  # in each batch of the grid
WIDTH = 2048  # heads times head size


def _plain(batch: int, seq: int, heads: int, dim: int, causal: bool = False) -> Case:
    return Case(batch, seq, heads, heads, dim, dim, causal)


def _decode(batch: int, seq: int) -> Case:
    return Case(batch, seq, heads=32, kv_heads=8, dim=128, dim_v=128, decode=True)


def _backward(cases: Sequence[Case]) -> list[Case]:
    return [replace(case, backward=True) for case in cases]


def _both_passes(cases: Sequence[Case]) -> list[Case]:
    return [*cases, *_backward(cases)]


def _masked(*masks: str) -> list[Case]:
    return _both_passes([replace(LONG, mask=mask) for mask in masks])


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


def _ragged(lengths: Sequence[int]) -> Case:
    return replace(_decode(len(lengths), max(lengths)), cached=tuple(random.Random(0).sample(lengths, len(lengths))))


def _equal_lengths(case: Case) -> Case:
    return replace(case, seq=round(statistics.mean(case.cached)), cached=())


def _ordinary_heads(case: Case) -> Case:
    """The same batch, at the length that makes its cache as large."""
    return _decode(case.batch, case.cache_bytes() // _decode(case.batch, 1).cache_bytes())


SHORT = [
    replace(_plain(16, seq, heads, dim), dtype=dtype)
    for seq, heads, dim in ((256, 32, 128), (512, 16, 64))
    for dtype in ("float16", "bfloat16")
]
TINY = [_plain(4096, 8, 8, 64), _plain(1024, 32, 12, 64), _plain(512, 64, 8, 128, causal=True)]
TINY += [replace(case, bias="learned") for case in (_plain(1024, 64, 4, 32), _plain(384, 144, 8, 32))]
FP32 = [
    replace(case, dtype="float32")
    for case in (_plain(32, 256, 16, 64), _plain(2, 4096, 16, 64), _plain(2, 4096, 16, 128, causal=True))
]
WIDE = [_plain(1, 8192, 8, 512, causal=True), _plain(2, 4096, 2, 512)]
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
# What the grid leaves out, so that a rule for choosing tiles cannot pass by fitting the grid alone.
BETWEEN = [
    _plain(21, 777, 32, 64),
    _plain(21, 777, 16, 128, causal=True),
    _plain(5, 3000, 32, 64, causal=True),
    _plain(5, 3000, 16, 128),
    _plain(1, 12345, 16, 128, causal=True),
    _plain(4, 4096, 8, 40),
    _plain(16, 1024, 16, 80),
    _plain(4, 3000, 32, 96, causal=True),
    replace(_plain(8, 4096, 8, 40), keys=77),
    replace(_plain(8, 4096, 10, 64), keys=77, dtype="float16"),
    _plain(1, 777, 4, 64),
    _plain(1, 3000, 8, 128, causal=True),
    _plain(1, 12345, 2, 128),
    replace(_plain(4, 4096, 16, 128, causal=True), dtype="float16"),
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
FEW_KEYS = [
    _plain(TOKENS // seq, seq, WIDTH // dim, dim, causal)
    for dim in (64, 128)
    for seq, causal in ((256, False), (512, False), (512, True), (768, True))
]
WINDOWS = [
    replace(_plain(TOKENS // seq, seq, heads, dim), kv_heads=kv_heads, mask="window")
    for heads, kv_heads, dim in ((64, 8, 64), (32, 8, 128), (16, 4, 256))
    for seq in (2048, 8192, 16384)
]
LONG = _plain(2, 8192, 16, 128)
BLOCKS = [replace(_plain(1, TOKENS, 12, 128), mask=mask) for mask in ("blocks-64", "blocks-128")]
BIASED = [replace(_plain(8, 2048, 16, dim), bias="fixed") for dim in (64, 128)]
BIASED += [replace(case, bias=bias) for case in _backward(BIASED) for bias in ("fixed", "learned")]
SCORE_OPTIONS = [
    replace(LONG, causal=causal, option=option) for option in ("alibi", "softcap", "sinks") for causal in (False, True)
]
SCORE_FUNCTIONS = [
    replace(_plain(2, 4096, 16, dim), score=score)
    for score, dim in (("tanh", 128), ("decay", 128), ("table", 64), ("table", 128))
]
GATES = [replace(_plain(2, 4096, 16, 128, causal=True), score=score) for score in ("gate", "slopes")]
RELATIVE_TABLES = [
    replace(LONG, score=RELATIVE, columns=columns, causal=causal)
    for columns, causal in ((0, False), (257, False), (0, True))
]
MAXIMA = [
    replace(_plain(2, 8192, WIDTH // dim, dim, causal), option="return_max")
    for dim in (64, 128)
    for causal in (False, True)
]
OPTIONS_AS_FUNCTIONS = [
    replace(LONG, causal=causal, score=score) for score in ("softcap", "alibi") for causal in (False, True)
]
DROPPED = [
    replace(_plain(4, 4096, WIDTH // dim, dim, causal), option="dropout")
    for dim in (64, 128)
    for causal in (False, True)
]
T5 = replace(_plain(32, 512, 12, 64), bias="learned")
# Triangle attention in two proteins of 256 residues: each row of a protein's pairs is one batch entry.
ALPHAFOLD = replace(_plain(2 * 256, 256, 4, 32), groups=2, bias="learned", mask="padding")
DECODE = [_decode(batch, seq) for batch, seq in ((1, 32768), (1, 131072), (16, 8192), (128, 2048))]
SMALL_DECODE = [_decode(batch, seq) for batch, seq in ((1, 2000), (8, 777), (3, 12345), (50, 3000))]
PAGED = [replace(case, page=16) for case in DECODE] + [replace(DECODE[2], page=page) for page in (1, 256)]
RAGGED = _ragged(_mixed_lengths(64, 100, 64_000))
LATENT_HEADS = [
    Case(batch, seq, heads=16, kv_heads=1, dim=576, dim_v=512, layout=LATENT, decode=True)
    for batch, seq in ((4, 131072), (16, 32768), (128, 8192))
]
FP8_CACHES = [replace(_decode(batch, seq), fp8_cache=True) for batch, seq in ((1, 131072), (4, 65536), (16, 32768))]
ALL_FP8 = [
    replace(_plain(1, TOKENS, WIDTH // dim, dim, causal), dtype=FP8) for dim in (128, 256) for causal in (False, True)
]


def _ours_and(*names: str) -> dict[str, Contender]:
    return {"undivided": ours.attention} | {name: PEERS[name] for name in names}


def _forms(forms: Mapping[str, ours.Form]) -> dict[str, Contender]:
    return {name: partial(ours.attention, form=form) for name, form in forms.items()}


def _models(title: str, cases: Sequence[ModelCase]) -> EagerSuite:
    return EagerSuite(title, cases, "steps/s", model_timing.measure, packages=("transformers", "timm"))


def _engine(title: str, cases: Sequence[EngineCase]) -> EngineSuite:
    return EngineSuite(title, cases, {"undivided": engine_ours.attention, **engine_peers.PEERS})


HOST = EagerSuite("The host's share of a call", list(host.CASES), "microseconds", host.measure)
DENSE = _ours_and("cudnn", "fa4", "fa3", "fa2", "efficient")
WITHOUT_FA4 = _ours_and("cudnn", "fa3", "fa2", "efficient")  # on sm_90 it has no FP8, and cannot split a cache
GENERAL = _ours_and("cudnn", "efficient", "flex")  # those that take any mask and any bias
FORWARD = Suite("Forward", GRID, DENSE)
CPU = Suite("On the CPU", _both_passes(SMALL), _ours_and("pytorch"), "GFLOP/s", device="cpu")

# Asking for "packed" gives every suite named "packed/...".
SUITES: dict[str, AnySuite] = {
    "short": Suite("Forward, short sequences", SHORT, DENSE),
    "forward": FORWARD,
    "backward": Suite("Backward", _backward(GRID), DENSE),
    "few-keys": Suite("Backward, at 256 to 768 tokens", _backward(FEW_KEYS), DENSE),
    "windows": Suite(
        "Backward, with grouped heads under a sliding window",
        _backward(WINDOWS),
        _forms({"undivided": ours.window_option}) | {name: PEERS[name] for name in ("fa4", "fa3", "fa2")},
    ),
    "tiny": Suite("Sequences of up to 144 tokens", _both_passes(TINY), DENSE),
    "fp32": Suite("In float32", _both_passes(FP32), _ours_and("efficient")),
    "wide": Suite("Head size 512", _both_passes(WIDE), _ours_and("efficient")),
    "between/forward": Suite("Forward, at odd shapes", BETWEEN, DENSE),
    "between/backward": Suite("Backward, at odd shapes", _backward(BETWEEN), DENSE),
    "between/decode": Suite("Decoding, at odd shapes", SMALL_DECODE, WITHOUT_FA4, "GB/s"),
    "packed/peers": Suite(
        "Packed sequences of 64 to 8,192 tokens",
        _packed(_mixed_lengths()),
        _ours_and("fa4", "fa3", "fa2"),
    ),
    "packed/tiny": Suite(
        "Packed sequences of 1 to 32 tokens",
        _both_passes(_packed(_mixed_lengths(1024, 1, 32))),
        _ours_and("fa4", "fa3", "fa2"),
    ),
    "packed/dense": Suite(
        "Packed sequences against dense batches of the same lengths",
        _both_passes(FEW_LENGTHS),
        {"packed": ours.attention, "dense": ours.dense},
    ),
    "masks": Suite(
        "Masks that have no kernel of their own",
        _masked("shared-prompt", "prefix", "global-window"),
        _ours_and("cudnn", "fa4", "efficient", "flex"),
    ),
    "special": Suite(
        "Our general masks against dedicated kernels",
        _masked("documents", "window"),
        _ours_and("cudnn", "fa4", "fa3", "fa2", "efficient", "flex"),
    ),
    "blocks": Suite(
        "An eighth of the blocks, as in video models",
        _both_passes(BLOCKS),
        {"undivided": ours.blocks, "flex": PEERS["flex"]},
    ),
    "bias": Suite("A dense bias", BIASED, GENERAL),
    "mask-forms/intervals": Suite(
        "Causal as intervals against causal=True",
        _masked("triangle"),
        _forms({"intervals": ours.causal_intervals, "causal": ours.causal_flag}),
    ),
    "mask-forms/dense": Suite(
        "Causal as a prepared dense mask against causal=True",
        _masked("triangle"),
        _forms({"prepared": ours.prepared, "causal": ours.causal_flag}),
    ),
    "mask-forms/padding": Suite(
        "A key-padding tensor against kv_lengths",
        _masked("padding"),
        _forms({"tensor": ours.raw, "kv_lengths": ours.key_lengths}),
    ),
    "mask-forms/planning": Suite(
        "A boolean tensor, planned in each call, against the prepared mask",
        [replace(_plain(1, 8192, 1, 128), mask="triangle"), replace(LONG, mask="triangle")],
        _forms({"tensor": ours.raw, "prepared": ours.prepared}),
        "microseconds",
    ),
    "options/scores": Suite(
        "ALiBi, softcap and sinks against plain attention",
        _both_passes(SCORE_OPTIONS),
        {"with option": ours.attention, "plain": ours.plain},
    ),
    "options/dropout": Suite("Dropout, with unchecked results", _both_passes(DROPPED), _ours_and("cudnn", "fa2")),
    "options/bias": Suite("The learned biases of T5 and AlphaFold", _both_passes([T5, ALPHAFOLD]), GENERAL),
    "scores/functions": Suite("Score functions", _both_passes(SCORE_FUNCTIONS), _ours_and("flex")),
    "scores/gates": Suite("A learned forgetting gate and learned ALiBi slopes", _both_passes(GATES), _ours_and("flex")),
    "scores/relative": Suite(
        "A learned relative table against plain attention",
        _both_passes(RELATIVE_TABLES),
        {"relative": ours.attention, "plain": ours.plain},
    ),
    "scores/maximum": Suite(
        "return_max against plain attention", MAXIMA, {"with maximum": ours.attention, "plain": ours.plain}
    ),
    "scores/builtin": Suite(
        "Softcap and ALiBi as score functions against the options",
        _both_passes(OPTIONS_AS_FUNCTIONS),
        {"function": ours.attention, "built-in": ours.built_in},
    ),
    "topk/tokens": StatedSuite(
        "Top-k by token, against FlashMLA's published figure from an H800",
        topk_rows.TOKENS,
        "published (H800)",
        topk_rows.published,
    ),
    "topk/tokens-backward": StatedSuite(
        "Top-k backward, against TileLang's published figure from an H800",
        topk_rows.TOKENS_BACKWARD,
        "published (H800)",
        topk_rows.published,
    ),
    "topk/blocks": StatedSuite(
        "Top-k by block, against the memory limit of a query that loads its own blocks at 3,000 GB/s",
        topk_rows.BLOCKS,
        "memory limit",
        topk_rows.memory_limit,
    ),
    "topk/decode": TopKLimitSuite("Top-k decoding against the card's limits", topk_rows.DECODE, allowance=1.5),
    "topk/ordinary": TopKLimitSuite(
        "Top-k by token with ordinary heads, against the card's limits", topk_rows.ORDINARY, allowance=1.5
    ),
    "decode": Suite("Decoding", DECODE, WITHOUT_FA4, "GB/s"),
    "fp8": Suite("Forward in FP8", ALL_FP8, WITHOUT_FA4),
    "serving/pages": Suite(
        "Shuffled pages against a contiguous cache",
        PAGED,
        {"paged": ours.attention, "contiguous": ours.contiguous},
        "GB/s",
    ),
    "serving/lengths": Suite(
        "Caches of 100 to 64,000 tokens against equal ones",
        [RAGGED],
        {"ragged": ours.attention, "equal": partial(ours.variant, change=_equal_lengths)},
        "GB/s",
    ),
    "serving/peers": Suite("Caches of 100 to 64,000 tokens", [RAGGED], _ours_and("fa3"), "GB/s"),
    "serving/latent": Suite(
        "Latent attention against ordinary decoding",
        LATENT_HEADS,
        {"latent": ours.attention, "ordinary": partial(ours.variant, change=_ordinary_heads)},
        "GB/s",
    ),
    "serving/fp8": Suite(
        "An FP8 cache against one in bf16",
        FP8_CACHES,
        {"fp8": ours.attention, "bf16": partial(ours.variant, change=partial(replace, fp8_cache=False))},
        "microseconds",
    ),
    "engine/steps": _engine("An engine's decoding steps", engine_rows.STEPS),
    "engine/mixed": _engine("Prefill chunks, alone and among decoding steps", engine_rows.MIXED),
    "engine/drafts": _engine("Chains and trees of draft tokens", engine_rows.DRAFTS),
    "engine/fp8-serving": _engine("An engine's steps over an FP8 cache", engine_rows.IN_FP8),
    "engine/small-pages": _engine("Pages of 1 and of 4 tokens", engine_rows.SMALL_PAGES),
    "engine/latent": _engine("An engine's steps with latent attention", engine_rows.LATENT),
    "cliffs": LimitSuite("An engine's steps against the card's limits", engine_rows.CLIFFS, allowance=1.5),
    "layouts": Suite(
        "Other layouts against contiguous bshd", STRIDED, {"strided": ours.attention, "contiguous": ours.contiguous}
    ),
    "deterministic": Suite(
        "Deterministic against ordinary backward",
        _backward(GRID),
        {"deterministic": partial(ours.attention, deterministic=True), "ordinary": ours.attention},
    ),
    "models-short": _models("Whole eager steps, at short lengths", model_rows.SHORT),
    "models-long": _models("Whole eager steps, at long lengths", model_rows.LONG),
    "models-topk": EagerSuite(
        "Whole eager steps of models that choose their keys",
        topk_model_rows.ROWS,
        "steps/s",
        partial(model_timing.measure, pace=model_timing.in_pairs),
        packages=("transformers",),
    ),
    "host": HOST,
    "latency/host": HOST,
    "latency/length": Suite(
        "Extra host time of the first call of a new length",
        [_plain(2, seq, 16, 128, causal=True) for seq in (777, 3000, 12345)],
        WITHOUT_FA4,
        "microseconds",
        first_calls.new_length,
    ),
    "latency/kernel": Suite(
        "First call in a new process",
        [_plain(2, 1024, 16, 128, causal=True)],
        {"empty cache": ours.attention, "disk cache": ours.attention},
        "milliseconds",
        first_calls.new_process,
    ),
    "latency/score": Suite(
        "A new score function's first forward and backward, in a new process",
        _backward([replace(_plain(2, 1024, 16, 128, causal=True), score=score) for score in ("decay", "table")]),
        {"empty cache": ours.from_scratch},
        "milliseconds",
        first_calls.new_process,
    ),
    "cpu": CPU,
}
