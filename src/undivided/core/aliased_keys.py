"""Finds keys of one sequence that its row of the block table puts in one slot, as a ring of too few pages does."""

import torch
from torch import Tensor

from undivided.core import pages
from undivided.core.problem import Problem

_QUERIES_AT_ONCE = 64  # the bits of a mask's word


def check(problem: Problem, appended: int) -> None:
    """Among the keys that some query sees and the last `appended`, which are yet to be written. It reads the table."""
    if not appended and problem.options.left is None and problem.kv_starts is None:
        return  # it is no ring, and reads a page twice as asked
    table, lengths, (count, size) = problem.block_table, problem.kv_lengths, problem.k.shape[:2]
    assert table is not None
    assert lengths is not None
    first, stop = pages.reach(problem)
    used = pages.holding(table, size, first, stop)
    if appended:
        used |= pages.holding(table, size, lengths - appended, lengths)
    ordered = table.where(used & (table < count), -1).sort().values
    repeats_a_page = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1)

    # That alone is no fault: in a ring, the window's first page may be its last too.
    for sequence in repeats_a_page.nonzero().flatten().tolist():
        length, begin = int(lengths[sequence]), int(first[sequence])
        keys = torch.arange(begin, max(int(stop[sequence]), begin), device=table.device)
        new = torch.arange(length - appended, length, device=table.device)
        keys = torch.cat([keys[_is_unmasked(problem, sequence, keys)], new]).unique()
        page = table[sequence, keys // size].long()
        is_valid = (page >= 0) & (page < count)  # the check of the append names the others
        slots, order = (page * size + keys % size)[is_valid].sort(stable=True)
        if len(clashes := (slots.diff() == 0).nonzero()):
            at = int(clashes[0])
            older, newer = keys[is_valid][order[at : at + 2]].tolist()
            raise ValueError(
                f"block_table must give each key that is seen or appended a slot of its own, got slot {older % size} "
                f"of page {int(slots[at]) // size} for both key {older} and key {newer} of sequence {sequence}; "
                "a ring of pages needs as many slots as the left side of the window and the queries together"
            )


def _is_unmasked(problem: Problem, sequence: int, keys: Tensor) -> Tensor:
    """For keys within the reach of the windows: whether the mask and the bias leave any query that sees them."""
    if problem.mask is problem.bias is problem.mask_intervals is problem.mask_bits is None:
        return torch.ones_like(keys, dtype=torch.bool)
    assert problem.kv_lengths is not None
    seq_q = problem.q.shape[1]  # packed sequences have neither
    left, right = (problem.options.left, problem.options.right) if problem.tree_mask is None else (None, None)
    offset = problem.q_offset if problem.q_offsets is None else problem.q_offsets[sequence]
    offset = problem.kv_lengths[sequence] - seq_q if offset is None else offset

    def part(x: Tensor, rows: Tensor, key_block: int = 1) -> Tensor:
        x = x[sequence % len(x)]
        return x[:, rows % x.shape[1], keys // key_block % x.shape[2]]

    seen = torch.zeros_like(keys, dtype=torch.bool)
    for i in torch.arange(seq_q, device=keys.device)[:, None].split(_QUERIES_AT_ONCE):
        ahead = keys - i - offset
        visible = torch.ones_like(ahead, dtype=torch.bool)[None]
        if left is not None:
            visible = visible & (ahead >= -left)
        if right is not None:
            visible = visible & (ahead <= right)
        if problem.mask is not None:
            visible = visible & part(problem.mask, i)
        if problem.bias is not None:
            visible = visible & (part(problem.bias, i) != -torch.inf)
        if problem.mask_bits is not None:
            words = part(problem.mask_bits, i // 64, problem.options.mask_key_block)
            visible = visible & ((words >> i % 64) & 1 == 1)
        if problem.mask_intervals is not None:
            for pair in problem.mask_intervals[:, :, None].unbind(-2):
                visible = visible & ((i < part(pair[..., 0], i)) | (i >= part(pair[..., 1], i)))
        seen |= visible.flatten(0, 1).any(0)
    return seen
