"""`tree_mask` gives each branch what decoding it alone would. The tables of cases hold the back ends to `math`."""

import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import undivided as ud
from support.calls import ancestors, integers
from support.fake_gpu import fake_gpu
from undivided.backends import blockwise
from undivided.backends.blockwise import groups, tiles
from undivided.core.problem import Options, Problem

PARENTS = [-1, 0, 0, 1, -1, 2, 3, 6]
TREE, NODES, PREFIX = ancestors(PARENTS), len(PARENTS), 6
OPTIONS = {"window": (2, 0), "alibi_slopes": torch.tensor([0.5, 0.2]), "softcap": 2.0}
pytestmark = pytest.mark.usefixtures("seeded")


def inputs():
    q, k, v = (torch.randn(1, *sizes, 4, dtype=torch.float64) for sizes in ((NODES, 2), *[(PREFIX + NODES, 1)] * 2))
    return q, k, v


def branches_alone(q, k, v, **options):
    outs = []
    for node, branch in enumerate(TREE):
        keys = torch.cat([torch.ones(PREFIX, dtype=torch.bool), branch])
        outs.append(ud.attention(q[:, node, None], k[:, keys], v[:, keys], backend="math", **options))
    return torch.cat(outs, dim=1)


def cached(q, k, v, tree=TREE, **options):
    return ud.attention_with_cache(q, k, v, integers([k.shape[1]], "cpu"), tree_mask=tree[None], **options)


def packed(q, k, v, tree=TREE, **options):
    offsets = (torch.tensor([0, x.shape[1]]) for x in (q, k))
    return ud.attention_varlen(q[0], k[0], v[0], *offsets, tree_mask=tree, **options)[None]


def with_gradients(function, tensors, **options):
    leaves = [x.clone().requires_grad_() for x in tensors]
    out = function(*leaves, **options)
    return out, *torch.autograd.grad(out.sin().sum(), leaves)


@pytest.fixture(params=["math", "blockwise", "small_tiles", "without_reading"])
def backend(request, monkeypatch):
    """`blockwise` also as it runs on a GPU."""
    if request.param in ("small_tiles", "without_reading"):
        monkeypatch.setattr(tiles, "tile_shape", lambda _: tiles.Shape(1, 3, 5))
        monkeypatch.setattr(tiles, "can_read", lambda _: request.param == "small_tiles")
        monkeypatch.setattr(groups, "_MOST_TO_GATHER", 0)
    return "math" if request.param == "math" else "blockwise"


@pytest.mark.parametrize("function", [cached, packed])
@pytest.mark.parametrize("options", [{}, OPTIONS, OPTIONS | {"causal": True}], ids=["plain", "window", "causal"])
def test_each_branch_gets_what_decoding_it_would(function, options, backend):
    tensors = inputs()
    expected = with_gradients(branches_alone, tensors, **options)
    torch.testing.assert_close(with_gradients(function, tensors, backend=backend, **options), expected)


def test_packed_sequences_over_pages_that_are_partly_gone(backend):
    first, second = inputs(), inputs()
    q, k, v = (torch.cat([x[0], y[0]]) for x, y in zip(first, second, strict=True))
    k, v, table = k.view(-1, 2, 1, 4), v.view(-1, 2, 1, 4), torch.arange(14).view(2, 7)
    k[table[:, :2]], v[table[:, :2]], table[:, :2] = torch.nan, torch.nan, -1
    tree = torch.cat([TREE, torch.ones_like(TREE)], dim=1).repeat(2, 1)
    given = {"kv_lengths": torch.tensor([14, 14]), "block_table": table, "tree_mask": tree, "backend": backend}
    out = ud.attention_varlen(q, k, v, torch.tensor([0, 8, 16]), **given, **OPTIONS)
    torch.testing.assert_close(out, torch.cat([branches_alone(*x, **OPTIONS)[0] for x in (first, second)]))


def test_causal_compares_slots_and_the_window_depths(backend):
    """With the nodes in reverse, every ancestor lies in a later slot."""
    q, k, v = inputs()
    order = torch.cat([torch.arange(PREFIX), PREFIX + torch.arange(NODES).flip(0)])
    reverse = q.flip(1), k[:, order], v[:, order], TREE.flip(0, 1)
    torch.testing.assert_close(cached(*reverse, backend=backend, **OPTIONS).flip(1), branches_alone(q, k, v, **OPTIONS))
    alone = cached(q, k, v, torch.eye(NODES, dtype=torch.bool))
    torch.testing.assert_close(cached(*reverse, causal=True, backend=backend).flip(1), alone)


