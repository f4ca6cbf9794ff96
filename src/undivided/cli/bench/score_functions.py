"""The score functions of the suites. Each is written once, for Undivided, FlexAttention and the reference alike."""

from collections.abc import Callable

import torch
from torch import Tensor

SOFTCAP = 5.0  # models use 30 or 50, which these inputs would not feel: a kernel could skip the cap and pass
RELATIVE = "relative"  # stands for `scores.relative`, whose middle column is that of the query's own position
LEARNED = ("table", RELATIVE, "gate", "slopes")  # their tensors get gradients


def _table(score: Tensor, b: Tensor, h: Tensor, p: Tensor, j: Tensor, table: Tensor) -> Tensor:
    return score + table[h, j - p + table.shape[1] // 2]


def _gate(score: Tensor, b: Tensor, h: Tensor, p: Tensor, j: Tensor, *decay: Tensor) -> Tensor:
    """It takes one tensor, or two copies of it: FlexAttention cannot learn one that is indexed twice."""
    return score + decay[0][b, h, p] - decay[-1][b, h, j]


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "tanh": lambda score, b, h, p, j: 30 * torch.tanh(score / 30),
    "decay": lambda score, b, h, p, j: score - (h + 1) * 0.125 * torch.log(1.0 + (p - j).abs()),
    "table": _table,
    "gate": _gate,
    "slopes": lambda score, b, h, p, j, log_slopes: score - log_slopes[h].exp() * (p - j).abs(),
    # What the options of these names compute
    "softcap": lambda score, b, h, p, j: SOFTCAP * torch.tanh(score / SOFTCAP),
    "alibi": lambda score, b, h, p, j, slopes: score - slopes[h] * (p - j).abs(),
}


def unclamped(table: Tensor, seq: int) -> Tensor:
    """A table of `scores.relative` as one for "table", with a column for every distance."""
    columns = table.shape[1]
    return table[:, (torch.arange(-seq, seq, device=table.device) + columns // 2).clamp(0, columns - 1)]
