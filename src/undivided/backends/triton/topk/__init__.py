"""Top-k attention: the calls with `indices`. They have kernels and passes of their own, and this imports no Triton."""

from collections.abc import Callable, Iterator

import torch

from undivided.backends.common import topk
from undivided.backends.common.plans import BackwardPass, ForwardPass, Machine
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import CACHES, INDICES, LENGTHS, PACKED, PLAIN, Spec

FEATURES = PLAIN | LENGTHS | PACKED | CACHES | INDICES | {"softcap", "alibi_slopes", "sinks", "deterministic"}

_WIDEST, _WIDEST_V, _WIDEST_FLOAT32 = 576, 512, 128
_FEWEST_ROWS = 16  # of a tile


def refusals(spec: Spec) -> Iterator[str]:
    yield from topk.refusals(spec, FEATURES)
    sizes = f"{spec.dim} and {spec.dim_v}"
    if spec.dim > _WIDEST or spec.dim_v > _WIDEST_V:
        yield f"takes indices at head sizes up to {_WIDEST} for K and {_WIDEST_V} for V, not {sizes}"
    elif spec.dtype is torch.float32 and max(spec.dim, spec.dim_v) > _WIDEST_FLOAT32:
        yield f"takes indices in float32 at head sizes up to {_WIDEST_FLOAT32}, not {sizes}"


def size_refusals(problem: Problem, sizes: Sizes) -> Iterator[str]:
    tiles = sizes.kv_heads * -(-(sizes.heads // sizes.kv_heads) // _FEWEST_ROWS) if sizes.kv_heads else 0
    if sizes.batch * sizes.seq_q * tiles > 2**30 or topk.places(problem, sizes) > 2**30:
        yield f"takes at most 2^30 keys in a list of indices, and 2^30 tiles of one query and {_FEWEST_ROWS} heads"


def passes() -> tuple[Callable[[Spec, Machine], ForwardPass], Callable[[Spec, Machine], BackwardPass]]:
    from undivided.backends.triton.topk import backward, forward

    return forward.ForwardPass, backward.BackwardPass
