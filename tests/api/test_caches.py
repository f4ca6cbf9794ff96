"""Attention over caches, pages and FP8: the table of cases, and the promises that one call cannot show."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import undivided as ud
from support import fp8_cores
from support.cache_cases import CACHE_CASES, EVERYTHING, FILLED, LATENT, LENGTHS, MIXED, cached
from support.caches import Stored
from support.calls import Call, integers, offsets
from support.cases import BF16, FP8, FP32, Case
from support.checking import Prepared
from support.oracle import Evaluation, Oracle, assert_identical
from support.targets import LSE, TRITON, Target, on
from undivided.backends.blockwise import tiles
from undivided.core import value_checks
from undivided.ops import appends

MATH, BLOCKWISE = Target("cpu", "math"), Target("cpu", "blockwise")
HOPPER, FLASH = Target("cuda", "hopper"), Target("cuda", "flash")
GPU_BLOCKWISE, GPU_TRITON = Target("cuda", "blockwise"), Target("cuda", "triton")
TINY = {"dim": 8, "heads": 4}

KINDS = {
    "decode": {},
    "paged": {"page_size": 16},
    "fp8_cache": {"fp8": "kv"},
    "latent": LATENT,
    "fp8_q": {"fp8": "qkv"},
}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))


def _tests():
    for name, case in CACHE_CASES:
        targets = [HOPPER] if case.gpu_only else [BLOCKWISE, HOPPER]
        if not case.gpu_only and ("everything" in name or "append" in name or "descale" in name or "packed" in name):
            targets += [MATH, GPU_BLOCKWISE, FLASH]
        if TRITON.device == "cuda" or not case.gpu_only:
            targets += [TRITON]
        yield from (pytest.param(case, target, id=f"{name}-{target}", marks=target.marks) for target in targets)


@pytest.mark.parametrize(("case", "target"), list(_tests()))
def test_case(case, target):
    Stored(case, target.device).check(target)


def test_names_are_unique():
    assert len(dict(CACHE_CASES)) == len(CACHE_CASES)


def test_rounded_weights_cost_what_three_bits_should():
    """The tolerance of kernels on the FP8 tensor cores. Rounding to three bits errs by 2.7% in the mean square."""
    generator = torch.Generator().manual_seed(0)
    oracle = Oracle(Call(*torch.randn(3, 1, 256, 2, 64, generator=generator).to(FP8), {}), fp8_weights=True)
    assert 0.02 < (oracle.plain.out - oracle.exact.out).norm() / oracle.exact.out.norm() < 0.03


def test_the_allowance_for_cut_scores_comes_from_their_product_alone(monkeypatch):
    """With exact products it vanishes, and an error in one of them reaches one row."""
    stored = Stored(cached((70, 33), seq_q=5, heads=4, kv_heads=2, dim=32, fp8="qkv", descale="bh"), "cpu")
    call, extra = stored._padded_call((0, 1)), torch.zeros(2, 4, 5, 70)
    extra[1, 3, 2, 7] = 1e4

    def exactly(a, b, *_, **__):
        return a.double() @ b.double()

    monkeypatch.setattr(torch, "_scaled_mm", exactly)
    products = fp8_cores.products
    monkeypatch.setattr(fp8_cores, "products", lambda q, k: products(q, k) + extra)
    exact, cut = (Evaluation(call, torch.float64, x) for x in (None, fp8_cores.CutScores(call)))
    assert ((exact.lse - cut.lse).abs() > 1e-12).nonzero().tolist() == [[1, 3, 2]]


@on([HOPPER])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_fp8_scores_are_those_of_pytorchs_fp8_product(dim, target):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (16 * torch.randn(3, 2, 300, 2, dim, generator=generator)).to(target.device, FP8)
    _, largest = ud.attention(q, k, v, scale=1.0, return_max=True, backend="hopper")
    assert torch.equal(largest, fp8_cores.products(q, k).amax(-1))


@on([BLOCKWISE, HOPPER, TRITON])
@kinds
@pytest.mark.parametrize("seq_q", [1, 5])
def test_deterministic_output_depends_on_neither_batch_nor_capacity(seq_q, kind, target):
    lengths = (9000, 130, 2100, 1) if target is HOPPER else (1100, 130, 1)
    call = Stored(cached(lengths, seq_q=seq_q, deterministic=True, descale="1h", **kind), target.device).call
    together = target.run(call, LSE)
    for index, length in enumerate(lengths):
        options = call.options | {"cache_lengths": call.options["cache_lengths"][index, None]}
        if "block_table" in options:
            options["block_table"] = options["block_table"][index, None, : -(-length // 16)]
            k, v = call.k, call.v
        else:
            k, v = call.k[index, None, :length], call.v[index, None, :length]
        alone = target.run(Call(call.q[index, None], k, v, options), LSE)
        assert_identical(alone, {name: x[index, None] for name, x in together.items()})


@on([BLOCKWISE, HOPPER, TRITON])
def test_deterministic_output_of_a_mixed_paged_batch(target):
    case = cached(page_size=16, deterministic=True, **MIXED)
    call = Stored(case, target.device).call
    together = target.run(call, LSE)["out"][: sum(case.packed_q)].split(case.packed_q)
    for index, q in enumerate(call.q[: sum(case.packed_q)].split(case.packed_q)):
        options = {name: call.options[name][index, None] for name in ("kv_lengths", "block_table")}
        options["cu_seqlens_q"] = offsets([len(q)], target.device)
        alone = target.run(call._replace(q=q, options=call.options | options), LSE, poison=False)
        assert torch.equal(alone["out"], together[index])


def _assert_graph_follows(cases, target):
    """Captures a call of the last case's shapes, and gives it the values of each case. Capture fails on a sync."""
    steps = [Stored(case, target.device) for case in cases]
    static = Stored(cases[-1], target.device).call

    def tensors(call):
        options = [x for x in call.options.values() if isinstance(x, torch.Tensor)]
        factors = [x for x in call.options.get("descale", ()) if x is not None]
        return [*call[:3], *(call.new or ()), *options, *factors]

    for x in tensors(static):
        if not x.is_floating_point():
            x.zero_()  # so that nothing can be sized by the lengths at capture
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        target.run(static, LSE, poison=False)
    with torch.cuda.graph(graph, stream=stream):
        results = target.run(static, LSE, poison=False)
    for step in steps:
        for x, values in zip(tensors(static), tensors(step.call), strict=True):
            x[: len(values)] = values  # a shorter step has fewer pages
        for x in results.values():
            x.fill_(torch.nan)
        graph.replay()
        step.call = step.call._replace(k=static.k[: len(step.call.k)], v=static.v[: len(step.call.v)])
        step.check_results(results, target)


