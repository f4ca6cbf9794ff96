"""Which probabilities dropout keeps: a hash of (seed, sequence, head, query, key), so no tiling can change it.

In 32-bit words, with `mix` the finaliser of MurmurHash3:

    row = 0
    for word in (seed's low half, seed's high half, sequence, query head, i):
        row = mix(row + (word + 1) * STEP)
    keep = int32(scramble(row + j * STEP)) >= threshold(rate)

i and j count from the start of the sequence. A kernel computes `row` once per query; each key then costs an addition,
two shifts with xor, two multiplications and a comparison.
"""

import torch
from torch import Tensor

# PyTorch has little arithmetic on uint32, so these are the int32 values with the same bits.
_STEP = 0x9E3779B9 - 2**32
_FIRST_FACTOR = 0x85EBCA6B - 2**32
_SECOND_FACTOR = 0xC2B2AE35 - 2**32


def _xorshift(x: Tensor, bits: int) -> Tensor:
    return x ^ ((x >> bits) & (2 ** (32 - bits) - 1))  # >> copies the sign bit


def _scramble(x: Tensor) -> Tensor:
    """`mix` without its last step, which leaves the high bits as they are."""
    return _xorshift(_xorshift(x, 16) * _FIRST_FACTOR, 13) * _SECOND_FACTOR


def threshold(rate: float) -> int:
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def factors(rate: float, seed: Tensor, sequence: Tensor, head: Tensor, i: Tensor, j: Tensor, like: Tensor) -> Tensor:
    """0 or 1 / (1 - rate), in the dtype of `like`, for each element of the broadcast index tensors."""
    row = torch.zeros((), dtype=torch.int32, device=like.device)
    for word in (seed, seed >> 32, sequence, head, i):
        row = _xorshift(_scramble(row + (word.int() + 1) * _STEP), 16)
    keep = _scramble(row + j.int() * _STEP) >= threshold(rate)
    return keep.to(like.dtype) * (1 / (1 - rate) if rate < 1 else 0.0)
