"""The table of cases with `indices`, and how a back end is held to one.

The oracle gets a mask that says what the lists say, and so applies the usual accuracy rule. Each dtype, pair of head
sizes, and set of softcap, ALiBi, pages and FP8 costs a kernel compile, so the cases keep to a few.
"""

import functools
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from support import calls
from support.cache_cases import LATENT, CacheCase, cached
from support.caches import Stored
from support.cases import FP16, FP32, Case, packed
from support.oracle import Oracle, assert_identical, assert_zero_in_padding
from support.targets import LSE, LSE_GRAD, function_of, poison_free_memory


@dataclass(frozen=True)
class TopkCase:
    """A `CacheCase` has no gradients, and nor has a `deterministic` one."""

    base: Case
    count: int  # entries in a list
    block: int = 1
    shared: bool = False  # by all KV heads
    dtype: torch.dtype = torch.int32
    # Where the empty entries stand: "anywhere", "last" or "first". Or with "none", only entries past the keys are.
    empty: str = "anywhere"
    strides: str = "contiguous"  # or "entries_outside", "every_second" or "same_for_queries"
    # V lies in K's first channels, as a "view" or "detached". For a `CacheCase`, its `latent` says so.
    v_in_k: str = ""

    @property
    def gpu_only(self):
        return self.base.gpu_only

    def check(self, target):
        (_check_cache if isinstance(self.base, CacheCase) else _check_call)(self, target)


