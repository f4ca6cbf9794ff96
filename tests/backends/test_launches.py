"""Our launches keep their place among a program's other kernels, contexts, streams and threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import undivided as ud
from undivided.jit import driver, structs
from undivided.jit.source import Source

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_gpu_but_hopper")]
on_our_kernels = pytest.mark.parametrize("backend", ["hopper", "triton"])

SLOW_WRITER = """
extern "C" __global__ void neighbour(int* words) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < 50000000;) {}
  words[0] = 1;
}"""
# As Inductor's kernels do, it waits only before it reads what the kernel right before it wrote.
EARLY_READER = """
extern "C" __global__ void neighbour(volatile int* words) {
  words[1] = words[0];
  asm volatile("griddepcontrol.wait;" ::: "memory");
}"""


def neighbour(text, words):
    from undivided.jit import compiler

    cubin, _ = compiler.build(Source("neighbour", text, (), ("--gpu-architecture=sm_90a",)))
    pointer = structs.new(driver.TensorMap)  # any memory that holds 8 bytes will do
    pointer.opaque[0] = words.data_ptr()
    launch = driver.Launch(driver.Kernel(cubin, "neighbour", 0, 1, 0, starts_early=True), structs.address(pointer))
    return lambda: launch(1, 0) or pointer


def draw(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


@pytest.mark.parametrize("kind", ["short", "forward", "split", "masked", "append"])
def test_a_later_kernel_never_overtakes_an_earlier_one(kind):
    words = torch.zeros(2, dtype=torch.int32, device="cuda")
    q, cache, slots = draw(1, 128, 2, 64), draw(1, 1024, 2, 64), torch.arange(128, device="cuda")
    mask = torch.ones(128, 1024, dtype=torch.bool, device="cuda")
    ours = {
        "short": lambda: ud.attention(q, q, q, backend="hopper"),
        "forward": lambda: ud.attention(cache, cache, cache, backend="hopper"),
        "split": lambda: ud.attention(q[:, :1], cache, cache, backend="hopper"),
        "masked": lambda: ud.attention(q, cache, cache, mask=mask, backend="hopper"),
        "append": lambda: ud.write_cache(cache, cache, slots, q[0], q[0]),
    }[kind]
    write, read = neighbour(SLOW_WRITER, words), neighbour(EARLY_READER, words)
    for _ in range(3):  # the first launch of a kernel loads it, which waits for the GPU
        words.zero_()
        write()
        ours()
        read()
        assert words.tolist() == [1, 1]


def check_after_a_slow_write(backend):
    """A launch on another stream than PyTorch's would read the old V."""
    q, v = torch.zeros(2, 2, 256, 4, 64, device="cuda", dtype=torch.float16)
    for value in (1, 2, 3):
        torch.cuda._sleep(20_000_000)
        v.fill_(value)
        assert ud.attention(q, q, v, backend=backend).eq(value).all()


def check_split_keys(backend):
    """There are more chunks than a green context has SMs, so none may wait for a CTA that has yet to start."""
    q, v = torch.zeros(1, 4, 8, 128, device="cuda", dtype=torch.float16), draw(1, 20000, 2, 128)
    expected = v.float().mean(1, keepdim=True).repeat_interleave(4, 2).expand_as(q)
    torch.testing.assert_close(ud.attention(q, v, v, backend=backend).float(), expected, atol=1e-4, rtol=2e-3)


def in_green_contexts(backend):
    from torch.cuda.green_contexts import GreenContext

    check_after_a_slow_write(backend)
    for sms in (16, 64):
        context = GreenContext.create(num_sms=sms, device_id=0)
        context.set_context()
        check_after_a_slow_write(backend)
        check_split_keys(backend)
        context.pop_context()
        check_after_a_slow_write(backend)


def in_a_process(function, backend, **variables):
    code = f"import {__name__}; {__name__}.{function.__name__}({backend!r})"
    variables |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True, timeout=300)


@on_our_kernels
def test_launches_follow_a_green_context(backend):
    pytest.importorskip("torch.cuda.green_contexts")
    in_a_process(in_green_contexts, backend)


def captured_decoding(calls):
    q, k, v, graph = draw(1, 1, 8, 128), draw(1, 9000, 2, 128), draw(1, 9000, 2, 128), torch.cuda.CUDAGraph()
    expected = ud.attention(q, k, v, backend="hopper")
    with torch.cuda.graph(graph):
        outs = [ud.attention(q, k, v, backend="hopper") for _ in range(calls)]
    return graph, outs, expected, (q, k, v)


def test_a_captured_call_with_split_keys_is_one_kernel():
    graph, outs, expected, _inputs = captured_decoding(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert ["split" in name for name in names] == [True] * 3
    assert all(torch.equal(out, expected) for out in outs)


def test_graphs_that_one_stream_captured_run_side_by_side():
    captured, streams = [captured_decoding(20) for _ in range(3)], [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    for _ in range(5):
        for (graph, *_), stream in zip(captured, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for _, outs, expected, _ in captured for out in outs)


def on_pytorchs_stream(backend):
    check_after_a_slow_write(backend)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        check_after_a_slow_write(backend)
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    assert any("forward" in event.name for event in kernels)
    assert len({event.device_resource_id for event in kernels}) == 1


@on_our_kernels
def test_a_setting_of_nvidias_bindings_does_not_move_our_launches(backend):
    in_a_process(on_pytorchs_stream, backend, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1")


@on_our_kernels
def test_threads_share_a_plan(backend):
    """Each has a stream and lengths of its own, and begins without a CUDA context."""

    def step(q, k, v):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = ud.attention(*leaves, causal=True, deterministic=True, backend=backend)
        return out.detach(), *torch.autograd.grad(out, leaves, q)

    def repeat(tensors, expected, stream):
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            results = [step(*tensors) for _ in range(100)]
            return all(torch.equal(a, b) for result in results for a, b in zip(result, expected, strict=True))

    inputs = [draw(3, 2, 100 + 77 * n, 4, 64).unbind() for n in range(4)]
    expected = [step(*tensors) for tensors in inputs]
    torch.cuda.synchronize()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(repeat, inputs, expected, [None, *(torch.cuda.Stream() for _ in range(3))]))
    finally:
        sys.setswitchinterval(interval)
