"""The tensors of one layer."""

import torch
from torch import Tensor

from undivided.cli.bench.topk.cases import TopKCase

CHECKED_QUERIES = 32  # of a sequence, so that a float32 copy of the keys of each fits in memory


class Layer:
    """All in bf16. `k` and `v` are (batch, keys, KV heads, dim), or shuffled pages (pages, page size, KV heads, dim).

    Each list is drawn at random and is in no order, so neighbouring queries share keys only by chance.
    """

    def __init__(self, case: TopKCase, device: torch.device, seed: int = 0) -> None:
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        self.device = device
        rows = case.batch, case.queries
        pool = (case.batch * case.keys // case.page, case.page) if case.page else (case.batch, case.keys)
        self.q = normal(*rows, case.heads, case.dim).requires_grad_(case.backward)
        self.k = normal(*pool, case.kv_heads, case.dim).requires_grad_(case.backward)
        self.leaves = [self.q, self.k]
        if case.latent:
            self.v = self.k[..., : case.dim_v]
        else:
            self.v = normal(*pool, case.kv_heads, case.dim_v).requires_grad_(case.backward)
            self.leaves.append(self.v)
        self.d_out = normal(*rows, case.heads, case.dim_v)
        self.checked = slice(None, None, case.queries // CHECKED_QUERIES + 1)

        relevance = torch.rand(*rows, case.kv_heads, case.keys // case.block, generator=generator, device=device)
        self.indices = relevance.topk(case.chosen).indices.int()
        # A contiguous sequence counts as one page.
        order = torch.randperm(pool[0], generator=generator, device=device) if case.page else torch.arange(case.batch)
        self.table = order.to(device, torch.int32).view(case.batch, -1)
        self.lengths = torch.full((case.batch,), case.keys, dtype=torch.int32, device=device)

    def checked_d_out(self) -> Tensor:
        """Zero outside the checked queries, which then alone make up the gradients of K and V."""
        d_out = torch.zeros_like(self.d_out)
        d_out[:, self.checked] = self.d_out[:, self.checked]
        return d_out
