"""The two ways to attend to chosen keys, on lists worse than any model's, and the choice between them."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import undivided as ud
from support.spies import forward_problems
from undivided.api.arguments.shared import Shared
from undivided.core import devices

transformers = pytest.importorskip("transformers")

from undivided.compat.transformers import _gathering, _support  # noqa: E402
from undivided.compat.transformers._attention import attend  # noqa: E402
from undivided.compat.transformers._plan import Plan  # noqa: E402
from undivided.compat.transformers._planning import plan_mask  # noqa: E402
from undivided.compat.transformers._selection import Selection  # noqa: E402

pytestmark = pytest.mark.usefixtures("seeded")
SEQ, HEADS, KV_HEADS = 14, 4, 2
KEYS = torch.arange(SEQ)
CAUSAL = KEYS[:, None] >= KEYS


def padded(real):
    return plan_mask(2, SEQ, SEQ, attention_mask=real), CAUSAL & real[:, None, None], {}


def static_cache():
    """Five queries from slot 3 on, and unused slots after them."""
    real = KEYS[:8] >= torch.tensor([[0], [2]])
    plan = plan_mask(2, 5, SEQ, q_offset=torch.tensor(3), attention_mask=real)
    return plan, CAUSAL[3:8] & (torch.tensor([0, 2]).view(2, 1, 1, 1) <= KEYS), {}


def packed(**options):
    return plan_mask(2, SEQ, SEQ), CAUSAL & (KEYS[:, None] // 7 == KEYS // 7), options


def own(heads):
    mask = torch.rand(2, heads, SEQ, SEQ) < 0.7
    return mask, mask, {}


OFFSETS = torch.arange(0, 2 * SEQ + 1, 7, dtype=torch.int32)
# Each gives the mask that a layer gets, the pairs that it shows, and the layer's other keywords.
MASKS = {
    "causal": lambda: (plan_mask(2, SEQ, SEQ), CAUSAL, {}),
    "padded at the ends": lambda: padded(torch.stack([KEYS >= 5, KEYS < 9])),
    "a row of padding": lambda: padded(torch.stack([KEYS >= 0, KEYS < 0])),
    "holes": lambda: padded(torch.stack([KEYS % 3 > 0, KEYS >= 0])),
    "static cache": static_cache,
    "packed by positions": lambda: packed(position_ids=(KEYS % 7)[None]),
    "packed by offsets": lambda: packed(cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS),
    "the caller's": lambda: own(1),
    "the caller's, for each head": lambda: own(HEADS),
}


def inputs(seq_q):
    sizes = (HEADS, seq_q), (KV_HEADS, SEQ), (KV_HEADS, SEQ)
    return [torch.randn(2, *size, 8, dtype=torch.float64, requires_grad=True) for size in sizes]


def with_gradients(out, tensors):
    return out, torch.autograd.grad(out.sin().sum(), tensors)


def chosen_by(lists, block):
    return (lists[..., None] == KEYS // block).any(-2).repeat_interleave(HEADS // lists.shape[1], dim=1)


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("kind", MASKS)
def test_lists_with_hidden_repeated_and_empty_entries(kind, block, gathers, monkeypatch):
    monkeypatch.setattr(_gathering, "wins_on_cpu", lambda _: gathers)
    mask, visible, options = MASKS[kind]()
    tensors = inputs(seq_q := visible.shape[-2])
    lists = torch.randint(-2, SEQ // block + 3, (2, 1 if block == 1 else KV_HEADS, seq_q, 20 // block))
    lists[:, :, 1] = -1
    options |= {"indices": lists[:, 0].int()} if block == 1 else {"block_indices": lists}
    expected = ud.attention(*tensors, mask=visible & chosen_by(lists, block), layout="bhsd", backend="math")

    ran = forward_problems(monkeypatch)
    out, _ = attend(SimpleNamespace(indexer=SimpleNamespace(block_size=block)), *tensors, mask, **options)
    assert_close(with_gradients(out.transpose(1, 2), tensors), with_gradients(expected, tensors))
    (problem,) = ran
    if gathers and kind != "the caller's, for each head":
        assert (problem.mask, problem.mask_intervals, problem.mask_bits, problem.bias) == (None,) * 4
        is_by_bounds = kind in ("causal", "padded at the ends", "a row of padding", "static cache")
        assert problem.options.index_block == (block if is_by_bounds else 1)
    else:
        assert (problem.indices, problem.bias) == (None, None)
        assert problem.mask.shape[1] == (HEADS if kind == "the caller's, for each head" else 1)


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("extra", ["sinks", "bias"])
def test_lists_for_each_kv_head_beside_terms_for_each_query_head(extra, gathers, monkeypatch):
    monkeypatch.setattr(_gathering, "wins_on_cpu", lambda _: gathers)
    tensors, lists = inputs(SEQ), torch.randint(SEQ, (2, KV_HEADS, SEQ, 5))
    term = torch.randn((HEADS,) if extra == "sinks" else (1, HEADS, SEQ, SEQ), dtype=torch.float64)
    keyword = "s_aux" if extra == "sinks" else "position_bias"
    out, _ = attend(None, *tensors, Selection(lists, SEQ, torch.float64), **{keyword: term})
    assert_close(out.transpose(1, 2), ud.attention(*tensors, mask=chosen_by(lists, 1), layout="bhsd", **{extra: term}))


def test_a_graph_of_dynamic_shapes_changes_its_way_as_the_keys_grow(monkeypatch):
    def step(q, k, v, lists):
        return attend(None, q, k, v, Selection(lists, k.shape[2], q.dtype))[0]

    monkeypatch.setattr(_gathering, "wins_on_cpu", _gathering.wins_on_gpu)
    ran, compiled = forward_problems(monkeypatch), torch.compile(step, backend="eager", fullgraph=True, dynamic=True)
    for seq_k in (9, 300, 500):
        tensors = torch.randn(2, 4, 1, 8), *torch.randn(2, 2, 2, seq_k, 8), torch.randint(-1, seq_k, (2, 2, 1, 7))
        assert_close(compiled(*tensors), step(*tensors))
    assert [problem.indices is not None for problem in ran] == [False] * 2 + [True] * 4


def test_a_selection_becomes_the_mask_that_eager_gets():
    lists = torch.randint(-1, SEQ, (2, KV_HEADS, SEQ, 5))
    selection = Selection(lists, SEQ, torch.float16).repeat_interleave(HEADS // KV_HEADS, dim=1)
    expected = torch.where(chosen_by(lists, 1), 0, torch.finfo(torch.float16).min).half()
    assert (type(selection), selection.shape) == (Selection, expected.shape)
    assert_close(selection + 0, expected)
    assert_close(selection.repeat_interleave(2, dim=0), expected.repeat_interleave(2, dim=0))


def test_a_list_counts_for_no_more_keys_than_there_are():
    lists = torch.zeros(1, 1, 16, dtype=torch.int32)
    assert [Selection(lists, seq_k, torch.float16, 128).most_keys() for seq_k in (100, 9000)] == [100, 2048]


# Query heads, KV heads, and the head sizes of K and V, as transformers passes them.
DEEPSEEK, QWEN, MINIMAX = (128, 128, 192, 128), (16, 2, 256, 256), (64, 4, 128, 128)


def pays(model, seq_q, seq_k, device, dtype=torch.bfloat16, trains=False, **options):
    """For 2,048 chosen keys. The tensors have no values to read."""
    heads, kv_heads, dim, dim_v = model
    shapes = (1, heads, seq_q, dim), (1, kv_heads, seq_k, dim), (1, kv_heads, seq_k, dim_v)
    tensors = [torch.empty((), dtype=dtype, device=device, requires_grad=trains).expand(shape) for shape in shapes]
    return _gathering.pays(*tensors, Shared(**options), min(2048, seq_k), 1)


@pytest.fixture(params=["sm_80", "sm_90"])
def gpu(request):
    pytest.importorskip("triton")
    with devices.imagine(devices.typical(request.param)) as device:
        yield device


@pytest.mark.parametrize(
    ("model", "seq_q", "seq_k", "trains", "gathers"),
    [
        (DEEPSEEK, 1, 2048, False, False),
        (DEEPSEEK, 1, 16384, False, True),
        (DEEPSEEK, 131072, 131072, False, False),
        (QWEN, 8192, 8192, True, False),
        (QWEN, 131072, 131072, True, True),
        (MINIMAX, 1, 16384, False, True),
        (MINIMAX, 8192, 8192, False, False),
        (MINIMAX, 49152, 49152, False, True),
        (MINIMAX, 49152, 49152, True, False),
    ],
)
def test_the_estimate_on_a_gpu(model, seq_q, seq_k, trains, gathers, gpu):
    assert pays(model, seq_q, seq_k, gpu, trains=trains) == gathers


def test_a_gpu_gathers_only_on_a_fused_kernel(gpu):
    sizes = QWEN, 131072, 131072, gpu
    assert pays(*sizes, deterministic=True, softcap=30.0, sinks=torch.empty(16, device=gpu))
    assert not pays(*sizes, deterministic=True, trains=True)
    assert not pays(*sizes, dropout=0.1)
    assert not pays(QWEN, 1, 131072, gpu, dtype=torch.float32)
    with ud.use_backends("cudnn", "blockwise"):
        assert not pays(*sizes)


def test_the_rule_on_a_cpu():
    assert [pays(QWEN, 1, seq_k, "cpu") for seq_k in (8192, 16384)] == [False, True]
    assert [pays(QWEN, 512, seq_k, "cpu") for seq_k in (131072, 262144)] == [False, True]
    with ud.use_backends("flash"):
        assert not pays(QWEN, 1, 16384, "cpu")


class Operators(TorchDispatchMode):
    """The names of those that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if not function.is_view:
            self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("entries", "expected"),
    [([], []), ([3], [3]), ([5, 0, 5, -1, 5, 2, 0], [-1, 0, -1, 2, 5, -1, -1]), ([1, 1], [1, -1])],
)
def test_repeats_are_emptied_by_three_operators_and_not_in_the_models_lists(entries, expected):
    lists = torch.tensor([[entries]], dtype=torch.int32)
    with Operators() as ran:
        indices = Selection(lists, SEQ, torch.float16).indices()
    assert (indices.tolist(), lists.tolist()) == ([[[expected]]], [[entries]])
    assert ran.names == ["sort", "eq", "masked_fill_"]


@pytest.mark.filterwarnings("ignore:.*attention_mask as a tensor")
@pytest.mark.parametrize("form", ["boolean", "additive"])
@pytest.mark.parametrize("seq_q", [1, 2, 5])
@pytest.mark.parametrize("left", [None, 0, 3, 4])
@pytest.mark.parametrize("right", [None, 0, 1, 4])
def test_a_dense_mask_that_hides_nothing_takes_one_operator(form, seq_q, left, right, monkeypatch):
    monkeypatch.setattr(_support, "dense_form", lambda _: form)
    distance = KEYS[:5] - KEYS[5 - seq_q : 5, None]
    visible = (distance >= -(5 if left is None else left)) & (distance <= (5 if right is None else right))
    expected = visible if form == "boolean" else torch.where(visible, 0, torch.finfo(torch.float16).min).half()
    plan = Plan((2, 1, seq_q, 5), torch.device("cpu"), (left, right), {}, (), origin=(None, torch.float16))
    with Operators() as ran:
        dense = plan.tensor()
    assert_close(dense, expected.expand(plan.shape), rtol=0, atol=0)
    assert (len(ran.names) == 1) == visible.all()
