"""`masks.blocks`: as a value, through PyTorch's tools, in Hopper's plans, and on every back end."""

import io
import operator
import pickle

import pytest
import torch

import undivided as ud
from support.fake_gpu import fake_gpu
from support.mask_cases import BLOCKWISE, HOPPER, MATH, attend, check, inputs, problem_of, with_gradients
from support.mask_cases import drawn_blocks as drawn
from support.oracle import assert_identical
from support.spies import LargestTensor
from support.targets import GRAD, OUT, TRITON, on
from undivided import masks
from undivided.backends.hopper import block_tiles

pytestmark = pytest.mark.usefixtures("seeded", "no_gpu_but_hopper")
every_backend, only_hopper = on([MATH, BLOCKWISE, HOPPER, TRITON]), on([HOPPER])


# The value


@pytest.mark.parametrize("size", [1, 7, 32, 64, 100, 128, 192, 1000, (1, 64), (64, 1), (40, 24), [128, 64]], ids=str)
@pytest.mark.parametrize("lengths", [(1, 1), (64, 129), (385, 300)], ids=str)
def test_it_shows_the_selected_blocks(size, lengths):
    mask, visible = drawn(size, *lengths)
    assert torch.equal(mask.to_dense(*lengths), visible)


def test_its_lengths_default_to_whole_blocks():
    mask = masks.blocks(torch.eye(2, 3, dtype=torch.bool), (2, 1))
    assert mask.to_dense().int().tolist() == [[[[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 0]]]]
    assert repr(mask) == "Mask for (batch, heads, Sq, Sk) = (1, 1, 3 to 4, 3) on cpu"
    assert len(str(mask).splitlines()) > 1
    assert masks.blocks(torch.ones(0, 2, dtype=torch.bool), 8).to_dense().shape == (1, 1, 0, 16)


def test_it_has_a_copy_which_pickles_and_moves():
    selection = torch.rand(3, 3) < 0.5
    mask = masks.blocks(selection, 50) & masks.prefix(torch.tensor([70]))
    before = mask.to_dense(120, 140)
    selection.logical_not_()
    assert torch.equal(pickle.loads(pickle.dumps(mask)).to_dense(120, 140), before)
    assert mask.to("meta").to_dense(120, 140).is_meta