@on([HOPPER, GPU_BLOCKWISE, GPU_TRITON])
@kinds
def test_one_graph_serves_growing_lengths(kind, target):
    steps = [(1, 1, 1), (2, 129, 17), (700, 130, 64), (4100, 131, 1500)]
    _assert_graph_follows([cached(x, capacity=4200, append=1, seed=x[0], **kind) for x in steps], target)


@on([HOPPER, GPU_BLOCKWISE, GPU_TRITON])
def test_one_graph_serves_any_mix_of_paged_sequences(target):
    steps = [((1, 139, 0), (1, 139, 0)), ((70, 1, 69), (71, 140, 69)), ((1, 1, 138), (4100, 141, 900))]
    _assert_graph_follows([cached(lengths, 16, 4200, queries) for queries, lengths in steps], target)


@on([BLOCKWISE, MATH, HOPPER, GPU_BLOCKWISE, TRITON])
@pytest.mark.parametrize("page_size", [None, 3, 16], ids=["decode", "paged_3", "paged_16"])
def test_bad_values_harm_no_other_sequence(page_size, target, monkeypatch):
    """The bad sequence's result is unspecified. An access out of bounds would raise."""
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    stored = Stored(cached((300, 700), page_size, seq_q=2, deterministic=True), target.device)
    good = target.run(stored.call, LSE)["out"]
    for name in stored.call.options.keys() & {"cache_lengths", "block_table"}:
        for value in (-1, -(2**31), 2**31 - 1, 2**20, 5000):
            bad = stored.call.options[name].clone()
            bad[0] = value
            out = target.run(stored.call._replace(options=stored.call.options | {name: bad}), LSE, poison=False)["out"]
            assert torch.equal(out[1], good[1])
    stored.check(target)


