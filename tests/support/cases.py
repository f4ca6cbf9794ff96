"""The table of cases, which `cache_cases` continues. `calls.build` turns a case into tensors."""

import random
from dataclasses import dataclass, replace

import torch

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FP8 = torch.float8_e4m3fn

# Each (dtype, head size, V's head size) costs a kernel compile, so 16-bit cases keep to these.
HEAD_SIZES = [(d, d) for d in (8, 40, 64, 72, 96, 128, 160, 192, 256)] + [(192, 128), (64, 256), (256, 64)]
FP16_HEAD_SIZES = [(64, 64), (128, 128)]
EDGES = tuple(edge + step for edge in (64, 80, 96, 128, 160, 176, 192, 256) for step in (-1, 0, 1))

# How a tensor can lie in memory; see `calls.arrange`.
STRIDES = (
    "heads_outside",
    "seq_outside",
    "fused_before_heads",
    "fused_after_heads",
    "wider",
    "odd_row_pitch",
    "every_second_channel",
    "channels_outside",
    "unaligned",
    "same_for_heads",
    "same_for_batch",
    "same_for_tokens",
    "same_everywhere",
)
# Patterns of scores along the keys; see `calls.pattern`.
SCORES = ("rising", "creeping", "falling", "spikes", "negative", "huge")


@dataclass(frozen=True)
class Case:
    """Fields named after an option of the API mean that option, with tuples for tensors of integers."""

    batch: int | tuple[int, ...] = 2
    seq_q: int = 150
    seq_k: int = 210
    heads: int = 2
    kv_heads: int | None = None
    dim: int = 64
    v_dim: int | None = None
    dtype: torch.dtype = BF16

    # The lengths of packed sequences. They replace the batch, and `seq_q` and `seq_k` count the tokens after them.
    packed_q: tuple[int, ...] | None = None
    packed_k: tuple[int, ...] | None = None
    max_seqlen_slack: int | None = None  # pass `max_seqlen_*`, this much too high

    causal: bool | str = False
    window: tuple[int | None, int | None] | None = None
    q_offset: int | tuple[int, ...] | None = None
    q_lengths: tuple[int, ...] | None = None
    kv_lengths: tuple[int, ...] | None = None
    kv_starts: tuple[int, ...] | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    layout: str = "bshd"

    # One letter for each axis of (batch..., heads, Sq, Sk), or 1 where it is broadcast, as in "b11k".
    mask: str | None = None
    bias: str | None = None
    bias_dtype: torch.dtype | None = None
    alibi: str | None = None  # "h" or "bh"
    sinks: bool = False
    # A `tree_mask` of ancestors for each sequence ("b") or for all ("1"), or "any" booleans, which are no tree.
    tree: str | None = None
    score: str | None = None  # see `score_functions.named`. Its tensors learn, unless the case is deterministic
    return_max: bool = False

    scores: str = "random"
    q_strides: str = "contiguous"
    kv_strides: str = "contiguous"
    upstream_strides: str = "contiguous"
    left_padded_queries: bool = False  # queries before `kv_starts` hold NaN as well
    seed: int = 0

    gpu_only: bool = False  # too large for the CPU
    ours_only: bool = False  # aims at our tiles; cuDNN would build a graph for each of these many shapes


def packed(q, k=None, spare=(0, 0), **fields):
    return Case(packed_q=tuple(q), packed_k=k and tuple(k), seq_q=spare[0], seq_k=spare[1], **fields)


def _drawn(count, choices, seed):
    return tuple(random.Random(seed).choices(choices, k=count))


def _shapes():
    yield "plain", Case()
    for dtype in (FP16, FP32, FP64):
        name = str(dtype).removeprefix("torch.")
        yield name, Case(dtype=dtype)
        yield f"{name}-causal", Case(seq_q=210, causal=True, dtype=dtype)
    yield "one_query", Case(seq_q=1, seq_k=700, heads=8, kv_heads=2, causal=True)
    yield "one_key", Case(seq_k=1)
    yield "one_pair", Case(batch=1, seq_q=1, seq_k=1, heads=1)
    yield "gqa", Case(heads=6, kv_heads=2)
    yield "gqa-causal", Case(seq_q=210, heads=6, kv_heads=3, causal=True)
    yield "mqa", Case(heads=5, kv_heads=1)
    yield "odd_head_sizes", Case(dim=13, v_dim=7, dtype=FP32)
    yield "head_size_1", Case(dim=1, dtype=FP32)
    yield "head_size_320", Case(batch=1, dim=320)
    yield "batch_axes", Case(batch=(2, 3), seq_q=40, seq_k=70, kv_lengths=(70, 1, 0, 33, 64, 65))
    yield "long", Case(batch=1, seq_q=700, seq_k=1300, heads=1, dtype=FP32)
    yield "long-causal", Case(batch=1, seq_q=1100, seq_k=1100, heads=1, causal=True)
    for scale in (0.0, -0.2, 1.0, 1e-6):
        yield f"scale_{scale}", Case(seq_q=210, scale=scale, causal=True)


