"""What the plans of the Triton back end hand to the driver, on a GPU that runs nothing."""

import concurrent.futures
import itertools
import os
import random
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import undivided as ud
from support.cache_cases import LATENT, cached
from support.caches import Stored
from support.calls import build
from support.cases import FP32, Case, packed
from support.fake_gpu import forget_plans
from support.targets import GRAD, LSE, LSE_GRAD, OUT, Target
from support.tf32 import allowing_tf32
from undivided.backends import dispatch
from undivided.backends.common import builds
from undivided.backends.common.builds import Features
from undivided.core import devices

pytest.importorskip("triton")

from support.fake_triton import fake_triton
from undivided.backends.triton import tf32

FAKE = Target("cpu", "triton")
SIZES = [
    Case(batch=2, seq_q=1, seq_k=900, heads=4, kv_heads=1),
    Case(batch=2, seq_q=1, seq_k=901, heads=4, kv_heads=1),
    Case(batch=3, seq_q=40, seq_k=9, heads=2),
    Case(batch=3, seq_q=40, seq_k=9, heads=2, q_strides="unaligned", upstream_strides="same_everywhere"),
    Case(batch=3, seq_q=40, seq_k=9, heads=2, kv_strides="fused_after_heads"),
    Case(batch=1, seq_q=1100, seq_k=1030, heads=2, kv_heads=1),
]


def of_each_size(**options):
    return [build(replace(case, **options), "cpu") for case in SIZES]


def with_intervals(call, count):
    starts = torch.arange(call.k.shape[1] * count).view(1, 1, -1, count) % 7 + 9 * torch.arange(count)
    return call._replace(options=call.options | {"mask": ud.masks.intervals(starts, starts + 2)})


def of_caches(page, **options):
    cases = [
        cached(lengths, page, seq_q=seq_q, **options) for lengths, seq_q in [((700, 9), 1), ((30,), 20), ((1500,), 2)]
    ]
    return [Stored(case, "cpu").call for case in cases]


SEVERAL_AXES = Case(batch=(2, 3), seq_q=9, seq_k=16, heads=2)
# Within each, many calls have the same spec.
FAMILIES = {
    "plain": lambda: of_each_size(causal=True) + of_each_size(layout="bhsd"),
    "scores": lambda: [x for axes in ("h", "bh") for x in of_each_size(alibi=axes, sinks=True, dropout=0.1)],
    "masks": lambda: [x for axes in ("bhqk", "b11k", "11q1") for x in of_each_size(mask=axes)],
    "intervals": lambda: [with_intervals(call, count) for call in of_each_size() for count in (1, 3)],
    "biases": lambda: [x for axes in ("1hqk", "b11k", "bhq1") for x in of_each_size(bias=axes, bias_dtype=FP32)],
    "deterministic": lambda: [x for axes in ("qk", "1h1k") for x in of_each_size(bias=axes, deterministic=True)],
    "several_axes": lambda: [
        build(replace(SEVERAL_AXES, bias=bias, mask=mask), "cpu")
        for bias, mask in [("1bhqk", "b111k"), ("bbhqk", "1b1qk"), ("b11qk", "bbhqk")]
    ],
    "packed": lambda: [build(packed(q, k, heads=2), "cpu") for q, k in [((1, 1), (900, 5)), ((70, 0, 9), (5, 70, 0))]],
    "pages": lambda: of_caches(16, fp8="kv") + of_caches(3, fp8="kv"),
    "latent": lambda: of_caches(16, **LATENT) + of_caches(16, **LATENT | {"latent": False}),
    "float32": lambda: of_each_size(dtype=FP32) + of_each_size(dtype=FP32, dim=128, mask="b1qk"),
    "trees": lambda: [x for tree in "b1" for x in of_caches(16, tree=tree, window=(9, 0))],
}


@pytest.fixture
def gpu():
    with fake_triton() as fake:
        yield fake


