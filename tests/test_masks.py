"""Masks against predicates written apart from them: as values, through the back ends, and with the rest of PyTorch."""

import contextlib
import copy
import functools
import io
import itertools
import operator
import pickle
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import undivided as ud
from calls import Call
from oracle import Oracle, assert_identical, assert_zero_in_padding
from targets import GRAD, LSE_GRAD, OUT, TRITON, Target, on
from undivided import execution, masks
from undivided.backends.blockwise import passes
from undivided.backends.blockwise import tiles as tiling

BLOCKWISE, MATH, HOPPER = Target("cpu", "blockwise"), Target("cpu", "math"), Target("cuda", "hopper")
N = 667  # 23 * 29: six tiles of 128 each way, and no multiple of 8
ENDS = (290, 291, 330, N)  # of the documents; the first and last hold whole tiles

everywhere, only_hopper = on([BLOCKWISE, HOPPER, TRITON]), on([HOPPER])


@pytest.fixture(autouse=True)
def _fresh_state(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


def grid(seq_q=N, seq_k=N, device="cpu"):
    return torch.arange(seq_q, device=device)[:, None], torch.arange(seq_k, device=device)


def inputs(target, seq_q=N, seq_k=N, batch=(2,), heads=4, kv_heads=2, dim=64):
    """q, k, v and the gradient of the output."""
    dtype, dim = (torch.bfloat16, dim) if target.device == "cuda" else (torch.float32, dim // 8)
    sizes = (seq_q, heads), (seq_k, kv_heads), (seq_k, kv_heads), (seq_q, heads)
    return [torch.randn(*batch, *size, dim, dtype=dtype, device=target.device) for size in sizes]


def check(target, mask, visible, tensors, mode=GRAD, **options):
    """Holds a call with `mask` to float64 with the boolean tensor `visible`."""
    q, k, v, d_out = tensors
    results = target.run(Call(q, k, v, options | {"mask": mask}, d_out), mode)
    Oracle(Call(q, k, v, options | {"mask": visible.to(q.device)}, d_out)).check(results)
    return results


def with_gradients(function, tensors, *rest):
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    out = function(*leaves, *rest)
    gradients = torch.autograd.grad(out, leaves, tensors[3])
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=True))


def attend(target, **options):
    return lambda q, k, v, mask: ud.attention(q, k, v, mask=mask, backend=target.backend, **options)


def assert_follows(results, visible, tensors, **options):
    Oracle(Call(*tensors[:3], options | {"mask": visible.to(tensors[0].device)}, tensors[3])).check(results)


def problem_of(tensors, mask, **options):
    with mock.patch.object(execution, "run", return_value=(tensors[0].flatten(0, -4), None)) as run:
        ud.attention(*tensors[:3], mask=mask, **options)
    return run.call_args.args[0]


def ids_of(ends, length=N):
    return (torch.arange(length)[:, None] >= torch.tensor(ends)).sum(1)


def same(ids):
    return ids[..., None, :, None] == ids[..., None, None, :]