def _positions():
    for name, (seq_q, seq_k) in {"wide": (70, 330), "tall": (330, 70)}.items():
        yield f"causal-{name}", Case(seq_q=seq_q, seq_k=seq_k, causal=True)
        yield f"top_left-{name}", Case(seq_q=seq_q, seq_k=seq_k, causal="top_left")
        yield f"window-{name}", Case(seq_q=seq_q, seq_k=seq_k, window=(30, 9))
    for window in ((0, 0), (1, None), (None, 5), (128, 127), (2**31 - 1, 2**31 - 1)):
        yield "window_{}_{}".format(*window), Case(batch=1, seq_q=400, seq_k=400, window=window)
    yield "window-causal", Case(window=(40, 40), causal=True)
    yield "window-top_left", Case(window=(40, None), causal="top_left")
    for offset in (-1000, -37, 0, 101, 2**29):
        yield f"q_offset_{offset}", Case(causal=True, q_offset=offset)
    yield "q_offset-past_the_keys", Case(window=(20, 0), q_offset=200)
    yield "q_offset-each", Case(batch=4, window=(90, 3), q_offset=(-140, 0, 77, 400))


def _lengths():
    lengths = (210, 0, 1, 129)
    yield "kv_lengths", Case(batch=4, kv_lengths=lengths)
    yield "kv_lengths-causal", Case(batch=4, kv_lengths=lengths, causal=True)
    yield "kv_lengths-top_left", Case(batch=4, kv_lengths=lengths, causal="top_left")
    yield "kv_lengths-one_query", Case(batch=4, seq_q=1, heads=4, kv_heads=1, kv_lengths=lengths, window=(50, 0))
    yield "q_lengths", Case(batch=4, q_lengths=(0, 150, 1, 127))
    yield "q_lengths-causal", Case(batch=4, q_lengths=(0, 150, 1, 127), causal=True)
    yield "right_padded", Case(batch=4, seq_q=210, q_lengths=lengths, kv_lengths=lengths, causal=True)
    yield "all_padding", Case(q_lengths=(0, 0), kv_lengths=(0, 0))
    yield "kv_starts", Case(batch=4, kv_starts=lengths)
    yield "kv_starts-past_the_length", Case(kv_starts=(100, 30), kv_lengths=(50, 31))
    yield "left_padded", Case(batch=4, seq_q=210, kv_starts=lengths, causal=True)
    yield "left_padded-queries_too", Case(batch=4, seq_q=210, kv_starts=lengths, causal=True, left_padded_queries=True)
    padded = Case(batch=4, seq_q=210, kv_starts=lengths, causal=True, left_padded_queries=True)
    yield "left_padded-queries_too-deterministic", replace(padded, deterministic=True)
    yield "left_padded-queries_too-bias", replace(padded, bias="1hqk")
    yield "all_lengths", Case(q_lengths=(140, 9), kv_lengths=(200, 131), kv_starts=(3, 128), window=(100, 20))


