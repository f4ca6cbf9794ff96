"""The kernel of `merge`: which calls reach it and with what, on the fake GPU, and its results on a real one."""

import itertools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import undivided as ud
from support.calls import arrange
from support.cases import BF16, FP16, FP32
from support.fake_gpu import fake_gpu, forget_plans
from support.spies import kernels_on_the_gpu
from support.targets import poison_free_memory
from undivided.api import merging
from undivided.backends.hopper.helper_arguments import MOST_LISTED

pytestmark = pytest.mark.usefixtures("no_gpu_but_hopper", "seeded")
dtypes = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
layouts = pytest.mark.parametrize("layout", ["bshd", "bhsd"])


@pytest.fixture
def fake():
    with fake_gpu() as gpu:
        yield gpu


@pytest.fixture
def only_the_kernel(monkeypatch):
    """`merge`, which fails if it takes PyTorch's operations."""

    def merge(outs, lses, layout="bshd"):
        with monkeypatch.context() as patch:
            patch.delattr(merging, "_by_operations")
            return ud.merge(outs, lses, layout=layout)

    return merge


def draw(count=2, shape=(2, 5, 3, 16), dtype=BF16, layout="bshd", device="cpu"):
    """Stacked parts. `shape` is (batch..., tokens, heads, dim)."""
    outs = torch.randn(count, *shape, device=device).to(dtype)
    lses = 3 * torch.randn(count, *shape[:-3], shape[-2], shape[-3], device=device)
    return outs if layout == "bshd" else outs.transpose(-2, -3).contiguous(), lses


def hide_some(outs, lses, layout="bshd"):
    """The first token sees no key in any part."""
    hidden = torch.rand_like(lses) < 0.3
    hidden[..., 0] = True
    rows = hidden.mT if layout == "bshd" else hidden
    return outs.masked_fill(rows[..., None], math.nan), lses.masked_fill(hidden, -math.inf)