@pytest.mark.parametrize("fields", [{"lengths": LENGTHS, "seq_q": 3}, MIXED], ids=["batch", "mixed"])
@pytest.mark.parametrize("fp8", ["", "qkv"])
def test_blockwise_where_it_cannot_read_lengths(fp8, fields, monkeypatch):
    monkeypatch.setattr(tiles, "can_read", lambda _: False)
    Stored(cached(page_size=24, fp8=fp8, **fields, **TINY, **EVERYTHING), "cpu").check(BLOCKWISE)


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.append(func.name())
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def test_blockwise_gathers_no_more_than_a_tile_of_pages(monkeypatch):
    monkeypatch.setattr("undivided.ops.route._tracing", lambda _: False)
    call = Stored(cached([20000], 16, seq_q=128, heads=8, kv_heads=8), "cpu").call
    with _Operators() as seen:
        BLOCKWISE.run(call, LSE)
    assert 0 < seen.largest < call.k.numel() / 16


def test_nothing_but_attention_runs_when_there_is_nothing_to_append():
    q, k, v, options, *_ = Stored(cached(LENGTHS, 16, fp8="kv", **TINY), "cpu").call
    with _Operators() as seen:
        ud.attention_with_cache(q, k, v, **options)
    assert seen.names == ["undivided::attention"]


def test_steps_add_up_to_one_causal_call():
    q, k, v = torch.randn(3, 2, 12, 2, 8)
    caches, lengths = torch.full((2, 2, 12, 2, 8), torch.nan), torch.zeros(2, dtype=torch.int64)
    outs = []
    for step in zip(*(x.split([7, 1, 0, 1, 3], dim=1) for x in (q, k, v)), strict=True):
        before = lengths.clone()
        outs.append(ud.attention_with_cache(step[0], *caches, lengths, k=step[1], v=step[2], causal=True))
        assert torch.equal(lengths, before)
        lengths += step[0].shape[1]
    torch.testing.assert_close(torch.cat(outs, dim=1), ud.attention(q, k, v, causal=True))


