"""The Triton kernels' float32 products: from three bfloat16 terms, and in TF32. test_triton.py interprets these too."""

import contextlib
from dataclasses import replace

import pytest
import torch

import undivided as ud
from support.calls import Call, build
from support.cases import FP32, Case, packed
from support.checking import Prepared
from support.oracle import Oracle, assert_identical
from support.targets import GRAD, LSE, LSE_GRAD, OUT, TRITON
from support.tf32 import allowing_tf32, rounding_products

pytest.importorskip("triton")

from undivided.backends.triton import tf32

pytestmark = TRITON.marks
ONE = Case(batch=1, heads=1, seq_q=70, seq_k=100, dtype=FP32)
CASES = {
    "full_and_partial_blocks": replace(ONE, seq_q=140, seq_k=200, causal=True),
    "grouped-lengths": replace(ONE, batch=2, seq_q=40, heads=2, kv_heads=1, kv_lengths=(70, 9), q_lengths=(3, 40)),
    "packed": packed((0, 70, 9), (5, 70, 0), spare=(3, 4), heads=1, sinks=True, dtype=FP32),
    "head_size_128": replace(ONE, dim=128, mask="b1qk", dropout=0.2),
    "odd": replace(ONE, dim=13, v_dim=70, layout="bhsd"),
    "huge": replace(ONE, scores="huge"),
}
BIASED = {"bias": replace(ONE, bias="1hqk"), "bias-per_key": replace(ONE, dim=128, bias="1h1k")}


@pytest.fixture(autouse=True)
def _no_earlier_settings(monkeypatch):
    monkeypatch.setattr(tf32, "_met", set())


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(TRITON.device)


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_case(case):
    Prepared(case, TRITON.device).check(TRITON, LSE_GRAD)


def test_a_head_too_wide_for_terms_ignores_tf32():
    call = build(replace(ONE, seq_q=20, seq_k=20, dim=136), TRITON.device)
    with allowing_tf32():
        results = TRITON.run(call, LSE_GRAD)
    Oracle(call).check(results)


def test_a_single_key_s_values_come_out_unchanged():
    largest = torch.finfo(FP32).max
    edges = [largest, -largest, 3.39e38, 3.4e38, torch.inf, -torch.inf, torch.nan, 0.0, 1 + 2**-23, 2 - 2**-23, 2**-133]
    v = drawn(1, 1, 1, 64) * torch.logspace(-28, 37, 64, device=TRITON.device)
    v[..., : len(edges)] = torch.tensor(edges)
    out = TRITON.run(Call(v.new_zeros(1, 70, 1, 64), torch.zeros_like(v), v, {}), OUT)["out"]
    torch.testing.assert_close(out, v.expand_as(out), rtol=0, atol=0, equal_nan=True)


def test_an_infinite_key_keeps_its_sign():
    q, k, v = drawn(1, 70, 1, 64).abs(), drawn(1, 5, 1, 64), drawn(1, 5, 1, 32)
    q[:, 0] = 1.0  # whose later terms are 0
    k[:, 4, :, 3] = -torch.inf
    with_it, without = (TRITON.run(Call(q, k[:, :n], v[:, :n], {}), LSE) for n in (5, 4))
    assert_identical(with_it, without)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("setting", [contextlib.nullcontext, allowing_tf32], ids=["terms", "tf32"])
def test_every_pass_finds_the_same_scores(setting, dim):
    """At these sizes one key takes all the weight, and a score that is off by its last bit makes that 0 or inf."""
    q, k, v = 1e5 * drawn(1, 140, 1, dim), 1e5 * drawn(1, 70, 1, dim), drawn(1, 70, 1, dim)
    with setting():
        results = TRITON.run(Call(q, k, v, {}), GRAD)
    assert torch.equal(results["dv"], results["dv"].round())
    assert (results["dv"].sum(1) == 140).all()
    assert results["dq"].isfinite().all()


@pytest.mark.parametrize("case", (CASES | BIASED).values(), ids=list(CASES | BIASED))
def test_tf32_is_as_accurate_as_pytorch_s(case):
    call = build(case, TRITON.device)
    with allowing_tf32():
        results = TRITON.run(call, LSE_GRAD)
    with rounding_products():
        Oracle(call).check(results)


def test_tf32_follows_the_setting_but_not_for_a_few_queries():
    call, few = (build(replace(ONE, seq_q=n), TRITON.device) for n in (70, 16))
    before = [TRITON.run(x, OUT) for x in (call, few)]
    with allowing_tf32():
        assert not torch.equal(TRITON.run(call, OUT)["out"], before[0]["out"])
        assert_identical(TRITON.run(few, OUT), before[1])
    assert_identical(TRITON.run(call, OUT), before[0])


@pytest.mark.parametrize("form", ["eager", "compiled", "mask", "bias"])
def test_a_backward_pass_multiplies_as_its_forward_did(form):
    leaves = [drawn(1, n, 1, 32).requires_grad_() for n in (70, 40)] + [drawn(1, 40, 1, 16).requires_grad_()]
    leaves += [drawn(70, 40).requires_grad_()] * (form == "bias")
    mask = drawn(70, 40) > 0 if form == "mask" else None

    def attend(q, k, v, bias=None):
        return ud.attention(q, k, v, mask=mask, bias=bias, backend="triton")

    def forward(in_tf32):
        with allowing_tf32(in_tf32):
            return function(*leaves).sum()

    def backward(loss, in_tf32):
        with allowing_tf32(in_tf32):
            return torch.autograd.grad(loss, leaves)

    torch.compiler.reset()
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if form == "compiled" else attend
    expected = {}
    for setting in (False, True):
        tf32._met.clear()
        expected[setting] = backward(forward(setting), setting)
    assert not torch.equal(expected[False][0], expected[True][0])
    losses = {setting: forward(setting) for setting in (False, True)}
    for setting, loss in losses.items():
        torch.testing.assert_close(backward(loss, not setting), expected[setting], rtol=0, atol=0)
