"""What the public calls make of their arguments. The back ends' arithmetic is tested elsewhere."""

import inspect
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import undivided as ud
from undivided.api.arguments.shared import Shared
from undivided.ops import route

pytestmark = pytest.mark.usefixtures("seeded")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def visible(seq_q, seq_k, **options):
    """Which keys each query sees, read off the output for one-hot values."""
    q, k = torch.zeros(1, seq_q, 1, 8), torch.zeros(1, seq_k, 1, 8)
    return ud.attention(q, k, torch.eye(seq_k)[None, :, None], **options)[0, :, 0] > 0


def problem_of(q, k, v, **options):
    with mock.patch.object(route, "run", wraps=route.run) as run:
        ud.attention(q, k, v, **options)
    return run.call_args.args[0].canonical()


def test_public_names():
    calls = ["attention", "attention_varlen", "attention_with_cache"]
    others = ["explain", "masks", "merge", "quantize_fp8", "scores", "use_backends", "write_cache"]
    assert sorted(ud.__all__) == [*calls, *others]


def test_dense_and_packed_calls_share_their_options():
    dense, packed = (inspect.signature(f).parameters for f in (ud.attention, ud.attention_varlen))
    assert dense.keys() - packed.keys() == {"q_lengths", "layout", "mask", "bias"}
    assert [name for name in dense if name in Shared._fields] == list(Shared._fields)
    assert all(dense[name] == packed[name] for name in dense.keys() & packed.keys())


def test_dense_and_cached_calls_share_their_options():
    dense, cached = (inspect.signature(f).parameters for f in (ud.attention, ud.attention_with_cache))
    assert dense.keys() - cached.keys() == {"q_lengths", "kv_lengths", "layout"}
    assert all(dense[name] == cached[name] for name in dense.keys() & cached.keys() - {"k", "v"})


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_matches_pytorch_and_is_contiguous(layout):
    q, k, v = randn(2, 4, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8)
    arrange = (lambda t: t.transpose(1, 2)) if layout == "bshd" else (lambda t: t)
    out, lse = ud.attention(arrange(q), arrange(k), arrange(v), layout=layout, return_lse=True)
    torch.testing.assert_close(arrange(out), F.scaled_dot_product_attention(q, k, v, enable_gqa=True))
    torch.testing.assert_close(lse, (q @ k.repeat_interleave(2, 1).mT / math.sqrt(8)).logsumexp(-1))
    assert out.is_contiguous()
    assert lse.is_contiguous()


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_slices_of_a_packed_tensor_reach_the_back_end_uncopied(layout):
    q, k, v = torch.randn(2, 6, 3, 4, 8).unbind(2)
    problem = problem_of(q, k, v, layout=layout)
    assert [t.data_ptr() for t in problem[:3]] == [t.data_ptr() for t in (q, k, v)]


@pytest.mark.parametrize(
    ("options", "offset", "left", "right"),
    [
        ({"causal": True}, 3, None, 0),
        ({"causal": "top_left"}, 0, None, 0),
        ({"causal": "top_left", "q_offset": 2}, 2, None, 0),
        ({"causal": True, "q_offset": torch.tensor([-1])}, -1, None, 0),
        ({"causal": True, "window": (1, 2)}, 3, 1, 0),
        ({"causal": "top_left", "window": [1, None]}, 0, 1, 0),
        ({"window": (0, 0)}, 3, 0, 0),
        ({"window": (None, 1)}, 3, None, 1),
        ({"window": (2**31 - 1, 2**70)}, 3, None, None),
        ({"q_offset": 2**40, "causal": True}, 2**40, None, 0),
        ({"q_offset": 2**40, "window": (2**40 - 2, 0)}, 2**40, 2**40 - 2, 0),
        ({"q_offset": 2**40, "window": (5, 0)}, 2**40, 5, 0),
        ({"q_offset": -(2**40), "window": (0, 2**40 + 1)}, -(2**40), 0, 2**40 + 1),
        ({"q_offset": -(2**40), "causal": True}, -(2**40), None, 0),
    ],
)
def test_positions(options, offset, left, right):
    behind = torch.arange(4)[:, None] + offset - torch.arange(7)
    expected = (behind <= (2**62 if left is None else left)) & (-behind <= (2**62 if right is None else right))
    assert torch.equal(visible(4, 7, **options), expected)
    reduced = problem_of(*[torch.zeros(1, 4, 1, 8)] * 3, **options)
    assert all(abs(value or 0) < 2**30 for value in (reduced.options.left, reduced.options.right, reduced.q_offset))


def test_a_scale_of_zero_is_not_the_default():
    q, k, v = (randn(1, 4, 1, 8) for _ in range(3))
    torch.testing.assert_close(ud.attention(q, k, v, scale=0), v.mean(1, keepdim=True).expand_as(v))