@pytest.mark.parametrize("backend", ["math", "blockwise"])
def test_mask_objects_and_dropout_count_logical_slots_after_the_append(backend):
    q, k, v = torch.randn(3, 2, 12, 2, 8)
    table, lengths = torch.arange(8).view(4, 2).T, torch.tensor([12, 7])
    pools = [x.view(2, 4, 3, 2, 8).transpose(0, 1).reshape(8, 3, 2, 8) for x in (k, v)]
    new = {name: torch.stack([x[0, 8:12], x[1, 3:7]]) for name, x in (("k", k), ("v", v))}
    options = {"mask": ud.masks.prefix(torch.tensor([10, 0])), "dropout": 0.3, "backend": backend}
    torch.manual_seed(0)
    out = ud.attention_with_cache(q[:, :4], *pools, lengths - 4, block_table=table, **new, **options)
    torch.manual_seed(0)
    torch.testing.assert_close(out, ud.attention(q[:, :4], k, v, kv_lengths=lengths, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("page_size", [16, 64, 512])
def test_dropout_follows_the_block_table_however_few_the_keys(page_size, backend):
    q, k, v = torch.randn(3, 2, 4 * page_size, 2, 64, device="cuda", dtype=BF16)
    table = torch.arange(8, device="cuda").flip(0).view(2, 4)
    pools = [x.view(8, page_size, 2, 64).flip(0) for x in (k, v)]
    lengths = integers([4 * page_size, 20], "cuda")
    torch.manual_seed(0)
    out = ud.attention_with_cache(q[:, :4], *pools, lengths, block_table=table, dropout=0.3, backend=backend)
    torch.manual_seed(0)
    expected = ud.attention(q[:, :4], k, v, kv_lengths=lengths, dropout=0.3, backend="math")
    torch.testing.assert_close(out, expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(("pages", "most_pages"), [(0, 0), (0, 2), (3, 0)])
def test_cache_without_slots(pages, most_pages):
    q, cache = torch.randn(2, 1, 2, 8).to(FP8), torch.zeros(pages, 4, 2, 8).to(FP8)
    table = torch.zeros(2, most_pages, dtype=torch.int32)
    out, lse = ud.attention_with_cache(q, cache, cache, integers([0, 0], "cpu"), block_table=table, return_lse=True)
    assert out.dtype == BF16
    assert not out.any()
    assert lse.isneginf().all()


def test_contiguous_cache_has_gradients_without_an_append():
    inputs, lengths = [torch.randn(2, 6, 2, 8, requires_grad=True) for _ in range(3)], torch.tensor([6, 2])
    outs = ud.attention_with_cache(*inputs, lengths), ud.attention(*inputs, kv_lengths=lengths)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))


@pytest.mark.parametrize(("cache_dtype", "out_dtype"), [(BF16, BF16), (FP32, FP32), (FP8, BF16)], ids=str)
def test_autocast_never_copies_a_cache(cache_dtype, out_dtype):
    caches, (q, k, v) = torch.zeros(2, 1, 4, 1, 8, dtype=cache_dtype), torch.ones(3, 1, 1, 1, 8)
    with torch.autocast("cpu", BF16):
        out = ud.attention_with_cache(q, *caches, torch.tensor([1]), k=k, v=v)
    assert out.dtype == out_dtype
    assert caches.float()[:, 0, :, 0, 0].tolist() == [[0, 1, 0, 0]] * 2


def test_explain_writes_nothing_and_borrowed_back_ends_refuse():
    q, k, v, options, *_, new = Stored(cached(FILLED, 16, fp8="kv", append=1, **TINY), "cpu").call
    before = k.view(torch.uint8).clone()
    choice = ud.explain(q, k, v, k=new[0], v=new[1], **options)
    assert choice.backend == "blockwise"
    assert {"takes no paged cache", "takes no FP8"} <= set(choice.reasons["efficient"])
    assert torch.equal(k.view(torch.uint8), before)


def test_choice_for_16_bits_is_not_reused_for_fp8():
    q, k, v = torch.randn(3, 1, 9, 2, 8, dtype=BF16)
    ud.attention(q, k, v, backend="flash")
    with pytest.raises(ValueError, match="takes no FP8"):
        ud.attention(q, k.to(FP8), v.to(FP8), backend="flash")


def test_vmap_over_the_queries_of_a_paged_fp8_cache():
    q, k, v, options, *_ = Stored(cached((20, 5), 4, fp8="kv", **TINY), "cpu").call
    stacked = torch.stack([q, -q])
    outs = torch.vmap(lambda x: ud.attention_with_cache(x, k, v, **options))(stacked)
    assert torch.equal(outs, torch.stack([ud.attention_with_cache(x, k, v, **options) for x in stacked]))


@on([BLOCKWISE, HOPPER])
@kinds
def test_compiled_step_appends_in_place_and_is_traced_once(kind, target):
    def step(q, k_cache, v_cache, new, options):
        v_cache = k_cache[..., :512] if v_cache is None else v_cache
        options = options | {"return_lse": True, "backend": target.backend}
        return ud.attention_with_cache(q, k_cache, v_cache, k=new[0], v=new[1], **options)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    case = cached((140, 3, 17), append=1, **kind)
    for index, each in enumerate((case, replace(case, batch=5, kv_lengths=(9, 90, 1, 2, 33), seq_k=96))):
        stored = Stored(each, target.device)
        q, k, v, options, *_, new = stored.call
        if reasons := target.refusal(stored.call, LSE):
            pytest.skip(reasons)
        with torch.compiler.set_stance("fail_on_recompile") if index else contextlib.nullcontext():
            out, lse = compiled(q.clone(), k, None if each.latent else v, new, options)
        stored.check_results({"out": out, "lse": lse}, target)


def test_compiled_mixed_step():
    q, k, v, options, *_ = Stored(cached((9, 20), 4, queries=(5, 1), **TINY), "cpu").call
    slots, new = torch.tensor([4, -1, 9]), torch.randn(2, 3, 2, 8, dtype=BF16)

    def step(k_cache, v_cache):
        ud.write_cache(k_cache, v_cache, slots, *new)
        return ud.attention_varlen(q, k_cache, v_cache, **options), k_cache, v_cache

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(k.clone(), v.clone()), step(k, v), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("by_slot", [False, True])
def test_append_operator_keeps_its_schema(by_slot):
    caches, new = [torch.zeros(2, 4, 2, 8) for _ in "kv"], [torch.randn(2, 1, 2, 8) for _ in "kv"]
    arguments = (*caches, *new, integers([1, 3], "cpu"), None, None, None, by_slot)
    assert set(torch.library.opcheck(appends.operator, arguments).values()) == {"SUCCESS"}


@on([BLOCKWISE, HOPPER, TRITON])
@pytest.mark.parametrize("factor", [0.0, -0.5])
def test_fp8_q_with_a_factor_that_is_not_positive(factor, target):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 300, 2, 128, generator=generator).to(target.device, torch.float8_e4m3fn)
    descale = torch.tensor(factor, device=target.device), None, None
    _, lse = ud.attention(q, k, v, causal=True, descale=descale, return_lse=True, backend=target.backend)
    _, expected = ud.attention(
        q.double() * factor, k.double(), v.double(), causal=True, return_lse=True, backend="math"
    )
    torch.testing.assert_close(lse.double(), expected, rtol=2**-11, atol=2**-11)


