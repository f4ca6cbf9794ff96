"""A call as a command line describes it."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import undivided as ud
from undivided.backends.common.builds import Features
from undivided.backends.dispatch import Explanation
from undivided.cli.errors import UsageError
from undivided.core import devices
from undivided.core.fp8 import FP8

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FEATURES = ("packed", "mask", "bias", "softcap", "alibi", "sinks", "dropout", "deterministic", "fp8_cache", "tree")


class Shape(NamedTuple):
    batch: int
    seq_q: int
    seq_k: int
    heads: int
    kv_heads: int
    dim: int
    dim_v: int


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def pair(text: str) -> tuple[int, int]:
    """192/128, or 128 for both."""
    first, slash, second = text.partition("/")
    return positive(first), positive(second if slash else first)


def shape(text: str) -> Shape:
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not four sizes such as 2,4096,16,128 or 2,4096,32/8,128")
    batch, lengths, heads, dims = text.split(",")
    return Shape(positive(batch), *pair(lengths), *pair(heads), *pair(dims))


def architecture(text: str) -> devices.Gpu:
    try:
        return devices.typical(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def features(text: str) -> Features:
    """Names with commas between them, of which page=N is a paged cache."""
    fields: dict[str, Any] = {}
    for name in text.split(","):
        if name.startswith("page="):
            fields["page"] = positive(name.removeprefix("page="))
        elif name in FEATURES:
            fields[name] = True
        elif name != "plain":
            raise argparse.ArgumentTypeError(f"no feature {name!r}; choose from plain, {', '.join(FEATURES)}, page=N")
    return Features(gradients=False, **fields)


def explain(sizes: Shape, dtype: torch.dtype, kind: Features, device: torch.device, **options: Any) -> Explanation:
    def new(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty((), dtype=dtype, device=device).expand(shape)  # no choice depends on strides

    if kind.packed and (kind.mask or kind.bias):
        raise UsageError("packed sequences take no mask and no bias")
    try:
        tensors, of_kind = arguments_of(sizes, dtype, kind, device, new)
    except (TypeError, RuntimeError, OverflowError) as error:
        raise UsageError(f"PyTorch cannot make tensors of these sizes ({str(error).splitlines()[0]})") from None
    try:
        return ud.explain(*tensors, **of_kind, **options)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(str(error)) from None


def arguments_of(
    sizes: Shape, dtype: torch.dtype, kind: Features, device: torch.device, new: Callable[..., Tensor]
) -> tuple[list[Tensor], dict[str, Any]]:
    """What `explain` takes for such a call, with every sequence full. `new(shape, dtype)` makes the floats."""
    batch, seq_q, seq_k, heads, kv_heads, dim, dim_v = sizes
    options: dict[str, Any] = {"deterministic": kind.deterministic}
    of_q = (batch * seq_q,) if kind.packed else (batch, seq_q)
    of_k = (batch * seq_k,) if kind.packed else (batch, seq_k)
    if kind.packed:
        options["cu_seqlens_q"] = seq_q * torch.arange(batch + 1, device=device)
    if kind.page:
        pages = -(-seq_k // kind.page)
        of_k = batch * pages, kind.page
        options["block_table"] = torch.arange(batch * pages, device=device).view(batch, pages)
        options["kv_lengths" if kind.packed else "cache_lengths"] = torch.full((batch,), seq_k, device=device)
        seq_k = pages * kind.page
    elif kind.packed:
        options["cu_seqlens_k"] = seq_k * torch.arange(batch + 1, device=device)

    if kind.tree:
        options["tree_mask"] = torch.ones((), dtype=torch.bool, device=device).expand(*of_q, seq_q)
        if not kind.packed:
            options.setdefault("cache_lengths", torch.full((batch,), seq_k, device=device))
    if kind.mask:
        options["mask"] = torch.ones((), dtype=torch.bool, device=device).expand(seq_q, seq_k)
    floats: dict[str, tuple[int, ...]] = {"bias": (heads, seq_q, seq_k)} if kind.bias else {}
    floats |= {name: (heads,) for name, used in (("alibi_slopes", kind.alibi), ("sinks", kind.sinks)) if used}
    options |= {name: new(size, dtype) for name, size in floats.items()}
    options |= {"softcap": 30.0 if kind.softcap else None, "dropout": 0.1 * kind.dropout}

    cached = FP8 if kind.fp8_cache else dtype
    tensors = [new((*of_q, heads, dim), dtype), *(new((*of_k, kv_heads, size), cached) for size in (dim, dim_v))]
    tensors[0].requires_grad_(kind.gradients)
    return tensors, options
