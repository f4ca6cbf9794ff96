"""Kernels that can be compiled ahead of time, without a GPU. A back end lists its own in `precompile.py`."""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import torch

from undivided.core.fp8 import FP8
from undivided.core.problem import Options
from undivided.core.spec import Spec

COMPILED = ("hopper", "triton")  # the back ends that have kernels of their own, the preferred first


class Report(NamedTuple):
    registers: int  # of a thread
    shared_bytes: int  # of a block, static and dynamic together
    spill_bytes: int  # stored by a thread
    faults: tuple[str, ...] = ()  # what makes it unfit for use, such as a serialised wgmma
    warnings: tuple[str, ...] = ()  # what a user can live with, but we should mend


class Build(NamedTuple):
    """`compile` puts the kernel where a call will find it, or raises. It runs in another process, so it must pickle."""

    name: str  # different for each kernel of a back end and an architecture
    compile: Callable[[], Report]


class Features(NamedTuple):
    """One kind of call. Its builds cover every batch size and length, with and without causal, windows and lengths."""

    gradients: bool = True  # besides the kernels for inference
    packed: bool = False
    mask: bool = False
    bias: bool = False  # in the dtype of q
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    dropout: bool = False
    deterministic: bool = False
    fp8_cache: bool = False
    group: int = 1  # query heads for each KV head
    page: int = 0  # tokens in a page of a paged cache
    tree: bool = False


def specs(dtype: torch.dtype, dim: int, dim_v: int, features: Features) -> Iterator[Spec]:
    """Of the calls that a kind stands for, as far as they differ in their kernels."""
    uses = {
        "cu_seqlens_q": features.packed,
        "mask": features.mask,
        "bias": features.bias,
        "alibi_slopes": features.alibi,
        "sinks": features.sinks,
        "seed": features.dropout,
        "block_table": features.page,
        "tree_mask": features.tree,
    }
    kv_dtype = FP8 if features.fp8_cache and dtype.itemsize == 2 else dtype
    trains = features.gradients and not (features.page or features.tree) and kv_dtype is not FP8
    for needs_grad, right in itertools.product({False, trains}, (None, 0)):  # under a tree, the second is a window
        options = Options(
            scale=0.1,
            right=right,
            softcap=30.0 if features.softcap else None,
            dropout=0.1 * features.dropout,
            deterministic=features.deterministic,
            needs_grad=needs_grad,
        )
        yield Spec(
            device=torch.device("meta"),
            dtype=dtype,
            kv_dtype=kv_dtype,
            dim=dim,
            dim_v=dim_v,
            options=options,
            given=frozenset(name for name, used in uses.items() if used),
            bias_dtype=dtype if features.bias else None,
        )


class Precompiler(Protocol):
    def builds(
        self,
        capability: tuple[int, int],
        dtypes: Sequence[torch.dtype],
        head_sizes: Sequence[tuple[int, int]],
        every_kind: bool,
        features: Features = ...,
    ) -> Iterator[Build]:
        """The kernels of calls with these features, which default to none. A head size is a pair: K's and V's.

        What the back end would refuse is left out, and a kernel may come twice. `every_kind` adds the back end's own
        list of kinds: enough to take the compiler through all of its code.
        """


def obstacle(backend: str, capability: tuple[int, int]) -> str | None:
    """Why one of `COMPILED` can build nothing for an architecture here, and what would help."""
    return importlib.import_module(f"undivided.backends.{backend}").compile_obstacle(capability)


def precompiler(backend: str) -> Precompiler:
    """This may import the compiler, so ask for the `obstacle` first."""
    return cast(Precompiler, importlib.import_module(f"undivided.backends.{backend}.precompile"))