def assert_merged(results, outs, lses, layout="bshd"):
    out, lse = ud.merge([x.double() for x in outs], [x.double() for x in lses], layout=layout)
    assert [(x.dtype, x.is_contiguous()) for x in results] == [(outs[0].dtype, True), (FP32, True)]
    rounding = torch.finfo(outs[0].dtype).eps / 2
    torch.testing.assert_close(results[0].double(), out, rtol=rounding + 1e-5, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(results[1].double(), lse, rtol=1e-6, atol=1e-5, equal_nan=True)


def values(launched):
    return {name: value for name, (value, _) in launched.fields().items()}


def rows(fields, prefix):
    return [fields[f"{prefix}.{name}"] for name in ("start", "outer_stride", "row_stride", "head_stride")]


def test_a_list_is_one_launch_with_each_parts_strides(fake):
    (first, second), lses = draw(shape=(2, 50, 3, 16))
    second, fake.stream = arrange(second, "heads_outside"), 4096
    out, lse = ud.merge((x for x in (first, second)), tuple(lses))
    (launched,) = fake.launches
    fields = values(launched)
    assert (launched.name, launched.blocks, launched.stream) == ("undivided_merge_parts_bf16", 2, 4096)
    assert [fields[name] for name in ("rows", "tokens", "heads", "dim", "parts")] == [300, 50, 3, 16, 2]
    assert (fields["out"], fields["lse"]) == (out.data_ptr(), lse.data_ptr())
    assert (out.shape, lse.shape) == (first.shape, lses.shape[1:])
    assert rows(fields, "outs.listed.0") == [first.data_ptr(), 2400, 48, 16]
    assert rows(fields, "outs.listed.1") == [second.data_ptr(), 2400, 16, 800]
    assert rows(fields, "lses.listed.1") == [lses[1].data_ptr(), 150, 1, 50]


@pytest.mark.parametrize("listed", [False, True])
def test_many_parts_are_one_launch(fake, listed):
    outs, lses = draw(MOST_LISTED + 1, (5, 3, 8), FP32)
    ud.merge(list(outs) if listed else outs, lses)
    (fields,) = map(values, fake.launches)
    assert (fields["parts"], fields["outs.is_stacked"]) == (MOST_LISTED + 1, 1)
    assert (fields["outs.part_bytes"], fields["lses.part_bytes"]) == (480, 60)


def test_a_used_plan_launches_what_a_fresh_one_does(fake):
    outs, lses = draw(shape=(2, 3, 3, 16))
    calls = [
        (outs, lses, "bshd"),
        (outs, lses, "bhsd"),
        (list(outs), lses, "bshd"),
        (outs, list(lses.mT), "bshd"),
        (outs[:, 0], lses[:, 0], "bshd"),
        ([outs[0]], [lses[0]], "bshd"),
        (outs[:1], lses[:1], "bshd"),
    ]

    def launch(outs, lses, layout):
        ud.merge(outs, lses, layout=layout)
        unread = [
            f"{name}.listed.1" for name, x in (("outs", outs), ("lses", lses)) if type(x) is not list or not x[1:]
        ]
        fields = values(fake.launches.pop())
        return {name: x for name, x in fields.items() if name not in ("out", "lse") and not name.startswith((*unread,))}

    for before, call in itertools.permutations(calls, 2):
        forget_plans()
        fresh = launch(*call)
        forget_plans()
        launch(*before)
        assert launch(*call) == fresh


class Subclass(torch.Tensor):
    pass


def in_forward_mode(outs, lses):
    with forward_ad.dual_level():
        return ud.merge(forward_ad.make_dual(outs, outs), lses)


def in_a_dispatch_mode(outs, lses):
    with FlopCounterMode(display=False):
        return ud.merge(outs, lses)


def compiled(outs, lses):
    return torch.compile(ud.merge, fullgraph=True, backend="eager")(outs, lses)


OTHER_CALLS = {
    "gradient": lambda outs, lses: ud.merge(outs, lses.requires_grad_()),
    "forward_mode": in_forward_mode,
    "dispatch_mode": in_a_dispatch_mode,
    "vmap": torch.vmap(ud.merge, 1),
    "compiled": compiled,
    "subclass": lambda outs, lses: ud.merge([outs[0], outs[1].as_subclass(Subclass)], lses),
    "float64": lambda outs, lses: ud.merge(outs.double(), lses),
    "short_lses": lambda outs, lses: ud.merge(outs, lses.half()),
    "unaligned": lambda outs, lses: ud.merge([outs[0], arrange(outs[1], "unaligned")], lses),
    "odd_row_pitch": lambda outs, lses: ud.merge(arrange(outs, "odd_row_pitch"), lses),
    "every_second_channel": lambda outs, lses: ud.merge(arrange(outs, "every_second_channel"), lses),
    "odd_part_pitch": lambda outs, lses: ud.merge(
        torch.cat([outs.flatten(1), outs[:, 0, 0, 0, :1]], 1)[:, :-1].view_as(outs), lses
    ),
    "batch_axes": lambda *parts: ud.merge(*(x[:, None].expand(2, 2, *x.shape[1:]) for x in parts)),
}


@pytest.mark.parametrize("call", OTHER_CALLS.values(), ids=list(OTHER_CALLS))
def test_other_calls_take_pytorchs_operations(fake, call):
    outs, lses = draw()
    expected, _ = ud.merge(outs.double(), lses)
    ud.merge(outs, lses)
    out, _ = call(outs, lses)
    assert len(fake.launches) == 1
    assert (out.double() - expected).abs().max() < 0.05


def test_nothing_to_merge_launches_nothing(fake):
    outs, lses = draw()
    assert ud.merge(outs[:, :0], lses[:, :0])[0].shape == (0, 5, 3, 16)
    assert ud.merge(outs.to("meta"), lses.to("meta"))[0].is_meta
    assert not fake.launches


def test_a_gradient_that_is_not_recorded_is_no_obstacle(fake):
    outs, lses = draw()
    with torch.no_grad():
        ud.merge(outs.requires_grad_(), lses)
    assert len(fake.launches) == 1


def test_bad_parts_still_raise(fake):
    (out, other), (lse, _) = outs, lses = draw()
    ud.merge([out, other], [lse, lse])
    for bad in [
        ([], []),
        (outs[:0], lses[:0]),
        ([out, other], [lse]),
        (outs, lses[:1]),
        (outs, lses.mT),
        (outs[:, 0, 0], lses[:, 0, 0]),
        ([out, other[:, :4]], lses),
        ([out, other.half()], lses),
        ([out, other.to("meta")], lses),
        ([out, other.to_sparse()], lses),
        (outs, lses.to("meta")),
        (outs, [lse, None]),
    ]:
        with pytest.raises((TypeError, ValueError), match=r"outs|lses"):
            ud.merge(*bad)
    assert len(fake.launches) == 1


@pytest.mark.gpu
@dtypes
@layouts
@pytest.mark.parametrize("shape", [(2, 37, 3, 64), (301, 5, 72), (2, 3, 4, 2, 8), (1, 1, 1, 512)], ids=str)
def test_kernel(only_the_kernel, shape, layout, dtype):
    for count in (1, 2, 4, 5, MOST_LISTED, MOST_LISTED + 1):
        whole = draw(count, shape, dtype, layout, "cuda")
        for outs, lses in (whole, hide_some(*whole, layout)):
            poison_free_memory()
            results = only_the_kernel(outs, lses, layout)
            assert_merged(results, outs, lses, layout)
            for parts in ((list(outs), list(lses)), (outs, list(lses)), (list(outs), lses)):
                torch.testing.assert_close(only_the_kernel(*parts, layout), results, rtol=0, atol=0)


@pytest.mark.gpu
@dtypes
@layouts
def test_kernel_with_strides(only_the_kernel, layout, dtype):
    kinds = ["heads_outside", "seq_outside", "fused_before_heads", "fused_after_heads", "wider", "same_for_batch"]
    outs, lses = draw(len(kinds), (3, 9, 4, 32), dtype, layout, "cuda")
    listed = list(map(arrange, outs, kinds))
    listed_lses = [x.mT.contiguous().mT if index % 2 else arrange(x, "odd_row_pitch") for index, x in enumerate(lses)]
    assert_merged(only_the_kernel(listed, listed_lses, layout), listed, listed_lses, layout)
    for kind in kinds:
        stacked = arrange(outs, kind), arrange(lses, "channels_outside")
        assert_merged(only_the_kernel(*stacked, layout), *stacked, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("before", [0, 3, 8])
def test_kernel_with_extreme_parts(only_the_kernel, before):
    """`before` parts without keys move the two across the kernel's groups of parts."""
    inf, nan = math.inf, math.nan
    cases = [(1, nan, 2, -inf), (1, 3, -inf, -inf), (1, 3, -3e38, -3e38), (1, 3, 1e30, 0), (1, 3, -3e38, 3e38)]
    cases += [(3e38, 3e38, 0, 0), (1, 3, 0, nan), (1, 3, nan, -inf), (1, 3, inf, 0), (nan, 3, 0, 0), (inf, 3, 0, 0)]
    for first, second, *of_both in cases:
        outs = (
            torch.tensor([nan] * before + [first, second], dtype=FP32, device="cuda")
            .view(-1, 1, 1, 1)
            .repeat(1, 1, 1, 4)
        )
        lses = torch.tensor([-inf] * before + of_both, dtype=FP32, device="cuda").view(-1, 1, 1)
        assert_merged(only_the_kernel(outs, lses), outs, lses)


@pytest.mark.gpu
def test_kernel_with_large_offsets(only_the_kernel):
    small, lses = draw(3, (3, 3, 3, 8), device="cuda")
    memory = torch.empty(2**31 + 4096, dtype=BF16, device="cuda")
    for axis in range(4):
        strides = [2**30 + 1024 if index == axis else stride for index, stride in enumerate(small.stride())]
        outs = memory.as_strided(small.shape, strides).copy_(small)
        assert_merged(only_the_kernel(outs, lses), small, lses)


@pytest.mark.gpu
def test_kernel_in_a_graph_after_attention(only_the_kernel):
    q, k, v = torch.randn(3, 2, 300, 4, 64, device="cuda", dtype=FP16)

    def step():
        parts = [ud.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(80), slice(80, None))]
        return only_the_kernel(*zip(*parts, strict=True))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for _ in range(3):
        v.normal_()
        graph.replay()
        torch.testing.assert_close(results, ud.attention(q, k, v, return_lse=True), rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
def test_the_gpu_runs_one_kernel():
    outs, lses = draw(device="cuda")
    (name,) = kernels_on_the_gpu(lambda: ud.merge(list(outs), list(lses)))
    assert name.startswith("undivided_merge_parts_bf16")


@pytest.mark.parametrize("call", ["merge", "attention"])
def test_a_tracer_ahead_of_the_dispatcher_sees_the_call(fake, call):
    outs, lses = draw()
    functions = {
        "merge": lambda outs: ud.merge(outs, lses)[0],
        "attention": lambda outs: ud.attention(outs[0], outs[0], outs[1], backend="hopper"),
    }
    functions[call](outs)
    (given,) = make_fx(functions[call], pre_dispatch=True)(outs).graph.find_nodes(op="placeholder")
    given.graph.eliminate_dead_code()
    assert given.users


def test_a_lazily_negated_part_takes_pytorchs_operations(fake):
    outs, lses = draw()
    assert_merged(ud.merge(outs, torch._neg_view(lses)), outs, -lses)
    assert not fake.launches
