"""What Triton's kernels for top-k attention refuse, and their plans."""

from dataclasses import replace

import pytest
import torch

import undivided as ud
from support import topk_cases
from support.cases import BF16, FP32, Case
from support.fake_gpu import forget_plans
from support.targets import INTERPRETED, LSE, LSE_GRAD, Target
from support.topk_cases import TOPK_CASES, TopkCase
from undivided.backends.common import topk
from undivided.core import devices
from undivided.core.problem import Options, Problem

pytest.importorskip("triton")

from support.fake_triton import fake_triton

pytestmark = pytest.mark.usefixtures("seeded")
FAKE = Target("cpu", "triton")
CASES = {name: case for name, case in TOPK_CASES if not (case.gpu_only and INTERPRETED)}


@ud.scores.function
def doubled(score, b, h, p, j):
    return 2 * score


def reasons(dim=64, dim_v=64, dtype=BF16, count=4, needs_grad=False, **options):
    with devices.imagine(devices.typical("sm_86")) as device:
        q, v = (torch.empty(1, 8, 2, x, dtype=dtype, device=device, requires_grad=needs_grad) for x in (dim, dim_v))
        indices = torch.empty(1, 8, 1, count, dtype=torch.int32, device=device)
        return "; ".join(ud.explain(q, q, v, indices=indices, backend="triton", **options).reasons["triton"])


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
