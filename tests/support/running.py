"""Runs a `Call` through the public API with further options, for comparing one call with another."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from support.cache_cases import CACHE_CASES
from support.caches import Stored
from support.cases import FP64
from support.strategies import ALL_FEATURES, cases
from support.targets import DROPOUT_SEED, function_of
from undivided.backends.blockwise import tiles

# Huge scores would leave no digits to compare.
_FEATURES = tuple(name for name in ALL_FEATURES if name not in ("scores", "layout"))
small_cases = cases(((FP64, 5, 3),), _FEATURES, lengths=st.integers(1, 14), most_features=8)
small_tiles = st.builds(tiles.Shape, st.integers(1, 3), st.integers(2, 6), st.integers(2, 6))
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def _cache_sample():
    """Small calls of every kind: contiguous, paged and packed, with appends, trees, FP8 and latent heads."""
    kinds = {}
    for name, case in CACHE_CASES:
        queries = sum(case.packed_q) if case.packed_q else case.batch * case.seq_q
        if queries * case.heads * max(case.kv_lengths) * case.dim < 1e8 and (case.scores, case.layout) == (
            "random",
            "bshd",
        ):
            kinds.setdefault((name.partition("-")[0], bool(case.page_size), bool(case.packed_q)), []).append(
                (name, case)
            )
    rng = random.Random(0)
    return [row for rows in kinds.values() for row in rng.sample(rows, min(len(rows), 2))]


cache_cases = pytest.mark.parametrize("case", [pytest.param(case, id=name) for name, case in _cache_sample()])


def cache_call(case, device):
    """In float64, unless it has FP8."""
    return Stored(case if case.fp8 else replace(case, dtype=FP64), device).call


def results(call, backend, learned=(), **others):
    """The output, the LSE and the maximum. With a `d_out`, also all gradients, and then those of `learned`."""
    has_gradients = call.d_out is not None
    leaves = {name: x.detach().requires_grad_(has_gradients) for name, x in call.differentiable_inputs().items()}
    options = call.options | leaves | others | {"return_lse": True, "return_max": True, "backend": backend}
    tensors = [options.pop(name) for name in "qkv"]
    options |= {} if call.new is None else dict(zip("kv", call.new, strict=True))
    torch.manual_seed(DROPOUT_SEED)
    with torch.set_grad_enabled(has_gradients):
        out, lse, largest = function_of(call)(*tensors, **options)
    assert not largest.requires_grad
    if not has_gradients:
        return [out, lse, largest]
    return [out, lse, largest, *torch.autograd.grad((out, lse), [*leaves.values(), *learned], (call.d_out, call.d_lse))]


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        tolerance = {torch.float64: 1e-10, torch.float32: 1e-4}.get(one.dtype, 2e-2)
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance)


def sizes(call):
    """The sequences, the heads, and a bound on the keys of one sequence."""
    options, table = call.options, call.options.get("block_table")
    sequences = len(options["cu_seqlens_q"]) - 1 if call.packed else call.q.shape[:-3].numel()
    return sequences, call.q.shape[-2], call.k.shape[-3] * (1 if table is None else table.shape[1])
