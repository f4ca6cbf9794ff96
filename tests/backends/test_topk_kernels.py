"""Top-k attention on our kernels. Without a GPU, Triton's small calls are interpreted."""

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
from support.oracle import Oracle
from support.running import results
from support.targets import GENERAL, GRAD, INTERPRETED, TRITON, Target, on
from support.topk_cases import TOPK_CASES, TopkCase
from undivided.core import value_checks

pytestmark = pytest.mark.usefixtures("seeded")
kernels = on([GENERAL, TRITON])
on_a_gpu = on([GENERAL, Target("cuda", "triton")])
CASES = {name: case for name, case in TOPK_CASES if not (case.gpu_only and INTERPRETED)}


@kernels
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_case(case, target, monkeypatch):
    if INTERPRETED:  # which has one SM
        monkeypatch.setattr("undivided.backends.triton.topk.splits._PROGRAMS_PER_SM", 264)
    if target.backend == "hopper":
        if case.base.dtype == FP32:
            pytest.skip("Hopper's kernels take no float32")
        case = replace(case, base=replace(case.base, alibi=None))
    case.check(target)


def zeros(*shape, device):
    return torch.zeros(*shape, 64, dtype=BF16, device=device)


def flat(indices, target, **options):
    """Of each query, the mean of j + 1 over its visible keys of 8."""
    indices = torch.tensor(indices, device=target.device)[None, :, None]
    q, k = zeros(1, indices.shape[1], 1, device=target.device), zeros(1, 8, 1, device=target.device)
    v = k + torch.arange(1, 9, device=target.device)[:, None, None]
    return ud.attention(q, k, v, indices=indices, backend=target.backend, **options)[0, :, 0, 0].tolist()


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


@pytest.fixture
def over_two_pages(target, monkeypatch):
    """An unchecked call over two pages of ones that lie between NaN. Every query has the same list."""
    monkeypatch.setattr(value_checks, "has_values", lambda _: False)

    def attend(queries, offsets, table, lengths, chosen):
        q, pool = zeros(queries, 1, device=target.device), zeros(4, 2, 1, device=target.device) + torch.nan
        pages = pool[1:3].fill_(1)
        return ud.attention_varlen(
            q,
            pages,
            pages.clone(),
            integers(offsets, target.device),
            block_table=integers(table, target.device),
            kv_lengths=integers(lengths, target.device),
            indices=integers(chosen, target.device).expand(queries, 1, -1),
            backend=target.backend,
        )

    return attend


@kernels
def test_bad_offsets_and_pages_stay_in_bounds(target, over_two_pages):
    out = over_two_pages(
        queries=3,
        offsets=[-5, 2, 1, 2**31 - 1],
        table=[[-1, 2], [2**31 - 1, 0], [-(2**31), 7]],
        lengths=[2**31 - 1, 9, 4],
        chosen=[0, 3, 3, 4, 2**29],
    )
    least = 0 if target.backend == "hopper" else 1  # which reads a page that does not exist as zeros; Triton hides it
    assert ((out >= least) & (out <= 1)).all()


@kernels
@pytest.mark.parametrize("page", [-1, 2, 2**31 - 1, -(2**31)])
def test_a_page_that_does_not_exist_is_zeros_or_hidden(page, target, over_two_pages):
    out = over_two_pages(queries=1, offsets=[0, 1], table=[[1, page]], lengths=[4], chosen=[0, 2])
    assert out.unique().tolist() == [0.5 if target.backend == "hopper" else 1]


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
    found = target.run(Call(x, x.clone(), x + 1, {"indices": indices}), GRAD)
    for name, expected in {"out": 1, "dq": 0, "dk": 0, "dv": 1}.items():
        assert (found[name] == expected).all(), name


@on([GENERAL])
@pytest.mark.parametrize("name", ["large-blocks_of_64", "large-decode-pages"])
def test_the_maximum(target, name):
    case = CASES[name]
    call = topk_cases.StoredWithLists(case, "cuda").call if "decode" in name else topk_cases.build(case, "cuda")[0]
    found, expected = (results(call, backend)[2] for backend in (target.backend, "blockwise"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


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
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__, "-k", "cpu-triton"]
    run = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout
