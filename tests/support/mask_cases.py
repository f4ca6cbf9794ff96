"""Masks beside booleans that say the same and are written apart from them, and the calls that compare the two."""

import functools
import itertools
from unittest import mock

import torch

import undivided as ud
from support.calls import Call
from support.oracle import Oracle
from support.targets import GRAD, TRITON, Target, on
from undivided import masks
from undivided.ops import route

BLOCKWISE, MATH, HOPPER = Target("cpu", "blockwise"), Target("cpu", "math"), Target("cuda", "hopper")
N = 667  # 23 * 29: six tiles of 128 each way, and no multiple of 8
ENDS = (290, 291, 330, N)  # of the documents; the first and last hold whole tiles
everywhere, only_hopper = on([BLOCKWISE, HOPPER, TRITON]), on([HOPPER])
KINDS = ("intervals", "documents", "prefix", "line", "image", "dense", "keys", "queries", "function", "both_forms")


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
    with mock.patch.object(route, "run", return_value=(tensors[0].flatten(0, -4), None, None)) as run:
        ud.attention(*tensors[:3], mask=mask, **options)
    return run.call_args.args[0].canonical()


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


def drawn_blocks(size, seq_q, seq_k, outer=(2, 4), device="cpu", share=0.4):
    """A mask, and the booleans that say the same. One block of queries sees nothing, and one of keys is never seen."""
    rows, keys = (size, size) if isinstance(size, int) else size
    selection = torch.rand(*outer, -(-seq_q // rows), -(-seq_k // keys)) < share
    if min(selection.shape[-2:]) > 2:
        selection[..., 1, :] = selection[..., 1] = False
    visible = selection.repeat_interleave(rows, -2).repeat_interleave(keys, -1)[..., :seq_q, :seq_k]
    return masks.blocks(selection.to(device), size), visible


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


REWRITTEN = {
    "documents": lambda ids, lengths, keys: masks.documents(ids),
    "prefix": lambda ids, lengths, keys: masks.prefix(lengths),
    "dense": lambda ids, lengths, keys: masks.from_dense(keys),
    "assembled": assemble,
}