@pytest.mark.parametrize("options", [{}, {"q_offset": 3}, {"causal": "top_left"}])
def test_a_chain_is_an_ordinary_causal_call(options, backend):
    tensors, options = inputs(), OPTIONS | {"causal": True} | options
    out = cached(*tensors, torch.ones_like(TREE).tril(), backend=backend, **options)
    torch.testing.assert_close(out, ud.attention(*tensors, **options))


@pytest.mark.parametrize("function", [cached, packed])
def test_later_derivatives_and_vmap(function):
    q, k, v = inputs()

    def results(attend):
        def total(x):
            return attend(x, k, v, **OPTIONS).sin().sum()

        second = torch.func.grad(lambda x: torch.func.grad(total)(x).square().sum())(q)
        return torch.func.jvp(total, (q,), (q,)), second, torch.vmap(total)(torch.stack([q, -q]))

    torch.testing.assert_close(results(function), results(branches_alone))


class Step(torch.nn.Module):
    def forward(self, q, k, v, lengths, tree):
        return ud.attention_with_cache(q, k, v, lengths, tree_mask=tree, causal=True, window=(2, 0))


def test_compiled_and_exported():
    tensors, rest = inputs(), {"lengths": integers([PREFIX + NODES], "cpu"), "tree": TREE[None]}
    file = io.BytesIO()
    torch.export.save(torch.export.export(Step(), tensors, rest), file)
    loaded = torch.export.load(file)
    assert "undivided.attention_extended" in loaded.graph_module.code
    expected = with_gradients(branches_alone, tensors, window=(2, 0))
    for function in (loaded.module(), torch.compile(Step(), fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(with_gradients(function, tensors, **rest), expected)


def test_no_tensor_holds_every_score():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q, k, tree = torch.zeros(1, 64, 1, 4), torch.zeros(1, 2**16, 1, 4), torch.eye(64, dtype=torch.bool)[None]
    options = Options(1.0, left=2**16, tree_causal=True)
    with Largest() as largest:
        blockwise.forward(Problem(q, k, k, options, alibi_slopes=torch.ones(1, 1), tree_mask=tree))
    assert 0 < largest.elements <= 2**19


def test_a_back_end_without_the_feature_says_so():
    q, tree = torch.zeros(1, 2, 1, 8).half(), torch.ones(1, 2, 2, dtype=torch.bool)
    with fake_gpu():
        reasons = ud.explain(q, q, q, cache_lengths=integers([2], "cpu"), tree_mask=tree, causal=True).reasons
    assert reasons["hopper"] == ()
    assert {name for name, why in reasons.items() if "takes no tree_mask" in why} == {"cudnn", "flash", "efficient"}


def test_a_ring_holds_the_window_and_every_node():
    q, pool, table = torch.zeros(1, NODES, 1, 4), torch.zeros(3, 4, 1, 4), torch.arange(6)[None] % 3
    given = {"cache_lengths": integers([21], "cpu"), "block_table": table, "tree_mask": TREE[None]}
    assert not ud.attention_with_cache(q, pool, pool, **given, window=(4, 0)).any()
    with pytest.raises(ValueError, match="both key 8 and key 20"):
        ud.attention_with_cache(q, pool, pool, **given, window=(5, 0))


@pytest.mark.parametrize(
    ("function", "tree", "error", "message"),
    [
        (cached, TREE.int(), TypeError, "tree_mask must have dtype torch.bool"),
        (cached, TREE[:, 1:], ValueError, r"tree_mask must have shape \(batch or 1, Sq, Sq\)"),
        (cached, TREE.to("meta"), ValueError, "tree_mask must be on the same device"),
        (packed, TREE[1:], ValueError, r"tree_mask must have shape \(tokens = 8,"),
        (packed, TREE[:, 1:], ValueError, "a column for each of a sequence's 8 queries, got 7"),
        (packed, TREE[:, :0], ValueError, "at least one column"),
    ],
)
def test_errors(function, tree, error, message):
    function(*inputs())
    with pytest.raises(error, match=message):
        function(*inputs(), tree)


@pytest.mark.parametrize(("batch", "queries"), [(0, 2), (2, 0)])
def test_empty_calls(batch, queries):
    q, pool, tree = torch.zeros(batch, queries, 1, 4), torch.zeros(2, 4, 1, 4), torch.ones(batch, queries, queries) > 0
    lengths = torch.zeros(batch, dtype=torch.int32)
    given = {"block_table": lengths[:, None], "window": (1, 0)}
    assert ud.attention_with_cache(q, pool, pool, lengths, tree_mask=tree, **given).shape == q.shape
    offsets, q = torch.zeros(batch + 1, dtype=torch.int32), q.flatten(0, 1)
    out = ud.attention_varlen(q, pool, pool, offsets, kv_lengths=lengths, tree_mask=tree.flatten(0, 1), **given)
    assert out.shape == q.shape