def _packing():
    q, k = (0, 130, 1, 0, 64, 200, 0), (5, 257, 90, 0, 0, 63, 0)
    yield "packed", packed(q)
    yield "packed-causal", packed(q, causal=True, heads=4, kv_heads=2, max_seqlen_slack=0)
    yield "packed-cross", packed(q, k, max_seqlen_slack=0)
    yield "packed-cross-causal", packed(q, k, causal=True, max_seqlen_slack=300)
    yield "packed-cross-top_left", packed(q, k, causal="top_left")
    yield "packed-window", packed(q, k, window=(33, 2), dtype=FP16)
    yield "packed-fp32", packed(q, k, dtype=FP32)
    yield "packed-one_sequence", packed([300], causal=True)
    yield "packed-all_empty", packed([0, 0], spare=(5, 5))
    yield "packed-spare_tokens", packed(q, k, spare=(300, 141))
    yield "packed-spare_tokens-bounded", packed([3, 20], spare=(400, 400), causal=True, max_seqlen_slack=0)
    yield "packed-kv_lengths", packed(q, k, kv_lengths=(2, 128, 0, 0, 0, 63, 0), causal=True)
    yield "packed-kv_starts", packed(q, k, kv_starts=tuple(n // 3 for n in k), causal=True)
    yield "packed-q_offset", packed(q, k, q_offset=(0, -5, 40, 0, 1, -100, 9), causal=True)
    yield "packed-fused", packed(q, causal=True, q_strides="fused_before_heads", kv_strides="fused_after_heads")
    for count in (32, 33, 70):
        yield f"packed-{count}_sequences", packed(_drawn(count, range(40), 1), _drawn(count, range(50), 2), causal=True)
    yield "packed-333_sequences", packed(_drawn(333, (0, 0, 1, 2, 7, 19), 3), heads=1)


def _score_options():
    for axes in ("bhqk", "qk", "b11k", "1hq1"):
        yield f"mask_{axes}", Case(mask=axes)
    for axes in ("bhqk", "1hqk", "b1qk", "qk", "b11k", "1hq1", "1"):
        yield f"bias_{axes}", Case(bias=axes)
    yield "bias-aligned-causal", Case(seq_q=128, seq_k=128, bias="1hqk", causal=True)
    yield "bias-fp32", Case(bias="1hqk", bias_dtype=FP32)
    yield "bias-all_fp32", Case(bias="1hqk", dtype=FP32)
    yield "bias-mask-gqa", Case(heads=4, kv_heads=2, bias="1hqk", mask="b1qk")
    yield "bias-lengths", Case(bias="bhqk", q_lengths=(150, 20), kv_lengths=(99, 210))
    yield "triangle", Case(batch=(2, 3), seq_q=33, seq_k=33, bias="b1hqk", mask="bb11k")
    yield "triangle-other_axis", Case(batch=(3, 2), seq_q=33, seq_k=33, bias="1bhqk", mask="b111k", layout="bhsd")
    yield "softcap", Case(softcap=1.5)
    yield "softcap-causal", Case(softcap=20.0, scale=1.0, causal=True)
    yield "alibi", Case(alibi="h", causal=True)
    yield "alibi-each", Case(alibi="bh", kv_lengths=(100, 210))
    yield "alibi-q_offset", Case(alibi="h", q_offset=(-9, 30))
    yield "sinks", Case(sinks=True)
    yield "sinks-blind_rows", Case(sinks=True, causal=True, q_lengths=(150, 70), kv_lengths=(40, 0))
    yield "dropout", Case(dropout=0.3)
    for dtype in (BF16, FP64):
        name = str(dtype).removeprefix("torch.")
        shared = {"heads": 4, "kv_heads": 2, "window": (90, 9), "softcap": 4.0, "alibi": "bh", "sinks": True}
        shared |= {"dropout": 0.2, "dtype": dtype, "kv_lengths": (200, 77)}
        yield f"everything-{name}", Case(mask="b1qk", bias="1hqk", q_lengths=(150, 99), kv_starts=(9, 0), **shared)
        yield f"everything-packed-{name}", packed((150, 99), (210, 80), spare=(3, 4), **shared)


def _values():
    for scores in SCORES:
        yield scores, Case(batch=1, seq_q=130, seq_k=700, scores=scores)
        yield f"{scores}-causal-fp16", Case(batch=1, seq_q=520, seq_k=520, scores=scores, causal=True, dtype=FP16)
        yield f"{scores}-fp32", Case(batch=1, seq_q=70, seq_k=1100, heads=1, scores=scores, dtype=FP32)


def _memory():
    small = Case(seq_q=70, seq_k=140, heads=4, kv_heads=2)
    yield "bhsd", replace(small, layout="bhsd", q_strides="heads_outside", kv_strides="heads_outside")
    yield "bhsd-views-lengths", replace(small, layout="bhsd", causal=True, q_lengths=(70, 3), kv_lengths=(99, 140))
    for strides in STRIDES:
        yield f"q_{strides}", replace(small, q_strides=strides)
        yield f"kv_{strides}", replace(small, kv_strides=strides)
        yield f"upstream_{strides}", replace(small, upstream_strides=strides)


def _determinism():
    yield "deterministic", Case(seq_q=300, seq_k=600, heads=4, kv_heads=1, deterministic=True)
    yield "deterministic-lengths", Case(q_lengths=(150, 7), kv_lengths=(33, 210), causal=True, deterministic=True)
    yield "deterministic-packed", packed((300, 0, 130), window=(48, 0), deterministic=True)
    yield "deterministic-bias", Case(bias="1h1k", sinks=True, deterministic=True)


def _kernel_edges(dim, v_dim, dtype):
    """What depends on the tile shape, and so on the head sizes."""
    every = (0, 1, *EDGES, 0, 2, 385, 513)
    other = tuple(random.Random(dim).sample(every, len(every)))
    padded = {"batch": len(every), "seq_q": 513, "seq_k": 513, "heads": 1}
    cases = {
        "packed": packed(every, other, spare=(70, 70), heads=1),
        "packed-causal": packed(every, heads=2, kv_heads=1, causal=True, max_seqlen_slack=0),
        "packed-window": packed(every, other, heads=1, window=(96, 17)),
        "lengths-causal": Case(**padded, q_lengths=every, kv_lengths=other, causal=True),
        "kv_starts": Case(**padded, kv_starts=every),
        "q_offset": Case(**padded, q_offset=tuple(n - 128 for n in every), window=(191, 0)),
        "deterministic": Case(seq_q=700, seq_k=900, heads=4, kv_heads=2, window=(400, 0), deterministic=True),
        "rising": Case(batch=1, seq_q=200, seq_k=900, scores="rising"),
        "many_tiles": Case(batch=25, seq_q=140, seq_k=200, heads=6, kv_heads=3, causal=True),
    }
    if (dim, dtype) in ((64, BF16), (128, BF16), (256, BF16)) and v_dim == dim:
        # Here the tensor ends with the sequence, which the hardware handles and not a predicate.
        for n, m in zip(EDGES, EDGES[7:] + EDGES[:7], strict=True):
            cases[f"{n}x{m}"] = Case(seq_q=n, seq_k=m, causal=(False, True, "top_left", False)[n % 4])
    for name, case in cases.items():
        yield name, replace(case, dim=dim, v_dim=v_dim, dtype=dtype, gpu_only=True, ours_only=True)


def _head_sizes():
    for dtype, sizes in ((BF16, HEAD_SIZES), (FP16, FP16_HEAD_SIZES)):
        for dim, v_dim in sizes:
            prefix = f"{str(dtype).removeprefix('torch.')}-d{dim}-v{v_dim}"
            yield prefix, Case(batch=1, seq_q=200, seq_k=270, dim=dim, v_dim=v_dim, dtype=dtype)
            yield from ((f"{prefix}-{name}", case) for name, case in _kernel_edges(dim, v_dim, dtype))


def _wide_heads():
    """Two CTAs share their channels."""
    wide = Case(batch=1, seq_q=200, seq_k=270, dim=512, gpu_only=True, ours_only=True)
    for dim, v_dim in ((512, 512), (264, 264), (400, 72), (8, 512)):
        yield f"wide-d{dim}-v{v_dim}", replace(wide, dim=dim, v_dim=v_dim, causal=True)
    yield from ((f"wide-{name}", case) for name, case in _kernel_edges(512, 512, BF16))
    yield "wide-mask", replace(wide, mask="bhqk")
    yield "wide-huge", replace(wide, scores="huge")
    options = {"softcap": 4.0, "alibi": "h", "sinks": True, "dropout": 0.2, "window": (90, 9)}
    yield "wide-everything", replace(wide, batch=2, mask="b1qk", bias="1hqk", dtype=FP16, **options)


def _large():
    """Several tiles for each of an H100's 132 SMs, so that what one tile leaves behind meets the next."""
    mixed = (0, 0, 1, 17, 64, 128, 129, 260)
    q, k = _drawn(64, mixed, 4), _drawn(64, mixed, 5)
    for dim in (64, 128):
        cases = {
            "one_block_tiles": Case(batch=150, seq_q=20, seq_k=30, heads=8, kv_heads=2),
            "mostly_empty_tiles": Case(batch=8, seq_q=1200, seq_k=100, heads=8, causal=True),
            "mostly_unseen_keys": Case(batch=8, seq_q=100, seq_k=1200, heads=8, window=(10, 0)),
            "mixed_lengths": Case(batch=64, seq_q=260, seq_k=260, heads=4, q_lengths=q, kv_lengths=k),
            "packed": packed(q, k, spare=(200, 200), heads=4, kv_heads=2, causal=True),
            "packed-deterministic": packed(q, k, heads=4, kv_heads=1, deterministic=True),
            "packed-400_sequences": packed(_drawn(400, (0, 1, 5, 64, 129), 6), causal=True),
            "long": Case(batch=1, seq_q=300, seq_k=20000, kv_heads=1),
            "long-causal": Case(batch=1, seq_q=3100, seq_k=3100, causal=True),
            "narrow_window": Case(batch=1, seq_q=1000, seq_k=1000, heads=20, kv_heads=4, window=(70, 0)),
            "deterministic": Case(batch=5, seq_q=640, seq_k=640, heads=12, kv_heads=4, causal=True, deterministic=True),
        }
        for name, case in cases.items():
            yield f"large-d{dim}-{name}", replace(case, dim=dim, gpu_only=True, ours_only=dim == 64)


def _score_options_in_kernels():
    """Each head size takes the options through other tiles and passes, here with several tiles for each SM."""
    large = Case(batch=6, seq_q=520, seq_k=650, heads=8, kv_heads=2, gpu_only=True, ours_only=True)
    lengths = {"q_lengths": (520, 0, 300, 129, 64, 1), "kv_lengths": (650, 9, 0, 513, 200, 640)}
    lengths["kv_starts"] = (0, 3, 0, 130, 199, 70)
    everything = {"mask": "bhqk", "bias": "1hqk", "softcap": 6.0, "alibi": "bh", "sinks": True, "dropout": 0.1}
    for dim in (64, 128, 256):
        cases = {
            "mask": {"mask": "b1qk", "causal": True, **lengths},
            "bias": {"bias": "1hqk", **lengths},
            "bias-fp32": {"bias": "b1qk", "bias_dtype": FP32, "window": (200, 40)},
            "bias-per_key": {"bias": "1h1k", "bias_dtype": FP32},
            "bias-per_query": {"bias": "b1q1", "bias_dtype": FP32},
            "softcap": {"softcap": 3.0, "causal": True},
            "dropout": {"dropout": 0.25, **lengths},
            "everything": everything | lengths,
        }
        for name, fields in cases.items():
            yield f"large-d{dim}-{name}-options", replace(large, dim=dim, **fields)
    yield "large-alibi-sinks", replace(large, dim=128, alibi="h", sinks=True, causal=True)
    yield "large-softcap-wide", replace(large, dim=128, softcap=5000.0)
    yield "large-bias-fp16", replace(large, dim=128, dtype=FP16, bias="1hqk", deterministic=True)
    pair_bias = {"batch": (2, 24), "seq_q": 300, "seq_k": 300, "heads": 4, "kv_heads": 4, "dim": 32}
    yield "large-pair_bias", replace(large, **pair_bias, bias="b1hqk", mask="bb11k")


def _trees():
    def case(q=(5, 0, 70, 1, 9), k=(140, 3, 70, 30, 4), **fields):
        return packed(q, k, spare=(3, 2), **{"heads": 4, "kv_heads": 2, "tree": "b", "ours_only": True} | fields)

    yield "tree", case()
    yield "tree-everything", case(causal=True, window=(4, 0), alibi="bh", softcap=4.0, sinks=True, dropout=0.2)
    lengths = {"kv_lengths": (100, 3, 70, 0, 4), "kv_starts": (97, 0, 3, 0, 0), "q_offset": (90, 0, 2, 0, -1)}
    yield "tree-any", case(tree="any", causal=True, window=(9, 2), alibi="h", **lengths)


_GROUPS = (_head_sizes, _shapes, _positions, _lengths, _packing, _score_options, _values, _memory, _determinism)
_GROUPS += (_wide_heads, _large, _score_options_in_kernels, _trees)
CASES = [row for group in _GROUPS for row in group()]
