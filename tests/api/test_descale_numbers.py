"""Python numbers in `descale` mean what scalar tensors do, and cost nothing once they recur."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import undivided as ud
from support.calls import integers
from support.cases import BF16, FP8
from support.fake_gpu import fake_gpu
from support.targets import TRITON, Target, on
from undivided.api.arguments import problems, scalars
from undivided.core import torch_internals

TARGETS = [Target("cpu", "blockwise"), Target("cuda", "hopper"), TRITON]
pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture(autouse=True)
def _nothing_kept(monkeypatch):
    monkeypatch.setattr(scalars, "_kept", {})


def every_function(target):
    """From `descale` to the results of all four functions, on the same inputs each time."""
    device, backend, _ = target
    q, k, v = (torch.randn(2, 3, heads, 128).to(device, FP8) for heads in (8, 2, 2))
    new, empty = torch.randn(2, 2, 3, 2, 128).to(device, BF16), torch.zeros(4, 2, 16, 2, 128).to(device, FP8)
    offsets, lengths, slots = (integers(x, device) for x in ([0, 1, 3], [0, 2], [5, 1, 20]))

    def run(descale):
        options, caches = {"descale": descale, "backend": backend}, empty.clone()
        dense, packed = ud.attention(q, k, v, **options), ud.attention_varlen(q[0], k[0], v[0], offsets, **options)
        cached = ud.attention_with_cache(q, caches[0], caches[1], lengths, k=new[0], v=new[1], **options)
        ud.write_cache(caches[2], caches[3], slots, new[0, 0], new[1, 0], descale=descale)
        return dense, packed, cached, caches.float()

    return run


def as_tensors(descale, device="cpu"):
    return tuple(torch.tensor(float(x), device=device) for x in descale)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on(TARGETS)
@pytest.mark.usefixtures("no_gpu_but_hopper")
def test_numbers_give_what_tensors_do(target):
    run = every_function(target)
    modes = torch.inference_mode, contextlib.nullcontext, torch.no_grad
    for descale, mode in zip([(0.3, 0.7, 2), (0.3, 0.7, 2), (0.5, 0.3, 0.1)], modes, strict=True):
        with mode():
            assert_same(run(descale), run(as_tensors(descale, target.device)))


def test_a_new_number_keeps_the_shortcut_and_a_known_one_is_not_filled():
    q = torch.zeros(1, 1, 1, 16).to(FP8)
    with fake_gpu() as gpu, mock.patch.object(problems, "dense", wraps=problems.dense) as checked:
        with mock.patch.object(torch, "full", wraps=torch.full) as filled:
            for value in (0.5, 0.25, 0.5, 3):
                ud.attention(q, q, q, descale=(None, value, 1.0), backend="hopper")
                address, _ = gpu.launches[-1].fields()["call.descale_k.data"]
                assert address == scalars._kept[value, -1, 0].data_ptr()
        assert (checked.call_count, filled.call_count) == (1, 4)
        with pytest.raises(TypeError, match="got bool"):
            ud.attention(q, q, q, descale=(None, 0.5, True), backend="hopper")


def test_a_kept_tensor_serves_one_stream_and_no_graph(monkeypatch):
    like = SimpleNamespace(is_cpu=False, is_cuda=True, get_device=lambda: 0, device="cpu")

    def factor(stream, is_capturing=False):
        monkeypatch.setattr(torch_internals, "current_stream", lambda _: stream)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
        return scalars.factor("x", 0.5, like)

    captured = factor(7, is_capturing=True)
    assert factor(7) is factor(7) is not captured
    assert factor(7, is_capturing=True) is not factor(7) is not factor(8)


def test_few_are_kept():
    for value in range(1100):
        scalars.factor("x", value, torch.zeros(()))
    assert len(scalars._kept) <= 1024


class Attention(torch.nn.Module):
    def forward(self, q, k, factor):
        return ud.attention(q, k, k, descale=(None, factor, 0.5))


def test_compiled_and_exported():
    q, k = torch.randn(1, 2, 1, 8).half(), torch.randn(1, 5, 1, 8).to(FP8)
    torch.compiler.reset()
    compiled = torch.compile(Attention(), fullgraph=True, backend=(counter := CompileCounterWithBackend("aot_eager")))
    for value in (0.5, 0.3, 2.0, 0.7):
        assert_same(compiled(q, k, value), Attention()(q, k, torch.tensor(value)))
    assert counter.frame_count <= 2
    exported = torch.export.export(Attention(), (q, k, 0.3))
    assert "undivided.attention.default" in exported.graph_module.code
    assert_same(exported.module()(q, k, 0.3), Attention()(q, k, 0.3))


@pytest.mark.gpu
@pytest.mark.usefixtures("no_gpu_but_hopper")
def test_new_numbers_neither_wait_nor_break_a_graph():
    run, descale = every_function(Target("cuda", "hopper")), (0.3, 0.7, 0.9)
    expected = run(as_tensors(descale, "cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(descale)
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = run(descale)  # before the graph has ever run its fills
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(eager, expected)
    scalars._kept.clear()
    run((5.0, 6.0, 7.0))
    graph.replay()
    assert_same(captured, expected)
