"""Calls on DTensors against those on whole tensors. A function with a leading underscore runs on both ranks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import undivided as ud
from support.spies import forward_problems
from support.worlds import Processes
from undivided.compat import flash_attn
from undivided.compat.torch import override_sdpa, scaled_dot_product_attention
from undivided.core import torch_internals
from undivided.core.fp8 import FP8
from undivided.core.problem import TENSORS
from undivided.ops import passes, sharding

WHOLE, BATCH, HEADS = Replicate(), Shard(0), Shard(2)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = Processes(2, tmp_path_factory)
    yield world
    world.stop()


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def qkv(batch=2, heads=4, kv_heads=2):
    torch.manual_seed(0)
    return {"q": randn(batch, 5, heads, 8), "k": randn(batch, 7, kv_heads, 8), "v": randn(batch, 7, kv_heads, 8)}


def spread(x, placement):
    if placement == Partial():
        return DTensor.from_local(x / 2, mesh(), [placement])
    return distribute_tensor(x.clone(), mesh(), [placement], src_data_rank=None)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def results(function, arguments):
    """What it returns, and then the gradients."""
    learned = [name for name in ("q", "k", "v", "bias", "sinks") if name in arguments]
    leaves = {name: arguments[name].detach().requires_grad_() for name in learned}
    returned = function(**arguments | leaves)
    returned = returned if isinstance(returned, tuple) else (returned,)
    return returned, torch.autograd.grad(sum(whole(x).sin().sum() for x in returned), list(leaves.values()))


def compare(function, arguments, placements, expected):
    """Arguments without a placement stay plain."""
    sharded = arguments | {name: spread(arguments[name], placement) for name, placement in placements.items()}
    (returned, gradients), wanted = results(function, sharded), results(function, arguments)
    assert [x.placements for x in returned] == [(placement,) for placement in expected]
    assert_close([[whole(x) for x in returned], [whole(x) for x in gradients]], wanted)
    if not any(1 in x.to_local().shape for x in returned):
        assert [x.stride() for x in returned] == [x.stride() for x in wanted[0]]


def alike(placement):
    return dict.fromkeys("qkv", placement)


def _dense(sizes, placements, expected):
    batch, heads, _ = sizes
    arguments = qkv(*sizes) | {
        "bias": randn(batch, heads, 5, 7),
        "mask": torch.rand(batch, 1, 5, 7) < 0.8,
        "sinks": randn(heads),
        "alibi_slopes": randn(batch, heads),
        "kv_lengths": torch.tensor([7, 6, 5][:batch]),
        "q_offset": torch.tensor([2, 1, 3][:batch]),
    }
    attend = functools.partial(ud.attention, causal=True, return_lse=True)
    compare(attend, arguments, placements, [expected, Shard(1) if expected == HEADS else expected])


@pytest.mark.parametrize(
    ("sizes", "placements", "expected"),
    [
        pytest.param((2, 4, 2), alike(HEADS), HEADS, id="heads"),
        pytest.param((2, 4, 2), alike(BATCH), BATCH, id="batch"),
        pytest.param((2, 4, 2), alike(WHOLE), WHOLE, id="replicated"),
        pytest.param(
            (2, 4, 2),
            alike(HEADS) | {"bias": Shard(1), "sinks": Shard(0), "alibi_slopes": Shard(1), "mask": WHOLE},
            HEADS,
            id="all by heads",
        ),
        pytest.param(
            (2, 4, 2),
            alike(BATCH) | dict.fromkeys(("bias", "mask", "kv_lengths", "alibi_slopes"), BATCH) | {"sinks": WHOLE},
            BATCH,
            id="all by batch",
        ),
        pytest.param((2, 4, 2), {"q": HEADS, "k": BATCH, "v": WHOLE, "bias": Shard(3)}, HEADS, id="each otherwise"),
        pytest.param((2, 4, 2), alike(HEADS) | {"q": WHOLE}, HEADS, id="q follows k"),
        pytest.param((2, 4, 1), alike(WHOLE) | {"q": HEADS}, HEADS, id="one KV head"),
        pytest.param((2, 6, 3), alike(HEADS), WHOLE, id="a group across the ranks"),
        pytest.param((2, 3, 3), alike(HEADS), HEADS, id="uneven heads"),
        pytest.param((3, 4, 2), alike(BATCH), BATCH, id="uneven batch"),
        pytest.param((2, 1, 1), alike(HEADS), HEADS, id="a rank without heads"),
        pytest.param((1, 4, 2), alike(BATCH), BATCH, id="a rank without sequences"),
        pytest.param((2, 4, 2), alike(Shard(1)), HEADS, id="tokens"),
        pytest.param((2, 4, 2), alike(Partial()), HEADS, id="partial sums"),
    ],
)
def test_dense_calls(world, sizes, placements, expected):
    world.run(_dense, sizes, placements, expected)


def _indices_and_maxima():
    arguments = qkv()
    for lists in (1, 2):
        indices = torch.rand(2, 5, lists, 7).argsort(-1)[..., :3]
        attend = functools.partial(ud.attention, indices=indices, return_max=True)
        compare(attend, arguments, alike(HEADS), [HEADS, Shard(1)])
        compare(attend, arguments, alike(BATCH), [BATCH, BATCH])
    with pytest.raises(NotImplementedError, match="score does not work with DTensors"):
        ud.attention(**arguments, score=ud.scores.relative(spread(randn(4, 3), WHOLE), 0))


def test_indices_and_maxima(world):
    world.run(_indices_and_maxima)


def test_every_tensor_of_a_problem_has_a_rule():
    assert set(TENSORS) - sharding._SIDE_AXES.keys() == {"q", "k", "v", "seed"}


def _broadcasts_masks_and_layouts():
    arguments = qkv()
    starts = torch.randint(5, (2, 4, 7, 1))
    intervals, bits = ud.masks.intervals(starts, starts + 1), ud.masks.from_dense(torch.rand(2, 4, 5, 7) < 0.8)
    for placement in (HEADS, BATCH):
        compare(
            ud.attention, arguments | {"bias": randn(5, 7), "mask": intervals & bits}, alike(placement), [placement]
        )
    heads_first = {name: x.transpose(1, 2).contiguous() for name, x in arguments.items()}
    compare(functools.partial(ud.attention, layout="bhsd"), heads_first, alike(Shard(1)), [Shard(1)])
    stacked = {name: torch.stack([x, x + 1, x * 2], 1) for name, x in arguments.items()}
    for placement in (Shard(3), BATCH):
        compare(ud.attention, stacked | {"bias": randn(2, 1, 4, 5, 7)}, alike(placement), [placement])


def test_broadcasts_masks_and_layouts(world):
    world.run(_broadcasts_masks_and_layouts)


def _count_collectives():
    counts = []
    for placement in (HEADS, BATCH):
        leaves = {name: spread(x, placement).requires_grad_() for name, x in qkv().items()}
        with CommDebugMode() as seen:
            ud.attention(**leaves, bias=randn(2, 4, 5, 7)).to_local().sum().backward()
        counts.append(seen.get_total_counts())
        assert {x.grad.placements for x in leaves.values()} == {(placement,)}
    return counts


def test_sharded_heads_and_batches_send_nothing(world):
    assert world.run(_count_collectives) == [[0, 0]] * 2


def _packed():
    arguments = {name: x.flatten(0, 1) for name, x in qkv().items()} | {"sinks": randn(4), "alibi_slopes": randn(2, 4)}
    arguments |= {"cu_seqlens_q": torch.tensor([0, 3, 10]), "cu_seqlens_k": torch.tensor([0, 8, 14])}
    attend = functools.partial(ud.attention_varlen, causal=True, return_lse=True)
    compare(attend, arguments, alike(Shard(1)) | {"cu_seqlens_q": WHOLE}, [Shard(1), Shard(0)])
    compare(attend, arguments, alike(Shard(0)), [Shard(1), Shard(0)])


def test_packed_calls(world):
    world.run(_packed)


def _cached(kv_heads, paged, of_q, of_cache, expected):
    q, k, v = qkv(kv_heads=kv_heads).values()
    caches = [randn(*((8, 4) if paged else (2, 16)), kv_heads, 8).to(FP8 if paged else q.dtype) for _ in "kv"]
    options = {"causal": True}
    if paged:
        q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
        options |= {"block_table": torch.randperm(8).view(2, 4), "descale": (None, *torch.rand(2, 2, kv_heads) + 1)}
    lengths, sharded = torch.tensor([3, 9]), [spread(x, of_cache) for x in caches]
    out = ud.attention_with_cache(spread(q, of_q), *sharded, lengths, k=spread(k, of_q), v=spread(v, of_q), **options)
    assert out.placements == (expected,)
    assert_close(out.full_tensor(), ud.attention_with_cache(q, *caches, lengths, k=k, v=v, **options))
    assert_close([x.double().full_tensor() for x in sharded], [x.double() for x in caches])
    again = ud.attention_with_cache(spread(q, of_q), *sharded, lengths + 7, **options)
    assert_close(again.full_tensor(), out.full_tensor())


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((2, False, HEADS, HEADS, HEADS), id="heads"),
        pytest.param((2, False, HEADS, BATCH, BATCH), id="the cache stays where it is"),
        pytest.param((1, False, HEADS, WHOLE, HEADS), id="every rank appends the one KV head"),
        pytest.param((2, True, HEADS, HEADS, HEADS), id="FP8 pages by heads"),
        pytest.param((2, True, BATCH, WHOLE, WHOLE), id="replicated pages get every sequence"),
    ],
)
def test_cached_calls(world, case):
    world.run(_cached, *case)


def _serving_options():
    (q, k, v), lengths, offsets = qkv().values(), torch.tensor([7, 6]), torch.tensor([0, 2, 5])
    tree, q16, k8 = torch.rand(2, 5, 5) < 0.7, q.half(), k.to(FP8)
    for placement in (HEADS, BATCH):
        parts = [spread(x, placement) for x in (q, k, v)]
        for given in (tree, tree[:1], spread(tree, BATCH)):
            wanted = ud.attention_with_cache(q, k, v, lengths, tree_mask=whole(given), window=(2, 0))
            assert_close(whole(ud.attention_with_cache(*parts, lengths, tree_mask=given, window=(2, 0))), wanted)
        out = ud.attention(*(spread(x, placement) for x in (q16, k8, k8)), descale=(None, 0.5, 2.0))
        assert_close(whole(out), ud.attention(q16, k8, k8, descale=(None, 0.5, 2.0)))
    packed = functools.partial(ud.attention_varlen, cu_seqlens_q=offsets, tree_mask=tree[0])
    compare(packed, {"q": q[0], "k": k[0], "v": v[0]}, alike(Shard(1)), [Shard(1)])

    for tensors, out in ((parts, torch.empty_like(q)), ((q, k, v), spread(q, HEADS))):
        with pytest.raises(NotImplementedError, match="out does not work with DTensors"):
            ud.attention(*tensors, out=out)
    for index in (0, 1):
        pending = [q.clone(), torch.zeros_like(q)]
        pending[index] = collectives.all_reduce(pending[index], "max", dist.group.WORLD)
        assert ud.attention(pending[0], k, v, out=pending[1]) is pending[1]
        assert_close(pending[1] + 0, ud.attention(q, k, v))


def test_trees_numbers_in_descale_and_out(world):
    world.run(_serving_options)


def _write_cache():
    _, k, v = (x[0] for x in qkv().values())
    caches, slots = [randn(4, 4, 2, 8) for _ in "kv"], torch.randperm(16)[:7]
    sharded = [spread(x, HEADS) for x in caches]
    ud.write_cache(*sharded, slots, spread(k, Shard(1)), spread(v, WHOLE))
    ud.write_cache(*caches, slots, k, v)
    assert_close([x.full_tensor() for x in sharded], caches)


def test_write_cache(world):
    world.run(_write_cache)


def _kept_weights(placement, seed):
    q, k, v = torch.zeros(2, 16, 2, 16), torch.zeros(2, 16, 2, 16), torch.eye(16)[None, :, None].repeat(2, 1, 2, 1)
    q, k, v = (spread(x, placement).requires_grad_() for x in (q, k, v))
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    out = ud.attention(q, k, v, dropout=0.5).to_local()
    out.sum().backward()
    assert_close(v.grad.to_local()[..., 0], out.sum(1).mT)  # the backward pass drops the same weights
    return (out != 0).tolist()


@pytest.mark.parametrize("placement", [HEADS, BATCH], ids=str)
def test_shards_drop_other_weights_although_their_seeds_agree(world, placement):
    first, second = map(torch.tensor, world.run(_kept_weights, placement, 0))
    assert 0.4 < (first == second).float().mean() < 0.6


def test_replicas_drop_the_same_weights_although_their_seeds_differ(world):
    first, second = world.run(_kept_weights, WHOLE, None)
    assert first == second
    assert 0.4 < torch.tensor(first).float().mean() < 0.6


def _errors():
    q, k, v = qkv().values()
    with pytest.raises(TypeError, match="k must be a DTensor"):
        ud.attention(spread(q, HEADS), k, v)
    with pytest.raises(TypeError, match="q must be a DTensor"):
        ud.attention(q, k, v, sinks=spread(randn(4), WHOLE))
    new = {"k": spread(k[:, :1], HEADS), "v": spread(v[:, :1], HEADS)}
    with pytest.raises(ValueError, match="replicated or sharded over its batch or its heads"):
        ud.attention_with_cache(spread(q, HEADS), spread(k, Shard(1)), spread(v, Shard(1)), torch.tensor([1, 2]), **new)
    other = init_device_mesh("cpu", (1, 2))
    with pytest.raises(ValueError, match="v must be on the mesh"):
        ud.attention(spread(q, HEADS), spread(k, HEADS), distribute_tensor(v, other, [WHOLE, HEADS]))


def test_errors(world):
    world.run(_errors)


def _pending_collectives():
    """Such a tensor has no memory of its own, so no back end may get one."""

    def gathered(x):
        return collectives.all_gather_tensor(x.chunk(2)[dist.get_rank()], 0, dist.group.WORLD)

    (q, k, v), d_out, types = qkv().values(), randn(2, 5, 4, 8), []
    assert type(gathered(q)) is not Tensor
    with pytest.MonkeyPatch.context() as patch:
        backward, ran = passes.backward, forward_problems(patch)
        patch.setattr(passes, "backward", lambda *args: types.append(type(args[3])) or backward(*args))
        assert_close(ud.attention(gathered(q), k, v), ud.attention(q, k, v))
        out = ud.attention(q.requires_grad_(), k, v)
        assert_close(*(torch.autograd.grad(out, q, x, retain_graph=True) for x in (gathered(d_out), d_out)))
    assert [type(problem.q) for problem in ran] + types == [Tensor] * 5


def test_the_results_of_pending_collectives(world):
    world.run(_pending_collectives)


def _adapters():
    arguments = qkv()
    compare(functools.partial(flash_attn.flash_attn_func, causal=True), arguments, alike(HEADS), [HEADS])
    mask = torch.rand(2, 1, 5, 7) < 0.8

    def attend(q, k, v):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, enable_gqa=True)

    compare(attend, arguments, alike(HEADS), [Shard(1)])
    compare(attend, arguments, alike(BATCH), [BATCH])


def test_the_adapters_of_flash_attn_and_pytorch(world):
    world.run(_adapters)


def _transformers():
    from undivided.compat.transformers._attention import attend

    def layer(q, k, v, sinks):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attend(nn.Identity(), q, k, v, None, is_causal=True, sliding_window=3, s_aux=sinks)[0]

    compare(layer, qkv() | {"sinks": randn(4)}, alike(HEADS) | {"sinks": Shard(0)}, [HEADS])


def test_the_adapter_of_transformers(world):
    pytest.importorskip("transformers")
    world.run(_transformers)


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32, dtype=torch.float64) for _ in range(4))
        self.sinks, self.attend = nn.Parameter(randn(4)), attend

    def forward(self, x):
        q, k, v = (linear(x).unflatten(2, (-1, 8)) for linear in (self.q, self.k, self.v))
        return self.out(self.attend(q, k, v, self.sinks).flatten(2))


def with_sinks(q, k, v, sinks):
    return ud.attention(q, k, v, causal=True, sinks=sinks)


def pytorchs(q, k, v, _):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)


def _train(parallelism, attend, kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def step(model):
        with override_sdpa():
            out = model(x)
            out.sin().sum().backward()
        return out, [whole(weight.grad) for weight in model.parameters() if weight.grad is not None]

    torch.manual_seed(0)
    alone, x = Layer(attend), randn(2, 5, 32)
    model = copy.deepcopy(alone)
    if parallelism == "fsdp":
        fully_shard(model, mesh=mesh())
    else:
        plan = alike(ColwiseParallel(use_local_output=False)) | {"out": RowwiseParallel()}
        parallelize_module(model, mesh(), plan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_internals, "has_compiled_a_frame", lambda: kind == "mode")
        ran = forward_problems(patch)
        assert_close(step(model), step(alone))
    return [problem.q.shape[2] for problem in ran]


@pytest.mark.parametrize(("attend", "kind"), [(with_sinks, "kernel"), (pytorchs, "kernel"), (pytorchs, "mode")])
@pytest.mark.parametrize(("parallelism", "heads"), [("tensor", 2), ("fsdp", 4)])
def test_a_parallel_model_trains_as_a_whole_one(world, parallelism, heads, attend, kind):
    assert world.run(_train, parallelism, attend, kind) == [[heads, 4]] * 2


def _context_parallel(kind):
    q = spread(qkv()["q"].transpose(1, 2).contiguous(), Shard(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_internals, "has_compiled_a_frame", lambda: kind == "mode")
        ran = forward_problems(patch)
        with override_sdpa(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            F.scaled_dot_product_attention(q, q, q)
    return len(ran)


@pytest.mark.parametrize("kind", ["kernel", "mode"])
def test_the_override_leaves_sharded_tokens_to_pytorch(world, kind):
    assert world.run(_context_parallel, kind) == [0, 0]


def _compiled():
    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    arguments = qkv(kv_heads=1) | {"bias": randn(1, 4, 5, 7), "sinks": randn(4)}
    attend = functools.partial(ud.attention, causal=True, return_lse=True)
    placements = {"q": HEADS, "k": WHOLE, "v": WHOLE, "sinks": Shard(0)}
    sharded = arguments | {name: spread(arguments[name], placement) for name, placement in placements.items()}
    returned, gradients = results(compiled(attend), sharded)
    assert [x.placements for x in returned] == [(HEADS,), (Shard(1),)]
    assert_close([[whole(x) for x in returned], [whole(x) for x in gradients]], results(attend, arguments))

    def decode(q, k, v, k_cache, v_cache):
        return ud.attention_with_cache(q, k_cache, v_cache, lengths, k=k, v=v)

    tensors, lengths = [*qkv().values(), randn(2, 16, 2, 8), randn(2, 16, 2, 8)], torch.tensor([3, 9])
    sharded = [spread(x, HEADS) for x in tensors]
    assert_close(compiled(decode)(*sharded).full_tensor(), decode(*tensors))
    assert_close([x.full_tensor() for x in sharded], tensors)

    with override_sdpa():
        out = torch.compile(pytorchs, backend="eager", fullgraph=True)(*sharded[2:], None)
    assert out.placements == (HEADS,)
    assert_close(out.full_tensor(), pytorchs(*tensors[2:], None))


def test_compiled_calls(world):
    world.run(_compiled)


@pytest.mark.gpu
def test_dtensors_on_a_gpu(tmp_path):
    """One rank is enough to show that the kernels get local tensors, and that dropout takes a seed."""
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        gpus = init_device_mesh("cuda", (1,))
        arguments = {name: torch.randn(2, 200, 4, 64, device="cuda", dtype=torch.bfloat16) for name in "qkv"}
        sharded = {name: DTensor.from_local(x, gpus, [HEADS]) for name, x in arguments.items()}
        for dropout in (0.0, 0.25):
            attend, both = functools.partial(ud.attention, causal=True, dropout=dropout, deterministic=True), []
            for given in (sharded, arguments):
                torch.manual_seed(0)
                both.append([whole(x) for part in results(attend, given) for x in part])
            assert_close(*both)
    finally:
        dist.destroy_process_group()