def boxes(shape, kernel):
    """A neighborhood from the queries' side, by slicing."""
    visible = torch.zeros(*shape, *shape, dtype=torch.bool)
    for query in itertools.product(*map(range, shape)):
        corner = [min(max(x - box // 2, 0), size - box) for x, size, box in zip(query, shape, kernel, strict=True)]
        visible[query][tuple(slice(at, at + box) for at, box in zip(corner, kernel, strict=True))] = True
    return visible.flatten(len(shape)).flatten(0, len(shape) - 1)


def by_rows(starts, ends, seq_q):
    """Intervals from the keys' side, by slicing."""
    visible = torch.ones(*starts.shape[:2], seq_q, starts.shape[2], dtype=torch.bool)
    places = itertools.product(*map(range, starts.shape))
    for (b, h, j, _), start, end in zip(places, starts.flatten().tolist(), ends.flatten().tolist(), strict=True):
        visible[b, h, max(start, 0) : max(end, 0), j] = False
    return visible


# The twelve masks of FlashMask's benchmark


@functools.cache
def flashmask_table():
    """For each name: causal, the hidden (start, end) of each key, and who sees what in other words."""
    i, j = grid()
    doc = ids_of(ENDS)
    s, e = torch.tensor((0, *ENDS))[doc], torch.tensor(ENDS)[doc]
    together, earlier = doc[i] == doc[j], j <= i
    w, g, last = 300, 16, ENDS[-2]
    in_prefix = j < s + (e - s) // 2
    turn = ids_of((140, 200, 330, 480, 481, 600, N))  # a question and two answers, then one and three
    question, sample = (turn == 0) | (turn == 3), (turn >= 3).long()
    turn_end, sample_end = torch.tensor((140, 200, 330, 480, 481, 600, N))[turn], torch.tensor((330, N))[sample]
    span = ((j >= 50) & (j < 90)) + 2 * ((j >= 250) & (j < 650))
    span_end = torch.tensor((0, 90, 650))[span]
    evicted = torch.randint(N // 2, N + 100, (2, 4, N), generator=torch.Generator().manual_seed(0)).clamp(max=N)
    return {
        "full": (False, [(0, 0)], torch.ones(N, N, dtype=torch.bool)),
        "causal": (False, [(0, j)], earlier),
        "sliding_window": (True, [((j + w).clamp(max=N), N)], earlier & (i - j < w)),
        "causal_document": (True, [(e, N)], earlier & together),
        "document": (False, [(e, N), (0, s)], together),
        "share_question": (
            True,
            [(torch.where(question, sample_end, turn_end), N)],
            earlier & (sample[i] == sample[j]) & (question[j] | (turn[i] == turn[j])),
        ),
        "global_sliding": (
            False,
            [(torch.where(j < g, N, j + 200 + 1), N), (g, j - 100)],
            (i < g) | (j < g) | ((i - 200 <= j) & (j <= i + 100)),
        ),
        "causal_blockwise": (True, [(e, last)], earlier & (together | (i >= last))),
        "prefix_lm_document": (False, [(e, N), (0, torch.where(in_prefix, s, j))], together & (earlier | in_prefix)),
        "prefix_lm_causal": (False, [(N, N), (0, torch.where(j < N // 2, 0, j))], earlier | (j < N // 2)),
        "qk_sparse": (True, [(j, span_end)], earlier & ~((span[i] == span[j]) & (span[j] > 0))),
        "random_eviction": (True, [(evicted, N)], earlier & (i < evicted[:, :, None])),
    }


@everywhere
@pytest.mark.parametrize("name", flashmask_table())
def test_flashmask_table(target, name):
    causal, pairs, visible = flashmask_table()[name]
    zeros = torch.zeros(1, 1, N, dtype=torch.int32)
    starts, ends = (torch.stack([zeros + x for x in side], -1).to(target.device) for side in zip(*pairs, strict=True))
    mask = masks.intervals(starts, ends)
    shown = mask.to_dense(N).cpu()
    assert (visible == (shown.tril() if causal else shown)).all()
    check(target, mask, visible, inputs(target, dim=128), causal=causal)


# Every constructor and combination

KINDS = ("intervals", "documents", "prefix", "line", "image", "dense", "keys", "queries", "function", "both_forms")


@functools.cache
def example(kind, device="cpu"):
    """A mask for a batch of 2, 4 heads and N tokens, and its booleans."""
    generator = torch.Generator().manual_seed(0)
    i, j = grid()
    if kind == "intervals":
        starts = torch.randint(-100, N + 100, (1, 4, N // 29, 3), generator=generator)
        ends = starts + torch.randint(-100, 400, starts.shape, generator=generator)
        starts, ends = (x.repeat_interleave(29, 2) for x in (starts, ends))
        return masks.intervals(starts.to(device), ends.to(device)), by_rows(starts, ends, N)
    if kind == "documents":
        ids = torch.stack([ids_of(ENDS), ids_of((64, 128, 600))])
        return masks.documents(ids.to(device)), same(ids)
    if kind == "prefix":
        lengths = torch.tensor([300, 0])
        return masks.prefix(lengths.to(device)), (j < lengths.view(2, 1, 1, 1)) | (j <= i)
    if kind in ("line", "image"):
        shape, kernel = ((N,), (400,)) if kind == "line" else ((23, 29), (7, 4))
        return masks.neighborhood(shape, kernel), boxes(shape, kernel)
    if kind == "function":
        mask = masks.from_function(
            lambda b, h, i, j: (i // 260 + j // 260 + h) % 3 != b, N, N, batch=2, heads=4, device=device
        )
        stripes = [(i // 260 + j // 260 + h) % 3 != b for b in range(2) for h in range(4)]
        return mask, torch.stack(stripes).view(2, 4, N, N)
    if kind == "both_forms":
        (a, visible_a), (b, visible_b) = example("documents", device), example("dense", device)
        return a & b, visible_a & visible_b
    visible = tiled({"dense": (2, 4, N, N), "keys": (2, 1, 1, N), "queries": (4, N, 1)}[kind], generator)
    return masks.from_dense(visible.to(device)), visible


def tiled(shape, generator=None):
    """Booleans whose tiles of 128 are empty, partial or full."""
    density = torch.randint(3, (*shape[:-2], *(-(-size // 128) for size in shape[-2:])), generator=generator) / 2
    for axis in range(-min(len(shape), 2), 0):
        density = density.repeat_interleave(128, axis).narrow(axis, 0, shape[axis])
    return torch.rand(shape, generator=generator) < density


@pytest.mark.parametrize("join", [operator.and_, operator.or_])
@pytest.mark.parametrize("first", KINDS)
def test_every_pair_combines(first, join):
    for second in KINDS:
        (a, visible_a), (b, visible_b) = example(first), example(second)
        assert (join(a, b).to_dense(N) == join(visible_a, visible_b)).all(), second


@on([BLOCKWISE, MATH, HOPPER])
@pytest.mark.parametrize("kind", KINDS)
def test_every_constructor_attends(target, kind):
    mask, visible = example(kind, target.device)
    assert (mask.to_dense(N).cpu() == visible).all()
    check(target, mask, visible, inputs(target), LSE_GRAD)


@everywhere
@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x("documents") & x("prefix"),
        lambda x: (x("documents") | x("intervals") | x("line")) & x("keys"),
        lambda x: x("prefix") & x("queries") | x("image"),
        lambda x: x("intervals") & x("documents") & x("line") & x("function"),
    ],
    ids=["prefix_in_documents", "union_of_intervals", "union_to_bits", "seven_intervals"],
)
def test_combinations_attend(target, formula):
    mask = formula(lambda kind: example(kind, target.device)[0])
    check(target, mask, formula(lambda kind: example(kind)[1]), inputs(target))


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((1,), (1,)), ((9,), (4,)), ((9,), (9,)), ((1, 1), (1, 1)), ((8, 8), (3, 8)), ((3, 5, 7), (2, 3, 5))],
)
def test_neighborhoods(shape, kernel):
    assert torch.equal(masks.neighborhood(shape, kernel).to_dense()[0, 0], boxes(shape, kernel))


def test_one_kernel_size_serves_every_axis():
    assert torch.equal(masks.neighborhood((5, 6), 3).to_dense()[0, 0], boxes((5, 6), (3, 3)))
    assert torch.equal(masks.neighborhood(7, 3).to_dense()[0, 0], boxes((7,), (3,)))


def test_an_id_that_comes_back_starts_a_new_document():
    assert torch.equal(masks.documents(torch.tensor([7, 7, -1, 7])).to_dense()[0], same(torch.tensor([0, 0, 1, 2])))


@everywhere
def test_intervals_of_any_integers(target):
    values = torch.tensor([-(2**40), -(2**31), -1, 0, 63, 64, 65, 150, 2**31 - 1, 2**32 + 5])
    starts, ends = (x.reshape(1, 1, -1, 1) for x in torch.meshgrid(values, values, indexing="ij"))
    mask, visible = masks.intervals(starts.to(target.device), ends.to(target.device)), by_rows(starts, ends, 150)
    check(target, mask, visible, inputs(target, 150, 100))
    nothing = masks.from_dense(torch.tensor(False, device=target.device))
    assert torch.equal((mask | nothing).to_dense(150).cpu(), visible)


def test_a_chain_of_unions_keeps_few_intervals():
    starts = torch.randint(-5, 40, (4, 2, 1, 300, 3))
    ends = starts + torch.randint(-5, 30, starts.shape)
    mask = functools.reduce(operator.or_, map(masks.intervals, starts, ends))
    visible = functools.reduce(operator.or_, (by_rows(*pair, 50) for pair in zip(starts, ends, strict=True)))
    assert torch.equal(mask.to_dense(50), visible)
    problem = problem_of(inputs(BLOCKWISE, 50, 300), mask)
    assert (problem.mask_intervals.shape, problem.mask_bits) == ((2, 1, 300, 9, 2), None)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(0, 5), (5, 0), (1, 1), (1, 70), (70, 1), (64, 3), (65, 3)])
def test_small_sizes(seq_q, seq_k):
    i, j = grid(seq_q, seq_k)
    visible, tensors = (i + j) % 3 != 1, inputs(BLOCKWISE, seq_q, seq_k)
    for mask in (masks.from_dense(visible), masks.from_function(lambda b, h, i, j: (i + j) % 3 != 1, seq_q, seq_k)):
        assert torch.equal(mask.to_dense(seq_q, seq_k)[0, 0], visible)
        assert_identical(*(with_gradients(attend(BLOCKWISE), tensors, x) for x in (mask, visible)))
        assert str(mask).startswith(repr(mask))


# With the other options


@everywhere
@pytest.mark.parametrize("kind", ["intervals", "dense", "both_forms", "raw"])
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"window": (200, 70)}, {"causal": True, "q_offset": -130}],
    ids=["causal", "window", "offset"],
)
def test_with_causal_and_window(target, kind, options):
    mask, visible = example("dense" if kind == "raw" else kind, target.device)
    check(target, visible.to(target.device) if kind == "raw" else mask, visible, inputs(target), **options)


@everywhere
@pytest.mark.parametrize("kind", ["intervals", "dense", "keys", "raw"])
@pytest.mark.parametrize("causal", [False, True])
def test_padding_holds_nan(target, kind, causal):
    mask, visible = example("dense" if kind == "raw" else kind, target.device)
    lengths = {"q_lengths": [N, 301], "kv_lengths": [500, 650], "kv_starts": [0, 135]}
    lengths = {name: torch.tensor(values, device=target.device) for name, values in lengths.items()}
    token = torch.arange(N, device=target.device)
    q_padding = token >= lengths["q_lengths"][:, None]
    k_padding = (token < lengths["kv_starts"][:, None]) | (token >= lengths["kv_lengths"][:, None])
    tensors = inputs(target)
    for x, padding in zip(tensors, (q_padding, k_padding, k_padding, q_padding), strict=True):
        x[padding] = torch.nan
    mask = visible.to(target.device) if kind == "raw" else mask
    assert_zero_in_padding(check(target, mask, visible, tensors, causal=causal, **lengths), q_padding, k_padding)


@everywhere
def test_one_prefix_mask_follows_the_positions_of_each_call(target):
    def integers(*values):
        return torch.tensor(values, device=target.device)

    mask = masks.prefix(integers(200, 30))
    for seq_q, options, offsets in [
        (150, {}, (190, 190)),
        (150, {"q_offset": -20}, (-20, -20)),
        (150, {"q_offset": integers(5, 170)}, (5, 170)),
        (150, {"q_offset": integers(100, 0)}, (100, 0)),
        (150, {"q_lengths": integers(150, 40), "kv_lengths": integers(300, 140)}, (150, 100)),
        (1, {"kv_lengths": integers(340, 77)}, (339, 76)),
        (400, {}, (-60, -60)),
    ]:
        i, j = grid(seq_q, 340, target.device)
        visible = (j < integers(200, 30).view(2, 1, 1, 1)) | (j <= i + integers(*offsets).view(2, 1, 1, 1))
        check(target, mask, visible, inputs(target, seq_q, 340), **options)


@everywhere
@pytest.mark.parametrize("shape", [(2, 3), (2, 1), (3,), (1,)])
def test_several_batch_axes(target, shape):
    ids, keys = torch.randint(3, (*shape, 70)).sort().values, torch.rand(*shape, 1, 1, 70) < 0.8
    lengths, offsets, (i, j) = torch.randint(70, shape), torch.randint(-9, 9, (2, 3)), grid(70, 70)
    ids_, keys_, lengths_, offsets_ = (x.to(target.device) for x in (ids, keys, lengths, offsets))
    mask = masks.documents(ids_) & masks.from_dense(keys_) & masks.prefix(lengths_)
    visible = same(ids) & keys & ((j < lengths[..., None, None, None]) | (j <= i + offsets[..., None, None, None]))
    tensors = inputs(target, 70, 70, batch=(2, 3))
    bias = torch.randn(2, 1, 4, 70, 70).to(tensors[0])
    check(target, mask, visible, tensors, bias=bias, q_offset=offsets_)


@everywhere
@pytest.mark.parametrize("kind", ["documents", "dense", "raw"])
def test_deterministic(target, kind):
    mask, visible = example("dense" if kind == "raw" else kind, target.device)
    tensors, function = inputs(target), attend(target, deterministic=True)
    mask, alone = visible.to(target.device) if kind == "raw" else mask, visible[:1].to(target.device)
    results = check(target, mask, visible, tensors, deterministic=True)
    assert_identical(results, with_gradients(function, tensors, mask))
    if kind != "raw":
        alone = masks.from_dense(alone) if kind == "dense" else masks.documents(ids_of(ENDS).to(target.device))
    assert torch.equal(with_gradients(function, [x[:1] for x in tensors], alone)["out"], results["out"][:1])


@pytest.mark.parametrize("kind", ["both_forms", "keys"])
def test_blockwise_without_reading_the_mask(kind):
    """As it runs on every device but the CPU."""
    with mock.patch.object(tiling, "can_read", return_value=False):
        check(BLOCKWISE, *example(kind), inputs(BLOCKWISE), causal=True)


@everywhere
def test_a_mask_that_hides_everything(target):
    for hidden in (torch.tensor(False, device=target.device), torch.zeros(200, 200, device=target.device).bool()):
        for mask in (hidden, masks.from_dense(hidden)):
            results = target.run(Call(*inputs(target, 200, 200)[:3], {"mask": mask}), LSE_GRAD)
            assert results.pop("lse").isneginf().all()
            assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("backend", ["flash", "cudnn", "efficient"])
@pytest.mark.parametrize("kind", ["documents", "keys"])
@everywhere
def test_borrowed_back_ends_refuse(target, backend, kind):
    reasons = ud.explain(*inputs(target)[:3], mask=example(kind, target.device)[0], backend=backend).reasons[backend]
    needs_gpu = target.device == "cpu" and backend != "flash"
    assert ("needs a CUDA GPU" if needs_gpu else "takes no Mask, which it would have to make dense") in reasons


# Raw tensors


@everywhere
@pytest.mark.parametrize(
    "axes", ["".join(axes) for axes in itertools.product("b1", "h1", "q1", "k1")] + ["qk", "k", ""]
)
def test_raw_tensor_of_any_broadcast_shape(target, axes):
    visible = tiled([{"b": 2, "h": 4, "q": 270, "k": 395, "1": 1}[axis] for axis in axes]).to(target.device)
    check(target, visible, visible, inputs(target, 270, 395))
    assert (masks.from_dense(visible).to_dense(270, 395) == visible).all()


@everywhere
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: x.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1),
        lambda x: x.repeat_interleave(3, -1)[..., 1::3],
        lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape),
        lambda x: torch.cat([x, ~x[..., :5]], -1)[..., :-5],
        lambda x: x[:1, :, :1].expand(x.shape),
        lambda x: x[:, :1, :, :1].expand(x.shape),
    ],
    ids=["transposed", "batch_inside", "every_third", "unaligned", "odd_pitch", "expanded_rows", "expanded_keys"],
)
def test_raw_tensor_with_odd_strides(target, arrange):
    visible = arrange(tiled((2, 4, 270, 400)).to(target.device))
    check(target, visible, visible, inputs(target, 270, 400))
    assert torch.equal(masks.from_dense(visible).to_dense(), visible)


@everywhere
def test_raw_tensor_changed_in_place(target):
    visible, tensors = tiled((N, N)).to(target.device), inputs(target)
    check(target, visible, visible, tensors, OUT)
    visible.data.logical_not_()  # behind the back of the version counter
    check(target, visible, visible, tensors)


# What a back end is handed


def test_the_forms_keep_to_their_layout():
    visible = torch.zeros(1, 4, 130, 3, dtype=torch.bool)
    visible[0, 1, [0, 2, 63, 129], 2] = True
    bounds = torch.arange(6).view(2, 1, 3, 1)
    problem = problem_of(inputs(BLOCKWISE, 130, 3), masks.from_dense(visible) & masks.intervals(bounds, bounds + 9))
    assert (problem.mask, problem.mask_intervals.dtype, problem.mask_bits.dtype) == (None, torch.int32, torch.int64)
    assert torch.equal(problem.mask_intervals, torch.stack([bounds, bounds + 9], -1))
    assert problem.mask_bits.shape == (1, 4, 3, 3)
    assert problem.mask_bits[0, 1, :, 2].tolist() == [5 - 2**63, 0, 2]


def test_expanded_axes_are_stored_once():
    keys = torch.tensor([True, False, True]).expand(2, 4, 130, 3)
    assert problem_of(inputs(BLOCKWISE, 130, 3), masks.from_dense(keys)).mask_bits.tolist() == [[[[-1, 0, -1]]]]


@pytest.mark.parametrize("batch", [(2,), (3, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_call_gets_the_same_contiguous_tensors(kind, batch):
    tensors = inputs(BLOCKWISE, batch=batch)
    for mask in (example(kind)[0], example(kind)[0] | example("prefix")[0]):
        first, second = problem_of(tensors, mask), problem_of(tensors, mask)
        assert first.mask_intervals is second.mask_intervals
        assert first.mask_bits is second.mask_bits
        for x, rank in ((first.mask_intervals, 5), (first.mask_bits, 4)):
            assert x is None or (x.is_contiguous() and x.ndim == rank and len(x) in (1, len(first.q)))


def test_decoding_does_not_pile_up_tensors():
    mask = masks.prefix(torch.tensor([3, 4]))
    for seq_k in range(1, 100):
        problem_of(inputs(BLOCKWISE, 1, seq_k), mask)
    assert len(mask._kept) <= 16


def test_inputs_are_copied():
    ids, lengths, visible = ids_of((3,), 9), torch.tensor([4], dtype=torch.int32), torch.rand(1, 9) < 0.5
    bounds = torch.randint(9, (2, 1, 1, 9, 1), dtype=torch.int32)

    def build():
        function = masks.from_function(lambda b, h, i, j: ids[i] == ids[j], 9, 9)
        return (
            masks.documents(ids),
            masks.prefix(lengths),
            masks.from_dense(visible),
            masks.intervals(*bounds),
            function,
        )

    built, expected = build(), [mask.to_dense(9) for mask in build()]
    for x in (ids, lengths, visible, bounds):
        x.zero_()
    assert all(torch.equal(mask.to_dense(9), dense) for mask, dense in zip(built, expected, strict=True))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask))])
def test_a_mask_can_be_copied(duplicate):
    mask = example("prefix")[0] & example("image")[0] | example("documents")[0]
    assert torch.equal(mask.to_dense(), duplicate(mask).to_dense())


# Size


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


def test_bits_are_made_in_pieces():
    seq = 6000
    ids, (i, j) = torch.arange(seq) // 700, grid(seq, seq)
    with LargestTensor() as largest:
        stripes = masks.from_function(lambda b, h, i, j: i % 7 == j % 5, seq, seq)
        mask = stripes & masks.neighborhood((60, 100), (59, 100)) | masks.documents(ids)
    assert largest.bytes <= seq * (seq + 64) // 8
    rows = torch.where(i // 100 < 30, j // 100 < 59, j // 100 > 0)
    assert torch.equal(mask.to_dense()[0], (i % 7 == j % 5) & rows | same(ids))


def test_a_million_tokens_of_intervals_stay_linear():
    token = torch.arange(1_000_000)
    with LargestTensor() as largest:
        mask = (masks.documents(token // 5000) | masks.neighborhood(len(token), 9)) & masks.prefix(token[0])
        picture = str(mask).splitlines()[1:]
    assert largest.bytes <= 32 * len(token)
    assert [row[2 * index] != "·" and row.endswith("··" * (31 - index)) for index, row in enumerate(picture)] == [
        True
    ] * 32


@pytest.mark.parametrize(("seq", "size"), [(2**15, 2**17), (2**20, 2**27)])
def test_hopper_plans_have_the_documented_size(seq, size):
    from undivided.backends.hopper import mask_plans

    mask = mask_plans.Forms(zeros(3, 2, seq, 1, 2, device="meta"), None)
    with mock.patch.object(mask_plans, "launch"):
        plans = mask_plans._plan(mask, seq, seq)
    assert sum(plan.cells.nbytes for plan in plans) == 3 * 2 * size


@everywhere
def test_a_long_sequence_of_documents(target):
    seq, length = (1_000_000, 500) if target is HOPPER else (60_000, 125)
    ids = torch.arange(seq, device=target.device) // length
    mask = masks.documents(ids) & masks.prefix(torch.tensor([0], device=target.device))
    tensors = inputs(target, seq, seq, batch=(1,), heads=1, kv_heads=1)
    results = with_gradients(attend(target), tensors, mask)
    for start in (0, seq // 2, seq - 4 * length):
        part = slice(start, start + 4 * length)
        visible = same(ids[part]).tril()
        assert_follows({name: x[:, part] for name, x in results.items()}, visible, [x[:, part] for x in tensors])


@pytest.mark.parametrize("form", ["intervals", "bits"])
def test_blockwise_skips_empty_tiles(form):
    seq = 4096
    ids = torch.arange(seq) // 512
    first_keys = masks.intervals(torch.zeros(1, 1, 1, 1).int(), (ids > 0).view(1, 1, -1, 1) * seq)
    mask = masks.documents(ids) | first_keys
    mask = mask if form == "intervals" else masks.from_dense(mask.to_dense())
    with mock.patch.object(passes, "load_keys", wraps=passes.load_keys) as load:
        with_gradients(attend(BLOCKWISE), inputs(BLOCKWISE, seq, seq, batch=(1,), heads=2), mask)
    tiles = [call.args[2] for call in load.call_args_list]
    pairs = sum((tile.rows.stop - tile.rows.start) * (tile.keys.stop - tile.keys.start) for tile in tiles)
    assert pairs == 2 * (8 + 7) * 512 * 512


# With the rest of PyTorch


def changing_mask(device, seq, seed):
    """Every kind of part, with contents that depend on the seed, and its booleans."""
    generator, (i, j) = torch.Generator().manual_seed(seed), grid(seq, seq)
    ids = torch.randint(3, (2, seq), generator=generator).sort().values
    lengths, keys = torch.randint(seq, (2,), generator=generator), torch.rand(2, 1, 1, seq, generator=generator) < 0.8
    visible = (same(ids) & ((j < lengths.view(2, 1, 1, 1)) | (j <= i)) | boxes((seq // 10, 10), (3, 3))) & keys
    return [x.to(device) for x in (ids, lengths, keys)], visible


def assemble(ids, lengths, keys):
    image = masks.neighborhood((ids.shape[1] // 10, 10), 3)
    return (masks.documents(ids) & masks.prefix(lengths) | image) & masks.from_dense(keys)


@everywhere
@pytest.mark.parametrize("where", ["passed_in", "built_inside", "raw"])
def test_new_contents_do_not_recompile(target, where):
    torch.compiler.reset()
    plain = attend(target)
    function = (lambda q, k, v, parts: plain(q, k, v, assemble(*parts))) if where == "built_inside" else plain
    compiled, tensors = torch.compile(function, fullgraph=True, backend="aot_eager"), inputs(target, 150, 150)
    for seed in range(3):
        parts, visible = changing_mask(target.device, 150, seed)
        mask = {"passed_in": assemble(*parts), "built_inside": parts, "raw": visible.to(target.device)}[where]
        if seed == 2 and where == "passed_in":
            plain(*tensors[:3], mask)  # what it keeps must not be guarded on
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_follows(with_gradients(compiled, tensors, mask), visible, tensors)


def test_new_lengths_do_not_recompile_a_dynamic_graph():
    torch.compiler.reset()
    compiled = torch.compile(attend(BLOCKWISE), fullgraph=True, dynamic=True, backend="aot_eager")
    for seq in (150, 200, 90):
        (ids, lengths, keys), (i, j) = changing_mask("cpu", seq, seq)[0], grid(seq, seq)
        mask, tensors = (
            masks.documents(ids) & masks.from_dense(keys) & masks.prefix(lengths),
            inputs(BLOCKWISE, seq, seq),
        )
        visible = same(ids) & keys & ((j < lengths.view(2, 1, 1, 1)) | (j <= i))
        with torch.compiler.set_stance("default" if seq == 150 else "fail_on_recompile"):
            assert_follows(with_gradients(compiled, tensors, mask), visible, tensors)


def test_export_builds_a_mask_inside():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, parts):
            return attend(BLOCKWISE)(q, k, v, assemble(*parts))

    tensors, (parts, visible) = inputs(BLOCKWISE, 70, 70), changing_mask("cpu", 70, 1)
    program = torch.export.export(Layer(), (*tensors[:3], changing_mask("cpu", 70, 0)[0]))
    assert_follows(with_gradients(program.module(), tensors, parts), visible, tensors)


def test_inductor_builds_the_same_mask():
    torch.compiler.reset()
    parts, visible = changing_mask("cpu", 150, 0)
    assert torch.equal(torch.compile(assemble, fullgraph=True)(*parts).to_dense(), visible)


@pytest.mark.parametrize("first_use", ["inference", "trace", "vmap", "grad", "checkpoint"])
def test_a_first_use_elsewhere_leaves_the_mask_sound(first_use):
    (parts, visible), tensors = changing_mask("cpu", 70, 0), inputs(BLOCKWISE, 70, 70)
    q, k, v, _ = tensors
    with torch.inference_mode(first_use == "inference"):
        mask = assemble(*parts)

    def function(q, k, v):
        return attend(BLOCKWISE)(q, k, v, mask)

    uses = {
        "inference": lambda: {"out": torch.inference_mode()(function)(q, k, v)},
        "trace": lambda: {"out": make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(q, k, v)(q, k, v)},
        "vmap": lambda: {"out": torch.vmap(function, (0, None, None))(torch.stack([-q, q]), k, v)[1]},
        "grad": lambda: with_gradients(lambda *x: torch.func.vjp(function, *x)[0], tensors),
        "checkpoint": lambda: with_gradients(lambda *x: checkpoint(function, *x, use_reentrant=False), tensors),
    }
    assert_follows(uses[first_use](), visible, tensors)
    assert_follows(with_gradients(function, tensors), visible, tensors)


def test_second_and_forward_derivatives():
    (parts, _), (q, k, v, _) = changing_mask("cpu", 30, 0), inputs(BLOCKWISE, 30, 30, heads=1, kv_heads=1, dim=16)
    function = functools.partial(attend(BLOCKWISE), mask=assemble(*parts) & masks.documents(parts[0]))
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_nothing_reads_a_value():
    parts = [x.to("meta") for x in changing_mask("cpu", 70, 0)[0]]
    mask = assemble(*parts) & (masks.documents(parts[0]) | masks.documents(parts[0][:1]))
    q = torch.empty(2, 70, 4, 8, device="meta")
    assert ud.attention(q, q, q, mask=mask, kv_lengths=parts[1]).shape == q.shape


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@only_hopper
@pytest.mark.parametrize("kind", ["intervals", "bits", "raw"])
def test_no_call_synchronises(target, kind):
    (parts, visible), tensors = changing_mask("cuda", 300, 0), inputs(target, 300, 300)
    ids, full, visible = parts[0], torch.full((2,), 300, device="cuda"), visible.cuda()
    makers = {
        "intervals": lambda: (masks.documents(ids) | masks.documents(ids[:1])) & masks.prefix(full),
        "bits": lambda: assemble(*parts),
        "raw": lambda: visible,
    }
    with no_synchronising():
        results = with_gradients(attend(target, kv_lengths=full), tensors, makers[kind]())
    assert_follows(results, same(ids) | same(ids[:1]) if kind == "intervals" else visible, tensors)


@only_hopper
@pytest.mark.parametrize("where", ["built_inside", "raw"])
def test_cuda_graph_follows_contents_changed_in_place(target, where):
    (parts, visible), tensors = changing_mask("cuda", 300, 0), inputs(target, 300, 300)
    raw = visible.cuda()

    def step():
        return with_gradients(attend(target), tensors, raw if where == "raw" else assemble(*parts))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for seed in (1, 2):
        new_parts, visible = changing_mask("cuda", 300, seed)
        for old, new in zip((*parts, raw), (*new_parts, visible), strict=True):
            old.copy_(new)
        graph.replay()
        assert_follows(results, visible, tensors)


@only_hopper
@pytest.mark.parametrize("kind", ["documents", "prefix", "image"])
def test_a_mask_first_used_in_a_capture_or_on_another_stream(target, kind):
    (warm, visible), tensors = example(kind, "cuda"), inputs(target)
    with_gradients(attend(target), tensors, warm)
    captured_first, aside_first = copy.deepcopy(warm), copy.deepcopy(warm)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = with_gradients(attend(target), tensors, captured_first)
    assert_follows(with_gradients(attend(target), tensors, captured_first), visible, tensors)
    graph.replay()
    assert_follows(replayed, visible, tensors)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # so that the main stream gets there first
        aside = with_gradients(attend(target), tensors, aside_first)
    main = with_gradients(attend(target), tensors, aside_first)
    torch.cuda.synchronize()
    assert_follows(aside, visible, tensors)
    assert_follows(main, visible, tensors)


def in_every_role(mask, device):
    """The mask alone and combined with parts that hide nothing."""
    everything = torch.ones(1, dtype=torch.bool, device=device)
    return mask, mask & masks.from_dense(everything), masks.from_dense(~everything) | mask


REWRITTEN = {
    "documents": lambda ids, lengths, keys: masks.documents(ids),
    "prefix": lambda ids, lengths, keys: masks.prefix(lengths),
    "dense": lambda ids, lengths, keys: masks.from_dense(keys),
    "assembled": assemble,
}


@pytest.mark.parametrize("batch", [(2,), (3, 2)])
@pytest.mark.parametrize("kind", REWRITTEN)
def test_nothing_is_kept_for_a_mask_that_a_compiled_function_built(kind, batch):
    torch.compiler.reset()
    parts, tensors = changing_mask("cpu", 70, 0)[0], inputs(BLOCKWISE, 70, 70, batch=batch)
    built = torch.compile(REWRITTEN[kind], fullgraph=True, backend="aot_eager")(*parts)
    for mask in in_every_role(built, "cpu"):
        first, second = problem_of(tensors, mask), problem_of(tensors, mask)
        assert first.mask_intervals is None or first.mask_intervals is not second.mask_intervals
        assert first.mask_bits is None or first.mask_bits is not second.mask_bits
        assert not mask._kept
        assert torch.equal(mask.to_dense(70), REWRITTEN[kind](*parts).to_dense(70))


def test_where_a_mask_was_built_does_not_recompile():
    torch.compiler.reset()
    (parts, visible), tensors = changing_mask("cpu", 70, 0), inputs(BLOCKWISE, 70, 70)
    built = torch.compile(assemble, fullgraph=True, backend="aot_eager")(*parts)
    compiled = torch.compile(attend(BLOCKWISE), fullgraph=True, backend="aot_eager")
    with_gradients(compiled, tensors, assemble(*parts))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_follows(with_gradients(compiled, tensors, built), visible, tensors)


@only_hopper
@pytest.mark.parametrize("kind", REWRITTEN)
def test_eager_calls_follow_a_mask_that_a_graph_rewrites(target, kind):
    parts, tensors, build = changing_mask("cuda", 300, 0)[0], inputs(target, 300, 300), REWRITTEN[kind]
    build(*parts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        built = build(*parts)
    roles = in_every_role(built, "cuda")
    for seed in (1, 2, 3):
        for old, new in zip(parts, changing_mask("cuda", 300, seed)[0], strict=True):
            old.copy_(new)
        graph.replay()
        for mask in roles:
            assert_follows(with_gradients(attend(target), tensors, mask), build(*parts).to_dense(300), tensors)


# Pictures and errors


@pytest.mark.parametrize("kind", REWRITTEN)
@pytest.mark.parametrize(
    "misuse",
    [
        lambda q, mask: ud.attention(q, q, q, bias=mask),
        lambda q, mask: ud.attention(q, q, q, scale=mask),
        lambda q, mask: masks.from_dense(mask),
        lambda q, mask: ~mask,
        lambda q, mask: mask.shape,
        lambda q, mask: torch.nn.functional.scaled_dot_product_attention(q, q, q, mask),
    ],
)
def test_errors_call_every_mask_a_mask(kind, misuse):
    with pytest.raises((TypeError, AttributeError), match=r"(got|not) Mask$|'Mask'"):
        misuse(torch.zeros(2, 70, 1, 8), REWRITTEN[kind](*changing_mask("cpu", 70, 0)[0]))


def test_printing_draws_the_mask():
    assert str(masks.documents(torch.tensor([[0, 0, 1], [0, 1, 2]]))).splitlines() == [
        "Mask for (batch, heads, Sq, Sk) = (2, 1, 3, 3) on cpu",
        "████··",
        "████··",
        "····██",
    ]
    long = str(masks.prefix(torch.tensor([1600]))).splitlines()[1:]
    assert long[0] == "██" * 16 + "··" * 16
    assert long[-1] == "██" * 31 + "▒▒"


def test_notebooks_get_a_picture():
    image = pytest.importorskip("PIL.Image")
    visible = torch.rand(8, 16) < 0.5
    picture = image.open(io.BytesIO(masks.from_dense(visible)._repr_png_())).convert("L")
    assert picture.size == (192, 96)
    assert [[picture.getpixel((12 * j, 12 * i)) < 128 for j in range(16)] for i in range(8)] == visible.tolist()


def zeros(*shape, **options):
    return torch.zeros(shape, dtype=torch.int32, **options)


def run_with(mask):
    return ud.attention(*inputs(BLOCKWISE, 5, 9)[:3], mask=mask)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: run_with(masks.documents(zeros(2, 9))), ValueError, r"mask must .*\(2, 4, 5, 9\).*\(2, 1, 9, 9\)"),
        (lambda: run_with(masks.neighborhood(5, 3)), ValueError, r"got one for .*\(1, 1, 5, 5\) on any device"),
        (lambda: run_with(masks.prefix(zeros(3))), ValueError, r"got one for .*\(3, 1, any, any\)"),
        (lambda: run_with(masks.prefix(zeros(1, 2))), ValueError, r"got one for .*\(1, 2, 1, any, any\)"),
        (lambda: run_with(masks.intervals(zeros(1, 2, 9, 1), zeros(1))), ValueError, r"\(1, 2, any, 9\)"),
        (lambda: run_with(masks.intervals(zeros(1, 1, 1, 1), zeros(1))), ValueError, r"\(1, 1, any, 1\)"),
        (lambda: run_with(masks.from_function(lambda b, h, i, j: i < j, 1, 9)), ValueError, r"\(1, 1, 1, 9\)"),
        (lambda: run_with(masks.prefix(zeros(2, device="meta"))), ValueError, "on cpu, got one .* on meta"),
        (lambda: run_with(masks.prefix), TypeError, "mask must be a boolean tensor or a Mask.*got function"),
        (lambda: masks.documents(zeros(4)) & masks.documents(zeros(5)), ValueError, r"4, 4\) on cpu and .*5, 5\)"),
        (lambda: masks.prefix(zeros(2)) | masks.prefix(zeros(3)), ValueError, "masks must fit the same calls"),
        (lambda: masks.prefix(zeros(2)) & masks.prefix(zeros(2, device="meta")), ValueError, "on cpu and .* on meta"),
        (lambda: masks.prefix(zeros(2)) & zeros(2).bool(), TypeError, "got Tensor.*from_dense"),
        (lambda: zeros(2).bool() | masks.prefix(zeros(2)), TypeError, "got Tensor.*from_dense"),
        (lambda: masks.prefix(zeros(2)) and masks.prefix(zeros(2)), TypeError, "with & and"),
        (lambda: masks.prefix(zeros(2)).to_dense(), ValueError, "seq_q must be given"),
        (lambda: masks.prefix(zeros(2)).to_dense(-1), ValueError, "seq_q must be at least 0, got -1"),
        (lambda: masks.documents(zeros(4)).to_dense(3), ValueError, r"\(1, 1, 3, 4\).*\(1, 1, 4, 4\)"),
        (lambda: masks.prefix(3), TypeError, "lengths must be a tensor, got int"),
        (lambda: masks.documents(zeros(4).float()), TypeError, "ids must have dtype"),
        (lambda: masks.documents(zeros()), ValueError, "ids must have shape"),
        (lambda: masks.intervals(zeros(9, 1), zeros(9, 1)), ValueError, r"starts and ends .*got \(9, 1\)"),
        (lambda: masks.intervals(zeros(1, 1, 9, 2), zeros(1, 1, 9, 3)), ValueError, "starts and ends must broadcast"),
        (lambda: masks.intervals(zeros(1, 1, 9, 0), zeros(1)), ValueError, "at least one interval"),
        (lambda: masks.neighborhood((4, 4), (3, 5)), ValueError, r"kernel must .*\(4, 4\).*got \(3, 5\)"),
        (lambda: masks.neighborhood((4, 4), (3,)), ValueError, "kernel must have the axes of shape"),
        (lambda: masks.neighborhood((4, 4), 0), ValueError, "each size in kernel must be at least 1, got 0"),
        (lambda: masks.neighborhood((), 1), ValueError, "shape must have at least one axis"),
        (lambda: masks.from_dense(zeros(4, 4)), TypeError, "tensor must have dtype torch.bool"),
        (lambda: masks.from_function(None, 4, 4), TypeError, "fn must be a function"),
        (lambda: masks.from_function(lambda b, h, i, j: i - j, 4, 4), TypeError, "result of fn must have dtype"),
        (lambda: masks.from_function(lambda *_: zeros(3).bool(), 4, 4), ValueError, "result of fn must broadcast"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()
