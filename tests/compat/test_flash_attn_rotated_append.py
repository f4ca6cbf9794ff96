"""`flash_attn_with_kvcache` rotates and appends in one launch: routing on the fake GPU, and values on a real one."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.calls import arrange, integers
from support.cases import BF16, FP8, FP16, FP32
from support.fake_gpu import fake_gpu, forget_plans
from support.spies import forward_problems, kernels_on_the_gpu
from support.targets import poison_free_memory
from undivided.api import eager, shortcuts
from undivided.compat import _rotary, flash_attn, flash_attn_3
from undivided.core import value_checks

pytestmark = pytest.mark.usefixtures("no_gpu_but_hopper")
two, three = flash_attn.flash_attn_with_kvcache, flash_attn_3.flash_attn_with_kvcache


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(value_checks, "may_read", lambda _: False)
    with fake_gpu() as gpu:
        yield gpu


def draw(device="cpu", dtype=BF16, cache_dtype=None, table_dtype=None, sizes=(3, 3, 8, 2, 64), pairs=16, **more):
    """Version 3's arguments. `sizes` are the queries, the new tokens, the heads, the KV heads and the head size."""
    (queries, new, heads, kv_heads, dim), generator = sizes, torch.Generator().manual_seed(0)
    strides, paged = more.pop("strides", "contiguous"), more.pop("paged", False)

    def normal(dtype, *shape):
        return arrange(torch.randn(shape, generator=generator).to(device).to(dtype), strides)

    angles = (torch.rand(40, pairs, generator=generator) * 7).to(device)
    cos, sin = torch.cat([angles.cos(), angles.sin()], 1).to(table_dtype or dtype).chunk(2, 1)
    given = {"q": normal(dtype, 3, queries, heads, dim), "rotary_cos": cos, "rotary_sin": sin.contiguous()}
    given |= {name: normal(dtype, 3, new, kv_heads, dim) for name in "kv"}
    given |= {
        f"{x}_cache": normal(cache_dtype or dtype, *((12, 16) if paged else (3, 64)), kv_heads, dim) for x in "kv"
    }
    if paged:
        given["page_table"] = torch.randperm(12, generator=generator).view(3, 4).int().to(device)
    if cache_dtype is FP8:
        given |= {f"{x}_descale": (torch.rand(3, kv_heads, generator=generator) + 0.3).to(device) for x in "kv"}
    # The last sequence runs past the tables' end.
    return given | {"cache_seqlens": integers([15, 0, 38], device), "causal": True} | more


def kernels(gpu):
    return [launched.name.removeprefix("undivided_") for launched in gpu.launches]


def values(launched):
    return {name: value for name, (value, _) in launched.fields().items()}


@pytest.mark.parametrize("function", [two, three], ids=["2", "3"])
def test_one_launch_comes_before_the_attention(fake, function, monkeypatch):
    given, seen = draw(), forward_problems(monkeypatch)
    monkeypatch.delattr(_rotary, "rotate")
    for _ in range(2):  # the second takes a shortcut
        fake.launches.clear()
        version = given["k_cache"]._version
        assert function(**given).shape == given["q"].shape
        assert kernels(fake)[0] == "rotate_append_bf16"
        assert kernels(fake)[1].startswith("forward")
        fields = values(fake.launches[0])
        assert (fake.launches[0].blocks, fields["appending_blocks"], fields["q.pieces"]) == (12, 9, 576)
        assert (fields["q.out"], fields["append.lengths"]) == (seen[-1].q.data_ptr(), seen[-1].kv_lengths.data_ptr())
        assert fields["q.source.start"] == given["q"].data_ptr()
        assert fields["rotation.starts"] == fields["append.starts"] == given["cache_seqlens"].data_ptr()
        assert [fields[f"rotation.{x}"] for x in ("positions", "pairs", "cos.row_stride", "sin.row_stride")] == [
            40,
            16,
            32,
            16,
        ]
        assert given["k_cache"]._version > version
        monkeypatch.setattr(eager.caches, "cached", None)


@pytest.mark.parametrize(
    ("options", "advance"), [({}, 1), ({"causal": False}, 0), ({"causal": False, "window_size": (4, -1)}, 1)], ids=str
)
def test_unordered_queries_share_a_position(fake, options, advance):
    _, lse = two(**draw(**options), return_softmax_lse=True)
    assert (values(fake.launches[0])["q.advance"], lse.shape) == (advance, (3, 8, 3))