def launches_of(gpu, call, mode):
    """With each pointer as a place in one of the call's tensors, or in what was allocated for it."""
    gpu.launches.clear()
    earlier = len(gpu.allocations)
    FAKE.run(call, mode)
    given = [x for value in (*call[:3], call.d_out, *call.options.values()) for x in _tensors(value)]
    stale = [("stale", x) for x in gpu.allocations[:earlier]]

    def placed(launched):
        """A later allocation may have the address of a copy that was freed after the launch."""
        owners = [*enumerate(given + gpu.allocations[earlier : launched.allocations]), *stale]
        pointers = {name: address and _place(address, owners) for name, address in launched.pointers.items()}
        return launched._replace(pointers=pointers, allocations=launched.allocations - earlier)

    return [*map(placed, gpu.launches)]


def _place(address, owners):
    for name, tensor in owners:
        if 0 <= (offset := address - tensor.untyped_storage().data_ptr()) < tensor.untyped_storage().nbytes():
            return name, offset
    return "elsewhere"


def _tensors(value):
    return [x for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_used_plan_launches_what_a_fresh_one_does(gpu, family):
    """Each round has calls of its own, so that no `Mask` comes with plans."""
    modes = (OUT,) if family in ("pages", "latent", "trees") else (LSE, GRAD)
    fresh = {}
    for (number, call), mode in itertools.product(enumerate(FAMILIES[family]()), modes):
        forget_plans()
        fresh[number, mode] = launches_of(gpu, call, mode)
    assert all(fresh.values())

    forget_plans()
    for seed in range(2):
        calls = FAMILIES[family]()
        for mode in modes:
            for number in random.Random(seed).sample(range(len(calls)), len(calls)):
                assert launches_of(gpu, calls[number], mode) == fresh[number, mode]
    assert len(dispatch._takers) < len(fresh)


def test_a_bound_on_packed_queries_picks_the_tiles_of_each_call(gpu):
    q, offsets = torch.zeros(200, 1, 64, dtype=torch.bfloat16), torch.arange(0, 201, 10, dtype=torch.int32)
    for bound in (10, 200, 50, 10):
        ud.attention_varlen(q, q, q, offsets, max_seqlen_q=bound, backend="triton")
    assert [x.config.tiles.rows for x in gpu.launches] == [16, 128, 64, 16]


@pytest.mark.parametrize(
    ("case", "depths"),
    [
        (cached([9000], **LATENT | {"heads": 128}), False),
        (cached([9000], 16, seq_q=7, tree="b"), False),
        (cached([9000], seq_q=7, tree="b", alibi="h"), True),
        (cached([9000, 90], 16, queries=(60, 50), tree="b", window=(4000, 0)), True),
    ],
    ids=["latent", "tree", "tree-alibi", "tree-packed-window"],
)
def test_latent_heads_and_trees_are_packed_and_split(gpu, case, depths):
    FAKE.run(Stored(case, "cpu").call, OUT)
    assert [x.config.function for x in gpu.launches] == ["make_depths"] * depths + ["forward", "merge"]
    main = gpu.launches[-2]
    assert main.config.variant.v_in_k == case.latent
    assert main.numbers["grid.heads"] == case.heads // case.kv_heads
    assert main.numbers["splits.queries"] >= max(case.packed_q or [case.seq_q])
    offered = builds.precompiler("triton").builds((9, 0), [torch.bfloat16], [(128, 128)], True)
    assert {x.config for x in gpu.launches} <= {x.compile.args[0] for x in offered}


def test_a_bias_that_is_frozen_later_gets_no_gradient(gpu):
    q, bias = torch.zeros(1, 9, 1, 64, dtype=torch.bfloat16, requires_grad=True), torch.zeros(9, 9)
    for is_learned in (True, False, True):
        gpu.launches.clear()
        ud.attention(q, q, q, bias=bias.requires_grad_(is_learned), backend="triton").sum().backward()
        _, by_queries, _ = gpu.launches
        assert by_queries.config.bias_pairs == bool(by_queries.pointers["back.d_bias.data"]) == is_learned


@pytest.mark.parametrize(
    "case",
    [Case(), Case(layout="bhsd"), packed((9, 30), (9, 30)), Case(seq_k=64, mask="b1qk", bias="1hqk")],
    ids=["bshd", "bhsd", "packed", "mask_and_bias"],
)
def test_tensors_are_read_in_place_and_results_are_no_views(gpu, case):
    call = build(case, "cpu")
    q, k, v = (x.transpose(1, 2) if case.layout == "bhsd" else x for x in call[:3])
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out = (ud.attention_varlen if call.packed else ud.attention)(q, k, v, **call.options, backend="triton")
    gradients = torch.autograd.grad(out, (q, k, v), out.detach())
    assert [(x.shape, x._base) for x in (out, *gradients)] == [(x.shape, None) for x in (q, q, k, v)]
    for launched in gpu.launches:
        if "call.q.data" in launched.pointers:
            addresses = [launched.pointers[f"call.{name}.data"] for name in ("q", "k", "v", "out")]
            assert addresses == [x.data_ptr() for x in (q, k, v, out)]


def test_a_launch_is_plain_and_goes_to_the_current_stream(gpu):
    call = build(Case(), "cpu")
    for gpu.stream in (0, 77):
        FAKE.run(call, OUT)
        last = gpu.launches[-1]
        assert (last.threads, last.shared_bytes, last.attributes) == (32 * last.config.tiles.warps, 1024, 0)
        assert (last.stream or 0) == gpu.stream


def test_the_flags_of_huge_scores_are_cleared_in_every_backward(gpu):
    gpu.cuMemsetD32Async = clear = mock.Mock(return_value=0)
    call = build(Case(batch=3, heads=5), "cpu")
    for _ in range(2):
        FAKE.run(call, LSE_GRAD)
        address, value, words, _ = clear.call_args.args
        assert (address.value, value, words.value) == (gpu.launches[-1].pointers["back.huge"], 0, 15)


def test_threads_keep_their_own_arguments(gpu):
    def work(seq):
        q = torch.zeros(1, seq, 1, 64, dtype=torch.bfloat16)
        for _ in range(200):
            ud.attention(q, q, q, backend="triton")
        return q

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        tensors = [*pool.map(work, (70, 80, 90))]
    found = {(x.pointers["call.q.data"], x.numbers["call.batch.seq_q"]) for x in gpu.launches}
    assert found == {(q.data_ptr(), q.shape[1]) for q in tensors}


def test_the_first_forward_starts_to_compile_the_backward(gpu):
    call = build(Case(mask="b1qk", bias="1hqk"), "cpu")
    call.options["bias"].requires_grad_()
    out = ud.attention(call.q.requires_grad_(), call.k, call.v, **call.options, backend="triton")
    started = set(gpu.started)
    out.sum().backward()
    assert {x.config for x in gpu.launches} == started


@pytest.mark.parametrize(("shared", "prefers"), [(48 * 1024, False), (48 * 1024 + 1, True)])
def test_a_large_kernel_prefers_shared_memory_as_under_triton_s_launcher(shared, prefers):
    with fake_triton(shared=shared) as gpu:
        gpu.cuKernelSetCacheConfig, gpu.cuKernelSetAttribute = mock.Mock(return_value=0), mock.Mock(return_value=0)
        FAKE.run(build(Case(), "cpu"), OUT)
    assert [x.args[1] for x in gpu.cuKernelSetCacheConfig.call_args_list] == [1] * prefers
    assert gpu.cuKernelSetAttribute.call_args.args[:2] == (8, shared)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"global_scratch_size": 128}, "needs scratch memory"),
        ({"profile_scratch_size": 128}, "needs scratch memory"),
        ({"shared": 228 * 1024}, "needs 233472 bytes of shared memory, and this GPU has 232448"),
        ({"tmem_size": 1024}, "needs 1024 of the 512 columns of tensor memory"),
    ],
)
def test_a_kernel_that_cannot_be_launched_raises_every_time(metadata, reason):
    call = build(Case(), "cpu")
    with fake_triton(**metadata) as gpu:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"kernel `forward` {reason}"):
                FAKE.run(call, OUT)
    assert not gpu.launches


