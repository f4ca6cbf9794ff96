"""Paths that the Hopper back end takes only for large calls, forced on calls that float64 can check."""

import math
from dataclasses import replace

import pytest
import torch

import undivided as ud
from support.cases import CASES, FP16, Case, packed
from support.checking import Prepared
from support.fake_gpu import hopper_kernels
from support.targets import LSE, LSE_GRAD, Target
from undivided.backends.hopper import backward_schedules, calls, forward_tiles, size_classes
from undivided.core import devices
from undivided.jit import driver

pytestmark = pytest.mark.gpu
HOPPER = Target("cuda", "hopper")

BACKGROUND = {
    "ragged": Case(batch=3, seq_q=333, seq_k=517, heads=5),
    "one_pair": Case(batch=1, seq_q=1, seq_k=1, heads=1),
    "many_waves": Case(batch=9, seq_q=700, seq_k=700, heads=24, causal=True),
    "many_waves-gqa": Case(batch=20, seq_q=400, seq_k=500, heads=24, kv_heads=6, window=(100, 30)),
    "many_waves-gqa-causal": Case(batch=20, seq_q=400, seq_k=500, heads=24, kv_heads=6, causal=True),
    "gqa-shared_out": Case(seq_q=300, seq_k=300, heads=8, kv_heads=2, causal=True, layout="bhsd"),
    "lengths": Case(batch=4, q_lengths=(150, 0, 3, 77), kv_lengths=(210, 50, 0, 129), kv_starts=(0, 3, 0, 128)),
    "packed": packed((700, 0, 130, 257, 1), (300, 40, 0, 900, 1), spare=(37, 0), heads=4, kv_heads=2),
    "packed-many": packed([n * 37 % 300 for n in range(300)], spare=(5, 5), heads=3, causal=True),
    "mask": Case(seq_q=400, seq_k=300, heads=4, kv_heads=2, mask="bhqk"),
    "bias": Case(batch=6, seq_q=260, seq_k=390, heads=8, bias="1hqk"),
    "sinks": Case(sinks=True, q_strides="fused_before_heads", upstream_strides="wider"),
}
BACKGROUND = {f"{name}-{dim}": replace(case, dim=dim) for name, case in BACKGROUND.items() for dim in (64, 128)}
BACKGROUND |= {
    f"head_sizes-{dim}-{v_dim}": Case(dim=dim, v_dim=v_dim) for dim, v_dim in ((8, 8), (40, 40), (72, 72), (96, 40))
}


@pytest.fixture(autouse=True)
def _general_kernels_and_the_single_pass(monkeypatch):
    monkeypatch.setattr(backward_schedules, "has_few_keys", lambda *_: False)
    with hopper_kernels("general"):
        yield


@pytest.fixture
def backgrounds(monkeypatch):
    """Lets the smallest call do its pre- and postprocessing in the background. Gains an entry for each that does."""
    monkeypatch.setattr(backward_schedules, "_LEAST_WAVES", 0)
    monkeypatch.setattr(backward_schedules, "_SHORT", 0)
    cleared, clear = [], driver.clear
    monkeypatch.setattr(driver, "clear", lambda *given: cleared.append(given) or clear(*given))
    return cleared


@pytest.mark.parametrize("case", BACKGROUND.values(), ids=BACKGROUND)
def test_pre_and_postprocessing_in_the_background(case, backgrounds):
    Prepared(case, "cuda").check(HOPPER, LSE_GRAD)
    takes_two_passes = case.bias and case.dim == 64
    assert bool(backgrounds) != bool(takes_two_passes)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", ["mostly_empty_tiles", "mixed_lengths"])
def test_large_cases_that_would_take_two_passes(name, dim):
    Prepared(dict(CASES)[f"large-d{dim}-{name}"], "cuda").check(HOPPER, LSE_GRAD)


@pytest.mark.parametrize(
    ("options", "long_mask", "parts"),
    [({"mask": "b1qk"}, 500, 4), ({"mask": "b1qk"}, 501, 1), ({"window": (200, 0)}, 501, 4)],
    ids=["long_mask", "short_mask", "window"],
)
def test_grouped_heads_of_a_long_call_in_tiles_of_their_own(options, long_mask, parts, monkeypatch):
    chosen, choose = [], backward_schedules.choose
    monkeypatch.setattr(backward_schedules, "_LONG_MASK", long_mask)
    monkeypatch.setattr(backward_schedules, "choose", lambda *given: chosen.append(choose(*given)) or chosen[-1])
    Prepared(Case(batch=32, seq_q=500, seq_k=500, heads=32, kv_heads=8, **options), "cuda").check(HOPPER, LSE_GRAD)
    assert {sharing.parts for sharing in chosen} == {parts}


