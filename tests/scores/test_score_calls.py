"""`score=` and `return_max` with every other option, on the two back ends that define them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import undivided as ud
from support.calls import Call, build
from support.cases import FP64, Case
from support.running import assert_same, cache_call, cache_cases, devices, results, sizes, small_cases, small_tiles
from support.spies import LargestTensor
from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared
from undivided.backends import blockwise
from undivided.backends.blockwise import tiles
from undivided.backends.common.expressions import lowering

both = pytest.mark.parametrize("backend", ["math", "blockwise"])
pytestmark = pytest.mark.usefixtures("seeded")


@ud.scores.function
def alibi(score, b, h, p, j, slopes):
    return score - slopes[b, h] * (p - j).abs()


@ud.scores.function
def entangled(score, b, h, p, j, gate, table, temperature):
    """It reads everything, hides some keys, and is not linear in anything."""
    mixed = torch.tanh(score * temperature) * table[h, j - p] + gate[b, h, p] * gate[b][h][j]
    return torch.where((p + 2 * j + h) % 5 == 0, -torch.inf, mixed)


def tensors_for(call):
    sequences, heads, keys = sizes(call)
    shapes = (max(sequences, 1), heads, keys // 2 + 1), (heads, 7), ()
    return [torch.randn(shape, dtype=FP64).to(call.q.device).requires_grad_(call.d_out is not None) for shape in shapes]


def check_against_alibi(call, backend):
    """The released option says what b, h, p and j are."""
    call = call._replace(options={name: x for name, x in call.options.items() if name != "alibi_slopes"})
    sequences, heads, _ = sizes(call)
    slopes = torch.rand(max(sequences, 1), heads, dtype=FP64) / 8
    shaped = slopes[:sequences] if call.packed else slopes[:sequences].view(*call.q.shape[:-3], heads)
    assert_same(results(call, backend, score=alibi(slopes)), results(call, "math", alibi_slopes=shaped))


@both
@settings(max_examples=30)
@given(case=small_cases)
def test_positions_are_those_of_alibi(backend, case):
    check_against_alibi(build(case, "cpu"), backend)


@both
@cache_cases
def test_positions_in_caches_are_those_of_alibi(backend, case):
    check_against_alibi(cache_call(case, "cpu"), backend)


@devices
@given(case=small_cases, shape=small_tiles, read=st.booleans())
def test_any_tiling_agrees_with_math(device, case, shape, read):
    call = build(case, device)
    learned = tensors_for(call)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "tile_shape", lambda problem: shape)
        patch.setattr(tiles, "can_read", lambda problem: read and device == "cpu")
        assert_same(*(results(call, name, learned, score=entangled(*learned)) for name in ("blockwise", "math")))


def written_out(q, k, v, change, sinks=None):
    """Causal, without the library."""
    scores = change(q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * q.shape[3] ** -0.5)
    scores = scores.masked_fill(~torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -torch.inf)
    with_sinks = scores if sinks is None else torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    out = with_sinks.softmax(-1)[..., : k.shape[1]] @ v.transpose(1, 2)
    return out.transpose(1, 2), with_sinks.logsumexp(-1), scores.amax(-1)


def qkv(seq=9, dtype=FP64):
    return [torch.randn(2, seq, 3, 4, dtype=dtype, requires_grad=True) for _ in "qkv"]


@both
def test_the_order_of_the_steps(backend):
    """After the softcap, the bias and ALiBi. Sinks bypass the function, and do not count for the maximum."""
    q, k, v = qkv()
    bias, slopes = torch.randn(9, 9, dtype=FP64, requires_grad=True), torch.rand(3, dtype=FP64)
    sinks, factor = (torch.full((3,), x, dtype=FP64, requires_grad=True) for x in (9.0, 0.7))
    distance = (torch.arange(9) - torch.arange(9)[:, None]).abs()
    sine = ud.scores.function(lambda score, b, h, p, j, factor: (score * factor[h]).sin())
    options = {"causal": True, "softcap": 1.5, "bias": bias, "alibi_slopes": slopes, "sinks": sinks, "backend": backend}
    actual = ud.attention(q, k, v, score=sine(factor), return_lse=True, return_max=True, **options)

    def change(s):
        return ((1.5 * (s / 1.5).tanh() + bias - slopes[:, None, None] * distance) * factor[:, None, None]).sin()

    expected = written_out(q, k, v, change, sinks)
    torch.testing.assert_close(actual, expected)
    leaves = q, k, v, bias, sinks, factor
    torch.testing.assert_close(
        *(torch.autograd.grad(x[0].sin().sum() + x[1].sum(), leaves) for x in (actual, expected))
    )


@both
@pytest.mark.parametrize("zero", [0, 3, 20, -2])
def test_relative_is_a_dense_bias(backend, zero):
    inputs, table = qkv(), torch.randn(3, 6, dtype=FP64, requires_grad=True)
    q, k, v = inputs[0][:, 2:], *inputs[1:]
    bias = table[:, (torch.arange(9) - torch.arange(2, 9)[:, None] + zero).clamp(0, 5)]
    outs = (
        ud.attention(q, k, v, score=ud.scores.relative(table, zero), backend=backend),
        ud.attention(q, k, v, bias=bias),
    )
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sin().sum(), (*inputs, table))) for x in outs))


@both
def test_nan_at_hidden_pairs_reaches_nothing(backend):
    """The logarithms are NaN after the diagonal, and -inf at key 3. There the derivatives are not finite."""
    q, k, v = qkv()
    weight, gate = torch.ones(3, dtype=FP64, requires_grad=True), torch.ones(9, dtype=FP64)
    gate[3] = 0
    gate.requires_grad_()

    @ud.scores.function
    def logarithms(score, b, h, p, j, weight, gate):
        return score * weight[h] * torch.log(p - j + 1.5) + gate[j].log() + j // (p - j + 1)

    def plain(s):
        j = torch.arange(9)
        ahead = (j[:, None] - j).clamp(min=0)
        s = s * weight[:, None, None] * (ahead + 1.5).double().log() + gate.where(j != 3, 1).log() + j // (ahead + 1)
        return s.masked_fill(j == 3, -torch.inf)

    outs = (
        ud.attention(q, k, v, causal=True, score=logarithms(weight, gate), backend=backend),
        written_out(q, k, v, plain)[0],
    )
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sin().sum(), (q, k, v, weight, gate))) for x in outs))


@both
def test_a_row_that_the_function_hides(backend):
    """It would show the row for a query of zero, which the backward pass puts there."""
    q, k, v = (torch.ones(1, 2, 1, 4, requires_grad=True) for _ in "qkv")
    small_only = ud.scores.function(lambda score, b, h, p, j: torch.where(score < 1, score, -torch.inf))
    out, lse, largest = ud.attention(q, k, v, score=small_only(), return_lse=True, return_max=True, backend=backend)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))
    assert lse.isneginf().all()
    assert largest.isneginf().all()


@both
def test_indices_wrap_once_and_are_then_clamped(backend):
    q, table = torch.zeros(1, 9, 1, 4), torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    looked_up = ud.scores.function(lambda score, b, h, p, j, table: table[p - 4])
    _, lse = ud.attention(q, q[:, :1], q[:, :1], q_offset=0, score=looked_up(table), return_lse=True, backend=backend)
    assert lse.flatten().tolist() == [1, 1, 2, 3, 1, 2, 3, 3, 3]
    assert torch.autograd.grad(lse.sum(), table)[0].tolist() == [3, 2, 4]


@both
def test_gradients_of_16_bit_tensors_are_summed_in_float32(backend):
    q, table = torch.zeros(1, 3000, 1, 4, dtype=torch.bfloat16), torch.zeros(1, 1, dtype=torch.bfloat16)
    score = ud.scores.relative(table.requires_grad_(), 0)
    _, lse = ud.attention(q, q[:, :8], q[:, :8], score=score, return_lse=True, backend=backend)
    assert torch.autograd.grad(lse.sum(), table)[0] == torch.tensor(3000).bfloat16()


@both
def test_the_same_tensor_twice_and_one_that_is_not_used(backend):
    q, k, v = qkv()
    used, unused = (torch.randn(9, dtype=FP64, requires_grad=True) for _ in range(2))
    product = ud.scores.function(lambda score, b, h, p, j, x, y, z: score + x[p] * y[j])
    out = ud.attention(q, k, v, score=product(used, used, unused), backend=backend)
    (expected,) = torch.autograd.grad(ud.attention(q, k, v, bias=used[:, None] * used).sin().sum(), used)
    torch.testing.assert_close(
        torch.autograd.grad(out.sin().sum(), (used, unused)), (expected, torch.zeros_like(unused))
    )


@pytest.mark.parametrize("empty", [0, 1, 2], ids=["batch", "queries", "keys"])
def test_empty_calls(empty):
    batch, seq_q, seq_k = (0 if axis == empty else 2 for axis in range(3))
    q, k, gate = (
        torch.ones(batch, seq_q, 3, 4),
        torch.ones(batch, seq_k, 3, 4),
        torch.ones(batch, 3, requires_grad=True),
    )
    out, largest = ud.attention(q, k, k, score=alibi(gate), sinks=torch.ones(3), return_max=True)
    assert largest.shape == (batch, 3, seq_q)
    assert largest.isneginf().all()
    assert torch.equal(torch.autograd.grad(out.sum(), gate)[0], torch.zeros(batch, 3))


def test_the_maximum_alone_follows_the_output():
    q, k, v = qkv()
    expected = written_out(q, k, v, lambda s: s)[::2]
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            torch.testing.assert_close(ud.attention(q, k, v, causal=True, return_max=True), expected)
    heads_first = ud.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, return_max=True, layout="bhsd")
    torch.testing.assert_close(heads_first[1], expected[1])
    heads_first[1].zero_()  # the backward pass has a copy of its own
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sin().sum(), q) for x in (heads_first, expected)))


def test_memory_is_linear():
    def largest_tensor(seq):
        q, table = torch.randn(1, seq, 1, 4, requires_grad=True), torch.randn(1, 2 * seq, requires_grad=True)
        problem = problems.dense(q, q, q, Shared(score=ud.scores.relative(table, seq)))
        with LargestTensor() as seen:
            result = blockwise.forward(problem)
            blockwise.backward(problem, result, torch.ones_like(q), None)
        return seen.elements

    assert largest_tensor(2048) == largest_tensor(1024)


@both
def test_deterministic_gradients_with_several_threads(backend):
    call = build(Case(seq_q=300, seq_k=300, dim=8, dtype=torch.float32, deterministic=True), "cpu")
    table, threads = torch.randn(2, 5, requires_grad=True), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        first, *others = (results(call, backend, [table], score=ud.scores.relative(table, 2))[-1] for _ in range(4))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)


def test_a_new_function_takes_no_shortcut_of_an_earlier_call():
    q, k, v = (x.detach() for x in qkv())
    for factor in (None, 2.0, 3.0, None):
        score = factor and ud.scores.function(lambda score, b, h, p, j, factor=factor: score * factor)()
        torch.testing.assert_close(ud.attention(q, k, v, score=score), ud.attention(q, k, v, scale=(factor or 1) / 2))


def test_borrowed_back_ends_refuse():
    q = torch.ones(1, 4, 3, 8)
    explanation = ud.explain(q, q, q, score=alibi(torch.ones(1, 3)), return_max=True)
    assert explanation.backend == "blockwise"
    assert "a score function, return_max" in explanation.call
    for name in ("cudnn", "flash", "efficient"):
        assert {"takes no score function", "takes no return_max"} <= set(explanation.reasons[name])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score": alibi}, TypeError, "call it with its tensors"),
        ({"score": lambda *_: 0}, TypeError, "decorate it with scores.function"),
        ({"score": alibi(torch.ones(1, 3, device="meta"))}, ValueError, "tensor 0 of score must be on the same device"),
        ({"score": alibi(torch.ones(0, 3))}, ValueError, "must have an element"),
        ({"score": ud.scores.relative(torch.ones(2, 5), 0)}, ValueError, "a row for each of the 3 heads, got 2"),
        ({"score": alibi(torch.ones(1, 3)), "q_offset": 2**40}, ValueError, "q_offset must be between"),
        ({"score": alibi(torch.ones(1, 3, requires_grad=True)), "out": torch.ones(1, 4, 3, 8)}, ValueError, "gradient"),
        ({"return_max": 1}, TypeError, "return_max must be True or False"),
    ],
)
def test_errors_come_before_the_append(options, error, message):
    q, cache = torch.ones(1, 4, 3, 8), torch.zeros(1, 4, 3, 8)
    with pytest.raises(error, match=message):
        ud.attention_with_cache(q, cache, cache, torch.tensor([0]), k=q, v=q, **options)
    assert not cache.any()


def test_out_may_not_overlap_a_tensor_of_the_score():
    q, out = torch.ones(1, 4, 3, 8), torch.ones(1, 4, 3, 8)
    with pytest.raises(ValueError, match="overlaps score_0"):
        ud.attention(q, q, q, score=alibi(out[0, :, :, 0]), out=out)


def test_a_paged_call_has_no_gradient_for_the_score():
    q, pages, table = torch.ones(1, 1, 3, 8), torch.ones(1, 4, 3, 8), torch.zeros(1, 1, dtype=torch.int32)
    call = Call(q, pages, pages, {"block_table": table, "score": alibi(torch.ones(1, 3, requires_grad=True))})
    with pytest.raises(ValueError, match="paged cache has no gradient"):
        ud.attention_with_cache(*call[:3], torch.tensor([2]), **call.options)


def test_a_call_on_the_cpu_lowers_no_function(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(lowering, "_Lowering", lambda _: pytest.fail("it was lowered"))
    q, new = torch.zeros(1, 4, 2, 8, dtype=torch.bfloat16), ud.scores.function(lambda score, b, h, p, j: score * 1.0625)
    assert ud.explain(q, q, q, score=new()).backend == "blockwise"