@pytest.mark.parametrize(("architecture", "code"), [("sm_89", b"cubin"), ("sm_140", b".entr")])
def test_the_driver_gets_the_ptx_for_an_unknown_card(architecture, code):
    with fake_triton(architecture) as gpu:
        FAKE.run(build(Case(mask="qk"), "cpu"), LSE_GRAD)
    assert {x.config.variant.capability for x in gpu.launches} == {(8, 9)}
    assert {loaded[:5] for loaded in gpu.loaded} == {code}


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_precompiled_kernels_serve_every_length_batch_and_layout(architecture):
    capability = devices.ARCHITECTURES[architecture]
    offered = builds.precompiler("triton").builds(capability, [torch.bfloat16], [(64, 64)], False, Features())
    built = {each.compile.args[0] for each in offered}
    assert len(built) <= 6
    with fake_triton(architecture) as gpu:
        for batch, seq_q, seq_k, group in [(1, 1, 1, 1), (3, 1, 50001, 4), (2, 7, 999, 7), (700, 130, 17, 2)]:
            q = torch.empty(batch, seq_q, group, 3, 64, dtype=torch.bfloat16)[:, :, :, 1]
            k = torch.empty(batch, 1, seq_k, 64, dtype=torch.bfloat16).transpose(1, 2)
            options = {"sinks": torch.zeros(group), "kv_lengths": torch.ones(batch, dtype=torch.int32)}
            options |= {"window": (5, 0), "deterministic": group == 2, "backend": "triton"}
            ud.attention(q, k, k, **options)
            out = ud.attention(q.requires_grad_(), k, k, **options)
            torch.autograd.grad(out, q, out)
    assert {x.config for x in gpu.launches} == built


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_float32_kernels_of_either_setting_are_precompiled(architecture, monkeypatch):
    monkeypatch.setattr(tf32, "_met", set())
    offered = builds.precompiler("triton").builds(devices.ARCHITECTURES[architecture], [FP32], [(64, 64)], False)
    with fake_triton(architecture) as gpu:
        for allowed, case, mode in itertools.product((False, True), SIZES, (OUT, GRAD)):
            with allowing_tf32(allowed):
                FAKE.run(build(replace(case, dtype=FP32), "cpu"), mode)
    assert {x.config for x in gpu.launches} <= {x.compile.args[0] for x in offered}