def test_the_background_ends_when_most_ctas_are_not_resident(backgrounds, monkeypatch):
    gpu = devices.describe(torch.device("cuda", 0))
    monkeypatch.setattr(devices, "describe", lambda _: replace(gpu, multiprocessors=4 * gpu.multiprocessors))
    Prepared(BACKGROUND["many_waves-128"], "cuda").check(HOPPER, LSE_GRAD)
    assert backgrounds


@pytest.mark.parametrize("name", ["one_pair-64", "many_waves-128", "packed-64", "mask-128"])
def test_ctas_that_come_late_find_no_tile_and_leave_the_counter_at_zero(name, monkeypatch):
    gpu = devices.describe(torch.device("cuda", 0))
    monkeypatch.setattr(devices, "describe", lambda _: replace(gpu, multiprocessors=2 * gpu.multiprocessors))
    monkeypatch.setattr(calls, "_LONG_PAIRS", 0)
    prepared = Prepared(BACKGROUND[name], "cuda")
    for _ in range(2):
        prepared.check(HOPPER, LSE_GRAD)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 448), (192, 256), (256, 192)])
def test_no_patch_of_a_bias_gradient_writes_into_the_next(dim, v_dim):
    """Beside wide heads, the widest block that fits may have 48 keys."""
    case = Case(batch=1, seq_q=472, seq_k=130, heads=6, kv_heads=2, dim=dim, v_dim=v_dim, dropout=0.1, bias="bhqk")
    Prepared(case, "cuda").check(HOPPER, LSE_GRAD)


def test_the_background_starts_afresh_in_every_replay(backgrounds):
    q, k, v, d_out = (torch.randn(8, 1024, 16, 64, device="cuda", dtype=FP16) for _ in range(4))

    def step():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(ud.attention(*leaves, causal=True, backend="hopper"), leaves, d_out)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(3):
        d_out.normal_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), atol=2e-3, rtol=2e-3)  # dQ is summed in no fixed order
    assert backgrounds


TALL = {
    "plain": Case(seq_q=500, seq_k=391),
    "causal": Case(seq_q=577, seq_k=640, heads=4, kv_heads=2, causal=True, scores="spikes"),
    "few_keys": Case(batch=12, seq_q=1000, seq_k=77, heads=8),
    "options": packed((400, 0, 193), spare=(3, 3), window=(200, 9), softcap=5.0, alibi="h", sinks=True),
}


@pytest.mark.parametrize("dim", [40, 80, 96, 128])
@pytest.mark.parametrize("case", TALL.values(), ids=TALL)
def test_three_warpgroups(case, dim, monkeypatch):
    chosen, choose = [], forward_tiles.choose
    monkeypatch.setattr(size_classes, "_third_group_pays", lambda *_: True)
    monkeypatch.setattr(forward_tiles, "choose", lambda *given: chosen.append(choose(*given)) or chosen[-1])
    Prepared(replace(case, dim=dim), "cuda").check(HOPPER, LSE)
    assert {config.block_q for config in chosen} == {128 if case is TALL["few_keys"] and dim > 64 else 192}


def test_dearest_tiles_of_a_long_mask_lead():
    seq, reach = 17000, 100
    mask = ud.masks.from_function(lambda b, h, i, j: (i < 200) | (i - j == reach), seq, seq, device="cuda")
    q = torch.zeros(2, seq, 3, 64, device="cuda", dtype=FP16)
    v = torch.randn_like(q)
    out, lse = ud.attention(q, q, v, mask=mask, return_lse=True, backend="hopper")
    assert torch.equal(out[:, 200:], v[:, 200 - reach : -reach])
    torch.testing.assert_close(out[:, :200], v.float().mean(1, keepdim=True).half().expand(-1, 200, -1, -1))
    torch.testing.assert_close(lse[..., :200], torch.full_like(lse[..., :200], math.log(seq)))
