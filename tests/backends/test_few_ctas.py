"""Small calls of every kind on three CTAs, which take so many tiles each that every ring and board wraps around.

`make sanitize` runs these under NVIDIA's compute-sanitizer.
"""

from dataclasses import replace

import pytest
import torch

from support import mask_cases
from support.cache_cases import EVERYTHING, LATENT, CacheCase, cached
from support.caches import Stored
from support.calls import build
from support.cases import FP32, Case, packed
from support.checking import Prepared
from support.fake_gpu import forget_plans
from support.oracle import Oracle
from support.targets import GENERAL, LSE_GRAD, SHORT, TRITON, on
from support.topk_cases import TopkCase
from undivided.backends.hopper import backward_schedules, calls, source
from undivided.core import devices

TRAINING = Case(batch=2, seq_q=150, seq_k=290, heads=6, kv_heads=3, dim=128)
LENGTHS = (700, 20, 1, 129)
CASES = {
    "plain": replace(TRAINING, dim=64, seq_q=400),
    "causal": replace(TRAINING, causal=True, batch=1, heads=2, kv_heads=1),
    "one_block_tiles": Case(batch=12, seq_q=20, seq_k=30, heads=4),
    "head_size_256": replace(TRAINING, dim=256, batch=1),
    "paired": replace(TRAINING, dim=512, batch=1, heads=2, kv_heads=1, mask="b1qk"),
    "deterministic": replace(TRAINING, deterministic=True, kv_lengths=(200, 7), kv_starts=(9, 0)),
    "packed": packed((130, 0, 1, 200), (70, 5, 0, 260), spare=(9, 9), heads=6, dim=128, causal=True),
    "mask": replace(TRAINING, mask="bhqk"),
    "bias": replace(TRAINING, bias="1hqk"),
    "everything": replace(TRAINING, dim=64, mask="b1qk", bias="1h1k", bias_dtype=FP32, dropout=0.2, **EVERYTHING),
    "decode": cached([2500], heads=4, kv_heads=1, append=1),
    "paged": cached(LENGTHS, 16, queries=(1, 20, 0, 130)),
    "fp8_cache": cached(LENGTHS, 16, fp8="kv", append=1),
    "latent": cached(LENGTHS, 64, **LATENT),
    "latent-fp8_cache": cached([1500], 64, fp8="kv", **LATENT),
    "latent-gathered_fp8": cached(LENGTHS, 1, fp8="kv", **LATENT),
    "gathered": cached(LENGTHS, 1, queries=(1, 20, 0, 130)),
    "gathered_fp8_q": cached(LENGTHS, 3, fp8="qkv", queries=(1, 20, 0, 130)),
    "tree": cached([2500], 16, seq_q=20, heads=4, kv_heads=1, tree="b", window=(2000, 0)),
    "decode-mask": cached([2500], seq_q=3, heads=4, kv_heads=1, mask="b1qk", bias="1hqk"),
    "fp8_q": cached([330] * 2, capacity=330, seq_q=200, fp8="qkv", cache=False),
    # A tile has at least six blocks, whether its rows are queries or keys.
    "score-relative": Case(batch=1, seq_q=780, seq_k=800, dim=128, score="relative"),
    "score-gated": replace(TRAINING, dim=64, causal=True, score="gated"),
    "score-paged": cached(LENGTHS, 16, seq_q=2, score="additive"),
    "return_max": replace(TRAINING, causal=True, return_max=True),
    "return_max-split": cached([2500], heads=4, kv_heads=1, return_max=True),
}
# Every list has entries that are out of range. Hopper's backward runs by keys for blocks of 64, and else by queries.
CHOOSING = Case(seq_q=24, seq_k=290, heads=8, kv_heads=2, dim=128, causal=True)
TOPK_CASES = {
    "tokens": TopkCase(CHOOSING, 200),
    "tokens-latent": TopkCase(replace(CHOOSING, seq_q=6, heads=64, kv_heads=1, dim=576, v_dim=512), 200, v_in_k="view"),
    "blocks_of_16": TopkCase(CHOOSING, 12, 16),
    "blocks_of_64": TopkCase(replace(CHOOSING, seq_q=90), 4, 64),
    "paged": TopkCase(cached(LENGTHS, 16), 600),
    "mostly_out_of_range": TopkCase(replace(CHOOSING, kv_lengths=(70, 0)), 400, dtype=torch.int64),
}
kernels = on([GENERAL, *[TRITON] * (TRITON.device == "cuda")])


@pytest.fixture(autouse=True)
def _few_ctas_and_line_numbers(monkeypatch, pytestconfig):
    describe, racecheck = devices.describe, pytestconfig.getoption("--racecheck")
    monkeypatch.setattr(devices, "describe", lambda x: describe(x) and replace(describe(x), multiprocessors=3))
    monkeypatch.setattr(source, "_OPTIONS", (*source._OPTIONS, "--generate-line-info", f"-DRACECHECK={racecheck:d}"))
    monkeypatch.setattr(backward_schedules, "_LEAST_WAVES", 0)
    monkeypatch.setattr(calls, "_LONG_PAIRS", 500_000)  # about half of the cases draw their first tickets
    if racecheck:  # that tool crashes in some of PyTorch's bf16 products, so the other two check the values
        for name in ("__init__", "check"):
            monkeypatch.setattr(Oracle, name, lambda *_, **__: None)
    forget_plans()
    yield
    forget_plans()


@kernels
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case, target):
    if isinstance(case, CacheCase):
        Stored(case, target.device).check(target)
    else:
        Prepared(case, target.device).check(target, LSE_GRAD)
    torch.cuda.synchronize()


@on([GENERAL])
@pytest.mark.parametrize("dim", [64, 128])
def test_ordered_pass(dim, target, monkeypatch):
    for name in ("_ORDERED_WAVES", "_ORDERED_QUERIES"):
        monkeypatch.setattr(backward_schedules, name, 0)
    test_case(replace(TRAINING, dim=dim, seq_q=260, causal=True, deterministic=True), target)


@kernels
@pytest.mark.parametrize("case", TOPK_CASES.values(), ids=TOPK_CASES)
def test_topk(case, target):
    case.check(target)
    torch.cuda.synchronize()


@kernels
@pytest.mark.usefixtures("seeded")
def test_mask_of_blocks(target):
    mask, visible = mask_cases.drawn_blocks(64, 330, 600, device=target.device, share=0.6)
    call = build(replace(TRAINING, seq_q=330, seq_k=600, heads=4, kv_heads=2), target.device)
    mask_cases.check(target, mask, visible, (*call[:3], call.d_out))
    torch.cuda.synchronize()


@on([SHORT])
@pytest.mark.parametrize("name", ["causal", "one_block_tiles", "packed", "bias", "everything"])
def test_short_case(name, target):
    test_case(CASES[name], target)
