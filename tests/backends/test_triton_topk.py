"""Top-k attention on the Triton kernels. Without a GPU, the small calls are interpreted."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import undivided as ud
from support import topk_cases
from support.calls import Call, integers
from support.cases import BF16, FP32, Case
from support.fake_gpu import forget_plans
from support.oracle import Oracle
from support.targets import GRAD, INTERPRETED, LSE, LSE_GRAD, TRITON, Target, on
from support.topk_cases import TOPK_CASES, TopkCase
from undivided.backends.common import topk
from undivided.core import devices, value_checks
from undivided.core.problem import Options, Problem

pytest.importorskip("triton")

from support.fake_triton import fake_triton
from undivided.backends.triton.topk import splits

pytestmark = pytest.mark.usefixtures("seeded")
kernels = on([TRITON])
on_a_gpu = on([Target("cuda", "triton")])
FAKE = Target("cpu", "triton")
CASES = {name: case for name, case in TOPK_CASES if not (case.gpu_only and INTERPRETED)}


@kernels
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_case(case, target, monkeypatch):
    if INTERPRETED:  # which has one SM
        monkeypatch.setattr(splits, "_PROGRAMS_PER_SM", 264)
    case.check(target)


def zeros(*shape, device):
    return torch.zeros(*shape, 64, dtype=BF16, device=device)


def flat(indices, target, **options):
    """Of each query, the mean of j + 1 over its visible keys of 8."""
    indices = torch.tensor(indices, device=target.device)[None, :, None]
    q, k = zeros(1, indices.shape[1], 1, device=target.device), zeros(1, 8, 1, device=target.device)
    v = k + torch.arange(1, 9, device=target.device)[:, None, None]
    return ud.attention(q, k, v, indices=indices, backend="triton", **options)[0, :, 0, 0].tolist()


@kernels
def test_by_hand(target):
    assert flat([[0, -1, 4, -1], [-(2**63), 2**63 - 1, 2**32 + 1, 8]], target) == [3, 0]
    assert flat([[2, 3], [0, 2**62]], target, index_block=3) == [7.5, 2]
    assert flat([[7, 6], [7, 6]], target, causal=True) == [7, 7.5]
    assert flat([[*[-1] * 600, 5, *[-1] * 600, 2]], target) == [4.5]


@kernels
def test_nan_stays_with_the_queries_that_chose_it(target):
    q, k, v = (zeros(1, 3, 1, device=target.device).normal_() for _ in "qkv")
    k[0, 0] = v[0, 0] = torch.nan
    indices = integers([[0, -1], [1, -1], [2, 1]], target.device)[None, :, None]
    for name, x in target.run(Call(q, k, v, {"indices": indices}), GRAD).items():
        assert x.isnan().any(-1).flatten().tolist() == [True, False, False], name


@kernels
def test_bad_offsets_and_pages_stay_in_bounds(target, monkeypatch):
    monkeypatch.setattr(value_checks, "has_values", lambda _: False)
    q, pool = zeros(3, 1, device=target.device), zeros(4, 2, 1, device=target.device) + torch.nan
    pages = pool[1:3].fill_(1)
    out = ud.attention_varlen(
        q,
        pages,
        pages.clone(),
        integers([-5, 2, 1, 2**31 - 1], target.device),
        block_table=integers([[-1, 2], [2**31 - 1, 0], [-(2**31), 7]], target.device),
        kv_lengths=integers([2**31 - 1, 9, 4], target.device),
        indices=integers([0, 3, 3, 4, 2**29], target.device).expand(3, 1, 5),
        backend="triton",
    )
    assert (out == 1).all()


@kernels
def test_offsets_beyond_32_bits(target):
    near, masked = topk_cases.build(TopkCase(Case(batch=3, seq_q=1, seq_k=16, heads=1), 8), target.device)
    # 4 GiB, of which the CPU commits only the pages that are touched. A wrapped offset lands near a row's start.
    stride, span = 2**30 + 1024, 2**14
    buffer = torch.empty(2 * stride + span, dtype=BF16, device=target.device)
    buffer.as_strided((3, span), (stride, 1)).fill_(torch.nan)
    q, k, v, d_out = (
        buffer.as_strided(x.shape, (stride, *x.stride()[1:]), 2048 * slot).copy_(x)
        for slot, x in enumerate((near.q, near.k, near.v, near.d_out), start=2)
    )
    indices = buffer.view(torch.int32).as_strided((3, 1, 1, 8), (stride // 2, 8, 8, 1), 6144)
    Oracle(masked).check(target.run(Call(q, k, v, {"indices": indices.copy_(near.options["indices"])}, d_out), GRAD))


@kernels
def test_writes_only_its_part_of_out(target):
    call, masked = topk_cases.build(TopkCase(Case(batch=1, seq_q=2, seq_k=30, heads=3, kv_heads=1), 9), target.device)
    around = zeros(1, 4, 5, device=target.device) + torch.nan
    Oracle(masked).check(target.run_into(call, around[:, 1:3, 1:4]))
    assert (~around.isnan()).sum() == call.q.numel()


@on_a_gpu
@pytest.mark.parametrize("shape", [(70000, 2, 1), (1, 2, 70000), (1, 70000, 1)], ids=["batch", "heads", "length"])
def test_counts_beyond_16_bits(shape, target):
    """Each query chooses its own key and the one before."""
    x, own = zeros(*shape, device="cuda"), torch.arange(shape[1], device="cuda")
    indices = torch.stack([own, (own - 1) % shape[1]], -1)[None, :, None].expand(shape[0], -1, -1, -1)
    results = target.run(Call(x, x.clone(), x + 1, {"indices": indices}), GRAD)
    for name, expected in {"out": 1, "dq": 0, "dk": 0, "dv": 1}.items():
        assert (results[name] == expected).all(), name


@on_a_gpu
def test_a_graph_follows_its_values_and_its_lists(target):
    call, _ = topk_cases.build(TopkCase(Case(seq_q=1, seq_k=2000, heads=8, kv_heads=2), 1024), "cuda")
    graph, indices = torch.cuda.CUDAGraph(), call.options["indices"]

    def attend():
        return ud.attention(*call[:3], indices=indices, backend=target.backend)

    attend()
    with torch.cuda.graph(graph):
        out = attend()
    for _ in range(3):
        call.v.mul_(2)
        indices.copy_(indices.flip(0))
        graph.replay()
        assert torch.equal(out, attend())


@pytest.mark.skipif(torch.cuda.is_available() or INTERPRETED, reason="the same tests run here")
def test_kernels_under_the_interpreter():
    """In a process of its own, since Triton reads the variable when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__, "-k", "cpu-triton"]
    run = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout


