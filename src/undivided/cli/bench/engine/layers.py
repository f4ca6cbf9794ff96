"""The tensors of one layer."""

import functools
import itertools
import math

import torch
from torch import Tensor

from undivided.cli.bench.engine.cases import EngineCase

FP8 = torch.float8_e4m3fn
_FEW_QUERIES = 64


class Layer:
    """All in bf16. What the case has in FP8 is rounded to that, so every contender can be given the same values.

    `q` is (tokens, heads, dim), and `k` and `v` are (pages, page size, KV heads, dim). Only pages in use are drawn, so
    a long sequence does not make the short ones expensive. A contiguous cache has one page for each sequence.
    """

    def __init__(self, case: EngineCase, device: torch.device, seed: int = 0) -> None:
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int, rounded: bool = False) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
            return values.to(FP8).bfloat16() if rounded else values

        def integers(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.case, self.device = case, device
        self.offsets = integers([0, *itertools.accumulate(case.queries)])
        self.lengths = integers(case.keys)

        page = case.page or max(case.keys)
        counts = [math.ceil(keys / page) for keys in case.keys]
        pages = sum(counts)
        in_use = torch.arange(max(counts), device=device) < integers(counts)[:, None]
        order = torch.randperm(pages, generator=generator, device=device) if case.page else torch.arange(pages)
        self.table = torch.zeros_like(in_use, dtype=torch.int32).masked_scatter(in_use, order.int().to(device))

        pool, fp8 = (pages, page, case.kv_heads), bool(case.fp8)
        self.q = normal(sum(case.queries), case.heads, case.dim, rounded=case.fp8 == "all")
        self.k = normal(*pool, case.dim, rounded=fp8)
        self.v = self.k[..., : case.dim_v] if case.latent else normal(*pool, case.dim_v, rounded=fp8)
        if not (fp8 or case.latent):
            # Among so many keys, the few that causality and a tree hide would otherwise not show in the error.
            for row, queries, keys in zip(self.table, case.queries, case.keys, strict=True):
                if 1 < queries <= _FEW_QUERIES:
                    last = torch.arange(keys - queries, keys, device=device)
                    self.v[row[last // page].long(), last % page] *= 16
        self.bias = normal(1, case.heads, max(case.queries), max(case.keys)) if case.bias else None

    @functools.cached_property
    def contiguous(self) -> tuple[Tensor, Tensor]:
        """K and V as (sequences, capacity, KV heads, dim)."""
        k = self.k[self.table].flatten(1, 2)
        return k, k[..., : self.case.dim_v] if self.case.latent else self.v[self.table].flatten(1, 2)


def ancestors(nodes: int, device: torch.device) -> Tensor:
    """What each node of a binary tree sees. Counted from 1 and level by level, a node's parent is half of it."""
    numbers = range(1, nodes + 1)
    paths = [{node >> steps for steps in range(node.bit_length())} for node in numbers]
    return torch.tensor([[other in path for other in numbers] for path in paths], device=device)
