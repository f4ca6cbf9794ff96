"""Small calls of every kind on three CTAs, which take so many tiles each that every ring and board wraps around.

`make sanitize` runs these under NVIDIA's compute-sanitizer.
"""

from dataclasses import replace

import pytest
import torch

from support.cache_cases import EVERYTHING, LATENT, CacheCase, cached
from support.caches import Stored
from support.cases import FP32, Case, packed
from support.checking import Prepared
from support.fake_gpu import forget_plans
from support.targets import GENERAL, LSE_GRAD, SHORT, TRITON, on
from undivided.backends.hopper import backward, source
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
}


@pytest.fixture(autouse=True)
def _few_ctas_and_line_numbers(monkeypatch, pytestconfig):
    describe, racecheck = devices.describe, pytestconfig.getoption("--racecheck")
    monkeypatch.setattr(devices, "describe", lambda x: describe(x) and replace(describe(x), multiprocessors=3))
    monkeypatch.setattr(source, "_OPTIONS", (*source._OPTIONS, "--generate-line-info", f"-DRACECHECK={racecheck:d}"))
    monkeypatch.setattr(backward, "_LEAST_WAVES", 0)
    forget_plans()
    yield
    forget_plans()


@on([GENERAL, *[TRITON] * (TRITON.device == "cuda")])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case, target):
    if isinstance(case, CacheCase):
        Stored(case, "cuda").check(target)
    else:
        Prepared(case, "cuda").check(target, LSE_GRAD)
    torch.cuda.synchronize()


@on([SHORT])
@pytest.mark.parametrize("name", ["causal", "one_block_tiles", "packed", "bias", "everything"])
def test_short_case(name, target):
    test_case(CASES[name], target)
