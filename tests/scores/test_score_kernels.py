"""`score=` and `return_max` in our kernels, held to the accuracy rule."""

import math
import random
from dataclasses import replace

import pytest
import torch

import undivided as ud
from support.cache_cases import LATENT, LENGTHS, MIXED, cached
from support.caches import Stored
from support.calls import build, padding
from support.cases import FP16, Case, packed
from support.checking import Prepared
from support.oracle import Oracle, assert_identical, assert_zero_in_padding
from support.running import results, sizes
from support.score_functions import FUNCTIONS, MORE_FUNCTIONS, additive, capped, drawn, entangled
from support.targets import GENERAL, LSE, LSE_GRAD, TRITON, on

kernels = on([GENERAL, TRITON])
pytestmark = pytest.mark.usefixtures("seeded")


def with_score(call, function, learns=True):
    sequences, heads, keys = sizes(call)
    shapes = (sequences, heads, keys * 3 // 4 + 1), (heads, 99), (heads,)
    tensors = [torch.randn(shape).to(call.q.device).requires_grad_(learns) for shape in shapes]
    return call._replace(options=call.options | {"score": function(*tensors)})


def check(target, call, case):
    oracle = Oracle(call)
    for mode in (LSE, LSE_GRAD):
        oracle.check(found := target.run(call, mode))
        assert_zero_in_padding(found, *padding(case))


EVERYTHING = {"window": (90, 9), "softcap": 4.0, "alibi": "bh", "sinks": True, "dropout": 0.2, "kv_starts": (9, 0)}
CASES = {
    "plain": Case(),
    "causal": Case(seq_q=333, seq_k=333, dim=128, causal=True),
    "lengths": Case(heads=4, kv_heads=2, dim=128, q_lengths=(150, 70), kv_lengths=(40, 210), q_offset=(-9, 30)),
    "packed": packed((150, 0, 99), (210, 7, 80), spare=(3, 4), causal=True, dtype=FP16),
    "batch_axes": Case(batch=(2, 3), seq_q=40, seq_k=70),
    "masked": Case(mask="b1qk", dim=96),
    "everything": Case(bias="1hqk", **EVERYTHING),
    "head_size_256": Case(batch=1, dim=256, causal=True),
    "head_size_512": Case(batch=1, dim=512, causal=True),
}


@kernels
@pytest.mark.parametrize("function", [additive, entangled, capped], ids=["additive", "entangled", "capped"])
@pytest.mark.parametrize("name", CASES)
def test_with_other_options(target, function, name):
    check(target, with_score(build(CASES[name], target.device), function, function is not capped), CASES[name])


@on([GENERAL])
@pytest.mark.parametrize("function", [additive, capped], ids=["additive", "capped"])
@pytest.mark.parametrize("dim", [64, 128])
def test_many_tiles(target, function, dim):
    """Enough for three warpgroups in the forward, and for the backward's warps in the background."""
    case = Case(batch=9, heads=16, seq_q=570, seq_k=570, dim=dim)
    check(target, with_score(build(case, target.device), function, function is not capped), case)


@kernels
@pytest.mark.parametrize("name", FUNCTIONS | MORE_FUNCTIONS)
def test_operations(target, name):
    case = Case(batch=1, seq_q=70, seq_k=90, dtype=FP16, scale=0.05)
    call, function = build(case, target.device), ud.scores.function((FUNCTIONS | MORE_FUNCTIONS)[name])
    tensors = torch.randn(70, 90).to(target.device).requires_grad_(), torch.randint(3, (90,)).to(target.device).int()
    call = call._replace(options=call.options | {"score": function(*tensors)})
    Oracle(call).check(target.run(call, LSE_GRAD))


@kernels
@pytest.mark.parametrize("seed", range(8))
def test_random_expressions(target, seed):
    case = Case(seq_q=130, seq_k=150, dim=(64, 128)[seed % 2], dtype=FP16, causal=seed % 3 == 0)
    call, terms = build(case, target.device), [drawn(random.Random(3 * seed + n), 5) for n in range(3)]
    function = ud.scores.function(lambda *given: given[0] + sum(term(*given) for term in terms) / 3)
    tensors = [torch.randn(shape).to(target.device).requires_grad_() for shape in ((2, 2, 150), (2, 150))]
    call = call._replace(options=call.options | {"score": function(*tensors)})
    Oracle(call).check(target.run(call, LSE_GRAD))


@kernels
@pytest.mark.parametrize(("columns", "zero"), [(999, 500), (9, 4), (1, 0)])
def test_relative(target, columns, zero):
    case = Case(seq_q=300, seq_k=500, dim=128)
    table = torch.randn(columns, 2).to(target.device).T.requires_grad_()
    call = build(case, target.device)
    check(target, call._replace(options={"score": ud.scores.relative(table, zero)}), case)


@kernels
def test_tensors_of_every_dtype(target):
    def read_all(score, b, h, p, j, *tensors):
        return score + sum(x[j - p] for x in tensors[:4]) + sum(x[j] for x in tensors[4:]) / 9

    call = build(case := Case(), target.device)
    floats = [torch.randn(300).to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
    others = [
        torch.randint(-9, 9, (210,)).to(x) for x in (torch.int8, torch.int16, torch.int64, torch.uint8, torch.bool)
    ]
    tensors = [x.to(target.device) for x in (*floats, *others)]
    check(target, call._replace(options={"score": ud.scores.function(read_all)(*tensors)}), case)


@kernels
def test_nan_at_hidden_pairs_reaches_nothing(target):
    """The logarithms are NaN after the diagonal, and -inf at key 3. There the derivatives are not finite."""

    def logarithms(score, b, h, p, j, weight, gate):
        return score * weight[h] * torch.log(p - j + 1.5) / 4 + gate[j].log()

    call = build(case := Case(seq_q=210, causal=True), target.device)
    for learns in (True, False):
        weight, gate = torch.ones(2), torch.ones(210).index_fill(0, torch.tensor(3), 0)
        score = ud.scores.function(logarithms)(*(x.to(target.device).requires_grad_(learns) for x in (weight, gate)))
        check(target, call._replace(options=call.options | {"score": score}), case)


@kernels
def test_scores_too_large_for_their_exponent(target):
    """The two passes must round them alike."""
    call = build(case := Case(scores="huge"), target.device)
    score = ud.scores.function(
        lambda score, b, h, p, j: torch.where(p % 3 == 0, torch.finfo().min, score * 3 + 0 * j)
    )()
    check(target, call._replace(options=call.options | {"score": score}), case)


@kernels
def test_buckets_are_those_of_pytorch(target):
    """T5's logarithm lands exactly on a boundary at each power of two."""

    def bucket(score, b, h, p, j):
        return (torch.log((p - j).float() / 8) / torch.log(torch.tensor(16.0)) * 8).long()

    q = torch.zeros(1, 2000, 1, 64, dtype=FP16, device=target.device)
    options = {"q_offset": 1, "score": ud.scores.function(bucket)(), "return_max": True}
    found, expected = (ud.attention(q, q[:, :1], q[:, :1], backend=x, **options)[1] for x in (target.backend, "math"))
    assert torch.equal(found, expected)


@kernels
def test_deterministic(target):
    call = build(Case(deterministic=True), target.device)
    frozen = with_score(call, capped, learns=False)
    assert_identical(*(target.run(frozen, LSE_GRAD) for _ in range(2)))
    learned = with_score(call, additive)
    assert (
        "no fixed order"
        in ud.explain(*learned[:3], **learned.options, backend=target.backend).reasons[target.backend][0]
    )


@kernels
def test_invalid_positions_read_nothing_out_of_bounds(target):
    """Offsets on a GPU are not checked. NaN surrounds the table."""
    call = build(Case(), target.device)
    table = torch.full((3, 2**20), math.nan, device=target.device)[1, 2**19 :][:50].zero_()
    score = ud.scores.function(lambda score, b, h, p, j, x: score + x[(p - j).abs()] + x[p + 9] + x[j - p])(table)
    offsets = torch.tensor([2**31 - 9, -(2**31)] if target.device == "cuda" else [2**29, -(2**29)]).int()
    out = ud.attention(*call[:3], q_offset=offsets.to(target.device), score=score, backend=target.backend)
    assert out.isfinite().all()


SERVING = {
    "decode": cached(LENGTHS, 16),
    "split": cached([9000], seq_q=5, sinks=True),
    "mixed": cached(page_size=1, **MIXED),
    "tree": cached([700, 40], 16, seq_q=20, tree="b", alibi="h"),
    "fp8_cache": cached(LENGTHS, 16, fp8="kv", softcap=9.0),
    "fp8_q": cached([700, 300], seq_q=200, fp8="qkv", cache=False),
    "latent": cached([700, 1300], 64, seq_q=2, **LATENT),
}


def assert_close_to_math(call, backend, learned=()):
    (out, lse, largest, *gradients), expected = (results(call, name, learned) for name in (backend, "math"))
    tolerance = 2e-2 if call.q.dtype.itemsize == 1 else 1e-3
    torch.testing.assert_close((lse, largest), tuple(expected[1:3]), atol=tolerance, rtol=tolerance / 100)
    torch.testing.assert_close([out, *gradients], [expected[0], *expected[3:]], atol=5e-2, rtol=2e-2)


@kernels
@pytest.mark.parametrize("function", [additive, None], ids=["additive", "none"])
@pytest.mark.parametrize("name", SERVING)
def test_serving(target, function, name):
    call = Stored(SERVING[name], target.device).call
    assert_close_to_math(with_score(call, function, learns=False) if function else call, target.backend)


FP8_CALLS = {
    "cache-decode": cached(LENGTHS, 16, fp8="kv"),
    "cache-prefill": cached([700, 300], seq_q=200, fp8="kv"),
    "cache-latent": cached([700, 1300], 64, fp8="kv", **LATENT),
    "queries-decode": cached([700, 129, 1281], 16, fp8="qkv"),
    "queries-prefill": cached([700, 300], seq_q=200, fp8="qkv", cache=False),
}


@kernels
@pytest.mark.parametrize("name", FP8_CALLS)
def test_a_function_with_fp8(target, name):
    Stored(replace(FP8_CALLS[name], score="additive"), target.device).check(target)


@kernels
@pytest.mark.parametrize("name", FP8_CALLS)
def test_the_maximum_with_fp8(target, name):
    Stored(replace(FP8_CALLS[name], return_max=True), target.device).check(target)


@kernels
@pytest.mark.parametrize(("dim", "v_dim"), [(512, 512), (576, 512)])
def test_a_function_of_wide_heads_without_gradients(target, dim, v_dim):
    """On Hopper a pair of CTAs takes the first, and a single one the second."""
    Prepared(Case(dim=dim, v_dim=v_dim, causal=True, score="additive"), target.device).check(target, LSE)


@kernels
@pytest.mark.parametrize(
    "case",
    [cached(LENGTHS, 64, seq_q=2, **LATENT), cached(LENGTHS, 16, dim=320)],
    ids=["latent", "values_apart"],
)
def test_a_function_of_wide_heads_while_decoding(target, case):
    Stored(replace(case, score="additive"), target.device).check(target)


@kernels
@pytest.mark.parametrize(
    "scores", ["random", "rising", "creeping", "falling", "spikes", "negative", "crossing", "huge"]
)
@pytest.mark.parametrize("seq_q", [5, 130])
def test_the_maximum_is_exact(target, scores, seq_q):
    """These products have no rounding. Few queries have their keys split."""
    call = build(Case(batch=1, seq_q=seq_q, seq_k=1500, scores=scores, causal=True, sinks=True), target.device)
    q, k = (x.round() if scores == "random" else x for x in call[:2])
    options = call.options | {"scale": 0.5, "return_max": True}
    found, expected = (ud.attention(q, k, call.v, backend=x, **options)[1] for x in (target.backend, "math"))
    assert torch.equal(found, expected)


@kernels
@pytest.mark.parametrize("name", ["lengths", "packed", "head_size_512"])
def test_the_maximum_beside_gradients(target, name):
    assert_close_to_math(build(CASES[name], target.device), target.backend)


@kernels
def test_the_maximum_shows_a_nan(target):
    call = build(replace(CASES["causal"], batch=1), target.device)
    call.k[0, 200, 1, 5] = math.nan
    _, largest = ud.attention(*call[:3], causal=True, return_max=True, backend=target.backend)
    assert largest.isnan().nonzero().tolist() == [[0, 1, row] for row in range(200, 333)]


@on([GENERAL])
def test_new_tensors_and_sizes_in_a_known_call_and_in_a_graph(target):
    def both(q, table):
        score = ud.scores.relative(table, 7)
        return [ud.attention(q, q, q, score=score, return_max=True, backend=x) for x in (target.backend, "math")]

    for seq, columns in ((130, 20), (140, 30), (140, 17)):
        q, table = torch.randn(1, seq, 2, 64, dtype=FP16, device="cuda"), torch.randn(2, columns, device="cuda")
        torch.testing.assert_close(*both(q, table), atol=4e-3, rtol=1e-3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ud.attention(q, q, q, score=ud.scores.relative(table, 7), return_max=True, backend=target.backend)
    table.normal_()
    graph.replay()
    assert_identical(*(dict(enumerate(x)) for x in (replayed, both(q, table)[0])))
