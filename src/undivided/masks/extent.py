"""Which calls a Mask fits."""

from typing import NamedTuple, TypeVar

import torch

_T = TypeVar("_T")


class Extent(NamedTuple):
    """None fits any call."""

    outer: tuple[int, ...]  # (batch..., heads), which broadcast
    seq_q: int | None
    seq_k: int | None
    device: torch.device | None

    def describe(self) -> str:
        sizes = ", ".join(["any" if size is None else str(size) for size in (*self.outer, self.seq_q, self.seq_k)])
        return f"(batch, heads, Sq, Sk) = ({sizes}) on {'any device' if self.device is None else self.device}"

    def check_call(self, outer: tuple[int, ...], seq_q: int, seq_k: int, device: torch.device) -> None:
        fits = len(self.outer) <= len(outer) and _agree(self.seq_q, seq_q) and _agree(self.seq_k, seq_k)
        for own, size in zip(self.outer[::-1], outer[::-1], strict=False):
            fits = fits and (own == 1 or own == size)
        if not fits or not _agree(self.device, device):
            call = Extent(outer, seq_q, seq_k, device)
            raise ValueError(f"mask must be built for {call.describe()}, got one for {self.describe()}")

    def join(self, other: "Extent") -> "Extent":
        rank = max(len(self.outer), len(other.outer))
        outers = [(1,) * (rank - len(outer)) + outer for outer in (self.outer, other.outer)]
        fits = _agree(self.seq_q, other.seq_q) and _agree(self.seq_k, other.seq_k) and _agree(self.device, other.device)
        outer = []
        for a, b in zip(*outers, strict=True):
            fits = fits and (a == 1 or b == 1 or a == b)
            outer.append(b if a == 1 else a)
        if not fits:
            raise ValueError(
                f"masks must fit the same calls to be combined, got {self.describe()} and {other.describe()}"
            )
        seq_q, seq_k = _given(self.seq_q, other.seq_q), _given(self.seq_k, other.seq_k)
        return Extent(tuple(outer), seq_q, seq_k, _given(self.device, other.device))


def _agree(a: _T | None, b: _T | None) -> bool:
    return a is None or b is None or a == b


def _given(a: _T | None, b: _T | None) -> _T | None:
    return b if a is None else a
