"""Undivided, with `indices`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided.cli.bench.ours import forced_backend
from undivided.cli.bench.steps import Step
from undivided.cli.bench.topk.cases import TopKCase
from undivided.cli.bench.topk.layers import Layer


@dataclass(frozen=True)
class Backward(Step):
    """It is timed with a gradient for every query, and checked with one for a few."""

    checked: Callable[[], Sequence[Tensor]] = list

    def results(self) -> Sequence[Tensor]:
        return self.checked()


def attention(case: TopKCase, layer: Layer) -> Step:
    function: Any = ud.attention_with_cache if case.page else ud.attention
    attend = partial(function, layer.q, layer.k, layer.v, **_keywords(case, layer))
    if not case.backward:
        return Step(lambda: [attend()], list)
    out = attend()
    gradients = partial(torch.autograd.grad, out, layer.leaves, retain_graph=True)
    return Backward(lambda: gradients(layer.d_out), list, checked=lambda: [out, *gradients(layer.checked_d_out())])


def backend(case: TopKCase, layer: Layer) -> str:
    """The name of the back end that `attention` runs."""
    keywords = _keywords(case, layer)
    return keywords["backend"] or str(ud.explain(layer.q, layer.k, layer.v, **keywords).backend)


def _keywords(case: TopKCase, layer: Layer) -> dict[str, Any]:
    cache = {"cache_lengths": layer.lengths, "block_table": layer.table} if case.page else {}
    forced = forced_backend(case.backend, layer.device)
    return {"indices": layer.indices, "index_block": case.block, "backend": forced, **cache}
