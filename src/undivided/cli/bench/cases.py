"""One row of a benchmark: its shape, its work and its tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.cli.bench import patterns

# How q, k and v lie in memory: the shape of the buffer that holds them. "2" and "3" are the packing axis.
LAYOUTS = ("bshd", "bhsd", "bs3hd", "bsh3d", "bs2hd", "bsh2d")
BACKWARD_PRODUCTS = 5 / 2  # five matrix products against the forward's two
SOFTCAP = 5.0  # models use 30 or 50, which these inputs would not feel: a kernel could skip the cap and pass
DROPOUT = 0.1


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
    mask: str = ""  # one of `patterns`
    bias: str = ""  # "fixed" or "learned"
    groups: int = 1  # the batch is (groups, batch / groups), and the entries of a group share a bias
    option: str = ""  # "alibi", "softcap", "sinks" or "dropout"

    def __str__(self) -> str:
        batch = f"{self.groups}x{self.batch // self.groups}" if self.groups > 1 else self.batch
        words = [
            "bwd" if self.backward else "fwd",
            f"{len(self.lengths)} packed" if self.lengths else f"B{batch} S{self.seq}",
            f"H{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else ""),
            f"D{self.dim}" + (f"/{self.dim_v}" if self.dim_v != self.dim else ""),
            "causal" if self.causal else "",
            self.mask,
            f"{self.bias} bias" if self.bias else "",
            self.option,
            self.dtype if self.dtype != "bfloat16" else "",
            self.layout if self.layout != "bshd" else "",
        ]
        return " ".join(word for word in words if word)

    @property
    def sequences(self) -> tuple[int, ...]:
        """The lengths of the sequences in one batch entry."""
        return self.lengths or (self.seq,)

    @property
    def softcap(self) -> float | None:
        return SOFTCAP if self.option == "softcap" else None

    @property
    def dropout(self) -> float:
        return DROPOUT if self.option == "dropout" else 0.0

    def flops(self, device: torch.device) -> float:
        """Only visible pairs count. A mask's are counted on the device."""
        pairs = sum(length**2 for length in self.sequences) / (2 if self.causal else 1)
        if self.mask:
            mask = patterns.dense(self.mask, self.batch, self.seq, device)
            pairs *= int(mask.count_nonzero()) / mask.numel()
        forward = 2 * self.batch * self.heads * pairs * (self.dim + self.dim_v)
        return forward * BACKWARD_PRODUCTS if self.backward else forward


class Inputs(NamedTuple):
    """As drawn, each of the first four is (batch, seq, heads, dim), with the strides of the case's layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    mask: Tensor | None = None  # (batch or 1, 1, seq or 1, seq)
    bias: Tensor | None = None  # (groups, heads, seq, seq)
    slopes: Tensor | None = None  # (heads,)
    sinks: Tensor | None = None  # (heads,)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs._make([*map(function, self[:4]), *self[4:]])


def draw(case: Case, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, case.dtype))

    sizes = (case.heads, case.dim), (case.kv_heads, case.dim), (case.kv_heads, case.dim_v), (case.heads, case.dim_v)
    *tensors, d_out = (normal(case.batch, case.seq, heads, dim) for heads, dim in sizes)
    q, k, v = _lay_out(tensors, case.layout)
    extras = {}
    if case.mask:
        extras["mask"] = patterns.dense(case.mask, case.batch, case.seq, device)
    if case.bias:
        learned = case.backward and case.bias == "learned"
        extras["bias"] = normal(case.groups, case.heads, case.seq, case.seq).requires_grad_(learned)
    if case.option == "alibi":
        extras["slopes"] = torch.logspace(-8 / case.heads, -8, case.heads, base=2, device=device)
    if case.option == "sinks":
        # The last head, which is checked, gives its sink about as much weight as all of the keys.
        extras["sinks"] = torch.linspace(0, math.log(case.seq), case.heads, device=device, requires_grad=case.backward)
    return Inputs(q, k, v, d_out, **extras)


def without_option(case: Case, inputs: Inputs) -> tuple[Case, Inputs]:
    return replace(case, option=""), inputs._replace(slopes=None, sinks=None)


def _lay_out(tensors: list[Tensor], layout: str) -> list[Tensor]:
    for axis, letter in enumerate(layout):
        if letter.isdigit():
            count = int(letter)
            return [*tensors[:-count], *torch.stack(tensors[-count:], axis).unbind(axis)]
    if layout == "bhsd":
        return [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in tensors]
    return tensors
