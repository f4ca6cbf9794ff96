"""One step of a serving engine: its requests, its heads, its options and its work."""

from dataclasses import dataclass
from typing import NamedTuple

USUAL_PAGE = 16
MOST_NAMED = 3  # kinds of request in a row's name. More are given as ranges


class Requests(NamedTuple):
    """Sequences that are alike. The keys include those of the queries."""

    sequences: int
    queries: int
    keys: int

    def __str__(self) -> str:
        return f"{self.sequences}x{self.queries}@{self.keys}"


@dataclass(frozen=True)
class EngineCase:
    requests: tuple[Requests, ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dim_v: int = 128
    latent: bool = False  # V is a view of K's first channels
    page: int = USUAL_PAGE  # 0 is a contiguous cache, under as many queries in each sequence
    window: int = 0  # the keys that a query sees, with its own
    fp8: str = ""  # "cache", or "all" for the queries too
    tree: bool = False  # each sequence's queries are a binary tree of drafts
    padding: bool = False  # without pages: a boolean mask gives the lengths, and the call is not causal
    bias: bool = False  # without pages
    deterministic: bool = False
    backend: str = ""  # the one of ours to time, if the user chose one

    def __str__(self) -> str:
        batch = " + ".join(map(str, self.requests))
        if len(self.requests) > MOST_NAMED:
            batch = f"{len(self.keys)}x{_span(self.queries)}@{_span(self.keys)}"
        words = [
            batch,
            f"H{self.heads}/{self.kv_heads}",
            f"D{self.dim}" + (f"/{self.dim_v}" if self.dim_v != self.dim else ""),
            "contiguous" if not self.page else f"pages of {self.page}" if self.page != USUAL_PAGE else "",
            f"window {self.window}" if self.window else "",
            f"FP8 {self.fp8}" if self.fp8 else "",
            *(flag for flag in ("tree", "padding", "bias", "deterministic") if getattr(self, flag)),
        ]
        return " ".join(word for word in words if word)

    @property
    def queries(self) -> list[int]:
        return [alike.queries for alike in self.requests for _ in range(alike.sequences)]

    @property
    def keys(self) -> list[int]:
        return [alike.keys for alike in self.requests for _ in range(alike.sequences)]

    @property
    def causal(self) -> bool:
        return not self.padding

    def flops(self) -> int:
        """Only visible pairs count, and a tree counts as a chain."""
        pairs = sum(
            sequences * min(keys - behind * self.causal, self.window or keys)
            for sequences, queries, keys in self.requests
            for behind in range(queries)
        )
        return 2 * pairs * self.heads * (self.dim + self.dim_v)

    def cache_bytes(self) -> int:
        """Of the keys and values that some query sees."""
        tokens = sum(
            sequences * min(keys, (self.window or keys) + queries - 1) for sequences, queries, keys in self.requests
        )
        channels = self.dim if self.latent else self.dim + self.dim_v
        return tokens * self.kv_heads * channels * (1 if self.fp8 else 2)

    def all_bytes(self) -> int:
        """With the queries, the output, and a mask or a bias."""
        rows = sum(self.queries) * self.heads * (self.dim * (1 if self.fp8 == "all" else 2) + self.dim_v * 2)
        mask = len(self.keys) * max(self.keys) if self.padding else 0
        bias = self.heads * max(self.queries) * max(self.keys) * 2 if self.bias else 0
        return self.cache_bytes() + rows + mask + bias


def _span(lengths: list[int]) -> str:
    return "-".join(map(str, sorted({min(lengths), max(lengths)})))
