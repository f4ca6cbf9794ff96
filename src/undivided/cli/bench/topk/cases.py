"""One call with `indices`: its shape and its work."""

from dataclasses import dataclass

from undivided.cli.bench.cases import BACKWARD_PRODUCTS

ELEMENT_BYTES, ENTRY_BYTES = 2, 4  # bf16 and int32


@dataclass(frozen=True)
class TopKCase:
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    chosen: int  # entries in the list of each query and KV head
    block: int = 1  # keys in an entry
    backward: bool = False
    batch: int = 1
    page: int = 0  # if given, the call is a decoding step over a cache in pages of so many tokens
    backend: str = ""  # the one of ours to time, if the user chose one

    def __str__(self) -> str:
        words = [
            f"decode B{self.batch}" if self.page else "bwd" if self.backward else "fwd",
            f"Q{self.queries} K{self.keys} H{self.heads}/{self.kv_heads} D{self.dim}/{self.dim_v}",
            f"top {self.chosen}" + (f" x {self.block}" if self.block > 1 else ""),
        ]
        return " ".join(words)

    @property
    def latent(self) -> bool:
        """V is a view of K's first channels."""
        return self.dim_v < self.dim

    def flops(self) -> float:
        """Only chosen pairs count."""
        forward = 2 * self.batch * self.queries * self.heads * self.chosen * self.block * (self.dim + self.dim_v)
        return forward * BACKWARD_PRODUCTS if self.backward else forward

    def gathered_bytes(self) -> int:
        """Of keys and values, if each query loads its own."""
        return self.queries * self.chosen * self.block * self._key_bytes()

    def cache_bytes(self) -> int:
        """Of the keys and values that some query sees. The lists are independent, and this is the expected number."""
        unseen = (1 - self.chosen * self.block / self.keys) ** self.queries
        return round(self.keys * (1 - unseen)) * self._key_bytes()

    def all_bytes(self) -> int:
        """With the queries, the output and the lists. A backward moves a gradient for each tensor but the lists."""
        rows = self.batch * self.queries * self.heads * (self.dim + self.dim_v) * ELEMENT_BYTES
        lists = self.batch * self.queries * self.kv_heads * self.chosen * ENTRY_BYTES
        return (self.cache_bytes() + rows) * (2 if self.backward else 1) + lists

    def _key_bytes(self) -> int:
        """Of one key and its value, in every sequence and KV head."""
        return self.batch * self.kv_heads * (self.dim if self.latent else self.dim + self.dim_v) * ELEMENT_BYTES