def test_a_backward_launches_the_kernels_of_the_settings_that_forwards_have_met(gpu, monkeypatch):
    monkeypatch.setattr(tf32, "_met", set())
    call = build(Case(dtype=FP32), "cpu")
    FAKE.run(call, OUT)
    for allowed, backward in ((True, [True] * 2), (False, [False, True] * 2)):
        gpu.launches.clear()
        with allowing_tf32(allowed):
            FAKE.run(call, GRAD)
        assert [x.config.variant.tf32 for x in gpu.launches] == [allowed, *backward]
        assert gpu.launches[-1].numbers["back.launches_both"] == (len(backward) > 2)


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("pass", False),
        ("torch.set_float32_matmul_precision('medium')", True),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", True),
        ("torch.backends.fp32_precision = 'tf32'", True),
        ("torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cuda.matmul.fp32_precision = 'ieee'", False),
        ("torch.backends.cuda.matmul.allow_tf32 = True; os.environ['NVIDIA_TF32_OVERRIDE'] = '0'", False),
    ],
)
def test_every_way_to_allow_tf32_is_seen(statement, allowed):
    """In a process of its own, since a mix of PyTorch's older and newer settings cannot be undone."""
    code = f"import os, torch; {statement}; from undivided.backends.triton import tf32; print(tf32.is_allowed())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == str(allowed)


def test_kernels_that_differ_are_precompiled_under_different_names():
    kinds = [Features(mask=True, bias=True, deterministic=deterministic) for deterministic in (False, True)]
    ahead = builds.precompiler("triton")
    offered = [x for kind in kinds for x in ahead.builds((9, 0), [torch.bfloat16], [(256, 256)], True, kind)]
    assert len({x.name for x in offered}) == len({x.compile.args[0] for x in offered})
