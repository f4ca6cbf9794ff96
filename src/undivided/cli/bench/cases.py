"""One row of a benchmark: its shape, its work and its tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from undivided.cli.bench import patterns
from undivided.cli.bench.score_functions import LEARNED, RELATIVE, SOFTCAP

# How q, k and v lie in memory: the shape of the buffer that holds them. "2" and "3" are the packing axis.
LAYOUTS = ("bshd", "bhsd", "bs3hd", "bsh3d", "bs2hd", "bsh2d")
LATENT = "latent"  # one more layout, in which V is a view of K's first channels
BACKWARD_PRODUCTS = 5 / 2  # five matrix products against the forward's two
DROPOUT = 0.1
FP8 = "float8_e4m3fn"
DESCALE = 1 / 48  # of an FP8 cache. Not 1, or a kernel could ignore it and pass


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
    option: str = ""  # "alibi", "softcap", "sinks", "dropout" or "return_max"
    score: str = ""  # one of `score_functions`
    columns: int = 0  # of a relative table, if it is too short for all distances
    decode: bool = False  # one query for each batch entry, over a cache with room for `seq` tokens
    cached: tuple[int, ...] = ()  # the tokens in each entry's cache, if not all are full
    page: int = 0  # tokens in a page of the cache, if it has pages
    fp8_cache: bool = False  # under queries of `dtype`
    keys: int = 0  # in plain cross attention, where `seq` counts the queries alone
    backend: str = ""  # the one of ours to time, if the user chose one

    def __str__(self) -> str:
        batch = f"{self.groups}x{self.batch // self.groups}" if self.groups > 1 else self.batch
        seq = f"{min(self.cached)}-{max(self.cached)}" if self.cached else self.seq
        seq = f"{seq}x{self.keys}" if self.keys else seq
        words = [
            "decode" if self.decode else "bwd" if self.backward else "fwd",
            f"{len(self.lengths)} packed" if self.lengths else f"B{batch} S{seq}",
            f"H{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else ""),
            f"D{self.dim}" + (f"/{self.dim_v}" if self.dim_v != self.dim else ""),
            "causal" if self.causal else "",
            self.mask,
            f"{self.bias} bias" if self.bias else "",
            self.option,
            self.score,
            f"{self.columns} columns" if self.columns else "",
            self.dtype if self.dtype != "bfloat16" else "",
            self.layout if self.layout != "bshd" else "",
            f"pages of {self.page}" if self.page else "",
            "FP8 cache" if self.fp8_cache else "",
        ]
        return " ".join(word for word in words if word)

    @property
    def sequences(self) -> tuple[int, ...]:
        """The lengths of the sequences in one batch entry."""
        return self.lengths or (self.seq,)

    @property
    def cache_lengths(self) -> tuple[int, ...]:
        return self.cached or (self.seq,) * self.batch

    @property
    def softcap(self) -> float | None:
        return SOFTCAP if self.option == "softcap" else None

    @property
    def dropout(self) -> float:
        return DROPOUT if self.option == "dropout" else 0.0

    def flops(self, device: torch.device) -> float:
        """Only visible pairs count. A mask's are counted on the device."""
        pairs = sum(length * (self.keys or length) for length in self.sequences) / (2 if self.causal else 1)
        if self.mask:
            mask = patterns.dense(self.mask, self.batch, self.seq, device)
            pairs *= int(mask.count_nonzero()) / mask.numel()
        forward = 2 * self.batch * self.heads * pairs * (self.dim + self.dim_v)
        return forward * BACKWARD_PRODUCTS if self.backward else forward

    def cache_bytes(self) -> int:
        """What a decoding step has to read: K and V up to each length, and a byte that they share once."""
        channels = self.dim if self.layout == LATENT else self.dim + self.dim_v
        dtype: torch.dtype = getattr(torch, FP8 if self.fp8_cache else self.dtype)
        return sum(self.cache_lengths) * self.kv_heads * channels * dtype.itemsize