@ud.scores.function
def doubled(score, b, h, p, j):
    return 2 * score


def reasons(dim=64, dim_v=64, dtype=BF16, count=4, needs_grad=False, **options):
    with devices.imagine(devices.typical("sm_86")) as device:
        q, v = (torch.empty(1, 8, 2, x, dtype=dtype, device=device, requires_grad=needs_grad) for x in (dim, dim_v))
        indices = torch.empty(1, 8, 1, count, dtype=torch.int32, device=device)
        return "; ".join(ud.explain(q, q, v, indices=indices, **options).reasons["triton"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dim": 576, "dim_v": 512, "needs_grad": True}, ""),
        ({"deterministic": True}, ""),
        ({"deterministic": True, "needs_grad": True}, "add to dK and dV atomically"),
        ({"dim": 584}, "up to 576 for K and 512 for V, not 584 and 64"),
        ({"dim_v": 520}, "up to 576 for K and 512 for V, not 64 and 520"),
        ({"dim": 136, "dtype": FP32}, "in float32 at head sizes up to 128"),
        ({"count": 2**28, "index_block": 8}, "at most 2^30 keys in a list"),
        ({"mask": torch.empty(8, 8, dtype=torch.bool, device="meta")}, "takes no mask together with indices"),
        ({"bias": torch.empty(8, 8, device="meta")}, "takes no bias together with indices"),
        ({"dropout": 0.1}, "takes no dropout together with indices"),
        ({"score": doubled()}, "takes no score function together with indices"),
        ({"return_max": True}, "takes no return_max together with indices"),
    ],
)
def test_refusals(options, reason):
    assert reason in reasons(**options) if reason else not reasons(**options)