def lists(case, queries, keys, device):
    """(*queries, kv heads or 1, count), for sequences of up to so many keys. Empty entries take every kind of value."""
    generator, base = torch.Generator().manual_seed(case.base.seed), case.base
    shape = *queries, 1 if case.shared else base.kv_heads or base.heads
    blocks = -(-keys // case.block)
    entries = torch.rand(*shape, max(blocks, case.count), generator=generator).argsort(-1)[..., : case.count]
    if case.empty != "none":
        limits = torch.iinfo(case.dtype)
        rubbish = [-1, -1, -2, blocks, 2**29, 2**31 - 1, -(2**31), limits.min, limits.max]
        rubbish += [2**32, 2**32 + 1, -(2**32), 2**31] * (case.dtype is torch.int64)  # the low words may name keys
        # Some lists are nearly full and some nearly empty.
        is_empty = torch.rand(entries.shape, generator=generator) < torch.rand(*shape, 1, generator=generator) ** 3
        if case.empty != "anywhere":
            is_empty = is_empty.sort(descending=case.empty == "first").values
        drawn = torch.tensor(rubbish)[torch.randint(len(rubbish), entries.shape, generator=generator)]
        entries = entries.where(~is_empty, drawn)
    entries = entries.to(device, case.dtype)
    views = {
        "contiguous": entries.contiguous,
        "entries_outside": lambda: entries.movedim(-1, 0).contiguous().movedim(0, -1),
        "every_second": lambda: torch.stack([entries * 0, entries], -1)[..., 1],
        "same_for_queries": lambda: entries[..., :1, :, :].expand(entries.shape),
    }
    return views[case.strides]()


def as_mask(indices, block, heads, keys):
    """(batch..., heads, Sq, keys), from (batch..., Sq, kv heads or 1, n)."""
    blocks, entries = -(-keys // block), indices.long().transpose(-2, -3)
    named = entries.new_zeros(*entries.shape[:-1], blocks + 1, dtype=torch.bool)
    named.scatter_(-1, entries.where((entries >= 0) & (entries < blocks), blocks), True)
    chosen = named[..., torch.arange(keys, device=indices.device) // block]
    return chosen.repeat_interleave(heads // chosen.shape[-3], -3)


def _with(call, **options):
    return call._replace(options=call.options | options)


def build(case, device):
    """The call of a case that is no `CacheCase`, and the same with a mask, which only the oracle takes."""
    base, call = case.base, calls.build(case.base, device)
    if case.v_in_k:
        call = call._replace(v=call.k[..., : call.v.shape[-1]])
    keys = max(*(base.kv_lengths or base.packed_k or base.packed_q), 1) if call.packed else base.seq_k
    indices = padded = lists(case, call.q.shape[:-2], keys, device)
    if call.packed:
        padded = pad_sequence(indices[: sum(base.packed_q)].split(base.packed_q), batch_first=True)
        padded = padded if padded.shape[1] else indices[None, :1]  # `math` pads to at least one query
    mask = as_mask(padded, case.block, base.heads, keys)
    return _with(call, indices=indices, index_block=case.block), _with(call, mask=mask)


class _OracleOfOneLatent(Oracle):
    """Its dK includes dV."""

    @staticmethod
    def _joined(gradients):
        dk, dv = gradients["dk"], gradients["dv"]
        return gradients | {"dk": dk + F.pad(dv, (0, dk.shape[-1] - dv.shape[-1]))}

    @functools.cached_property
    def _sensitivities(self):
        return self._joined(Oracle._sensitivities.func(self))

    def gradients(self, through_lse):
        return [self._joined(side) for side in super().gradients(through_lse)]


def _run_with_view(call, target):
    """`Target.run` would make V a leaf."""
    q, k = (x.detach().requires_grad_() for x in (call.q, call.k))
    if q.is_cuda:
        poison_free_memory()
    options = call.options | {"return_lse": True, "backend": target.backend}
    out, lse = function_of(call)(q, k, k[..., : call.v.shape[-1]], **options)
    dq, dk = torch.autograd.grad((out, lse), (q, k), (call.d_out, call.d_lse))
    return {"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk}


def _check_call(case, target):
    call, masked = build(case, target.device)
    if case.v_in_k == "view":
        results, oracle = _run_with_view(call, target), _OracleOfOneLatent(masked)
    else:
        results, oracle = target.run(call, LSE if case.base.deterministic else LSE_GRAD), Oracle(masked)
    oracle.check(results)
    assert_zero_in_padding(results, *calls.padding(case.base))
    if case.base.deterministic:
        assert_identical(results, target.run(call, LSE))


class StoredWithLists(Stored):
    def __init__(self, case, device):
        super().__init__(case.base, device)
        self._block = case.block
        indices = lists(case, self.call.q.shape[:-2], max(*case.base.kv_lengths, 1), device)
        self._indices = indices.flatten(0, -3)
        self.call = _with(self.call, indices=indices, index_block=case.block)

    def _padded_call(self, members):
        call, indices = super()._padded_call(members), self._indices[self._rows(members, spare=0)]
        return _with(call, mask=as_mask(indices, self._block, self.case.heads, call.k.shape[1]))


def _check_cache(case, target):
    stored = StoredWithLists(case, target.device)
    stored.check_results(target.run(stored.call, LSE), target)


_SCORING = {"softcap": 4.0, "alibi": "bh", "sinks": True}
_WIDE = {"kv_heads": 1, "dim": 576, "v_dim": 512, "scale": 192**-0.5}
_TINY = Case(batch=1, seq_q=2, seq_k=150, heads=3, kv_heads=1)


def _small():
    """Few queries, since Triton's interpreter runs these too."""

    def tiny(**fields):
        return replace(_TINY, **fields)

    yield "tokens", TopkCase(tiny(batch=2, heads=4, kv_heads=2), 70, empty="none")
    yield "blocks", TopkCase(tiny(causal=True, layout="bhsd"), 4, 24, dtype=torch.int64, strides="entries_outside")
    yield "one_long_block", TopkCase(tiny(seq_k=40), 3, 2**29, empty="none", strides="every_second")
    lengths = {"batch": 2, "seq_q": 3, "q_lengths": (2, 3), "kv_lengths": (140, 0), "kv_starts": (37, 0)}
    yield "lengths", TopkCase(tiny(**lengths, sinks=True), 9, 7, empty="first")
    yield "left_padded", TopkCase(tiny(seq_q=4, seq_k=4, kv_starts=(2,), causal=True, left_padded_queries=True), 4)
    scored = tiny(heads=4, kv_heads=2, window=(70, 9), q_offset=(90,), **_SCORING)
    yield "scores", TopkCase(scored, 60, shared=True, dtype=torch.int64)
    varlen = packed((0, 2, 1, 1), (5, 70, 0, 30), spare=(1, 4), heads=3, kv_heads=1, causal=True, sinks=True)
    yield "packed", TopkCase(replace(varlen, kv_starts=(0, 9, 0, 0)), 12, 3, empty="last")
    yield "several_tiles", TopkCase(tiny(seq_q=1, heads=40), 40)
    yield "float32-odd", TopkCase(tiny(dim=13, v_dim=7, dtype=FP32, scale=-0.2), 20, strides="same_for_queries")
    yield "huge", TopkCase(tiny(scores="huge"), 70)
    yield "negative", TopkCase(tiny(scores="negative"), 20)
    strided = tiny(q_strides="unaligned", kv_strides="fused_after_heads", upstream_strides="same_everywhere")
    yield "strides", TopkCase(strided, 20)
    yield "latent", TopkCase(tiny(seq_q=1, **_WIDE | {"heads": 20}), 40, v_in_k="view")
    yield "latent-detached", TopkCase(tiny(seq_q=1, **_WIDE | {"heads": 20}), 20, v_in_k="detached")
    yield "split", TopkCase(tiny(seq_q=1, seq_k=400, sinks=True), 260, empty="none")
    few = {"heads": 3, "kv_heads": 1, "dim": 64}
    yield "cache-append", TopkCase(cached((90, 1), append=1, **few), 5, 16)
    yield "pages-window", TopkCase(cached((200,), 3, seq_q=2, window=(130, 0), **few), 60)
    mixed = cached((300, 0), 16, queries=(1, 1), sinks=True, **few)
    yield "pages-packed-split", TopkCase(mixed, 13, 20, dtype=torch.int64)
    yield "fp8_cache-latent", TopkCase(cached((70,), 1, fp8="kv", append=1, **LATENT | {"heads": 20}), 40)
    yield "fp8_q", TopkCase(cached((70, 9), fp8="qkv", **few), 30)


def _large():
    """Many programs on each SM, many steps in each, and many queries that add to the same keys."""
    large = Case(seq_q=300, seq_k=900, heads=8, kv_heads=2, gpu_only=True)
    blocks = replace(large, heads=32, dim=128, causal=True)
    wide = replace(large, batch=1, seq_q=100, heads=64, causal=True, **_WIDE)
    yield "tokens", TopkCase(large, 600, dtype=torch.int64)
    yield "width_2051", TopkCase(replace(large, seq_q=70, seq_k=3000, heads=16, dim=256), 2051, shared=True)
    yield "prefill", TopkCase(replace(large, seq_q=600, seq_k=600, causal=True), 256, empty="last")
    yield "deterministic", TopkCase(replace(large, seq_q=3, deterministic=True), 600)
    yield "rising", TopkCase(replace(large, scores="rising"), 300)
    yield "huge", TopkCase(replace(large, scores="huge"), 300)
    for block in (4, 64, 100, 128):
        yield f"blocks_of_{block}", TopkCase(blocks, max(400 // block, 5), block)
    lengths = {"q_lengths": (300, 77), "kv_lengths": (513, 900), "kv_starts": (130, 0), "window": (400, 9)}
    yield "blocks_of_64-scores", TopkCase(replace(large, **lengths, **_SCORING), 9, 64, shared=True)
    yield "blocks_of_64-narrow_window", TopkCase(replace(large, heads=14, window=(20, 3)), 15, 64, empty="none")
    yield "blocks_of_128-wide", TopkCase(replace(blocks, seq_q=100, heads=16, dim=256), 4, 128)
    yield "scores", TopkCase(replace(large, **lengths, **_SCORING), 30, 16)
    varlen = packed((0, 130, 1, 0, 64, 200), (5, 257, 90, 0, 0, 630), spare=(70, 70), heads=8, kv_heads=2)
    yield "packed", TopkCase(replace(varlen, causal=True, sinks=True, gpu_only=True), 300, strides="every_second")
    yield "packed-blocks_of_64", TopkCase(replace(varlen, causal=True, gpu_only=True), 6, 64)
    yield "expanded_latent-fp16", TopkCase(replace(large, heads=2, dim=192, v_dim=128, dtype=FP16), 200, shared=True)
    yield "narrow", TopkCase(replace(large, seq_q=100, heads=66, dim=24), 200)
    yield "float32", TopkCase(replace(large, dim=128, dtype=FP32), 200)
    yield "latent", TopkCase(wide, 300, v_in_k="view")
    yield "latent-detached", TopkCase(wide, 300, v_in_k="detached")
    yield "latent-values_apart", TopkCase(wide, 300)
    yield "k_is_v", TopkCase(replace(wide, dim=512), 300, v_in_k="view")

    def decode(page, lengths=(3000, 0, 1, 700), **fields):
        return cached(lengths, page, gpu_only=True, **fields)

    yield "decode", TopkCase(decode(None, heads=32, kv_starts=(130, 0, 0, 9)), 16, 128)
    yield "decode-pages", TopkCase(decode(16, dim=64, seq_q=3, sinks=True), 2048)
    yield "decode-most_chunks", TopkCase(decode(1, (20000,), dim=64), 16384, empty="none")
    yield "decode-mixed", TopkCase(decode(24, queries=(1, 0, 1, 150), dim=64), 20, 50)
    yield "decode-fp8_cache", TopkCase(decode(16, heads=32, fp8="kv"), 16, 64)
    yield "decode-latent", TopkCase(decode(64, seq_q=2, **LATENT | {"heads": 128}), 2048)
    yield "decode-latent-fp8_cache", TopkCase(decode(64, fp8="kv", **LATENT | {"heads": 64}), 2048)


TOPK_CASES = [*_small(), *((f"large-{name}", case) for name, case in _large())]
