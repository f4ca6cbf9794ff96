"""Hopper's plans on a driver that only records: what they keep between calls must never show."""

import itertools
import math
import re
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import undivided as ud
from support import targets
from support.cache_cases import CACHE_CASES
from support.caches import Stored
from support.calls import build
from support.cases import CASES, Case
from support.fake_gpu import fake_gpu, forget_plans
from support.targets import LSE_GRAD, OUT, Target
from undivided.backends import dispatch
from undivided.backends.common.builds import Features
from undivided.backends.hopper import appends, calls, forward_tiles, launch, precompile
from undivided.backends.hopper.configs import SumParts
from undivided.core import value_checks
from undivided.core.problem import Append

HOPPER = Target("cpu", "hopper")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(targets, "_on_hopper", lambda: True)
    with fake_gpu() as gpu:
        yield gpu


def zeros(*shape, **options):
    return torch.zeros(shape, dtype=torch.float16, **options)


def place(address, spans):
    return address and next(
        ((n, address - a) for n, (a, size) in enumerate(spans) if a <= address < a + size), "a copy"
    )


def launches_of(gpu, run, inputs):
    """With addresses as offsets into the inputs and the allocations, and without what the kernel does not read."""
    gpu.launches.clear()
    gpu.allocations.clear()
    run()
    found = []
    for launched in gpu.launches:
        tensors = [x for x in (*inputs, *gpu.allocations[: launched.allocations]) if isinstance(x, torch.Tensor)]
        spans = [(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors]
        fields = {name: place(x, spans) if is_address else x for name, (x, is_address) in launched.fields().items()}
        unread = ("call.splits.",) * ("split" not in launched.name) + ("fp8_sums",) * ("fp8_mma" not in launched.name)
        unread += ("out_map.",) * any(word in launched.name for word in ("pack_gqa", "split", "q_buffers", "fp8_cache"))
        found.append((launched.name, launched.blocks, {k: v for k, v in fields.items() if not k.startswith(unread)}))
    return found


def is_small(case):
    batch = math.prod(case.batch) if isinstance(case.batch, tuple) else case.batch
    tokens = max(batch * case.seq_q, batch * case.seq_k, sum(case.packed_q or ()), sum(case.kv_lengths or ()))
    return case.heads * tokens * case.dim < 2**21


@pytest.mark.parametrize("mode", [OUT, LSE_GRAD], ids=["out", "lse_grad"])
def test_a_used_plan_launches_what_a_fresh_one_does(gpu, mode):
    calls = [build(case, "cpu") for _, case in CASES if is_small(case)]
    calls += [Stored(case, "cpu").call for _, case in CACHE_CASES if is_small(case) and not mode.gradients]
    calls = [call for call in calls if not HOPPER.refusal(call, mode)]

    def run(call):
        return launches_of(gpu, lambda: HOPPER.run(call, mode), [*call[:3], call.d_out, *call.options.values()])

    used = [run(call) for call in calls]
    assert len(dispatch._takers) < len(calls) * 3 // 4
    for call, launches in zip(calls, used, strict=True):
        forget_plans()
        assert launches == run(call)


def test_a_used_plan_appends_as_a_fresh_one_does(gpu):
    pool, starts, table = zeros(2, 6, 16, 2, 64), torch.zeros(3, dtype=torch.int32), torch.zeros(3, 2).int()
    jobs = [
        Append(*pool, *zeros(2, 3, 1, 2, 64), starts, None, None, None, True),
        Append(*pool, *zeros(2, 3, 1, 2, 64), starts.long(), None, None, None, True),
        Append(*pool, *zeros(2, 3, 1, 2, 64), starts, table, None, None, False),
        Append(*pool, *zeros(2, 3, 5, 2, 64), starts, table[:, :1].contiguous(), None, None, False),
        Append(pool[0], pool[0, ..., :32], zeros(3, 1, 2, 64), zeros(3, 1, 2, 32), starts, table, None, None, False),
        Append(pool[0], pool[1, ..., :32], zeros(3, 1, 2, 64), zeros(3, 1, 2, 32), starts, table, None, None, False),
        Append(*pool[:, :3], *zeros(3, 1, 2, 2, 64).unbind(2), starts, None, None, None, False),
    ]
    for before, job in itertools.permutations(jobs, 2):
        forget_plans()
        fresh = launches_of(gpu, lambda: appends.append(job), job)  # noqa: B023
        forget_plans()
        appends.append(before)
        assert fresh
        assert launches_of(gpu, lambda: appends.append(job), job) == fresh  # noqa: B023


def test_new_addresses_encode_no_tensor_map(gpu):
    def step():
        leaves = [zeros(2, 300, 4, 64, requires_grad=True) for _ in range(3)]
        ud.attention(*leaves, bias=zeros(4, 300, 304)[..., :300], backend="hopper").backward(zeros(2, 300, 4, 64))

    step()
    encoded, launched = gpu.encoded_maps, len(gpu.launches)
    step()
    assert (gpu.encoded_maps, len(gpu.launches)) == (encoded, 2 * launched)


def test_a_new_length_repeats_neither_dispatch_nor_the_choice_of_tiles(gpu, monkeypatch):
    q, cache = zeros(2, 1, 8, 64), zeros(2, 2048, 2, 64)

    def step(length):
        ud.attention(q, cache[:, :length], cache[:, :length], causal=True, q_offset=length - 1, backend="hopper")
        return gpu.launches[-1].fields()

    step(600)
    monkeypatch.delattr(dispatch, "explain")
    monkeypatch.delattr(forward_tiles, "choose")
    for length in range(601, 700):
        fields = step(length)
        assert (fields["call.batch.seq_k"][0], fields["call.batch.q_offset"][0]) == (length, length - 1)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_a_plan_reads_the_callers_tensors_without_a_view(gpu, layout):
    leaves = [zeros(2, 8, 8, 64, requires_grad=True) for _ in range(3)]
    out = ud.attention(*leaves, layout=layout, backend="hopper")
    assert [node.variable for node, _ in out.grad_fn.next_functions if node] == leaves
    assert out.is_contiguous()


def test_a_second_derivative_works_in_the_callers_axes(gpu):
    """The plan's own first derivatives are zeros here, but the second come from `blockwise`."""
    call = build(replace(Case(layout="bhsd"), seq_q=9, seq_k=11), "cpu")

    def second(backend):
        q, k, v = (x.transpose(1, 2).detach().requires_grad_() for x in call[:3])
        out = ud.attention(q, k, v, layout="bhsd", backend=backend)
        (d_q,) = torch.autograd.grad(out, q, call.d_out.transpose(1, 2), create_graph=True)
        assert d_q.shape == q.shape
        return torch.autograd.grad(d_q, (k, v), q.detach())

    torch.testing.assert_close(second("hopper"), second("blockwise"))


def test_the_cache_of_plans_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_SPECS", 5)
    q = zeros(1, 8, 1, 64)
    for step in range(1, 20):
        ud.attention(q, q, q, scale=1 / step, backend="hopper")
        assert gpu.launches[-1].fields()["call.scoring.scale"][0] == pytest.approx(1 / step)
        assert len(dispatch._takers) <= 5


def test_stream_0_of_each_context_has_a_ticket_counter_of_its_own(gpu):
    q, slots = zeros(1, 800, 1, 64), []
    for gpu.context, gpu.stream in ((1, 0), (7, 0), (7, 4096), (1, 0)):
        ud.attention(q, q, q, backend="hopper")
        assert gpu.launches[-1].stream == gpu.stream
        slots.append(gpu.launches[-1].fields()["call.schedule.stream_slot"][0])
    assert len(set(slots)) == 3
    assert slots[0] == slots[3]


def test_the_workspace_holds_the_chunks_of_sequences_that_overlap(gpu, monkeypatch):
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    q, pages, offsets = zeros(256, 4, 128), zeros(64, 16, 1, 128), torch.tensor([0, 256] * 4, dtype=torch.int32)
    table, lengths = torch.zeros(7, 64, dtype=torch.int32), torch.full((7,), 1024, dtype=torch.int32)
    ud.attention_varlen(q, pages, pages, offsets, kv_lengths=lengths, block_table=table, backend="hopper")
    slot_floats = gpu.launches[-1].fields()["call.splits.partials.batch_stride"][0] // 2
    sequences, tiles, chunks = 4, 8, 8
    assert gpu.allocations[-1].numel() >= sequences * tiles * chunks * slot_floats


@pytest.mark.parametrize(
    ("shapes", "options", "word"),
    [
        (((1, 96, 32, 128), (1, 32768, 8, 128)), {}, "split"),
        (((1, 1, 32, 128), (1, 32768, 8, 128)), {"window": (128, None), "q_offset": 0}, "split"),
        (((1, 1536, 16, 64), (1, 8192, 16, 64)), {}, "block_q192"),
    ],
)
def test_keys_are_split_only_where_sms_would_idle(gpu, shapes, options, word):
    q, k = (zeros(*shape) for shape in shapes)
    ud.attention(q, k, k, **options, backend="hopper")
    assert word in gpu.launches[-1].name


def test_a_loose_bound_picks_the_same_kernel_in_a_repeated_call(gpu):
    q, offsets = zeros(3, 4, 64), torch.tensor([0, 1, 3], dtype=torch.int32)
    for _ in range(2):
        ud.attention_varlen(q, q, q, offsets, max_seqlen_q=500, backend="hopper")
    assert len({launch.name for launch in gpu.launches}) == 1


def test_each_capture_has_counters_of_its_own_while_they_last(gpu, monkeypatch):
    monkeypatch.setattr(calls, "_stream_slots", defaultdict(itertools.count().__next__))
    monkeypatch.setattr(calls, "_SLOTS_LEFT_TO_STREAMS", calls.STREAM_SLOTS - 3)
    q, slots = zeros(1, 800, 1, 64), []
    for gpu.stream, gpu.capture in ((64, None), (64, 0), (64, 0), (64, 1), (64, 2), (64, 1), (128, None)):
        ud.attention(q, q, q, backend="hopper")
        fields = gpu.launches[-1].fields()
        slots.append(None if fields["call.schedule.own_counters"][0] else fields["call.schedule.stream_slot"][0])
    assert slots == [0, 1, 1, 2, None, 2, 3]


def test_a_thread_that_is_interrupted_keeps_its_arguments(gpu, monkeypatch):
    """Another thread runs the same plan on other sizes just before the launch."""
    short, long, launch_kernel = zeros(1, 100, 1, 64), zeros(1, 120, 1, 64), gpu.cuLaunchKernelEx

    def interrupt(*given):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as other:
                other.submit(ud.attention, long, long, long, backend="hopper").result()
        return launch_kernel(*given)

    gpu.cuLaunchKernelEx = interrupt
    ud.attention(short, short, short, backend="hopper")
    assert [launched.fields()["call.batch.seq_q"][0] for launched in gpu.launches] == [120, 100]
    assert len(dispatch._takers) == 1


def test_a_failed_launch_raises(gpu):
    q, gpu.status = zeros(1, 8, 1, 64), 719
    with pytest.raises(RuntimeError, match="the CUDA driver failed with error 719"):
        ud.attention(q, q, q, backend="hopper")


def test_the_first_forward_compiles_all_of_a_steps_kernels_side_by_side(gpu, monkeypatch):
    together, compiled = threading.Barrier(5, timeout=60), []

    def compile_with_the_others(config):
        together.wait()
        compiled.append(config.file)
        return b""

    monkeypatch.setattr(launch, "_cubin", compile_with_the_others)
    with ThreadPoolExecutor(8) as compilers:
        monkeypatch.setattr(launch, "_compilers", compilers)
        q = zeros(18, 800, 1, 64, requires_grad=True)
        ud.attention(q, q, q, backend="hopper").sum().backward()
    assert set(compiled) >= {"forward/forward.cu", "backward/backward.cu"}
    assert (len(compiled), len(gpu.launches)) == (5, 4)  # a full wave of tiles has no parts to add up


@pytest.fixture
def compilers(gpu, monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        monkeypatch.setattr(launch, "_compilers", pool)
        yield pool


def test_the_best_kernels_reach_the_compiler_first(compilers, monkeypatch):
    q, score = zeros(1, 800, 1, 128, requires_grad=True), ud.scores.function(lambda score, b, h, p, j: score * 2)()
    delays, compiled = [0.3], []

    def slow_at_first(config):
        time.sleep(delays.pop() if delays else 0)
        compiled.append(config)
        return b""

    monkeypatch.setattr(launch, "_cubin", slow_at_first)
    monkeypatch.setattr(launch, "_HEAD_START_SECONDS", 30)
    ud.attention(q, q, q, score=score, backend="hopper")
    compilers.shutdown()
    assert compiled == list(launch._started)
    assert [x.file for x in compiled[:2]] == ["forward/forward.cu", "backward/backward.cu"]


def test_a_kernel_that_is_ready_or_has_failed_holds_up_no_other(compilers, monkeypatch):
    broken, ready, last = SumParts(dtype="f16"), SumParts(), SumParts(mask_key_block=2)
    monkeypatch.setattr(launch, "_cubin", {ready: b"", last: b"last"}.__getitem__)
    monkeypatch.setattr(launch, "_HEAD_START_SECONDS", 30)
    launch.compile_soon([broken, ready, last])
    assert launch._started[last].result(20) == b"last"
    assert isinstance(launch._started[broken].exception(), KeyError)


@pytest.mark.parametrize(("length", "field"), [(8, "stats"), (800, "statistics.base_and_shift")])
def test_statistics_that_a_hook_brings_back_with_other_strides_are_copied(gpu, length, field):
    q, restored = zeros(1, length, 2, 64, requires_grad=True), []

    def unpack(saved):
        restored.append(saved.mT.contiguous().mT if saved.dtype is torch.float32 else saved)
        return restored[-1]

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
        out = ud.attention(q, q, q, backend="hopper")
    out.sum().backward()
    (loop,) = (launched for launched in gpu.launches if "backward" in launched.name)
    strided = [x.data_ptr() for x in restored if not x.is_contiguous()]
    assert strided
    assert loop.fields()[field][0] not in strided


def kernels_of(gpu, function, shapes, *rest, **options):
    """The files of those that a step launches."""
    gpu.launches.clear()
    q, k = (zeros(*shape, requires_grad=True) for shape in (shapes[0], shapes[-1]))
    function(q, k, k, *rest, **options, backend="hopper").sum().backward()
    return [re.match("undivided_(.*?)_b?f16", launch.name)[1] for launch in gpu.launches]


GENERAL_STEP = ["forward", "pre_post", "backward", "pre_post"]


@pytest.mark.parametrize(
    ("shapes", "options", "kernels"),
    [
        ([(4, 49, 3, 32)], {}, ["short_forward", "short_backward"]),
        ([(4, 49, 3, 32)], {"mask": torch.ones(49, 49).bool()}, ["short_forward", "short_backward"]),
        ([(4, 128, 3, 64)], {}, ["forward", "short_backward"]),
        (
            [(4, 384, 3, 32)],
            {"bias": zeros(3, 384, 384, requires_grad=True)},
            ["forward", "short_backward", "bias_total"],
        ),
        ([(4, 384, 3, 32)], {}, GENERAL_STEP),
        ([(4, 8, 3, 64), (4, 800, 3, 64)], {}, GENERAL_STEP),
        ([(4, 49, 3, 32)], {"deterministic": True}, ["forward", "pre_post", "backward", "backward"]),
        ([(1, 49, 8, 64), (1, 49, 1, 64)], {}, ["short_forward", *GENERAL_STEP[1:], "sum_parts"]),
    ],
)
def test_short_sequences_get_kernels_of_their_own(gpu, shapes, options, kernels):
    assert kernels_of(gpu, ud.attention, shapes, **options) == kernels


@pytest.mark.parametrize(("tokens", "bound", "is_short"), [(800, None, True), (6000, 60, True), (6000, None, False)])
def test_packed_sequences_are_short_by_their_mean_or_their_bound(gpu, tokens, bound, is_short):
    offsets = torch.arange(0, tokens + 1, tokens // 100, dtype=torch.int32)
    kernels = kernels_of(gpu, ud.attention_varlen, [(tokens, 2, 64)], offsets, max_seqlen_q=bound, max_seqlen_k=bound)
    assert kernels == (["short_forward", "short_backward"] if is_short else GENERAL_STEP)


def test_a_bound_keeps_tiles_high_among_empty_sequences(gpu):
    q, offsets = zeros(2048, 1, 64), torch.arange(0, 512 * 1025, 512, dtype=torch.int32).clamp(max=2048)
    ud.attention_varlen(q, q, q, offsets, max_seqlen_q=512, backend="hopper")
    assert gpu.launches[-1].fields()["call.jobs.segment"][0] == 4 * 64


def test_a_short_call_with_a_mask_object_is_precompiled(gpu):
    q, mask = zeros(2, 48, 2, 64, requires_grad=True), ud.masks.documents(torch.arange(48) // 20)
    ud.attention(q, q, q, mask=mask, backend="hopper").sum().backward()
    builds = precompile.builds((9, 0), [torch.float16], [(64, 64)], False, Features(mask=True))
    assert {launch.name for launch in gpu.launches} <= {f"undivided_{build.name}" for build in builds}


def test_a_pair_of_ctas_takes_each_tile_of_wide_heads(gpu):
    assert kernels_of(gpu, ud.attention, [(1, 300, 3, 512)]) == ["forward", "pre_post", *["backward"] * 3]
    assert [launch.blocks for launch in gpu.launches if "paired" in launch.name] == [2 * 3 * 3] * 4
