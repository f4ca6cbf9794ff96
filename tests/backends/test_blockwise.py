"""What `blockwise` promises beyond right answers, and its dropout."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from support.calls import build, integers
from support.cases import BF16, CASES, FP32, FP64, Case, packed
from support.checking import Prepared
from support.oracle import assert_identical, problem_of
from support.running import small_tiles
from support.spies import LargestTensor
from support.strategies import ALL_FEATURES, CPU_KINDS, cases
from support.targets import LSE_GRAD, Target
from undivided.backends import blockwise
from undivided.backends.blockwise import tiles
from undivided.backends.common import dropout

BLOCKWISE = Target("cpu", "blockwise")
EVERYTHING = [case for name, case in CASES if name.startswith("everything") and case.dtype == FP64]

small_cases = cases(CPU_KINDS, ALL_FEATURES, lengths=st.integers(1, 14), most_features=10)


def both_passes(problem):
    """Past the API, which would check the values on the CPU and trace under a dispatch mode."""
    result = blockwise.forward(problem)
    return result, blockwise.backward(problem, result, torch.ones_like(result.out), torch.ones_like(result.lse))


@pytest.mark.parametrize("read", [True, False], ids=["reading", "as_on_a_gpu"])
@given(case=small_cases, shape=small_tiles)
def test_any_tiling_is_right(read, case, shape):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "tile_shape", lambda problem: shape)
        patch.setattr(tiles, "can_read", lambda problem: read)
        Prepared(case, "cpu").check(BLOCKWISE, LSE_GRAD)


@given(case=small_cases)
def test_math_agrees_with_itself_through_the_api(case):
    Prepared(case, "cpu").check(Target("cpu", "math"), LSE_GRAD)


@pytest.mark.parametrize("case", EVERYTHING, ids=["dense", "packed"])
def test_reads_no_value_off_the_cpu(case):
    """A meta tensor has no values to read."""
    problem = problem_of(build(case, "meta"))
    result, gradients = both_passes(problem)
    assert result.out.shape == gradients.q.shape == problem.q.shape


@pytest.mark.parametrize("read", [True, False], ids=["reading", "as_on_a_gpu"])
@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths", "kv_starts", "q_offsets", "cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("values", [(-1, 5000, 3), (2**31 - 1, -(2**31), 2**31 - 1), (20, 10, 0)])
def test_bad_lengths_are_survived(values, name, read, monkeypatch):
    monkeypatch.setattr(tiles, "can_read", lambda problem: read)
    shared = {"window": (5, 5), "alibi": "bh", "dropout": 0.5}
    case = packed((10, 13), **shared) if "cu_" in name else Case(batch=3, seq_q=20, seq_k=30, **shared)
    result, gradients = both_passes(problem_of(build(case, "cpu"))._replace(**{name: integers(values, "cpu")}))
    assert all(x.isfinite().all() for x in (result.out, *gradients[:3]))


def test_rubbish_in_the_padding_of_a_bias():
    prepared = Prepared(Case(bias="bhqk", q_lengths=(150, 20), kv_lengths=(99, 210)), "cpu")
    bias = prepared.call.options["bias"]
    bias[0, :, :, 99:] = bias[1, :, 20:] = torch.nan
    prepared.check(BLOCKWISE, LSE_GRAD)


@pytest.mark.parametrize("backend", ["blockwise", "math"])
def test_autocast_changes_nothing(backend):
    call, target = build(Case(softcap=3.0, bias="qk", bias_dtype=FP32, dtype=BF16), "cpu"), Target("cpu", backend)
    with torch.autocast("cpu", BF16):
        inside = target.run(call, LSE_GRAD)
    assert_identical(inside, target.run(call, LSE_GRAD))


# Work and memory


def flops(problem):
    with FlopCounterMode(display=False) as counter:
        both_passes(problem)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("fields", "device", "share"),
    [
        ({"causal": True}, "cpu", 0.6),
        ({"window": (100, 0)}, "cpu", 0.2),
        ({"kv_lengths": (400,)}, "cpu", 0.1),
        ({"kv_starts": (3700,)}, "cpu", 0.1),
        ({"q_lengths": (400,)}, "cpu", 0.1),
        ({"packed_q": (256,) * 16, "seq_q": 0, "seq_k": 0}, "cpu", 0.1),
        ({"mask": "k"}, "cpu", 0.25),  # one tile of 1,024 keys
        ({"causal": True}, "meta", 0.6),
        ({"window": (100, 0)}, "meta", 0.2),
        ({"causal": "top_left", "kv_lengths": (5,)}, "meta", 0.6),
    ],
)
def test_empty_tiles_are_skipped(fields, device, share):
    seq = 4096 if device == "cpu" else 16384
    call = build(Case(**{"batch": 1, "seq_q": seq, "seq_k": seq, "heads": 1, "dim": 4} | fields), device)
    if "mask" in fields:
        call.options["mask"][500:] = False
    products = 7  # two forward and five backward
    assert 0 < flops(problem_of(call)) <= share * products * 2 * seq**2 * 4


@pytest.mark.parametrize(
    "case",
    [
        Case(batch=1, seq_q=4096, seq_k=4096, heads=1, dim=8, causal=True, alibi="h", dropout=0.1),
        Case(batch=16, seq_q=512, seq_k=512, heads=4, dim=8, bias="1hqk", mask="b11k"),
        Case(batch=(2, 32), seq_q=256, seq_k=256, heads=4, dim=8, bias="b1hqk", mask="bb11k"),
    ],
    ids=["long", "shared_bias", "triangle"],
)
def test_no_tensor_holds_all_the_scores(case):
    problem = problem_of(build(case, "cpu"))
    if problem.bias is not None:
        problem.bias.requires_grad_()
    with LargestTensor() as largest:
        both_passes(problem)
    assert 0 < largest.elements <= math.prod(problem.q.shape[:3]) * case.seq_k / 16


# Higher derivatives


@given(case=small_cases, shape=small_tiles)
def test_differentiable_has_the_same_values_and_gradients(case, shape):
    prepared = Prepared(case, "cpu")
    call = prepared.call
    leaves = {name: x.requires_grad_() for name, x in call.differentiable_inputs().items()}
    problem = problem_of(call)
    if problem.q.numel() == 0 or problem.k.numel() == 0:
        return  # never reaches a back end
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "tile_shape", lambda problem: shape)
        out, lse, _ = blockwise.differentiable(problem)
    results = {"out": out.reshape(call.d_out.shape), "lse": lse.reshape(call.d_lse.shape)}
    gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), (call.d_out, call.d_lse))
    results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    prepared.oracle.check({name: x.detach() for name, x in results.items()})


TINY = {"heads": 2, "kv_heads": 1, "dim": 2, "dtype": FP64, "causal": True, "softcap": 2.0, "alibi": "h", "sinks": True}


@pytest.mark.parametrize(
    "case",
    [
        Case(seq_q=4, seq_k=3, kv_lengths=(3, 2), bias="1hqk", mask="b1qk", dropout=0.3, **TINY),
        packed((3, 0, 2), (2, 1, 3), spare=(1, 1), **TINY),
    ],
    ids=["dense", "packed"],
)
def test_differentiable_to_second_order_and_forward(case):
    problem = problem_of(build(case, "cpu"))
    names = [name for name in ("q", "k", "v", "bias", "sinks") if getattr(problem, name) is not None]
    inputs = [getattr(problem, name).nan_to_num().requires_grad_() for name in names]

    def function(*tensors):
        return blockwise.differentiable(problem._replace(**dict(zip(names, tensors, strict=True))))[:2]

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_differentiable_maps_over_lengths():
    problem = problem_of(build(Case(seq_q=5, seq_k=6, **TINY), "cpu"))
    lengths = integers([[6, 0], [2, 5], [1, 1]], "cpu")
    mapped = torch.func.vmap(lambda each: blockwise.differentiable(problem._replace(kv_lengths=each))[0])(lengths)
    looped = [blockwise.forward(problem._replace(kv_lengths=each)).out for each in lengths]
    torch.testing.assert_close(mapped, torch.stack(looped))


# Dropout


def kept(rate, seed, shape=(4, 4, 256, 256)):
    indices = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    return dropout.factors(rate, torch.tensor(seed), *indices, like=torch.empty(0)) > 0


def test_dropout_is_the_hash_that_its_module_describes():
    """In unsigned words, as a kernel would write it."""
    step, seed, rate = 0x9E3779B9, 0x2BCDEF01_F2345678, 0.3

    def hashed(*words):
        x = 0
        for word in words:
            x = (x + (word + 1) * step) % 2**32
            x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
            x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
            x ^= x >> 16
        return x

    def keep(sequence, head, i, j):
        state = seed % 2**32, seed >> 32, sequence
        product = (hashed(*state, 2 * head, i) | 1) * (hashed(*state, 2 * head + 1, j) | 1) % 2**32
        return product ^ 2**31 >= round(rate * 2**32)

    pattern = kept(rate, seed, (2, 3, 4, 20))
    assert pattern.flatten().tolist() == [keep(*index) for index in torch.ones_like(pattern).nonzero().tolist()]


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_dropout_looks_like_independent_draws(rate):
    """Each statistic is standard normal for independent draws, and must lie within five deviations."""

    def standardised(seed):
        return (kept(rate, seed).double() - (1 - rate)) / math.sqrt(rate * (1 - rate))

    x = standardised(0)
    products = [x, x * standardised(1), x * standardised(2**32), x * x.mT.roll(1, 0)]
    products += [x * x.roll(lag, axis) for axis in range(4) for lag in (1, 3)]
    products += [x * x.roll(lag, 3) for lag in (2, 8, 64)] + [x * x.roll((1, 1), (2, 3))]
    if rate > 0.01:  # else too rare to be normal
        products.append(x * x.roll(1, 2) * x.roll(1, 3) * x.roll((1, 1), (2, 3)))
    assert max(abs(each.sum()) / math.sqrt(each.numel()) for each in products) < 5
    for axis in (2, 3):
        assert (x.sum(axis) / 16).var() == pytest.approx(1, abs=0.2)