def variants(device):
    return [
        {},
        {"rotary_interleaved": False},
        {"causal": False},
        {"paged": True},
        {"table_dtype": FP16},
        {"pairs": 32},
        {"pairs": 4},
        {"strides": "wider"},
        {"sizes": (1, 4, 8, 2, 64)},
        {"sizes": (4, 1, 8, 2, 64)},
        {"cache_seqlens": 7},
        {"cache_seqlens": torch.tensor([3, 9, 20], device=device)},
        {"cache_batch_idx": integers([2, 0, 1], device)},
        {"cache_leftpad": integers([2, 0, 9], device)},
        {"rotary_seqlens": torch.tensor([-2, 0, 2**40, 0, 5, 0], device=device)[::2]},
    ]


def test_a_used_plan_launches_what_a_fresh_one_does(fake):
    def launch(given):
        fake.launches.clear()
        three(**given)
        assert kernels(fake)[0] == "rotate_append_bf16"
        fields = fake.launches[0].fields().items()
        return fake.launches[0].blocks, {name: bool(x) if is_address else x for name, (x, is_address) in fields}

    calls = [draw(**variant) for variant in variants("cpu")]
    for before, call in [*itertools.pairwise(calls), *itertools.product(calls[:1], calls)]:
        forget_plans()
        fresh = launch(call)
        forget_plans()
        launch(before)
        assert launch(call) == fresh


class Subclass(torch.Tensor):
    pass


def changed(name, change, **options):
    given = draw(**options)
    return three(**given | {name: change(given[name])})


def in_place(name):
    given = draw(sizes=(1, 1, 2, 2, 64))
    return three(**given | {name: given["k_cache"][:, 15:16]})


def within(context, **options):
    with context:
        return three(**draw(**options))


OTHER_CALLS = {
    "float32": lambda: three(**draw(dtype=FP32)),
    "float64_tables": lambda: three(**draw(table_dtype=torch.float64)),
    "half_a_piece": lambda: three(**draw(pairs=4, rotary_interleaved=False)),
    "odd_pairs": lambda: three(**draw(pairs=6)),
    "unaligned_q": lambda: changed("q", lambda x: arrange(x, "unaligned")),
    "strided_k": lambda: changed("k", lambda x: arrange(x, "every_second_channel")),
    "k_of_another_dtype": lambda: three(**draw(cache_dtype=FP8) | {"q": draw(dtype=FP16)["q"]}),
    "unaligned_table": lambda: changed("rotary_sin", lambda x: arrange(x[None], "unaligned")[0]),
    "transposed_table": lambda: changed("rotary_cos", lambda x: x.T.contiguous().T),
    "subclass": lambda: changed("rotary_cos", lambda x: x.as_subclass(Subclass)),
    "k_in_the_cache": lambda: in_place("k"),
    "q_in_the_cache": lambda: in_place("q"),
    "chunks": lambda: three(**draw(attention_chunk=8)),
    "dispatch_mode": lambda: within(FlopCounterMode(display=False)),
    "autocast": lambda: within(torch.autocast("cpu", FP16), cache_dtype=FP16, pairs=32),
}


@pytest.mark.parametrize("call", OTHER_CALLS.values(), ids=list(OTHER_CALLS))
def test_other_calls_rotate_with_pytorchs_operations(fake, call, monkeypatch):
    rotated, rotate = [], _rotary.rotate
    monkeypatch.setattr(_rotary, "rotate", lambda *given: rotated.append(1) or rotate(*given))
    for _ in range(2):
        call()
    assert len(rotated) == 4
    assert not any("rotate" in name for name in kernels(fake))


def test_checked_values_are_still_checked():
    with fake_gpu() as gpu, pytest.raises(ValueError, match="rotary_cos must have a row for position 40"):
        two(**draw())
    assert not gpu.launches


@pytest.mark.parametrize("function", [two, three], ids=["2", "3"])
def test_a_compiled_call_is_one_graph(function):
    given, expected = (draw(dtype=FP32, cache_seqlens=integers([15, 0, 3], "cpu")) for _ in range(2))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close((compiled(**given), given["k_cache"]), (function(**expected), expected["k_cache"]))