@on([HOPPER])
@pytest.mark.parametrize(("dim", "seq", "scale"), [(128, 1000, None), (128, 9000, 0.3), (256, 9000, None)])
def test_fp8_q_is_as_accurate_as_flash_attention_3(dim, seq, scale, target):
    peer = pytest.importorskip("fa3_fwd_interface")
    q, k, v = torch.randn(3, 1, seq, 1, dim, generator=torch.Generator().manual_seed(0)).to(target.device, FP8)
    options = {"causal": True, "scale": scale, "return_lse": True}
    exact = ud.attention(q.double(), k.double(), v.double(), backend="blockwise", **options)
    ours = ud.attention(q, k, v, backend=target.backend, **options)
    theirs = peer.flash_attn_func(q, k, v, softmax_scale=scale, causal=True, return_attn_probs=True)
    for mine, other, right in zip(ours, theirs, exact, strict=True):
        assert (mine - right).norm() <= 1.1 * (other - right).norm()


@on([HOPPER])
@pytest.mark.parametrize("dim", [320, 384, 448])
def test_wide_values_that_are_the_keys(dim, target):
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(1, seq, 1, dim, generator=generator).to(target.device, BF16) for seq in (100, 400))
    call = Call(q, k, k, {})
    Oracle(call).check(target.run(call, LSE))


@on([HOPPER])
@pytest.mark.parametrize("paged", [False, True])
def test_deterministic_packed_batch_needs_little_memory(paged, target):
    q = torch.zeros(256 * 64, 32, 128, dtype=BF16, device=target.device)
    k, options = q, {}
    if paged:
        table = torch.zeros(256, 512, dtype=torch.int32, device=target.device)
        k, options = q[None, :64], {"block_table": table, "kv_lengths": integers([64] * 256, target.device)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ud.attention_varlen(q, k, k, offsets([64] * 256, target.device), deterministic=True, backend="hopper", **options)
    assert torch.cuda.max_memory_allocated() - before < 4 * q.nbytes


@on([HOPPER, TRITON])
def test_deterministic_padded_queries_with_long_keys(target):
    """A sequence with few queries is split, inside a tile that is mostly padding."""
    lengths = {"q_lengths": (1, 4, 5, 90), "kv_lengths": (3000, 2500, 3000, 1100)}
    case = Case(batch=4, seq_q=90, seq_k=3000, heads=8, kv_heads=2, dim=128, deterministic=True, **lengths)
    Prepared(case, target.device).check(target, LSE)
