"""What only the Hopper kernels for short sequences have. The table of cases runs on them too."""

from dataclasses import replace

import pytest

from support.cases import BF16, FP16, FP32, SCORES, Case, packed
from support.checking import Prepared
from support.fake_gpu import hopper_kernels
from support.targets import LSE_GRAD, SHORT, on

SWIN = Case(batch=(5, 4), seq_q=49, seq_k=49, heads=3, dim=32, layout="bhsd")
TINY = [n * 7 % 12 for n in range(700)]
CASES = {
    f"{n}x{m}": Case(batch=3, seq_q=n, seq_k=m, causal=n % 2 == 1) for n, m in ((1, 1), (7, 9), (16, 16), (17, 15))
}
CASES |= {f"{n}-d{dim}": Case(seq_q=n, seq_k=n, dim=dim) for n in (33, 81, 144, 257) for dim in (16, 32, 80, 128)}
CASES |= {
    "many_jobs": Case(batch=3000, seq_q=8, seq_k=8, heads=8, kv_heads=4),
    "many_jobs-shared_bias": Case(batch=700, seq_q=20, seq_k=20, heads=7, dim=32, bias="1hqk"),
    "many_jobs-own_bias": Case(batch=700, seq_q=20, seq_k=20, heads=7, dim=32, bias="bhqk", causal=True),
    "windows": replace(SWIN, bias="11hqk"),
    "shifted_windows": replace(SWIN, bias="1bhqk"),
    "shifted_windows-expanded": replace(SWIN, bias="bbhqk", bias_dtype=FP32),
    "windows-per_query": replace(SWIN, bias="11hq1"),
    "windows-per_key": replace(SWIN, bias="b111k", bias_dtype=FP32),
    "windows-third_dtype": replace(SWIN, bias="11hqk", bias_dtype=FP16),
    "pair_bias": Case(batch=(2, 5), seq_q=300, seq_k=300, heads=2, dim=32, bias="b1hqk", mask="bb11k"),
    "packed-tiny": packed(TINY, spare=(200, 3), heads=2),
    "packed-tiny-some_long": packed([*TINY, 64, 65, 900, 0, 128], [*TINY, 300, 0, 64, 129, 1], causal=True),
    "packed-tiny-bounded": packed(TINY, heads=4, kv_heads=2, max_seqlen_slack=0, dropout=0.2, alibi="bh"),
    "packed-tiny-false_bound": packed([*TINY, 150], max_seqlen_slack=-140),
}


@on([SHORT])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case, target):
    Prepared(case, "cuda").check(target, LSE_GRAD)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [("short", "general"), ("general", "short")], ids="-".join)
@pytest.mark.parametrize(("scores", "dtype"), [*((scores, BF16) for scores in SCORES), ("huge", FP16)], ids=str)
def test_either_backward_follows_either_forward(scores, dtype, kernels):
    with hopper_kernels(*kernels):
        Prepared(Case(scores=scores, dtype=dtype), "cuda").check(SHORT, LSE_GRAD)