@pytest.mark.parametrize("is_known", [False, True])
def test_bad_input_raises_before_any_launch(fake, is_known):
    given = draw()
    cos, before = given["rotary_cos"], given["k_cache"].clone()
    if is_known:
        three(**given)
    fake.launches.clear()
    for bad, message in [
        ({"rotary_sin": None}, "got no rotary_sin"),
        ({"rotary_cos": None}, "got no rotary_cos"),
        ({"k": None, "v": None}, "got no k"),
        ({"rotary_cos": cos[:30]}, "must each have shape"),
        ({"rotary_cos": cos[0], "rotary_sin": cos[0]}, "must each have shape"),
        (dict.fromkeys(("rotary_cos", "rotary_sin"), cos.repeat(1, 3)), "at most 32"),
        ({"rotary_cos": cos.int()}, "rotary_cos must have dtype"),
        ({"rotary_cos": cos.to("meta")}, "rotary_cos must be on the same device"),
        ({"rotary_cos": cos.to_sparse()}, "rotary_cos must be a plain tensor"),
        ({"rotary_seqlens": given["cache_seqlens"][:2]}, "rotary_seqlens must have shape"),
        ({"rotary_seqlens": given["cache_seqlens"].float()}, "rotary_seqlens must have dtype"),
        ({"v": given["v"][:, :2]}, "v must have shape"),
        ({"q": given["q"][:, :, :3]}, "heads"),
        ({"softmax_scale": float("nan")}, "finite"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            three(**given | bad)
    assert not fake.launches
    assert torch.equal(given["k_cache"], before)


@pytest.fixture
def compare(monkeypatch):
    """Runs the arguments that `make` gives through the kernel alone, and through PyTorch's operations."""

    def run(given, remove):
        with monkeypatch.context() as patch:
            seen = forward_problems(patch)
            remove(patch)
            out = three(**given)
        return seen[-1].q, seen[-1].kv_lengths, with_gaps(given["k_cache"]), with_gaps(given["v_cache"]), out

    def with_gaps(x):
        return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0).float()

    def compare(make):
        expected = run(make(), lambda patch: patch.setattr(eager, "attend_rotated", lambda *_: None))
        shortcuts.forget()
        for _ in range(2):  # the second takes a shortcut
            given = make()
            poison_free_memory()
            actual = run(given, lambda patch: patch.delattr(_rotary, "rotate"))
            if given["rotary_cos"].dtype is not FP32:  # then the products are exact, however PyTorch fuses them
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
                continue
            for a, e in zip(actual[:4], expected[:4], strict=True):
                torch.testing.assert_close(a.float(), e.float(), rtol=0.13, atol=0.002, equal_nan=True)
                assert (a.nan_to_num() != e.nan_to_num()).float().mean() < 0.002
            torch.testing.assert_close(actual[4], expected[4], rtol=0.03, atol=0.03)

    return compare


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("table_dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_kernel(compare, dtype, cache_dtype, table_dtype, interleaved):
    for more in (
        {"pairs": 8, "strides": "wider"},
        {"pairs": 64, "sizes": (1, 1, 40, 10, 128), "paged": True},
        {"pairs": 24, "sizes": (5, 5, 40, 10, 128), "paged": True, "strides": "fused_before_heads"},
    ):
        compare(lambda: draw("cuda", dtype, cache_dtype, table_dtype, rotary_interleaved=interleaved, **more))  # noqa: B023


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(len(variants("cpu"))))
def test_kernel_with_each_option(compare, index):
    compare(lambda: draw("cuda", **variants("cuda")[index]))


@pytest.mark.gpu
def test_kernel_drops_tokens_that_do_not_fit(compare):
    compare(lambda: draw("cuda", cache_seqlens=integers([62, 64, 5], "cuda")))


@pytest.mark.gpu
def test_kernel_with_large_offsets(compare):
    memory = torch.empty(2**31 + 2**14, dtype=BF16, device="cuda")

    def make():
        given = draw("cuda", rotary_interleaved=False)
        for offset, name in zip((0, 2048, 4096, 8192), ("q", "k", "v", "rotary_cos"), strict=True):
            x = given[name]
            strides = (2**31 // (len(x) - 1) // 8 * 8 + 8, *x.stride()[1:])
            given[name] = memory.as_strided(x.shape, strides, offset).copy_(x)
        return given

    compare(make)


@pytest.mark.gpu
def test_kernel_in_a_graph(monkeypatch):
    given, expected = draw("cuda", paged=True), draw("cuda", paged=True)
    three(**draw("cuda", paged=True))
    with monkeypatch.context() as patch:
        patch.delattr(_rotary, "rotate")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = three(**given)
    monkeypatch.setattr(eager, "attend_rotated", lambda *_: None)
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(out, three(**expected))
        assert torch.equal(given["k_cache"], expected["k_cache"])
        for arguments in (given, expected):
            arguments["cache_seqlens"] += 3
            arguments["k"].neg_()


@pytest.mark.gpu
def test_the_gpu_runs_one_kernel_before_the_attention():
    given = draw("cuda")
    names = kernels_on_the_gpu(lambda: two(**given))
    assert sum(name.startswith("undivided_rotate_append_bf16") for name in names) == 1
    assert all(name.startswith(("undivided_rotate_append", "undivided_forward")) for name in names)
