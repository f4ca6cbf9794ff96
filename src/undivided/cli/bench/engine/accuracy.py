"""How far an engine's output is from float32, in the first and last heads of its first, last and longest sequences."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from undivided.cli.bench.engine.cases import EngineCase
from undivided.cli.bench.engine.layers import Layer, ancestors


class Reference:
    def __init__(self, case: EngineCase, layer: Layer) -> None:
        queries, keys = case.queries, case.keys
        self.expected = [
            (sum(queries[:sequence]), torch.stack([_attend(case, layer, sequence, head) for head in (0, -1)], dim=1))
            for sequence in {0, len(keys) - 1, keys.index(max(keys))}
        ]

    def error(self, out: Tensor) -> float:
        """The worst sequence's relative error in the Frobenius norm. NaN counts as 1."""
        sample = torch.stack([out[:, 0], out[:, -1]], dim=1).float()
        errors = [
            vector_norm(sample[start : start + len(expected)] - expected) / vector_norm(expected)
            for start, expected in self.expected
        ]
        return torch.stack(errors).nan_to_num(1.0).max().item()


def _attend(case: EngineCase, layer: Layer, sequence: int, head: int) -> Tensor:
    """`head` is 0 or -1, and so names its KV head too."""
    start, queries, keys = sum(case.queries[:sequence]), case.queries[sequence], case.keys[sequence]
    k, v = (pool[:, :, head][layer.table[sequence]].flatten(0, 1)[:keys].float() for pool in (layer.k, layer.v))
    scores = (layer.q[start : start + queries, head].float() * case.dim**-0.5) @ k.T
    if layer.bias is not None:
        scores += layer.bias[0, head, :, :keys]
    j = torch.arange(keys, device=layer.device)
    i = j[-queries:, None]
    if case.causal:
        scores.masked_fill_(j > i, -torch.inf)
    if case.window:
        scores.masked_fill_(j <= i - case.window, -torch.inf)
    if case.tree:
        scores[:, -queries:].masked_fill_(~ancestors(queries, layer.device), -torch.inf)
    return scores.softmax(-1) @ v
