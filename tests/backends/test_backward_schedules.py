"""How the Hopper backward is shared out: which sizes get which way, and each way forced on small calls."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import undivided as ud
from support.calls import build
from support.cases import FP16, Case, packed
from support.checking import Prepared
from support.fake_gpu import fake_gpu, forget_plans, hopper_kernels
from support.oracle import assert_identical
from support.targets import LSE_GRAD, Target
from undivided.backends.hopper import backward, backward_schedules, backward_tiles, calls, launch, precompile
from undivided.backends.hopper.configs import Backward
from undivided.core import devices
from undivided.core.problem import Sizes
from undivided.jit import driver

HOPPER = Target("cuda", "hopper")


@pytest.fixture(autouse=True)
def _general_kernels():
    with hopper_kernels("general"):
        yield


@pytest.fixture
def loops(monkeypatch):
    """Gains the config and the runs of each launch of the loop."""
    launched, call = [], backward._Loop.__call__

    def noting(loop, *given):
        launched.append((loop._config, loop.arguments.call.schedule.runs))
        call(loop, *given)

    monkeypatch.setattr(backward._Loop, "__call__", noting)
    return launched


def force(monkeypatch, **fields):
    choose = backward_schedules.choose
    monkeypatch.setattr(backward_schedules, "choose", lambda *given: choose(*given)._replace(**fields))


@pytest.fixture
def _ordered(monkeypatch):
    monkeypatch.setattr(backward_schedules, "has_few_keys", lambda *_: False)
    force(monkeypatch, runs=1, is_ordered=True, has_background=False)


def spec_and_sizes(batch, seq, heads, dim, *, keys=None, group=1, **fields):
    sizes = Sizes(batch, seq, heads, batch, keys or seq, heads // group, batch, keys or seq)
    return precompile._spec(dim, dim, fields), sizes


def schedule_of(*shape, **fields):
    spec, sizes = spec_and_sizes(*shape, **fields)
    first, may_order = backward_tiles.passes(spec)[0], bool(backward_tiles.ordered(spec))
    return backward_schedules.choose(spec, sizes, None, 132, False, first, may_order)


@pytest.mark.parametrize(
    ("shape", "fields", "runs"),
    [
        ((1, 12345, 2, 128), {}, 2),  # a wave and a half
        ((2, 16384, 8, 128), {"keys": 512}, 2),
        ((1, 8192, 2, 256), {"right": 0}, 2),  # the longest tile would outlast all the others
        ((1, 3000, 8, 128), {"right": 0}, 1),
        ((1, 2048, 8, 128), {}, 1),  # one full wave
        ((8, 4096, 10, 64), {"keys": 77}, 1),  # memory sets the pace
        ((1, 512, 4, 64), {}, 1),  # one more launch would cost more
        ((1, 12345, 2, 128), {"left": 256, "right": 0}, 1),
        ((1, 12345, 2, 128), {"cu_seqlens_q": True}, 1),
        ((4, 4096, 16, 128), {}, 1),
    ],
)
def test_queries_are_cut_only_where_sms_would_idle(shape, fields, runs):
    assert schedule_of(*shape, **fields).runs == runs


@pytest.mark.parametrize(
    ("shape", "fields", "is_ordered"),
    [
        ((4, 4096, 16, 128), {}, True),
        ((2, 8192, 32, 64), {"right": 0, "group": 4}, True),
        ((4, 4096, 16, 128), {"deterministic": False}, False),
        ((4, 4096, 16, 128), {"mask": True}, False),
        ((4, 4096, 8, 256), {}, False),
        ((16, 1024, 16, 128), {"right": 0}, False),
        ((1, 2048, 8, 128), {}, False),
    ],
)
def test_only_large_deterministic_calls_take_the_ordered_pass(shape, fields, is_ordered):
    assert schedule_of(*shape, **{"deterministic": True} | fields).is_ordered == is_ordered


@pytest.mark.parametrize(
    ("dim", "group", "fields", "heads"),
    [
        (128, 4, {}, 1),
        (64, 8, {"deterministic": True}, 1),
        (256, 2, {}, 2),  # no sum of dQ
        (256, 8, {}, 2),
        (512, 2, {}, 1),
    ],
)
def test_under_a_window_a_tile_takes_as_few_heads_as_l2_keeps(dim, group, fields, heads):
    assert schedule_of(4, 32768, 32, dim, group=group, left=4096, right=0, **fields).parts == group // heads
    assert schedule_of(4, 32768, 32, dim, group=group, right=0, **fields).parts == 1


@pytest.mark.parametrize(("bound", "parts"), [(4096, 1), (30000, 4), (None, 4)])
def test_a_window_slides_over_packed_sequences_that_may_be_longer(bound, parts):
    spec, _ = spec_and_sizes(1, 1, 1, 128, cu_seqlens_q=True, left=4096, right=0)
    sizes, (first,) = Sizes(1, 2**17, 32, 1, 2**17, 8, 64, 2**17), backward_tiles.passes(spec)
    assert backward_schedules.choose(spec, sizes, bound, 132, False, first, False).parts == parts


@pytest.mark.parametrize(("batch", "seq", "parts"), [(4, 16384, 4), (64, 1024, 1)])
def test_a_long_mask_may_be_a_window(batch, seq, parts):
    assert schedule_of(batch, seq, 32, 128, group=4, mask=True).parts == parts


def test_runs_cover_the_queries_and_no_two_ways_meet():
    for seq, heads, deterministic in itertools.product(range(1, 20_000, 397), (1, 3, 8, 24), (False, True)):
        schedule = schedule_of(1, seq, heads, 128, deterministic=deterministic)
        assert schedule.runs * backward_schedules.run_length(seq, schedule.runs) >= seq
        assert (schedule.runs > 1) + schedule.has_background + schedule.is_ordered <= 1


H100, H200 = (SimpleNamespace(sms=132, bandwidth=x) for x in (3.35e12, 4.8e12))


@pytest.mark.parametrize(
    ("shape", "fields", "cards"),
    [
        ((32, 512, 16, 128), {"right": 0}, [H100, H200]),
        ((16, 1024, 16, 128), {"right": 0}, [H100]),
        ((16, 1024, 16, 128), {"right": 0, "softcap": 30.0, "dropout": 0.1}, []),
        ((16, 1024, 32, 64), {"right": 0}, []),
        ((16, 1024, 16, 128), {}, []),
        ((16, 1024, 16, 128), {"right": 1000}, []),
        ((1, 512, 16, 128), {"right": 0}, []),  # L2 keeps its sum
        ((2, 8192, 16, 128), {"left": 256, "right": 0}, [H100, H200]),
        ((2, 8192, 16, 128), {"left": 1024, "right": 0}, []),
        ((2, 16384, 12, 128), {"keys": 256}, [H100, H200]),
        ((64, 256, 16, 128), {"keys": 8192, "right": 0}, []),
    ],
)
def test_two_passes_are_for_queries_that_see_few_keys(shape, fields, cards):
    spec, sizes = spec_and_sizes(*shape, **fields)
    assert [x for x in (H100, H200) if backward_schedules.has_few_keys(spec, sizes, None, x)] == cards


def test_packed_sequences_take_two_passes_only_under_a_short_bound(loops):
    q = torch.zeros(64 * 256, 4, 64, dtype=FP16, requires_grad=True)
    offsets = torch.arange(0, len(q) + 1, 256, dtype=torch.int32)
    with fake_gpu():
        for bound, passes in ((256, 2), (4096, 1), (300, 2), (None, 1)):
            loops.clear()
            ud.attention_varlen(q, q, q, offsets, max_seqlen_q=bound, backend="hopper").sum().backward()
            assert len(loops) == passes


def test_no_bound_changes_the_passes_of_a_deterministic_call():
    spec, _ = spec_and_sizes(1, 1, 1, 128, cu_seqlens_q=True, deterministic=True)
    sizes = Sizes(1, 16384, 16, 1, 16384, 16, 64, 16384)
    assert {backward_schedules.has_few_keys(spec, sizes, bound, H100) for bound in (256, 4096, None)} == {False}


@pytest.mark.parametrize(("batch", "seq"), [(64, 256), (4, 4096)])
def test_a_forward_starts_to_compile_only_the_passes_of_its_sizes(batch, seq, loops):
    q = torch.zeros(batch, seq, 4, 64, dtype=FP16, requires_grad=True)
    with fake_gpu():
        out = ud.attention(q, q, q, backend="hopper")
        started = {config for config in launch._started if isinstance(config, Backward)}
        out.sum().backward()
    assert started == {config for config, _ in loops}


@pytest.mark.gpu
def test_the_cards_bandwidth_is_its_peak():
    properties = torch.cuda.get_device_properties(0)
    if not hasattr(properties, "memory_clock_rate"):
        pytest.skip("this PyTorch does not tell it")
    assert driver.memory_bandwidth(0) == properties.memory_clock_rate * properties.memory_bus_width * 250


ORDERED = {
    "ragged": Case(batch=3, seq_q=333, seq_k=517, heads=5),
    "one_pair": Case(batch=1, seq_q=1, seq_k=1, heads=1),
    "many_waves": Case(batch=7, seq_q=700, seq_k=700, heads=23, causal=True),
    "more_keys": Case(seq_q=450, seq_k=777, heads=8, kv_heads=2, causal=True),
    "more_queries": Case(seq_q=777, seq_k=450, causal=True, layout="bhsd"),
    "window": Case(batch=5, seq_q=800, seq_k=900, heads=12, kv_heads=3, window=(100, 30)),
    "diagonal": Case(seq_q=300, seq_k=701, window=(0, 0), q_offset=129),
    "lengths": Case(
        batch=4,
        seq_q=500,
        seq_k=600,
        q_lengths=(500, 0, 3, 77),
        kv_lengths=(600, 50, 0, 529),
        kv_starts=(256, 3, 0, 131),
    ),
    "packed": packed((700, 0, 130, 257, 1), (300, 40, 0, 900, 1), spare=(37, 0), heads=4, kv_heads=2),
    "packed-many": packed([n * 37 % 400 for n in range(300)], spare=(5, 5), heads=3, window=(150, 0)),
    "options": Case(seq_q=500, seq_k=500, causal=True, alibi="h", sinks=True, dtype=FP16),
    "dropout": Case(seq_q=300, seq_k=500, dropout=0.2),
    "softcap": Case(seq_q=300, seq_k=500, softcap=5.0),
}
ORDERED = {f"{name}-{dim}": replace(case, dim=dim) for name, case in ORDERED.items() for dim in (64, 128)}
ORDERED |= {
    "head_sizes-96-40": Case(seq_q=300, seq_k=500, dim=96, v_dim=40),
    "bias-128": Case(batch=3, seq_q=300, seq_k=500, dim=128, bias="1hqk", causal=True),
}


@pytest.mark.gpu
@pytest.mark.usefixtures("_ordered")
@pytest.mark.parametrize("case", ORDERED.values(), ids=ORDERED)
def test_ordered_pass(case, loops):
    Prepared(replace(case, deterministic=True), "cuda").check(HOPPER, LSE_GRAD)
    assert {config.ordered for config, _ in loops if not config.want_dbias} == {True}


@pytest.mark.gpu
@pytest.mark.usefixtures("_ordered")
@pytest.mark.parametrize("dim", [40, 128])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (700, 90)}], ids=["full", "causal", "window"])
def test_ordered_pass_gives_the_same_bits_under_any_schedule(options, dim, loops, monkeypatch):
    call = build(Case(batch=2, seq_q=3000, seq_k=3111, heads=7, dim=dim, deterministic=True, **options), "cuda")
    first, gpu = HOPPER.run(call, LSE_GRAD), devices.describe(torch.device("cuda", 0))
    for sms, section_bytes in (
        (1, 1 << 25),
        (29, 0),
        (4 * gpu.multiprocessors, 1 << 23),
        (gpu.multiprocessors, 1 << 30),
    ):
        monkeypatch.setattr(devices, "describe", lambda _, sms=sms: replace(gpu, multiprocessors=sms))
        monkeypatch.setattr(calls, "_L2_BUDGET", section_bytes)
        forget_plans()
        for _ in range(3):
            results = HOPPER.run(call, LSE_GRAD)
            assert_identical({"dq": first["dq"]}, results)
    assert {config.ordered for config, _ in loops} == {True}


@pytest.mark.gpu
@pytest.mark.parametrize("case", ORDERED.values(), ids=ORDERED)
def test_two_passes_for_few_keys(case, loops, monkeypatch):
    monkeypatch.setattr(backward_schedules, "has_few_keys", lambda *_: True)
    Prepared(case, "cuda").check(HOPPER, LSE_GRAD)
    assert [config.by_keys for config, _ in loops if not config.want_dbias] == [False, True]


CUT = {
    "few_keys": Case(seq_q=1100, seq_k=77, dim=40),
    "causal-gqa": Case(seq_q=777, seq_k=850, heads=4, kv_heads=2, dim=128, causal=True, layout="bhsd"),
    "window": Case(seq_q=700, seq_k=650, window=(100, 30), alibi="h"),
    "lengths": Case(batch=3, seq_q=600, seq_k=300, q_lengths=(600, 0, 257), kv_lengths=(210, 50, 0), dim=128),
    "mask": Case(seq_q=600, seq_k=300, heads=4, kv_heads=2, mask="bhqk"),
    "bias": Case(seq_q=600, seq_k=200, dim=128, bias="1hqk"),
    "dropout": Case(seq_q=600, seq_k=200, dropout=0.2),
    "score": Case(seq_q=600, seq_k=200, dim=128, score="relative"),
    "two_passes": Case(seq_q=600, seq_k=200, deterministic=True),
    "three_passes": Case(seq_q=600, seq_k=200, dim=256, causal=True),
    "blocks_of_48": Case(seq_q=600, seq_k=200, dim=192, v_dim=128),
    "paired": Case(batch=1, seq_q=600, seq_k=200, dim=512),
}


@pytest.mark.gpu
@pytest.mark.parametrize("runs", [2, 4])
@pytest.mark.parametrize("case", CUT.values(), ids=CUT)
def test_queries_in_runs(case, runs, loops, monkeypatch):
    force(monkeypatch, runs=runs, is_ordered=False, has_background=False)
    Prepared(case, "cuda").check(HOPPER, LSE_GRAD)
    assert {count for config, count in loops if config.by_keys} == {runs}
