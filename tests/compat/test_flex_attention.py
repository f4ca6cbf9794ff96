"""`compat.flex_attention` and `mask=BlockMask`, against PyTorch's eager FlexAttention."""

import gc
import inspect
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, create_mask

import undivided as ud
from support.spies import LargestTensor, forward_problems
from undivided.compat.flex_attention import flex_attention
from undivided.masks import block_masks

B, H, SQ, SK = 2, 4, 37, 50
pytestmark = [
    pytest.mark.usefixtures("seeded"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]


def qkv(kv_heads=H, kv_batch=B, dtype=torch.float32):
    shapes = (B, H, SQ, 16), (kv_batch, kv_heads, SK, 16), (kv_batch, kv_heads, SK, 8)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def blocks_of(rule, batch=None, heads=None, size=16):
    return create_block_mask(rule, batch, heads, SQ, SK, device="cpu", BLOCK_SIZE=size)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def score_mods():
    table, slopes, gate, scalar = torch.randn(H, SQ + SK), torch.rand(H), torch.randn(B, H, SK), torch.tensor(0.7)
    embedding = torch.nn.Embedding(9, H).requires_grad_(False)
    return {
        "none": None,
        "row": lambda s, b, h, i, j: s + (i - j) / 9,
        "alibi": lambda s, b, h, i, j: s + torch.exp2(-((h + 1) * 8.0 / H)) * (j - i),
        "softcap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
        "table": lambda s, b, h, i, j: s + table[h][i - j + table.shape[1] - SQ] * slopes[h] * scalar,
        "gate": lambda s, b, h, i, j: s + gate[b, h, i] - gate[b, h, j],
        "module": lambda s, b, h, i, j: s + embedding.weight.T[h, (i - j).clamp(-4, 4) + 4],
        "made": lambda s, b, h, i, j: s * torch.ones(SK)[j] + torch.linspace(0, 1, SQ)[i] * (i - j).to(gate) / 9,
        "hides": lambda s, b, h, i, j: torch.where(i > j, s, -float("inf")),
    }


def mask_mods():
    ids, limits = torch.randint(2, (B, SK)).cumsum(1) // 6, torch.tensor([3, 9, 20, 50])
    return {
        "none": None,
        "causal": causal,
        "documents": flex.and_masks(causal, lambda b, h, i, j: ids[b][i] == ids[b][j]),
        "heads": flex.or_masks(lambda b, h, i, j: (i - j).abs() < limits[h], lambda b, h, i, j: j < 2),
        "noop": flex.noop_mask,
    }


def test_the_signature_is_pytorchs():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (flex_attention, flex.flex_attention))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize(("score", "mask"), list(zip(score_mods(), [*mask_mods(), *mask_mods()][1:], strict=False)))
def test_against_pytorch(score, mask):
    torch.compiler.reset()
    tensors, rule = qkv(kv_heads=2), mask_mods()[mask]
    arguments = *tensors, score_mods()[score], rule and blocks_of(rule, B, H), 0.3, True
    out, aux = flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    expected, their_aux = flex.flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    torch.testing.assert_close((out, aux.lse), (expected, their_aux.lse), rtol=1e-4, atol=1e-4)
    assert aux.max_scores is None


@pytest.mark.gpu
@pytest.mark.usefixtures("no_gpu_but_hopper")
@pytest.mark.parametrize(("score", "mask"), [("alibi", "documents"), ("table", "heads"), ("gate", "causal")])
def test_against_pytorch_on_hopper(score, mask):
    torch.compiler.reset()
    with torch.device("cuda"):
        tensors, score_mod, rule = qkv(kv_heads=2, dtype=torch.float16), score_mods()[score], mask_mods()[mask]
    block_mask, found = create_block_mask(rule, B, H, SQ, SK, device="cuda"), []
    for function, dtype in ((flex_attention, torch.float16), (flex.flex_attention, torch.float32)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in tensors]
        with ud.use_backends("hopper"):
            out, aux = function(*leaves, score_mod, block_mask, 0.3, True, return_aux=AuxRequest(lse=True))
        found.append([x.float() for x in (out, aux.lse, *torch.autograd.grad(out.float().sin().sum(), leaves))])
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-2)


def test_gradients_and_maxima():
    """PyTorch has neither on a CPU."""
    q, k, v = (x.requires_grad_() for x in qkv(dtype=torch.float64))
    log_slopes = torch.randn(H, dtype=torch.float64, requires_grad=True)
    out, aux = flex_attention(
        q, k, v, lambda s, b, h, i, j: s - log_slopes.exp()[h] * (i - j), blocks_of(causal),
        return_aux=AuxRequest(lse=True, max_scores=True),
    )  # fmt: skip
    behind = torch.arange(SQ)[:, None] - torch.arange(SK)
    scores = (q @ k.mT / 4 - log_slopes.exp()[:, None, None] * behind).masked_fill(behind < 0, -torch.inf)
    both = (out, *aux), (scores.softmax(-1) @ v, scores.logsumexp(-1), scores.amax(-1))
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sum() + x[1].sum(), (q, k, v, log_slopes)) for x in both))


