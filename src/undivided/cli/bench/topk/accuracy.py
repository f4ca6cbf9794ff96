"""How far a top-k call is from float32, in all heads of some scattered queries of its first and last sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from undivided.cli.bench.topk.cases import TopKCase
from undivided.cli.bench.topk.layers import Layer


class Reference:
    def __init__(self, case: TopKCase, layer: Layer) -> None:
        self.sequences = slice(None, None, max(case.batch - 1, 1))
        self.rows = self.sequences, layer.checked
        pages = layer.table[self.sequences]
        samples = [layer.q.detach()[self.sequences], *(x.detach()[pages].flatten(1, 2) for x in layer.leaves[1:])]
        leaves = [sample.float().requires_grad_(case.backward) for sample in samples]
        q, k, v = *leaves[:2], leaves[-1][..., : case.dim_v]

        def up_to(count: int) -> Tensor:
            return torch.arange(count, device=layer.device)

        slots = (layer.indices[self.rows][..., None] * case.block + up_to(case.block)).flatten(3)
        chosen = up_to(len(pages)).view(-1, 1, 1, 1), slots, up_to(case.kv_heads)[:, None]
        scores = q[:, layer.checked].unflatten(2, (case.kv_heads, -1)) @ k[chosen].mT * case.dim**-0.5
        out = (scores.softmax(-1) @ v[chosen]).flatten(2, 3)
        gradients = torch.autograd.grad(out, leaves, layer.d_out[self.rows].float()) if case.backward else ()
        self.expected = [out.detach(), *gradients]

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest relative error in the Frobenius norm. NaN counts as 1.

        The results are the output and, in a backward row, the leaves' gradients under `Layer.checked_d_out`.
        """
        out, *gradients = results
        samples = [out.detach()[self.rows], *(gradient[self.sequences] for gradient in gradients)]
        errors = [
            vector_norm(sample - expected) / vector_norm(expected)
            for sample, expected in zip(samples, self.expected, strict=True)
        ]
        return torch.stack(errors).nan_to_num(1.0).max().item()
