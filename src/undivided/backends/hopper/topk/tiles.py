"""Chooses the backward kernel of top-k attention."""

from typing import Any

from undivided.backends.common import topk
from undivided.backends.hopper import backward_tiles, shared_memory
from undivided.backends.hopper.configs import GROUP_ROWS, Config, round_up
from undivided.backends.hopper.topk import lists
from undivided.backends.hopper.topk.configs import TopkBackward
from undivided.backends.hopper.variants import constants
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import Spec

_WIDEST_BY_KEYS = 256


def kernels_for(spec: Spec, problem: Problem) -> list[Config]:
    return [backward_tiles.pre_post(spec, postprocess=False), for_call(spec, problem, problem.sizes())]


def for_call(spec: Spec, problem: Problem, sizes: Sizes) -> TopkBackward:
    v_in_k = spec.dim_v <= spec.dim and topk.v_starts_like_k(problem)
    fits_32_bits = sizes.batch * sizes.seq_q * lists.width(spec, problem, sizes) < 2**31
    group, piece = sizes.heads // sizes.kv_heads, lists.piece(spec, sizes)
    return backward(spec, group, piece * fits_32_bits, v_in_k, v_in_k and topk.v_descends_from_k(problem))


def backward(spec: Spec, group: int, piece: int, v_in_k: bool, joins_dv: bool) -> TopkBackward:
    """By keys where a piece of them fills a tile and a query's heads do not: far fewer rows are then scattered."""
    # The saved statistics have the sinks, and the table has the sequences.
    fields: dict[str, Any] = constants(spec) | {"sinks": False, "packed": False}
    if piece == GROUP_ROWS and group < GROUP_ROWS and max(spec.dim, spec.dim_v) <= _WIDEST_BY_KEYS:
        fields |= {"by_keys": True, "tile_rows": GROUP_ROWS}
        widths = (64, 32) if spec.dim + spec.dim_v <= _WIDEST_BY_KEYS else (32,)
    else:
        fields |= {"tile_rows": min(round_up(group, 16), GROUP_ROWS), "v_in_k": v_in_k, "joins_dv": joins_dv}
        widths = 32, 16
    choices = (TopkBackward(**fields, block=width) for width in widths)
    return next(config for config in choices if shared_memory.size(config) <= shared_memory.LIMIT)