class Inputs(NamedTuple):
    """As drawn, each of the first four is (batch, tokens, heads, dim), with the strides of the case's layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    mask: Tensor | None = None  # (batch or 1, 1, seq or 1, seq)
    bias: Tensor | None = None  # (groups, heads, seq, seq)
    slopes: Tensor | None = None  # (heads,)
    sinks: Tensor | None = None  # (heads,)
    cache_lengths: Tensor | None = None  # (batch,)
    descale: Tensor | None = None  # a scalar, for both K and V
    score_tensors: tuple[Tensor, ...] = ()  # at most one: (heads,), (heads, columns) or (batch, heads, seq)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs._make([*map(function, self[:4]), *self[4:]])


def draw(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        dtype = getattr(torch, case.dtype)
        drawn = torch.float32 if case.dtype == FP8 else dtype  # PyTorch has no generator for FP8
        return torch.randn(shape, generator=generator, device=device, dtype=drawn).to(dtype)

    queries = case.batch, 1 if case.decode else case.seq, case.heads
    keys = case.batch, case.keys or case.seq, case.kv_heads
    q, k, v = normal(*queries, case.dim), normal(*keys, case.dim), normal(*keys, case.dim_v)
    d_out = normal(*queries, case.dim_v)
    extras: dict[str, Any] = {}
    if case.decode:
        extras["cache_lengths"] = torch.tensor(case.cache_lengths, dtype=torch.int32, device=device)
    if case.fp8_cache:
        k, v = ((tensor / DESCALE).to(getattr(torch, FP8)) for tensor in (k, v))
        extras["descale"] = torch.tensor(DESCALE, device=device)
    q, k, v = _lay_out([q, k, v], case.layout)
    if case.mask:
        extras["mask"] = patterns.dense(case.mask, case.batch, case.seq, device)
    if case.bias:
        learned = case.backward and case.bias == "learned"
        extras["bias"] = normal(case.groups, case.heads, case.seq, case.seq).requires_grad_(learned)
    if case.option == "alibi":
        extras["slopes"] = _slopes(case.heads, device)
    if case.option == "sinks":
        # The last head, which is checked, gives its sink about as much weight as all of the keys.
        extras["sinks"] = torch.linspace(0, math.log(case.seq), case.heads, device=device, requires_grad=case.backward)
    learned = case.backward and case.score in LEARNED
    extras["score_tensors"] = tuple(x.requires_grad_(learned) for x in _score_tensors(case, normal, device))
    return Inputs(q, k, v, d_out, **extras)


def without_option(case: Case, inputs: Inputs) -> tuple[Case, Inputs]:
    return replace(case, option="", score=""), inputs._replace(slopes=None, sinks=None, score_tensors=())


def paginate(case: Case, inputs: Inputs) -> tuple[Inputs, Tensor]:
    """K and V cut into pages and shuffled, as in a server that has run for a while, and the block table."""
    device = inputs.k.device
    pages = case.batch * case.seq // case.page
    order = torch.randperm(pages, generator=torch.Generator(device).manual_seed(0), device=device)
    pools = [cache.unflatten(1, (-1, case.page)).flatten(0, 1)[order] for cache in (inputs.k, inputs.v)]
    _, k, v = _lay_out([inputs.q, *pools], case.layout)
    return inputs._replace(k=k, v=v), order.argsort().int().view(case.batch, -1)


def _slopes(heads: int, device: torch.device) -> Tensor:
    return torch.logspace(-8 / heads, -8, heads, base=2, device=device)


def _score_tensors(case: Case, normal: Callable[..., Tensor], device: torch.device) -> list[Tensor]:
    """A table has the case's dtype, and the others are float32."""
    if case.score in ("table", RELATIVE):
        return [normal(case.heads, case.columns or 2 * case.seq)]
    if case.score == "gate":
        return [F.logsigmoid(4 + normal(case.batch, case.heads, case.seq).float()).cumsum(-1)]
    if case.score == "slopes":
        return [_slopes(case.heads, device).log()]
    return [_slopes(case.heads, device)] if case.score == "alibi" else []


def _lay_out(tensors: list[Tensor], layout: str) -> list[Tensor]:
    if layout == LATENT:
        q, k, v = tensors
        return [q, k, k[..., : v.shape[-1]]]
    for axis, letter in enumerate(layout):
        if letter.isdigit():
            count = int(letter)
            return [*tensors[:-count], *torch.stack(tensors[-count:], axis).unbind(axis)]
    if layout == "bhsd":
        return [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in tensors]
    return tensors
