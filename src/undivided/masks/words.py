"""Makes words of bits: bit b of word [c, j] says that query 64 c + b sees key j."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

WORD = 64


def count(rows: int) -> int:
    return (rows + WORD - 1) // WORD


def from_booleans(visible: Callable[[slice], Tensor], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Packs booleans of `shape` = (..., Sq, Sk), asking `visible` for a few rows at a time."""
    *outer, seq_q, seq_k = shape
    if seq_q == 1:
        return -visible(slice(0, 1)).long()  # all bits alike, so that the row broadcasts

    def piece(words: slice) -> Tensor:
        stop = seq_q if words.stop == count(seq_q) else words.stop * WORD
        return _pack(visible(slice(words.start * WORD, stop)))

    return in_pieces(piece, (*outer, count(seq_q), seq_k), device, work_per_word=WORD)


def from_intervals(intervals: Tensor, words: slice) -> Tensor:
    """Some of the words that (..., Sk, n, 2) hidden intervals stand for."""
    first_row = WORD * torch.arange(words.start, words.stop, device=intervals.device)[:, None, None, None]
    from_here_on = _from_bit(intervals.unsqueeze(-4) - first_row)
    each = ~from_here_on[..., 0] | from_here_on[..., 1]
    visible = each[..., 0]
    for index in range(1, each.shape[-1]):
        visible = visible & each[..., index]
    return visible


def from_blocks(selection: Tensor, rows: int) -> Tensor:
    """For booleans of (..., blocks, columns), each of which stands for so many rows."""
    blocks = selection.shape[-2]
    if blocks <= 1:
        return -selection.long()  # all bits alike, so that the row broadcasts
    first_row = WORD * torch.arange(count(blocks * rows), device=selection.device)

    def share(index: int) -> Tensor:
        """Of each word's first block, or of a later one."""
        block = first_row // rows + index
        start = (block * rows - first_row)[:, None]
        own_bits = _from_bit(start) & ~_from_bit(start + rows)
        return torch.where(selection.index_select(-2, block.clamp(max=blocks - 1)), own_bits, 0)

    result, latest_start = share(0), rows - math.gcd(rows, WORD)  # of a word within its first block
    for index in range(1, (latest_start + WORD - 1) // rows + 1):
        result = result | share(index)
    return result


def in_pieces(
    piece: Callable[[slice], Tensor], shape: tuple[int, ...], device: torch.device, work_per_word: int
) -> Tensor:
    """Words of `shape`, from ranges of its second last axis that keep the temporaries small."""
    # On the CPU a piece should stay near the cache; elsewhere it should outweigh the launches that it costs.
    budget = 2**21 if device.type == "cpu" else 2**25
    work = math.prod([*shape[:-2], shape[-1], work_per_word])
    if work * shape[-2] <= budget:
        return piece(slice(0, shape[-2])).expand(shape)
    result, step = torch.empty(shape, dtype=torch.int64, device=device), max(budget // work, 1)
    for start in range(0, shape[-2], step):
        words = slice(start, min(start + step, shape[-2]))
        result[..., words, :] = piece(words)
    return result


def _from_bit(first: Tensor) -> Tensor:
    """Words whose bits are set from these on, which may lie outside them."""
    first = first.clamp(min=0)
    # A shift by the whole width of a word is undefined in compiled code.
    return torch.where(first < WORD, torch.full_like(first, -1) << (first % WORD), 0)


def _pack(visible: Tensor) -> Tensor:
    """Through bytes, since widening every boolean to a word would take eight times the memory."""
    *outer, rows, keys = visible.shape
    words = count(rows)
    padded = torch.cat([visible, visible.new_zeros(*outer, words * WORD - rows, keys)], dim=-2).to(torch.uint8)
    place = torch.arange(8, dtype=torch.uint8, device=visible.device)[:, None]
    octets = (padded.unflatten(-2, (words, 8, 8)) << place).sum(-2, dtype=torch.uint8)
    return (octets.long() << (8 * place.long())).sum(-2)
