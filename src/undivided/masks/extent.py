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
    # A call may be shorter by up to so many, as a mask's last blocks may be ragged.
    spare_q: int = 0
    spare_k: int = 0

    def describe(self) -> str:
        lengths = _described(self.seq_q, self.spare_q), _described(self.seq_k, self.spare_k)
        sizes = ", ".join([*[str(size) for size in self.outer], *lengths])
        return f"(batch, heads, Sq, Sk) = ({sizes}) on {'any device' if self.device is None else self.device}"

    def check_call(self, outer: tuple[int, ...], seq_q: int, seq_k: int, device: torch.device) -> None:
        fits = len(self.outer) <= len(outer)
        fits = fits and _meet(self.seq_q, self.spare_q, seq_q, 0) and _meet(self.seq_k, self.spare_k, seq_k, 0)
        for own, size in zip(self.outer[::-1], outer[::-1], strict=False):
            fits = fits and (own == 1 or own == size)
        if not fits or not _agree(self.device, device):
            call = Extent(outer, seq_q, seq_k, device)
            raise ValueError(f"mask must be built for {call.describe()}, got one for {self.describe()}")

    def join(self, other: "Extent") -> "Extent":
        rank = max(len(self.outer), len(other.outer))
        outers = [(1,) * (rank - len(outer)) + outer for outer in (self.outer, other.outer)]
        of_queries = self.seq_q, self.spare_q, other.seq_q, other.spare_q
        of_keys = self.seq_k, self.spare_k, other.seq_k, other.spare_k
        fits = _meet(*of_queries) and _meet(*of_keys) and _agree(self.device, other.device)
        outer = []
        for a, b in zip(*outers, strict=True):
            fits = fits and (a == 1 or b == 1 or a == b)
            outer.append(b if a == 1 else a)
        if not fits:
            raise ValueError(
                f"masks must fit the same calls to be combined, got {self.describe()} and {other.describe()}"
            )
        (seq_q, spare_q), (seq_k, spare_k) = _common(*of_queries), _common(*of_keys)
        return Extent(tuple(outer), seq_q, seq_k, _given(self.device, other.device), spare_q, spare_k)


def _described(length: int | None, spare: int) -> str:
    return "any" if length is None else f"{length - spare} to {length}" if spare else str(length)


def _meet(a: int | None, spare_a: int, b: int | None, spare_b: int) -> bool:
    """Whether some length fits both."""
    if a is None or b is None or not (spare_a or spare_b):
        return _agree(a, b)
    return a - spare_a <= b and b - spare_b <= a


def _common(a: int | None, spare_a: int, b: int | None, spare_b: int) -> tuple[int | None, int]:
    """The longest length that fits both, and what it has to spare."""
    if a is not None and (b is None or not spare_a):
        return a, spare_a
    if a is None or b is None or not spare_b:
        return b, spare_b
    return min(a, b), min(a, b) - max(a - spare_a, b - spare_b)


def _agree(a: _T | None, b: _T | None) -> bool:
    return a is None or b is None or a == b


def _given(a: _T | None, b: _T | None) -> _T | None:
    return b if a is None else a