def test_what_is_returned():
    tensors = qkv()
    out, lse, largest = ud.attention(*tensors, layout="bhsd", return_lse=True, return_max=True)
    torch.testing.assert_close(flex_attention(*tensors, kernel_options={"BLOCK_M": 64}), out)
    torch.testing.assert_close(flex_attention(*tensors, return_lse=True), (out, lse))
    torch.testing.assert_close(flex_attention(*tensors, return_aux=AuxRequest()), (out, (None, None)))
    torch.testing.assert_close(flex_attention(*tensors, return_aux=AuxRequest(max_scores=True)), (out, (None, largest)))


def test_a_call_that_changes_no_score_can_take_a_fused_kernel(monkeypatch):
    seen = forward_problems(monkeypatch)
    flex_attention(*qkv(), lambda s, b, h, i, j: s, blocks_of(causal))
    assert seen[0].options.score is None
    assert seen[0].mask_bits.shape == (1, 1, 1, SK)


def test_keys_that_the_batch_shares():
    arguments = *qkv(kv_batch=1), None, blocks_of(lambda b, h, i, j: j // 25 == b, B)
    torch.testing.assert_close(flex_attention(*arguments), flex.flex_attention(*arguments))


def test_each_call_sees_what_the_functions_close_over_by_then():
    tensors, factor, reach = qkv(), 1.0, torch.tensor(3)

    def scaled(s, b, h, i, j):
        return s * factor

    def near(b, h, i, j):
        return j <= i + reach

    mask = blocks_of(lambda b, h, i, j: (i + j) % 2 == 0)  # every block is partial
    mask.mask_mod = near

    def check():
        expected = ud.attention(*tensors, layout="bhsd", scale=factor / 4, window=(None, int(reach)), q_offset=0)
        torch.testing.assert_close(flex_attention(*tensors, scaled, mask), expected)

    check()
    factor = 2.0
    reach += 4
    check()
    reach = torch.tensor(1)
    check()
    with torch.inference_mode():
        reach = torch.tensor(5)
        check()
        reach += 4
        check()


def test_a_block_mask_is_converted_once_and_not_kept_alive():
    tensors, mask = qkv(), blocks_of(mask_mods()["documents"], B)
    with mock.patch.object(block_masks, "_built", wraps=block_masks._built) as built:
        first = flex_attention(*tensors, block_mask=mask)
        assert torch.equal(ud.attention(*tensors, layout="bhsd", mask=mask), first)
        assert built.call_count == 1
        mask.kv_num_blocks.zero_()
        assert not torch.equal(flex_attention(*tensors, block_mask=mask), first)
    count = len(block_masks._kept)
    del mask, built
    gc.collect()
    assert len(block_masks._kept) < count


def test_the_lists_of_blocks_count_as_in_pytorchs_kernels():
    """Its eager path reads `mask_mod` alone."""
    partial, full = (torch.tensor(x, dtype=torch.int32) for x in ([[0, 1], [2, 0]], [[2, 0], [0, 0]]))
    counts = torch.tensor([[1, 1], [1, 0]], dtype=torch.int32)
    lists = (x[None, None] for x in (counts[0], partial, counts[1], full))
    mask = BlockMask.from_kv_blocks(*lists, (2, 1), lambda b, h, i, j: i % 2 == 0, (4, 3), compute_q_blocks=False)
    expected = [[True, False, True], [False, False, True], [False, False, True], [False, False, False]]
    assert block_masks.converted(mask, (1,), 1).to_dense()[0, 0].tolist() == expected


def test_shared_blocks_with_a_rule_that_reads_b_and_h():
    def rule(b, h, i, j):
        return (i + j + b + h) % 3 != 0

    tensors = qkv()
    expected = ud.attention(*tensors, layout="bhsd", mask=create_mask(rule, B, H, SQ, SK, device="cpu"))
    torch.testing.assert_close(flex_attention(*tensors, block_mask=blocks_of(rule)), expected)


def test_a_rule_compares_in_the_dtypes_of_its_tensors():
    times, levels = 1.7e9 + 10 * torch.arange(SK, dtype=torch.float64), torch.tensor([0.1, 0.2] * 25).bfloat16()
    for rule in (
        lambda b, h, i, j: (times[j] <= times[i]) & (times[i] - times[j] < 60),
        lambda b, h, i, j: levels[j] <= 0.1,
    ):
        expected = create_mask(rule, 1, 1, SQ, SK, device="cpu")
        assert torch.equal(block_masks.converted(blocks_of(rule), (1,), 1).to_dense(), expected)


def test_a_mask_for_a_larger_batch():
    arguments = *qkv(), None, blocks_of(lambda b, h, i, j: j // 16 == b, B + 1)
    torch.testing.assert_close(flex_attention(*arguments), flex.flex_attention(*arguments))


def test_a_scalar_on_the_cpu_does_not_make_another_device_convert_again():
    reach = torch.tensor(3)
    mask = blocks_of(lambda b, h, i, j: j <= i + reach).to("meta")
    assert block_masks.converted(mask, (1,), 1) is block_masks.converted(mask, (1,), 1)


def test_a_tensor_that_is_written_between_two_reads():
    table = torch.ones(SK)
    with pytest.raises(NotImplementedError, match="writes to a tensor that it has read"):
        flex_attention(*qkv(), lambda s, b, h, i, j: table[j] + table.mul_(2)[j])


def test_with_a_cache():
    q, k, v = (x.transpose(1, 2) for x in qkv())
    actual = ud.attention_with_cache(q, k, v, torch.tensor([SK, SK]), mask=blocks_of(causal))
    torch.testing.assert_close(actual, ud.attention(q, k, v, causal="top_left"))
    assert "mask_bits" in ud.explain(q, k, v, mask=blocks_of(causal)).call


def test_the_conversion_never_holds_all_pairs():
    seq, count = 8192, torch.ones(1, 1, 64, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(count, torch.arange(64).int().expand(1, 1, 64, 64).mT, mask_mod=causal)
    with LargestTensor() as seen:
        block_masks.converted(mask, (1,), 1)
    assert seen.elements <= seq**2 // 32


def test_compiled_as_pytorchs_is():
    torch.compiler.reset()
    compiled, mask = torch.compile(flex_attention, backend="aot_eager"), blocks_of(causal)
    for name in ("gate", "table"):
        arguments = *qkv(), score_mods()[name], mask
        torch.testing.assert_close(compiled(*arguments), flex_attention(*arguments))


def test_exported():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes, self.mask = torch.nn.Parameter(torch.rand(H)), blocks_of(causal)

        def forward(self, q, k, v):
            return flex_attention(q, k, v, lambda s, b, h, i, j: s + self.slopes[h] * (j - i), self.mask)

    layer, tensors = Layer(), qkv()
    torch.testing.assert_close(torch.export.export(layer, tuple(qkv())).module()(*tensors), layer(*tensors))


def test_exported_with_a_length_that_the_function_reads():
    class Layer(torch.nn.Module):
        def forward(self, q):
            return flex_attention(q, q, q, lambda s, b, h, i, j: s + (j - i) / q.shape[2])

    exported = torch.export.export(Layer(), (qkv()[0],), dynamic_shapes=({2: torch.export.Dim("seq", max=999)},))
    q = qkv()[1]
    torch.testing.assert_close(exported.module()(q), Layer()(q))


def test_under_torch_func():
    q, k, v = qkv()

    def loss(slopes):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks_of(causal)).sum()

    slopes = torch.rand(H, requires_grad=True)
    torch.testing.assert_close(torch.func.grad(loss)(slopes), torch.autograd.grad(loss(slopes), slopes)[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"key": torch.ones(B, 2, SK, 16), "value": torch.ones(B, 2, SK, 8)}, ValueError, "enable_gqa=True"),
        (lambda: {"query": torch.ones(H, SQ, 16)}, ValueError, r"\(batch, heads, seq, dim\)"),
        (lambda: {"query": torch.ones(B, H, 9, 16), "block_mask": blocks_of(causal)}, ValueError, "must be built for"),
        (lambda: {"block_mask": blocks_of(causal, None, 3)}, ValueError, "a BlockMask must be for"),
        (lambda: {"block_mask": torch.ones(SQ, SK).bool()}, TypeError, "must be a BlockMask or None"),
        (lambda: {"block_mask": blocks_of(causal)[:, :, :1]}, (RuntimeError, ValueError), "BlockMask"),
        (lambda: {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "return_lse must be False"),
        (lambda: {"score_mod": 1}, TypeError, "score_mod must be a function"),
        (lambda: {"score_mod": lambda s, b, h, i, j: s + torch.rand(())}, NotImplementedError, "score_mod uses rand"),
        (lambda: {"score_mod": lambda s, b, h, i, j: s if i > j else -s}, TypeError, "score_mod needs the value"),
    ],
)
def test_errors(change, error, message):
    arguments = dict(zip(("query", "key", "value"), qkv(), strict=True)) | change()
    with pytest.raises(error, match=message):
        flex_attention(**arguments)
