"""One row of a benchmark: its shape, its work and its tensors."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# How q, k and v lie in memory: the shape of the buffer that holds them. "2" and "3" are the packing axis.
LAYOUTS = ("bshd", "bhsd", "bs3hd", "bsh3d", "bs2hd", "bsh2d")
BACKWARD_PRODUCTS = 5 / 2  # five matrix products against the forward's two


@dataclass(frozen=True)
class Case:
    batch: int
    seq: int
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    causal: bool = False
    backward: bool = False
    dtype: str = "bfloat16"
    layout: str = "bshd"
    lengths: tuple[int, ...] = ()  # of packed sequences: the batch is 1, and they add up to `seq`

    def __str__(self) -> str:
        words = [
            "bwd" if self.backward else "fwd",
            f"{len(self.lengths)} packed" if self.lengths else f"B{self.batch} S{self.seq}",
            f"H{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else ""),
            f"D{self.dim}" + (f"/{self.dim_v}" if self.dim_v != self.dim else ""),
            "causal" if self.causal else "",
            self.dtype if self.dtype != "bfloat16" else "",
            self.layout if self.layout != "bshd" else "",
        ]
        return " ".join(word for word in words if word)

    @property
    def sequences(self) -> tuple[int, ...]:
        """The lengths of the sequences in one batch entry."""
        return self.lengths or (self.seq,)

    @property
    def flops(self) -> float:
        pairs = sum(length**2 for length in self.sequences) / (2 if self.causal else 1)
        forward = 2 * self.batch * self.heads * pairs * (self.dim + self.dim_v)
        return forward * BACKWARD_PRODUCTS if self.backward else forward

    @property
    def boundaries(self) -> list[int]:
        return [0, *itertools.accumulate(self.sequences)]


class Inputs(NamedTuple):
    """As drawn, each is (batch, seq, heads, dim), with the strides of the case's layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*(function(tensor) for tensor in self))


def draw(case: Case, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def normal(heads: int, dim: int) -> Tensor:
        shape = (case.batch, case.seq, heads, dim)
        return torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, case.dtype))

    tensors = [normal(case.heads, case.dim), normal(case.kv_heads, case.dim), normal(case.kv_heads, case.dim_v)]
    return Inputs._make([*_lay_out(tensors, case.layout), normal(case.heads, case.dim_v)])


def _lay_out(tensors: list[Tensor], layout: str) -> list[Tensor]:
    for axis, letter in enumerate(layout):
        if letter.isdigit():
            count = int(letter)
            return [*tensors[:-count], *torch.stack(tensors[-count:], axis).unbind(axis)]
    if layout == "bhsd":
        return [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in tensors]
    return tensors
