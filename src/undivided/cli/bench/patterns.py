"""The masks of the suites. Each is defined once, as a predicate on index tensors, and scales with the length."""

from collections.abc import Callable

import torch
from torch import Tensor

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch entry, head, query and key

DOCUMENT_ENDS = (0.04, 0.23, 0.25, 0.41, 0.72, 0.79, 0.93)  # uneven, and off the edges of tiles
PROMPT_SHARE = 0.3
BLOCK_SIZES = {"blocks-64": 64, "blocks-128": 128}
BLOCK_SHARE = 1 / 8


def predicate(name: str, batch: int, seq: int, device: torch.device) -> Predicate:
    if size := BLOCK_SIZES.get(name):
        chosen = selection(seq, size, device)
        return lambda b, h, i, j: chosen[i // size, j // size]
    ids, lengths = document_ids(seq, device), padded_lengths(batch, seq, device)
    shared, left, near, first = prompt(seq), window(seq), reach(seq), global_tokens(seq)
    predicates: dict[str, Predicate] = {
        "triangle": lambda b, h, i, j: j <= i,
        "padding": lambda b, h, i, j: j < lengths[b],
        "prefix": lambda b, h, i, j: (j <= i) | (j < shared),
        "window": lambda b, h, i, j: (j <= i) & (i - j <= left),
        "documents": lambda b, h, i, j: (j <= i) & (ids[i] == ids[j]),
        "shared-prompt": lambda b, h, i, j: (j <= i) & ((j < shared) | (ids[i] == ids[j])),
        "global-window": lambda b, h, i, j: ((i - j).abs() <= near) | (i < first) | (j < first),
    }
    return predicates[name]


def dense(name: str, batch: int, seq: int, device: torch.device) -> Tensor:
    """(batch, 1, seq, seq), with size 1 on the axes that the pattern does not depend on."""
    b, h, i, j = torch.meshgrid(*(torch.arange(size, device=device) for size in (batch, 1, seq, seq)), indexing="ij")
    return predicate(name, batch, seq, device)(b[:, :, :1, :1], h[:1, :, :1, :1], i[:1, :, :, :1], j[:1, :, :1])


def selection(seq: int, size: int, device: torch.device) -> Tensor:
    """Random blocks and the diagonal, the same in every call and on every device."""
    count = -(-seq // size)
    drawn = torch.rand(count, count, generator=torch.Generator().manual_seed(0))
    return (drawn < BLOCK_SHARE).fill_diagonal_(True).to(device)


def window(seq: int) -> int:
    """How many earlier keys a query of the "window" pattern sees."""
    return seq // 8


def prompt(seq: int) -> int:
    """How many keys the prompt of "prefix" and "shared-prompt" has."""
    return int(PROMPT_SHARE * seq)


def reach(seq: int) -> int:
    """How far a query of "global-window" sees to either side."""
    return seq // 16


def global_tokens(seq: int) -> int:
    return seq // 128


def document_ids(seq: int, device: torch.device) -> Tensor:
    ends = seq * torch.tensor(DOCUMENT_ENDS, device=device)
    return torch.bucketize(torch.arange(seq, device=device), ends, out_int32=True)


def padded_lengths(batch: int, seq: int, device: torch.device) -> Tensor:
    return torch.linspace(seq, 0.6 * seq, batch, device=device).int()