def test_deterministic_follows_pytorch_unless_given():
    qkv = [torch.zeros(1, 1, 1, 8)] * 3
    assert not problem_of(*qkv).options.deterministic
    torch.use_deterministic_algorithms(True)
    try:
        assert problem_of(*qkv).options.deterministic
        assert not problem_of(*qkv, deterministic=False).options.deterministic
    finally:
        torch.use_deterministic_algorithms(False)


def test_dropout_follows_the_generator_and_nothing_else_moves_it():
    q = randn(1, 9, 2, 8)
    state = torch.get_rng_state()
    ud.attention(q, q, q)
    ud.explain(q, q, q, dropout=0.5)
    assert torch.equal(state, torch.get_rng_state())
    first, second = (ud.attention(q, q, q, dropout=0.5) for _ in range(2))
    torch.set_rng_state(state)
    assert torch.equal(first, ud.attention(q, q, q, dropout=0.5))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("bias_shape", "mask_shape", "batch_shape"),
    [
        ((5, 7), (7,), ()),
        ((2, 3, 4, 5, 7), (1, 1, 1, 1, 7), ()),
        ((2, 1, 4, 5, 7), (2, 3, 1, 1, 7), (2, 3)),
        ((), (3, 1, 5, 7), (2, 3)),
    ],
)
def test_several_batch_axes(bias_shape, mask_shape, batch_shape):
    q, k, v, bias = randn(2, 3, 4, 5, 8), randn(2, 3, 4, 7, 8), randn(2, 3, 4, 7, 6), randn(*bias_shape)
    mask, lengths = torch.rand(mask_shape) < 0.7, torch.randint(1, 8, (2, 3))
    mask[..., 0] = True
    options = {"bias": bias, "mask": mask, "kv_lengths": lengths, "layout": "bhsd", "return_lse": True}
    problem = problem_of(q, k, v, **options)
    assert (problem.batch_shape or ()) == batch_shape
    assert (problem.bias.numel(), problem.mask.numel()) == (bias.numel(), mask.numel())

    hidden = ~mask | (torch.arange(7) >= lengths[..., None, None, None])
    scores = (q @ k.mT / math.sqrt(8) + bias).masked_fill(hidden, -math.inf)
    actual, expected = ud.attention(q, k, v, **options), (scores.softmax(-1) @ v, scores.logsumexp(-1))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sin().sum() + lse.sum(), (q, k, v, bias)) for out, lse in (actual, expected))
    )


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_any_one_input_can_need_a_gradient(name):
    inputs = {name: randn(1, 3, 2, 8) for name in "qkv"} | {"bias": randn(3, 3), "sinks": randn(2)}
    expected = torch.autograd.grad(ud.attention(**inputs).sin().sum(), inputs[name])
    alone = {other: t if other == name else t.detach() for other, t in inputs.items()}
    torch.testing.assert_close(torch.autograd.grad(ud.attention(**alone).sin().sum(), inputs[name]), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_packed_sequences_match_separate_calls(dtype):
    q, k, v = randn(9, 4, 8), randn(9, 2, 8), randn(9, 2, 3)
    offsets = torch.tensor([0, -1, 3, -1, 8], dtype=dtype)[::2]
    out, lse = ud.attention_varlen(q, k, v, offsets, max_seqlen_q=2**40, causal=True, return_lse=True)
    for rows in (slice(0, 3), slice(3, 8)):
        expected = ud.attention(q[None, rows], k[None, rows], v[None, rows], causal=True, return_lse=True)
        torch.testing.assert_close((out[None, rows], lse[None, :, rows]), expected)
    assert not out[8].any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("batch", "seq_q", "seq_k"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_calls(batch, seq_q, seq_k, compiled):
    q, k, v = randn(batch, seq_q, 2, 8), randn(batch, seq_k, 1, 8), randn(batch, seq_k, 1, 4)
    bias, sinks = randn(seq_q, seq_k), randn(2)
    attention = torch.compile(ud.attention, fullgraph=True, backend="aot_eager") if compiled else ud.attention
    out, lse = attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, backend="hopper")
    assert torch.equal(out, q.new_zeros(batch, seq_q, 2, 4))
    assert torch.equal(lse, sinks[:, None].expand(batch, 2, seq_q))
    gradients = torch.autograd.grad(out.sum() + lse.sum(), (q, k, v, bias, sinks))
    expected = *(torch.zeros_like(t) for t in (q, k, v, bias)), torch.full_like(sinks, batch * seq_q)
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize(("tokens_k", "offsets_q", "offsets_k"), [(0, [0, 3], [0, 0]), (4, [0], [0])])
def test_packed_calls_without_keys_or_sequences(tokens_k, offsets_q, offsets_k):
    q, k = torch.randn(3, 2, 8).bfloat16(), torch.randn(tokens_k, 2, 8).bfloat16()
    out, lse = ud.attention_varlen(q, k, k, torch.tensor(offsets_q), torch.tensor(offsets_k), return_lse=True)
    torch.testing.assert_close((out, lse), (torch.zeros_like(q), torch.full((2, 3), -math.inf)))
