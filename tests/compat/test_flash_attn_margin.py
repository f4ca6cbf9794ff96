"""FlashAttention 3's `sm_margin`: the grids that it gives on a driver that only records, and its results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import undivided as ud
from support.fake_gpu import fake_gpu
from undivided.backends import dispatch
from undivided.compat import flash_attn_3 as fa3
from undivided.compat.flash_attn_3.flash_attn_interface import _flash_attn_backward, _flash_attn_forward
from undivided.core import devices, value_checks

SMS = devices.typical("sm_90").multiprocessors
PERSISTENT = ("undivided_forward_", "undivided_backward_")


@pytest.fixture
def gpu():
    torch.compiler.reset()
    with fake_gpu() as gpu, ud.use_backends("hopper"):
        yield gpu


def zeros(*shape, grad=False):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=grad)


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def grids(gpu):
    """Of the persistent kernels, since the last look."""
    found = [(x.name.split("_")[1], x.blocks) for x in gpu.launches if x.name.startswith(PERSISTENT)]
    gpu.launches.clear()
    return found


def dense(dim=64, **options):
    q = zeros(2, 1024, 16, dim, grad=True)
    return fa3.flash_attn_func(q, q, q, **options)


def packed(**options):
    q, offsets = zeros(2048, 16, 64, grad=True), ints(0, 700, 2048)
    return fa3.flash_attn_varlen_func(q, q, q, offsets, offsets, 1348, 1348, **options)


def cached(q=None, **options):
    cache, q = zeros(4, 4096, 4, 64), zeros(4, 1, 16, 64) if q is None else q
    return fa3.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=ints(4000, 9, 700, 1), **options)


def appended(**options):
    return cached(k=zeros(4, 1, 4, 64), v=zeros(4, 1, 4, 64), **options)


TRAINING = {
    "dense": dense,
    "deterministic": lambda **x: dense(deterministic=True, **x),
    "chunks": lambda **x: dense(attention_chunk=256, **x),
    "qkvpacked": lambda **x: fa3.flash_attn_qkvpacked_func(zeros(2, 1024, 3, 16, 64, grad=True), **x),
    "packed": packed,
    "packed-used": lambda **x: packed(seqused_q=ints(600, 1000), **x),
}
SERVING = {
    "decode": cached,
    "append": appended,
    "rotary": lambda **x: appended(rotary_cos=zeros(4096, 32), rotary_sin=zeros(4096, 32), **x),
    "rows": lambda **x: cached(cache_batch_idx=ints(3, 2, 1, 0), **x),
    "packed": lambda **x: appended(q=zeros(4, 16, 64), cu_seqlens_q=ints(0, 1, 2, 3, 4), **x),
    "pass": lambda **x: _flash_attn_forward(*zeros(3, 2, 1024, 16, 64), **x),
}
MARGINS = (0, 8, 0, 31, 8, 31)  # a second call with each may take a shortcut


@pytest.mark.parametrize("call", TRAINING.values(), ids=TRAINING)
def test_both_passes_leave_the_margin(gpu, call):
    for margin in MARGINS:
        call(sm_margin=margin).sum().backward()
        assert set(grids(gpu)) == {("forward", SMS - margin), ("backward", SMS - margin)}


@pytest.mark.parametrize("call", SERVING.values(), ids=SERVING)
def test_serving_leaves_the_margin(gpu, call, monkeypatch):
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)  # as on a GPU
    for margin in MARGINS:
        call(sm_margin=margin)
        assert grids(gpu)[-1] == ("forward", SMS - margin)


def test_a_margin_has_a_shortcut(gpu, monkeypatch):
    dense(sm_margin=8)
    monkeypatch.setattr(dispatch, "choose", None)
    dense(sm_margin=8)
    assert grids(gpu) == [("forward", SMS - 8)] * 2


def test_the_separate_backward_leaves_the_margin(gpu):
    d_out, q, k, v, out, dq = zeros(6, 2, 1024, 16, 64)
    _flash_attn_backward(d_out, q, k, v, out, torch.zeros(2, 16, 1024), dq=dq, sm_margin=8)
    assert grids(gpu) == [("forward", SMS - 8), ("backward", SMS - 8)]


def test_a_backward_on_another_thread_has_the_margin_of_its_forward(gpu):
    losses = [dense(sm_margin=margin).sum() for margin in (8, 0, 20)]
    gpu.launches.clear()
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(torch.Tensor.backward, losses))
    assert grids(gpu) == [("backward", SMS - margin) for margin in (8, 0, 20)]


@pytest.mark.parametrize(
    ("dim", "margin", "blocks"), [(64, SMS - 1, 1), (64, 10**20, 1), (512, 7, SMS - 8), (512, SMS, 2)]
)
def test_whole_ctas_and_pairs_remain(gpu, dim, margin, blocks):
    dense(dim, sm_margin=margin).sum().backward()
    assert set(grids(gpu)) == {("forward", blocks), ("backward", blocks)}


@pytest.mark.parametrize("margin", [0, 8])
def test_no_launch_starts_early_on_the_free_sms(gpu, margin):
    dense(sm_margin=margin).sum().backward()
    assert {x.starts_early for x in gpu.launches} == {margin == 0}


def test_a_margin_keeps_the_call_deterministic(gpu):
    def kernels(**options):
        gpu.launches.clear()
        dense(**options).sum().backward()
        return [x.name for x in gpu.launches if x.name.startswith("undivided_backward_")]

    assert kernels(deterministic=True, sm_margin=8) == kernels(deterministic=True) != kernels(sm_margin=8)


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_calls_leave_each_margin(gpu, dynamic):
    compiled = torch.compile(fa3.flash_attn_func, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    q, k, v = (zeros(2, 1024, 16, 64, grad=True) for _ in "qkv")
    for margin in MARGINS:
        compiled(q, k, v, sm_margin=margin).sum().backward()
        assert grids(gpu) == [("forward", SMS - margin), ("backward", SMS - margin)]


@pytest.mark.parametrize("call", [packed, appended])
def test_compiled_packed_and_cached_calls_leave_the_margin(gpu, call):
    with torch.no_grad():
        torch.compile(call, backend="aot_eager")(sm_margin=8)
    assert grids(gpu) == [("forward", SMS - 8)]


@pytest.mark.parametrize(
    ("margin", "operator"), [(0, "attention"), (np.int64(0), "attention"), (8, "attention_extended")]
)
def test_only_a_margin_needs_the_extended_operator(margin, operator):
    class Attention(torch.nn.Module):
        def forward(self, q):
            return fa3.flash_attn_func(q, q, q, sm_margin=margin)

    code = torch.export.export(Attention(), (torch.zeros(1, 5, 2, 8),)).graph_module.code
    assert f"undivided.{operator}.default" in code


@pytest.mark.parametrize("backend", ["flash", "blockwise", "math"])
def test_other_back_ends_take_the_call_as_without(backend, seeded):
    q, results = torch.randn(2, 30, 4, 16, requires_grad=True), []
    for margin in (0, 8):
        with ud.use_backends(backend):
            out = fa3.flash_attn_func(q, q, q, causal=True, sm_margin=margin)
        results.append((out, *torch.autograd.grad(out.sin().sum(), q)))
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("call", [dense, TRAINING["qkvpacked"], packed, cached, SERVING["pass"]])
@pytest.mark.parametrize(
    ("margin", "error"), [(-1, ValueError), (0.0, TypeError), (None, TypeError), (torch.ones(2).int(), TypeError)]
)
def test_a_bad_margin_raises(call, margin, error):
    with pytest.raises(error, match="sm_margin must be"):
        call(sm_margin=margin)


def results(device, dtype, margin):
    """Of a dense call, a packed one, one by pairs of CTAs, and decoding whose few long tiles are split."""
    generator, found = torch.Generator().manual_seed(0), []

    def randn(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

    def train(function, q_shape, kv_shape, *arguments):
        inputs = [randn(*shape).requires_grad_() for shape in (q_shape, kv_shape, kv_shape)]
        out = function(*inputs, *arguments, causal=True, sm_margin=margin)
        found.extend([out, *torch.autograd.grad(out, inputs, randn(*out.shape))])

    offsets = ints(0, 600, 650, 1200, device=device)
    train(fa3.flash_attn_func, (2, 640, 16, 128), (2, 640, 8, 128))
    train(fa3.flash_attn_varlen_func, (1200, 8, 128), (1200, 8, 128), offsets, offsets, 600, 600)
    train(fa3.flash_attn_func, (1, 300, 2, 512), (1, 300, 2, 512))
    q, caches, lengths = 3 * randn(2, 1, 8, 128), randn(2, 2, 8192, 1, 128), ints(8000, 700, device=device)
    found.append(fa3.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths, sm_margin=margin))
    return [x.detach().float() for x in found]


RESULT_MARGINS = (9, SMS - 5, 1000)


@pytest.mark.parametrize("margin", RESULT_MARGINS)
def test_the_calls_for_the_gpu_reach_pairs_and_split_keys(gpu, margin):
    results("cpu", torch.bfloat16, margin)
    names = [x.name for x in gpu.launches]
    assert "split" in names[-1]
    assert any("paired" in name for name in names)
    assert not any("short" in name for name in names)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_gpu_but_hopper")
@pytest.mark.parametrize("margin", RESULT_MARGINS)
def test_results_on_hopper(margin):
    with ud.use_backends("math"):
        expected = results("cuda", torch.float32, 0)
    with ud.use_backends("hopper"):
        assert_close(results("cuda", torch.bfloat16, margin), expected, atol=4e-2, rtol=2e-2)
