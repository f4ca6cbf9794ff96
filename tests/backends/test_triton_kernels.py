"""Small calls that together take every path of the Triton kernels. Without a GPU, test_triton.py interprets them."""

from dataclasses import replace

import pytest
import torch

import undivided as ud
from support.cache_cases import LATENT, cached
from support.caches import Stored
from support.calls import Call, build, integers, offsets
from support.cases import BF16, FP8, FP16, FP32, Case, packed
from support.checking import Prepared
from support.oracle import Oracle, assert_identical
from support.targets import LSE, LSE_GRAD, OUT, TRITON
from undivided.backends import dispatch

pytestmark = TRITON.marks
ONE = Case(batch=1, heads=1)
SHORT = Case(seq_q=20, seq_k=70, heads=2)
SCORING = {"softcap": 4.0, "alibi": "bh", "sinks": True, "dropout": 0.2}

CASES = {
    "full_and_partial_blocks": replace(ONE, seq_q=260, seq_k=330, window=(250, 70)),
    "grouped": replace(ONE, seq_q=50, seq_k=70, heads=3, kv_heads=1, causal=True, dtype=FP16),
    "group_in_one_program": Case(batch=3, seq_q=3, seq_k=5, heads=2, kv_heads=1),
    "lengths": Case(heads=1, q_lengths=(140, 0), kv_lengths=(200, 131), kv_starts=(70, 128), q_offset=(-9, 3)),
    "left_padded": replace(ONE, seq_q=140, seq_k=140, kv_starts=(70,), causal=True, left_padded_queries=True),
    "packed": packed((0, 130, 9), (5, 70, 0), spare=(3, 4), heads=1, causal=True, sinks=True),
    "float32-odd": replace(ONE, seq_q=40, seq_k=70, dim=13, v_dim=7, dtype=FP32, softcap=1.5),
    "wide": replace(ONE, seq_q=20, seq_k=40, dim=320),
    "dk_and_dv_apart": replace(ONE, seq_q=70, seq_k=40, dim=256),
    "huge": replace(ONE, seq_q=130, seq_k=130, scores="huge"),
    "negative_scale": replace(ONE, seq_q=20, seq_k=70, scale=-0.2, causal=True),
    "everything": replace(SHORT, kv_heads=1, window=(40, 9), mask="b1qk", bias="1hqk", kv_lengths=(70, 33), **SCORING),
    "bias-per_key": replace(ONE, seq_q=70, seq_k=70, bias="1h1k", bias_dtype=FP32),
    "bias-per_query": replace(ONE, seq_q=70, seq_k=70, bias="b1q1", bias_dtype=FP32),
    "bias-deterministic": replace(ONE, batch=2, seq_q=9, seq_k=70, bias="qk", deterministic=True),
    "triangle": Case(batch=(2, 2), seq_q=9, seq_k=9, heads=1, bias="1bhqk", mask="b111k", layout="bhsd"),
    "strides": replace(
        SHORT, batch=1, q_strides="unaligned", kv_strides="fused_after_heads", upstream_strides="same_everywhere"
    ),
}
FEW_HEADS = {"heads": 3, "kv_heads": 1}
CACHE_CASES = {
    "split": cached((700, 0), kv_starts=(130, 0), sinks=True, **FEW_HEADS),
    "pages": cached((300,), 3, seq_q=7, append=2, window=(130, 0), **FEW_HEADS),
    "mixed": cached((300, 60), 16, queries=(1, 50), **FEW_HEADS),
    "fp8_cache": cached((130,), 16, fp8="kv", dtype=FP16, append=1, heads=4),
    "fp8_q": cached((70,), fp8="qkv", seq_q=3, alibi="h", **FEW_HEADS),
    "mask": cached((520,), seq_q=3, mask="bhqk", heads=1, kv_heads=1),
    "latent-split": cached((300,), 16, **LATENT),
    "latent-narrower": cached((40,), seq_q=7, fp8="kv", **LATENT | {"dim": 528, "v_dim": 272, "heads": 3}),
    "tails-in_k": cached((40,), **LATENT | {"dim": 560, "v_dim": 520}),
    "tails-split": cached((300,), dim=520, v_dim=576, fp8="kv", sinks=True, **FEW_HEADS),
    "tail-float32-odd": cached((20,), dim=515, v_dim=7, dtype=FP32, **FEW_HEADS),
    "tail-of_v": cached((40,), dim=64, v_dim=544, bias="1hqk", heads=1, kv_heads=1),
    "tree-split": cached((515, 3), seq_q=7, tree="b", **FEW_HEADS),
    "tree-depths": cached((200, 70), 3, queries=(5, 70), tree="b", window=(9, 0), alibi="h", heads=2, kv_heads=1),
    "tree-any": cached((150, 4), seq_q=9, tree="any", causal=False, window=(70, 1), mask="b1qk", heads=1, kv_heads=1),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_case(case):
    Prepared(case, TRITON.device).check(TRITON, LSE_GRAD)


@pytest.mark.parametrize("case", CACHE_CASES.values(), ids=list(CACHE_CASES))
def test_cache_case(case):
    stored = Stored(case, TRITON.device)
    stored.check_results(TRITON.run(stored.call, LSE), TRITON)


@pytest.mark.parametrize("options", [{}, {"window": (2, 0)}], ids=["plain", "window"])
def test_a_tree_is_read_with_any_strides(options):
    call = Stored(cached((30, 9), seq_q=5, tree="b", **FEW_HEADS, **options), TRITON.device).call
    tree = call.options["tree_mask"]
    strided = tree.mT.repeat_interleave(2, dim=-1)[..., ::2].mT
    assert_identical(
        *(TRITON.run(call._replace(options=call.options | {"tree_mask": x}), LSE) for x in (tree, strided))
    )


def test_v_is_taken_from_k_only_while_it_is_a_view():
    call = Stored(cached((40,), **LATENT), TRITON.device).call
    out = TRITON.run(call, OUT)["out"]
    doubled = (2 * call.k)[..., :512]
    assert doubled.stride() == call.v.stride()
    assert torch.equal(TRITON.run(call._replace(v=doubled), OUT)["out"], 2 * out)
    assert torch.equal(TRITON.run(call, OUT)["out"], out)


def _five_intervals(keys):
    starts = (torch.arange(keys)[:, None] * 7 + torch.arange(5) * 31) % 90 - 9
    return starts[None, None], (starts + 11)[None, None]


@pytest.mark.parametrize("form", ["intervals", "both", "many_intervals"])
def test_mask_objects(form):
    """The first has empty, full and partial blocks, of which a length cuts some."""
    seq = 330 if form == "intervals" else 70
    call = build(replace(ONE, seq_q=seq, seq_k=seq, kv_lengths=(seq - 20,)), TRITON.device)
    tokens = torch.arange(seq, device=TRITON.device)
    mask = ud.masks.documents((tokens[None] >= 0.8 * seq).int())
    if form == "both":
        mask &= ud.masks.from_dense((tokens[:, None] + 2 * tokens) % 5 > 0)
    if form == "many_intervals":
        mask = ud.masks.intervals(*(x.to(TRITON.device) for x in _five_intervals(seq)))
    results = TRITON.run(call._replace(options=call.options | {"mask": mask}), LSE_GRAD)
    Oracle(call._replace(options=call.options | {"mask": mask.to_dense(seq)})).check(results)


def test_a_mask_is_planned_once(monkeypatch):
    from undivided.backends.triton import launch

    names, bound = [], launch.bound

    def recording(config, *rest):
        run = bound(config, *rest)
        return lambda *how: names.append(config.function) or run(*how)

    monkeypatch.setattr(launch, "bound", recording)
    monkeypatch.setattr(dispatch, "_takers", {})
    call = build(replace(ONE, seq_q=9, seq_k=9), TRITON.device)
    call.options["mask"] = ud.masks.documents(torch.arange(9, device=TRITON.device)[None] // 5)
    assert_identical(TRITON.run(call, OUT), TRITON.run(call, OUT))
    assert names == ["make_plan", "forward", "forward"]


def test_deterministic_chunks_follow_from_the_sequence_alone():
    case = cached((1100, 9), 16, capacity=2100, queries=(1, 9), deterministic=True, heads=1, kv_heads=1)
    call = Stored(case, TRITON.device).call
    options = {"kv_lengths": call.options["kv_lengths"][:1], "block_table": call.options["block_table"][:1, :69]}
    alone = call._replace(q=call.q[:1], options=call.options | options | {"cu_seqlens_q": offsets([1], TRITON.device)})
    assert torch.equal(TRITON.run(alone, OUT)["out"], TRITON.run(call, OUT)["out"][:1])


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_fp8_value_is_widened_exactly(dtype):
    v = torch.arange(256, dtype=torch.uint8, device=TRITON.device).view(FP8).view(2, 1, 1, 128)
    call = Call(torch.zeros_like(v, dtype=dtype), torch.zeros_like(v), v, {})
    torch.testing.assert_close(TRITON.run(call, OUT)["out"], v.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["kv_lengths", "cu_seqlens_q", "block_table"])
def test_bad_values_are_clamped(name, monkeypatch):
    """The interpreter follows raw pointers, so an access this far out of bounds would end the process."""
    monkeypatch.setattr("undivided.core.value_checks.may_read", lambda _: False)
    call = Stored(cached((9, 20), 4, queries=(1, 2), heads=1, kv_heads=1), TRITON.device).call
    bad = integers([2**31 - 1, -(2**31)] * call.options[name].numel(), TRITON.device)
    bad = bad[: call.options[name].numel()].view(call.options[name].shape)
    assert TRITON.run(call._replace(options=call.options | {name: bad}), OUT)["out"].shape == call.q.shape


def test_deterministic_masked_output_ignores_the_padding():
    q, k, v = torch.randn(3, 1, 192, 1, 16, device=TRITON.device)
    ids = (torch.arange(192, device=TRITON.device)[None] >= 100).int()
    lengths = dict.fromkeys(("q_lengths", "kv_lengths"), integers([100], TRITON.device))
    options = {"deterministic": True, "backend": "triton"}
    padded = ud.attention(q, k, v, mask=ud.masks.documents(ids), **lengths, **options)
    alone = ud.attention(q[:, :100], k[:, :100], v[:, :100], mask=ud.masks.documents(ids[:, :100]), **options)
    assert torch.equal(padded[:, :100], alone)


def test_nan_gradient_of_a_fully_masked_query_s_lse_reaches_nothing():
    leaves = torch.randn(3, 1, 4, 1, 16, device=TRITON.device, requires_grad=True)
    mask = torch.arange(4, device=TRITON.device)[:, None] != 1
    d_lse = torch.ones(1, 1, 4, device=TRITON.device).masked_fill(~mask.T, torch.nan)
    found, expected = (
        torch.autograd.grad(ud.attention(*leaves, mask=mask, return_lse=True, backend=name)[1], leaves, d_lse)
        for name in ("triton", "math")
    )
    torch.testing.assert_close(found, expected)
