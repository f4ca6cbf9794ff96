"""Lists of indices as booleans. Nothing here reads a value on the host."""

import torch
from torch import Tensor


def named(indices: Tensor, count: int) -> Tensor:
    """(..., count): which numbers each list along the last axis holds. One out of range, such as -1, names none."""
    indices = indices.long()
    indices = indices.where((indices >= 0) & (indices < count), count)
    return indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool).scatter(-1, indices, True)[..., :count]