def test_nothing_has_an_entry_for_each_key_and_line():
    selection, token = torch.rand(512, 512) < 0.1, torch.arange(2**15)
    q = torch.zeros(1, len(token), 1, 1)
    with LargestTensor() as largest:
        mask = (masks.blocks(selection, 64) | masks.blocks(selection[::2, ::2], 128)) & masks.documents(token // 999)
        problem = problem_of([q, q, q], mask)
    assert (problem.mask_bits.shape, problem.options.mask_key_block) == ((1, 1, 512, 512), 64)
    assert largest.elements <= selection.numel()


def others(seq):
    """With the keys that a word stands for after `&` and after `|` with blocks of 48."""
    token = torch.arange(seq)
    return {
        "same": (drawn(48, seq, seq, (1, 4))[0], 48, 48),
        "other": (drawn((128, 32), seq, seq, (2, 1))[0], 16, 16),
        "coprime": (drawn(35, seq, seq)[0], 1, 1),
        "documents": (masks.documents(token // 90), 48, 1),
        "prefix": (masks.prefix(torch.tensor([30, 100])), 48, 1),
        "intervals": (masks.intervals(token.view(1, 1, -1, 1), torch.tensor(150)), 48, 1),
        "image": (masks.neighborhood((10, seq // 10), 5), 1, 1),
        "keys": (masks.from_dense(torch.rand(seq) < 0.8), 1, 1),
        "queries": (masks.from_dense(torch.rand(seq, 1) < 0.8), 48, 48),
        "both_forms": (drawn(96, seq, seq)[0] & masks.documents(token // 90), 48, 1),
    }


@pytest.mark.parametrize("name", others(50))
@pytest.mark.parametrize("join", [operator.and_, operator.or_], ids=["and", "or"])
def test_it_combines(name, join):
    seq = 250
    (mask, visible), (other, *key_blocks) = drawn(48, seq, seq), others(seq)[name]
    expected, tensors = join(visible, other.to_dense(seq, seq)), inputs(BLOCKWISE, seq, seq)
    for combined in (join(mask, other), join(other, mask)):
        assert torch.equal(combined.to_dense(seq, seq), expected)
        assert problem_of(tensors, combined).options.mask_key_block == key_blocks[join is operator.or_]
    check(BLOCKWISE, combined, expected, tensors, OUT)


@pytest.mark.parametrize(
    ("selection", "size", "error", "message"),
    [
        (torch.ones(2, 2), 8, TypeError, "selection must"),
        (torch.ones(2).bool(), 8, ValueError, r"selection must have shape .* got \(2,\)"),
        (torch.ones(2, 2).bool(), 0, ValueError, "size must be at least 1"),
        (torch.ones(2, 2).bool(), (8, 8, 8), ValueError, "size must be an integer or a pair"),
        (torch.ones(2, 2).bool(), (8, 8.0), TypeError, "size must be an integer"),
    ],
)
def test_bad_arguments(selection, size, error, message):
    with pytest.raises(error, match=message):
        masks.blocks(selection, size)


def test_it_fits_only_lengths_with_as_many_blocks():
    mask = drawn(64, 128, 192)[0]
    for lengths in ((64, 192), (129, 192), (128, 128), (128, 193)):
        with pytest.raises(ValueError, match=r"got one for .*\(2, 4, 65 to 128, 129 to 192\)"):
            ud.attention(*inputs(BLOCKWISE, *lengths)[:3], mask=mask)
    assert "(2, 4, 101 to 128, 151 to 192)" in repr(mask & drawn(50, 128, 192)[0])
    with pytest.raises(ValueError, match="must fit the same calls"):
        mask & drawn(64, 192, 192)[0]


# Calls


def test_a_known_call_tells_sizes_of_blocks_apart():
    tensors, everything = inputs(BLOCKWISE, 96, 96), masks.documents(torch.zeros(96, dtype=torch.int32))
    for size in (16, 32, 16, 32):
        mask, visible = drawn(size, 96, 96)
        check(BLOCKWISE, mask & everything, visible, tensors, OUT)


def test_with_indices_and_with_several_batch_axes():
    mask, visible = drawn((40, 24), 100, 130)
    q, k, v, _ = inputs(BLOCKWISE, 100, 130)
    indices = torch.rand(2, 100, 1, 130).argsort()[..., :50]
    torch.testing.assert_close(*(ud.attention(q, k, v, mask=x, indices=indices) for x in (mask, visible)))
    mask, visible = drawn(32, 100, 130, (3, 1, 4))
    check(BLOCKWISE, mask, visible, inputs(BLOCKWISE, 100, 130, batch=(3, 2)))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("inside", [False, True])
def test_compiled(inside, dynamic):
    def layer(q, k, v, given, size):
        return ud.attention(q, k, v, mask=masks.blocks(given, size) if inside else given)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for seq, size in ((300, 128), (380, 128), (200, 48)):
        selection, tensors = torch.rand(2, 4, -(-seq // size), -(-seq // size)) < 0.5, inputs(BLOCKWISE, seq, seq)
        given = selection if inside else masks.blocks(selection, size)
        assert_identical(with_gradients(compiled, tensors, given, size), with_gradients(layer, tensors, given, size))


def test_combined_in_a_graph_of_dynamic_shapes():
    def layer(q, k, v, a, b):
        return ud.attention(q, k, v, mask=a | b)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for seq in (200, 330):
        given = *inputs(BLOCKWISE, seq, seq)[:3], drawn(48, seq, seq)[0], drawn((128, 32), seq, seq)[0]
        assert torch.equal(compiled(*given), layer(*given))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_and_stored(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, selection):
            return ud.attention(q, k, v, mask=masks.blocks(selection, (40, 24)))

    def arguments():
        return *inputs(BLOCKWISE, 100, 130)[:3], torch.rand(2, 4, 3, 6) < 0.5

    file, given = io.BytesIO(), arguments()
    torch.export.save(torch.export.export(Layer(), arguments(), strict=strict), file)
    assert torch.equal(torch.export.load(file).module()(*given), Layer()(*given))


@pytest.mark.parametrize(
    ("size", "options", "forward", "backward"),
    [
        (64, {}, "block_q64_block_k64", ["fused_block128"]),
        ((128, 64), {}, "block_k64", ["fused_block128"]),
        (128, {}, "block_k128", ["fused_block128"]),
        (64, {"dropout": 0.1}, "block_k64", ["fused_block128"]),
        ((128, 64), {"deterministic": True}, "block_k64", ["dqk_block64", "dv_block128"]),
    ],
    ids=str,
)
def test_hopper_takes_smaller_tiles_for_smaller_blocks(size, options, forward, backward):
    tensors = [torch.zeros(2, 384, 4, 64, dtype=torch.float16)] * 4
    mask, keys = drawn(size, 384, 384)[0], size if isinstance(size, int) else size[1]
    with fake_gpu() as gpu:
        with_gradients(attend(HOPPER, **options), tensors, mask)
    plan, first, *others = (x for x in gpu.launches if "pre_post" not in x.name)
    assert all(f"mask_key_block{keys}_" in x.name for x in (plan, first, *others))
    assert forward in first.name
    assert ("block_q64" in first.name) == ("block_q64" in forward)
    assert all(part in x.name for part, x in zip(backward, others, strict=True))
    assert first.fields()["call.mask.cell_stride"][0] == 384 // keys


# The kernels. Few sizes of key blocks and of heads keep the compiles few.


@every_backend
@pytest.mark.parametrize(
    ("size", "outer", "causal"), [(64, (2, 4), False), (64, (1, 1), True), ((40, 24), (2, 1), False)], ids=str
)
def test_forward_and_backward(target, size, outer, causal):
    lengths = (667, 601) if target.device == "cuda" else (270, 200)
    mask, visible = drawn(size, *lengths, outer, target.device)
    check(target, mask, visible, inputs(target, *lengths, dim=128), causal=causal)


@only_hopper
@pytest.mark.parametrize("size", [128, (128, 64), (40, 64)], ids=str)
def test_tiles_of_128_queries(target, size, monkeypatch):
    monkeypatch.setattr(block_tiles, "has_low_tiles", lambda _: False)
    mask, visible = drawn(size, 667, 601, device="cuda")
    check(target, mask, visible, inputs(target, 667, 601, dim=128))


@only_hopper
@pytest.mark.parametrize("size", [64, (40, 64)], ids=str)
def test_a_plan_of_several_words(target, size):
    mask, visible = drawn(size, 2200, 4300, (1, 4), "cuda", share=1 / 8)
    lengths = torch.tensor([4300, 3333], dtype=torch.int32, device="cuda")
    check(target, mask, visible, inputs(target, 2200, 4300, dim=128), kv_lengths=lengths)


@on([BLOCKWISE, HOPPER, TRITON])
def test_together_with_intervals(target):
    mask, visible = drawn(64, 330, 330, device=target.device)
    documents = masks.documents(torch.arange(330, device=target.device) // 150)
    mode = GRAD if target.backend != "triton" else OUT
    check(target, mask & documents, visible & documents.to_dense().cpu(), inputs(target, 330, 330, dim=128), mode)


@only_hopper
def test_deterministic_gradients(target):
    mask, visible = drawn(64, 667, 601, device="cuda")
    tensors = inputs(target, 667, 601, dim=128)
    assert_identical(*(check(target, mask, visible, tensors, deterministic=True) for _ in range(2)))


@only_hopper
@pytest.mark.parametrize("heads", [1, 4])
def test_few_queries_on_split_keys(target, heads):
    mask, visible = drawn((8, 64), 20, 3000, (2, heads), "cuda")
    check(target, mask, visible, inputs(target, 20, 3000, dim=128), OUT)
