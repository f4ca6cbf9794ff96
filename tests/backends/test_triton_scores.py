"""`score=` and `return_max` on the Triton kernels, against `math` in float64. Without a GPU they are interpreted."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import undivided as ud
from support.cache_cases import cached
from support.caches import Stored
from support.calls import build
from support.cases import BF16, FP16, FP32, Case, packed
from support.running import results, sizes
from support.score_functions import FUNCTIONS, MORE_FUNCTIONS
from support.targets import INTERPRETED, TRITON, on
from undivided.core import devices

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("seeded")
on_triton = on([TRITON])

ONE = Case(batch=1, heads=1, dim=16, dtype=FP16)
TINY = replace(ONE, seq_q=6, seq_k=9, dtype=FP32)
SCORING = {"softcap": 4.0, "alibi": "bh", "sinks": True, "dropout": 0.2}
FEW_HEADS = {"heads": 2, "kv_heads": 1, "dim": 16, "dtype": FP16}
CASES = {
    "full_and_partial_blocks": replace(ONE, seq_q=70, seq_k=135, causal=True),
    "everything": replace(
        ONE, batch=2, seq_q=9, seq_k=40, window=(20, 3), mask="b1qk", bias="1hqk", **SCORING | FEW_HEADS
    ),
    "packed": packed((0, 20, 9), (5, 30, 0), spare=(3, 4), heads=1, dim=16, dtype=FP16, softcap=2.0),
    "padding_in_full_blocks": replace(ONE, seq_q=9, seq_k=70, q_lengths=(5,), q_offset=(-3,), bias="1h1k"),
    "wide_blocks": replace(ONE, seq_q=20, seq_k=40, dtype=FP32),
}
CACHE_CASES = {
    "split": cached((300,), 16, kv_starts=(130,), sinks=True, **FEW_HEADS),
    "fp8": cached((70,), fp8="kv", seq_q=3, **FEW_HEADS),
    "tree": cached((70, 20), 3, queries=(5, 9), tree="b", **FEW_HEADS),
}
OPERATIONS = FUNCTIONS | MORE_FUNCTIONS
# Several in one call, to save time. Only 16 bits take the approximate functions, and hide a gradient's cast to them.
_PRECISE = [name for name in OPERATIONS if name != "casts"]
GROUPS = [(_PRECISE[first::5], FP32) for first in range(5)]
GROUPS += [(["functions", "activations", "logarithms", "buckets"], FP16), (["casts", "tables"], BF16)]


@ud.scores.function
def entangled(score, b, h, p, j, gate, table, pairs, temperature):
    """It has a load of every level, and hides some keys."""
    mixed = 2 * torch.tanh(score * temperature[h]) * table[h, j - p] + gate[b, h, p] * gate[b, h, j]
    return torch.where((p + 2 * j + h) % 5 == 0, -torch.inf, mixed + pairs[p % 3, j % 4])


def floats(*shape, learned=True):
    return torch.randn(shape).to(TRITON.device).requires_grad_(learned)


def widened(x):
    return x.double() if isinstance(x, torch.Tensor) and x.dtype in (FP16, BF16, FP32) else x


def check(call, function=None, *tensors):
    """FP8 has no form in float64, so there `math` gets the same call."""
    learned = [x for x in tensors if x.requires_grad]
    score = {"score": function(*tensors)} if function else {}
    exact = call
    if call.k.dtype.itemsize > 1:
        options = {name: widened(x) for name, x in call.options.items()}
        exact = call._make(map(widened, call))._replace(options=options)
    tolerance = {FP32: 3e-5, FP16: 4e-3, BF16: 3e-2}[call.out_dtype]
    for actual, expected in zip(
        results(call, "triton", learned, **score), results(exact, "math", learned, **score), strict=True
    ):
        scale = max(expected.double().nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def check_entangled(call):
    sequences, heads, keys = sizes(call)
    shapes = (sequences, heads, keys // 2 + 1), (heads, keys), (3, 4), (heads,)
    check(call, entangled, *(floats(*shape, learned=call.d_out is not None) for shape in shapes))


@on_triton
@pytest.mark.parametrize("name", CASES)
def test_with_other_options(target, name, monkeypatch):
    if name == "wide_blocks":  # as the widest heads have on cards with less shared memory
        from undivided.backends.triton import configs, tiles

        monkeypatch.setattr(tiles, "_rule", lambda _: (configs.Tiles(16, 32, 4, 2),) * 3)
    check_entangled(build(CASES[name], target.device))


@on_triton
@pytest.mark.parametrize("name", CACHE_CASES)
def test_caches(target, name):
    check_entangled(Stored(CACHE_CASES[name], target.device).call)


@on_triton
@pytest.mark.parametrize(("names", "dtype"), GROUPS, ids=[f"{names[0]}-{dtype}" for names, dtype in GROUPS])
def test_operations(target, names, dtype):
    function = ud.scores.function(lambda *given: sum(OPERATIONS[name](*given) for name in names) / len(names))
    call = build(replace(TINY, dtype=dtype, q_offset=0), target.device)
    check(call, function, floats(3, 5), torch.randint(3, (5,)).int().to(target.device))


@on_triton
def test_a_function_that_reads_nothing(target):
    check(build(TINY, target.device), ud.scores.function(lambda s, b, h, p, j: 1.5))


@on_triton
def test_tensors_of_every_dtype_and_stride(target):
    dtypes = BF16, FP16, torch.float64, torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
    tensors = [(3 * floats(9, 2, learned=False)).long().to(dtype).T[1:] for dtype in dtypes]
    function = ud.scores.function(lambda s, b, h, p, j, *given: s + sum(x[h, j] / 64 for x in given).clamp(-1, 4))
    check(build(TINY, target.device)._replace(d_out=None), function, *tensors)


@on_triton
def test_nan_at_hidden_pairs_reaches_nothing(target):
    """The logarithms are NaN after the diagonal and for padding, and -inf at key 3."""
    function = ud.scores.function(lambda s, b, h, p, j, x, gate: s * x[h] * (p - j + 1.5).log() + gate[j].log())
    gate = torch.ones(9, device=target.device).index_fill(0, torch.tensor(3, device=target.device), 0)
    check(build(replace(TINY, causal=True, q_offset=-1), target.device), function, floats(1), gate.requires_grad_())


@on_triton
def test_any_index_stays_inside_its_tensor(target):
    function = ud.scores.function(lambda s, b, h, p, j, x: s + x[(j - 4) << 40] + x[((p - j + 0.5).log() * 0).long()])
    check(build(replace(TINY, causal=True), target.device), function, floats(5))


@on_triton
def test_the_maximum_without_a_function(target):
    check(build(replace(TINY, causal=True, q_lengths=(5,), q_offset=(-2,), sinks=True), target.device))


@on_triton
def test_the_maximum_keeps_nan_and_infinity_through_a_split(target):
    q, k = (torch.ones(1, seq, 1, 16, dtype=FP16, device=target.device) for seq in (3, 300))
    bias = torch.zeros(3, 300, device=target.device)
    bias[:, 290] = torch.tensor([math.nan, math.inf, 2])
    _, largest = ud.attention(q, k, k, bias=bias, return_max=True, backend="triton")
    torch.testing.assert_close(largest.flatten(), bias[:, 290] + 4, equal_nan=True)


def reasons(function=None, *tensors, **options):
    q = torch.empty(1, 8, 2, 64, dtype=BF16, device="meta")
    options |= {"score": ud.scores.function(function)(*tensors)} if function else {}
    with devices.imagine(devices.typical("sm_80")):
        return "; ".join(ud.explain(q, q, q, **options).reasons["triton"])


def test_what_is_refused():
    x = torch.empty(3, device="meta", requires_grad=True)
    indices = torch.empty(1, 8, 1, 4, dtype=torch.int32, device="meta")
    assert not reasons(lambda s, b, h, p, j, x: s + x[h], x, return_max=True)
    assert "no code for bessel_i0e" in reasons(lambda s, b, h, p, j: torch.special.i0e(s))
    assert "no deterministic=True" in reasons(lambda s, b, h, p, j, x: s + x[h], x, deterministic=True)
    assert "2^29 entries" in reasons(lambda s, b, h, p, j, x: s + x[h], x[:1].expand(2**29 + 1))
    assert "at most 256" in reasons(lambda s, b, h, p, j, *given: s + sum(x[h] for x in given), *[x.detach()] * 86)
    assert "no score function together with indices" in reasons(lambda s, b, h, p, j: s, indices=indices)
    assert "no return_max together with indices" in reasons(indices=indices, return_max=True)


@pytest.mark.skipif(torch.cuda.is_available() or INTERPRETED, reason="the same tests run here")
def test_kernels_under_the_interpreter():
    """In a process of its own, since Triton reads the variable when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__, "-k", "cpu-triton"]
    run = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout
