"""`indices` and `index_block`."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import undivided as ud
from support.calls import build, integers
from support.cases import FP64, packed
from support.running import assert_same, cache_call, cache_cases, devices, results, sizes, small_cases, small_tiles
from support.spies import LargestTensor
from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared
from undivided.backends import blockwise
from undivided.backends.blockwise import tiles

both = pytest.mark.parametrize("backend", ["math", "blockwise"])
pytestmark = pytest.mark.usefixtures("seeded")


def drawn(call, block, count, for_each_head):
    """Distinct entries in any order, with empty ones of both kinds among them."""
    blocks, kv_heads = -(-sizes(call)[2] // block), call.k.shape[-2] if for_each_head else 1
    indices = torch.rand(*call.q.shape[:-2], kv_heads, blocks + 2).argsort(-1)[..., :count]
    return indices.masked_fill(torch.rand(indices.shape) < 0.2, -1).to(call.q.device)


def as_mask(call, indices, block):
    """Joined with the call's own."""
    _, heads, keys = sizes(call)
    chosen = (indices[..., None] == torch.arange(keys, device=indices.device) // block).any(-2).transpose(-2, -3)
    chosen, own = chosen.repeat_interleave(heads // chosen.shape[-3], -3), call.options.get("mask")
    return chosen if own is None else chosen & own


@devices
@given(case=small_cases, shape=small_tiles, block=st.integers(1, 4), count=st.integers(1, 7), flags=st.integers(0, 7))
def test_any_tiling_agrees_with_math_and_with_a_mask(device, case, shape, block, count, flags):
    call = build(case, device)
    indices = drawn(call, block, count, for_each_head=flags & 1).to(torch.int32 if flags & 2 else torch.int64)
    expected = results(call, "math", indices=indices, index_block=block)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "tile_shape", lambda problem: shape)
        patch.setattr(tiles, "can_read", lambda problem: bool(flags & 4) and device == "cpu")
        assert_same(results(call, "blockwise", indices=indices, index_block=block), expected)
    if not call.packed:
        assert_same(expected, results(call, "math", mask=as_mask(call, indices, block)))


@cache_cases
@pytest.mark.parametrize(("block", "count"), [(1, 90), (24, 5)])
def test_caches(case, block, count):
    call = cache_call(case, "cpu")
    indices = drawn(call, block, count, for_each_head=block > 1)
    actual = results(call, "blockwise", indices=indices, index_block=block)
    same = {"indices": indices, "index_block": block} if call.packed else {"mask": as_mask(call, indices, block)}
    assert_same(actual, results(call, "math", **same))


@both
def test_packed_sequences_count_from_their_own_key_0(backend):
    lengths_q, lengths_k = (3, 0, 5, 2), (6, 2, 9, 0)
    call = build(packed(lengths_q, lengths_k, heads=4, kv_heads=2, dim=4, dtype=FP64, kv_starts=(1, 0, 3, 0)), "cpu")
    indices = drawn(call, 2, 6, for_each_head=True)
    out = ud.attention_varlen(*call[:3], **call.options, indices=indices, index_block=2, backend=backend)
    parts = (*(x.split(lengths_q) for x in (out, indices, call.q)), call.k.split(lengths_k), call.v.split(lengths_k))
    for start, (actual, own, *qkv) in zip(call.options["kv_starts"], zip(*parts, strict=True), strict=True):
        alone = ud.attention(*(x[None] for x in qkv), kv_starts=start[None], indices=own[None], index_block=2)
        torch.testing.assert_close(actual, alone[0])


@both
def test_with_a_prepared_mask(backend):
    q, k, v = (torch.randn(2, 70, heads, 4, dtype=FP64) for heads in (4, 2, 2))
    indices = torch.rand(2, 70, 2, 70).argsort(-1)[..., :30]
    documents = ud.masks.documents(torch.randint(2, (2, 70)).cummax(1).values)
    for shape in ((1, 4, 70, 70), (2, 1, 1, 70), (2, 1, 70, 1)):
        mask = documents & ud.masks.from_dense(torch.rand(shape) < 0.7)
        actual = ud.attention(q, k, v, indices=indices, mask=mask, backend=backend)
        torch.testing.assert_close(actual, ud.attention(q, k, v, indices=indices, mask=mask.to_dense(), backend="math"))


def flat(indices, **options):
    """The mean of j + 1 over the visible keys of 8."""
    indices = torch.tensor(indices)[None, :, None]
    q, v = torch.zeros(1, indices.shape[1], 1, 2), torch.arange(1.0, 9).view(1, 8, 1, 1)
    return ud.attention(q, torch.zeros(1, 8, 1, 2), v, indices=indices, **options).flatten().tolist()


@both
def test_by_hand(backend):
    huge = [-(2**63), 2**63 - 1, 2**32 + 1, 8]
    assert flat([[0, -1, 4, -1], [7, 8, 8, -5], huge], backend=backend) == [3, 8, 0]
    assert flat([[2, 3], [0, 2**62]], index_block=3, backend=backend) == [7.5, 2]
    assert flat([[0, 1]], index_block=2**29, backend=backend) == [4.5]
    lengths = {"kv_starts": torch.tensor([1]), "kv_lengths": torch.tensor([5])}
    assert flat([[0, 2, 2], [1, 2, 2]], index_block=3, **lengths, backend=backend) == [2.5, 4.5]
    assert flat([[7, 6], [7, 6]], causal=True, backend=backend) == [7, 7.5]


@both
def test_lists_without_entries(backend):
    q = torch.ones(1, 3, 1, 2, requires_grad=True)
    out, lse = ud.attention(q, q, q, indices=torch.zeros(1, 3, 1, 0).int(), return_lse=True, backend=backend)
    assert lse.isneginf().all()
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), q)[0].any()


def test_the_layout_does_not_move_the_axes_of_indices():
    q, indices = torch.randn(2, 5, 3, 4), torch.rand(2, 5, 3, 5).argsort(-1)[..., :2]
    heads_first = ud.attention(*[q.transpose(1, 2)] * 3, indices=indices, layout="bhsd")
    torch.testing.assert_close(heads_first.transpose(1, 2), ud.attention(q, q, q, indices=indices))


def test_a_latent_that_is_both_keys_and_values():
    q, latent = torch.randn(1, 6, 4, 10, dtype=FP64), torch.randn(1, 6, 1, 10, dtype=FP64, requires_grad=True)
    indices = torch.rand(1, 6, 1, 6).argsort(-1)[..., :3]
    assert torch.autograd.gradcheck(lambda x: ud.attention(q, x, x[..., :8], indices=indices), latent, fast_mode=True)


def test_nan_stays_with_the_queries_that_chose_it():
    q, k, v = (torch.randn(1, 4, 1, 2) for _ in "qkv")
    k[0, 3] = v[0, 3] = torch.nan
    indices = torch.tensor([[0, -1], [1, 0], [2, -1], [3, -1]])[None, :, None]
    out = ud.attention(*(x.requires_grad_() for x in (q, k, v)), indices=indices, backend="blockwise")
    for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))):
        assert x.isnan().all(-1).flatten().tolist() == [False, False, False, True]


def test_work_and_memory_follow_the_chosen_keys():
    def measured(seq_k):
        q, k = torch.randn(1, 4096, 2, 4, requires_grad=True), torch.randn(1, seq_k, 1, 4, requires_grad=True)
        mask = ud.masks.from_dense(torch.rand(seq_k) < 0.9)
        indices = torch.arange(16).expand(1, 4096, 1, 16)
        problem = problems.dense(q, k, k, Shared(indices=indices), mask=mask, bias=torch.randn(seq_k).requires_grad_())
        with LargestTensor() as seen:
            blockwise.backward(problem, blockwise.forward(problem), torch.ones_like(q), None)
        return seen.elements, seen.operators

    assert measured(64) == measured(32768)


def test_deterministic_output_ignores_other_sequences():
    lengths = (37, 60, 1)
    call = build(packed(lengths, heads=4, kv_heads=2, dim=32, dtype=torch.float32, deterministic=True), "cpu")
    indices = drawn(call, 1, 50, for_each_head=True)
    together = ud.attention_varlen(*call[:3], **call.options, indices=indices)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        *qkv, own = (x[start:stop] for x in (*call[:3], indices))
        alone = ud.attention_varlen(*qkv, integers([0, stop - start], "cpu"), indices=own, deterministic=True)
        assert torch.equal(together[start:stop], alone)


def test_only_entries_that_name_a_key_must_be_distinct():
    q, twice = torch.ones(2, 2, 1, 2), torch.tensor([[0, 1], [1, 1]]).expand(2, 2, 2)[:, :, None]
    with pytest.raises(ValueError, match=r"entries of indices\[1, 1, 0\] must be distinct, got 1 more than once"):
        ud.attention(q, q, q, indices=twice, kv_lengths=torch.tensor([1, 2]))
    assert ud.attention(q, q, q, indices=twice, q_lengths=torch.tensor([1, 1])).sum() == 4
    tokens = q.flatten(0, 1)
    with pytest.raises(ValueError, match=r"entries of indices\[1, 0\] must be distinct"):
        ud.attention_varlen(tokens, tokens, tokens, torch.tensor([0, 2]), indices=twice.flatten(0, 1))
    assert (
        ud.attention_varlen(tokens, tokens, tokens, torch.tensor([0, 1, 2, 3]), indices=twice.flatten(0, 1)).sum() == 4
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": torch.zeros(1, 3, 1, 2).int()}, ValueError, "must be distinct"),
        ({"indices": torch.zeros(1, 3, 1, 1)}, TypeError, "indices must have dtype torch.int32 or torch.int64"),
        ({"indices": torch.zeros(1, 3, 1).int()}, ValueError, r"\(batch, Sq, kv heads or 1, n\) = \(1, 3, 2 or 1, n\)"),
        ({"indices": torch.zeros(1, 3, 4, 1).int()}, ValueError, "indices must have shape"),
        ({"indices": torch.zeros(1, 2, 1, 1).int()}, ValueError, "indices must have shape"),
        ({"indices": torch.zeros(1, 3, 1, 1).int(), "index_block": 0}, ValueError, "index_block must be between 1 and"),
        ({"indices": torch.zeros(1, 3, 1, 1).int(), "index_block": 2.0}, TypeError, "index_block must be an integer"),
        ({"index_block": 2}, ValueError, "index_block must be 1 without indices"),
        ({"index_block": True}, TypeError, "index_block must be an integer"),
        ({"indices": torch.zeros(1, 3, 1, 1).int(), "backend": "flash"}, ValueError, "takes no indices"),
    ],
)
def test_errors_come_before_the_append(options, error, message):
    q, new, cache = torch.ones(1, 3, 4, 8), torch.ones(1, 3, 2, 8), torch.zeros(1, 4, 2, 8)
    ud.attention_with_cache(q, cache.clone(), cache.clone(), torch.tensor([0]), k=new, v=new)  # which leaves a shortcut
    with pytest.raises(error, match=message):
        ud.attention_with_cache(q, cache, cache, torch.tensor([0]), k=new, v=new, **options)
    assert not cache.any()