@pytest.mark.parametrize(
    ("part", "descends"),
    [
        (lambda k: k, True),
        (lambda k: k[..., :2], True),
        (lambda k: k[:, :3][:, :2], True),
        (lambda k: k.split([2, 2], -1)[0], True),
        (lambda k: k[..., :2].detach(), False),
        (lambda k: k.detach().requires_grad_()[..., :2], False),
    ],
)
@pytest.mark.parametrize("is_leaf", [True, False])
def test_dv_joins_dk_only_where_autograd_would_add_them(part, descends, is_leaf):
    k = torch.zeros(3, 4, requires_grad=True)
    k = k if is_leaf else k + 1
    assert topk.v_descends_from_k(Problem(k, k, part(k), Options(1.0))) == descends


@pytest.fixture
def gpu():
    with fake_triton() as fake:
        yield fake


def launches_of(gpu, case, mode):
    gpu.launches.clear()
    FAKE.run(topk_cases.build(case, "cpu")[0], mode)
    return [(x.config, x.programs, x.numbers, {name for name, p in x.pointers.items() if p}) for x in gpu.launches]


def test_a_used_plan_launches_what_a_fresh_one_does(gpu):
    first = TopkCase(Case(seq_q=1, seq_k=900, heads=4, kv_heads=2), 600)
    others = [{"count": 9}, {"shared": True}, {"dtype": torch.int64}, {"strides": "every_second"}, {"v_in_k": "view"}]
    others += [{"base": replace(first.base, **x)} for x in ({"heads": 64}, {"seq_q": 70}, {"seq_k": 700})]
    cases, fresh = [first, *(replace(first, **x) for x in others)], {}
    for case in cases:
        forget_plans()
        fresh[case] = launches_of(gpu, case, LSE_GRAD)
    for case in cases[1:]:
        assert [launches_of(gpu, x, LSE_GRAD) for x in (first, case)] == [fresh[first], fresh[case]]
        assert fresh[case] != fresh[first]


@pytest.mark.parametrize(
    ("fields", "count", "chunks"),
    [
        ({}, 2048, 16),
        ({}, 200, 1),
        ({"batch": 33}, 2048, 8),
        ({"seq_q": 140}, 2048, 1),
        ({"deterministic": True}, 2048, 1),
    ],
)
def test_lists_are_split_only_to_fill_the_gpu(gpu, fields, count, chunks):
    base = replace(Case(batch=1, seq_q=1, seq_k=2048, heads=4, kv_heads=1), **fields)
    launched = launches_of(gpu, TopkCase(base, count), LSE)
    queries = base.batch * base.seq_q
    expected = [("topk_forward", queries * chunks)] + [("merge", queries * base.heads)] * (chunks > 1)
    assert [(config.function, programs) for config, programs, *_ in launched] == expected


def test_a_latent_has_one_sum_and_nothing_grows_with_both_lengths(gpu):
    q, k = (torch.zeros(1, seq, heads, 64, dtype=BF16, requires_grad=True) for seq, heads in ((512, 2), (4096, 1)))
    out = ud.attention(q, k, k[..., :48], indices=torch.arange(8).expand(1, 512, 1, 8), backend="triton")
    out.backward(torch.ones_like(out))
    assert [(x.config.function, x.programs) for x in gpu.launches] == [("topk_forward", 512), ("topk_backward", 512)]
    assert [x.config for x in gpu.launches] == gpu.started
    assert sorted(x.numel() for x in gpu.allocations)[-2:] == [q.numel(), k.numel()]
