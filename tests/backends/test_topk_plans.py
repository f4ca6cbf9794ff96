"""What Hopper's plans for top-k attention refuse and launch, on a GPU that only records."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import undivided as ud
from support import topk_cases
from support.cases import BF16, Case
from support.fake_gpu import fake_gpu, forget_plans
from support.targets import LSE, LSE_GRAD, Target
from support.topk_cases import TopkCase

FAKE = Target("cpu", "hopper")


@pytest.fixture
def gpu():
    with fake_gpu() as fake:
        yield fake


def launches_of(gpu, case, mode=LSE_GRAD):
    gpu.launches.clear()
    FAKE.run(topk_cases.build(case, "cpu")[0], mode)
    return [
        (
            x.name,
            x.blocks,
            {name: bool(value) if is_address else value for name, (value, is_address) in x.fields().items()},
        )
        for x in gpu.launches
    ]


def test_a_used_plan_launches_what_a_fresh_one_does(gpu):
    first = TopkCase(Case(seq_q=3, seq_k=900, heads=4, kv_heads=2), 600)
    others = [{"count": 599}, {"shared": True}, {"dtype": torch.int64}, {"strides": "every_second"}]
    others += [{"v_in_k": "view"}, *({"base": replace(first.base, **x)} for x in ({"seq_q": 2}, {"seq_k": 700}))]
    cases, fresh = [first, *(replace(first, **x) for x in others)], {}
    for case in cases:
        forget_plans()
        fresh[case] = launches_of(gpu, case)
    for case in cases[1:]:
        assert [launches_of(gpu, x) for x in (first, case)] == [fresh[first], fresh[case]]
        assert fresh[case] != fresh[first]


@pytest.mark.parametrize(
    ("block", "heads", "by_keys"), [(1, 16, False), (48, 16, False), (128, 16, True), (64, 64, False)]
)
def test_lists_are_inverted_where_that_scatters_less(gpu, block, heads, by_keys):
    name, *_ = launches_of(gpu, TopkCase(Case(seq_q=9, seq_k=512, heads=heads, kv_heads=1), 2, block))[-1]
    assert "topk_backward" in name
    assert ("by_keys" in name) == by_keys


@pytest.mark.parametrize(
    ("fields", "is_split"), [({}, True), ({"seq_q": 600}, False), ({"deterministic": True}, False)]
)
def test_lists_are_split_only_to_fill_the_gpu(gpu, fields, is_split):
    base = replace(Case(batch=1, seq_q=1, seq_k=2048, heads=4, kv_heads=1), **fields)
    (compacting, *_), (forward, *_) = launches_of(gpu, TopkCase(base, 1024), LSE)
    assert "compact" in compacting
    assert ("split" in forward) == is_split


def test_a_latent_has_one_sum_and_nothing_grows_with_both_lengths(gpu):
    q, k = (torch.zeros(1, seq, heads, 64, dtype=BF16, requires_grad=True) for seq, heads in ((512, 2), (4096, 1)))
    out = ud.attention(q, k, k[..., :48], indices=torch.arange(8).expand(1, 512, 1, 8), backend="hopper")
    out.backward(torch.ones_like(out))
    assert "joins_dv" in gpu.launches[-1].name
    assert max(x.numel() for x in gpu.allocations) == k.numel()


def test_dv_stays_apart_where_it_may_be_wanted_by_itself(gpu):
    q, k = (torch.zeros(1, 8, 1, 64, dtype=BF16, requires_grad=True) for _ in "qk")
    options = {"indices": torch.zeros(1, 8, 1, 1, dtype=torch.int32), "backend": "hopper"}
    (v := k[..., :48]).retain_grad()
    ud.attention(q, k, v, **options).sum().backward()
    assert "joins_dv" not in gpu.launches[-1].name
    # An operator gets one tensor for both, whether or not one of them was detached.
    with FlopCounterMode(display=False):
        ud.attention(q, k, k, **options).sum().backward()
    assert "joins_dv" not in gpu.launches[-1].name


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"deterministic": True}, "add to dK and dV atomically"),
        ({"mask": torch.ones(8, 8, dtype=torch.bool)}, "takes no mask together with indices"),
        ({"alibi_slopes": torch.ones(2)}, "takes no alibi_slopes together with indices"),
        ({"score": ud.scores.relative(torch.ones(2, 3), 1)}, "takes no score function together with indices"),
    ],
)
def test_refusals(gpu, options, reason):
    q = torch.zeros(1, 8, 2, 64, dtype=BF16, requires_grad=True)
    (found,) = ud.explain(
        q, q, q, indices=torch.zeros(1, 8, 1, 1, dtype=torch.int32), backend="hopper", **options
    ).reasons["hopper"]
    assert reason in found
