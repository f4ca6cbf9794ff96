"""How far a result is from attention written out in float32.

The reference is slow, so it covers a sample: the first and last batch entries, and the last KV head with all of its
query heads.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from undivided.cli.bench.cases import Case, Inputs

MOST_SCORES = 2**26  # at a time, for each batch entry


class Reference:
    def __init__(self, case: Case, inputs: Inputs) -> None:
        self.case = case
        q, k, v, d_out = inputs.map(lambda tensor: self._sample(tensor).float())
        leaves = [tensor.requires_grad_(case.backward) for tensor in (q, k, v)]
        out = torch.empty_like(d_out)
        for head, (queries, keys) in itertools.product(range(q.shape[2]), _blocks(case)):
            scores = (q[:, queries, head] * case.dim**-0.5) @ k[:, keys, 0].mT
            if case.causal:
                positions = torch.arange(case.seq, device=q.device)
                scores.masked_fill_(positions[keys] > positions[queries, None], -torch.inf)
            block = scores.softmax(-1) @ v[:, keys, 0]
            out[:, queries, head] = block.detach()
            if case.backward:
                block.backward(d_out[:, queries, head])  # at once, which frees this block's scores
        self.expected = [leaf.grad for leaf in leaves if leaf.grad is not None] or [out]

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest of the results' relative errors in the Frobenius norm. NaN counts as 1."""
        errors = [
            (self._sample(result).float() - expected).norm() / expected.norm()
            for result, expected in zip(results, self.expected, strict=True)
        ]
        return torch.stack(errors).nan_to_num(1.0).max().item()

    def _sample(self, tensor: Tensor) -> Tensor:
        first_and_last = max(self.case.batch - 1, 1)
        group = tensor.shape[2] // self.case.kv_heads
        return tensor.detach()[::first_and_last, :, -group:]


def _blocks(case: Case) -> Iterator[tuple[slice, slice]]:
    """Each sequence's queries, a few at a time, with all of its keys."""
    rows = max(MOST_SCORES // max(case.sequences), 1)
    for start, end in itertools.pairwise(case.boundaries):
        for first in range(start, end, rows):
            yield slice(first, min(first + rows, end)), slice(start, end)
