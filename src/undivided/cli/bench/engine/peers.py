"""The peers, with an easier call than ours: no pages, only a window's keys, a chain for a tree, and no mixed dtypes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from undivided.cli.bench.engine.cases import EngineCase
from undivided.cli.bench.engine.layers import FP8, Layer
from undivided.cli.bench.peers import import_fa3
from undivided.cli.bench.steps import Step, UnavailableError

EngineContender = Callable[[EngineCase, Layer], Step]


def fa3(case: EngineCase, layer: Layer) -> Step:
    attend = import_fa3(layer.device).flash_attn_with_kvcache
    q, (k, v), lengths = layer.q, layer.contiguous, layer.lengths
    if case.window:
        k, v = _visible(case, layer)
        lengths = lengths.clamp(max=case.window)
    if case.fp8 == "all":
        q, k, v = q.to(FP8), k.to(FP8), v.to(FP8)
    options: dict[str, Any] = {"cache_seqlens": lengths, "causal": True, "softmax_scale": case.dim**-0.5}
    if len(case.requests) == 1:
        q = q.unflatten(0, (len(k), -1))
    else:
        options |= {"cu_seqlens_q": layer.offsets, "max_seqlen_q": max(case.queries)}
    if case.latent:
        # It adds `qv` times V to the scores, so Q and K are only the channels that V lacks.
        options["qv"] = q[..., : case.dim_v]
        q, k = q[..., case.dim_v :], k[..., case.dim_v :]
    return Step(lambda: [attend(q, k, v, **options)], _packed, instead=(replace(case, tree=False), layer))


def sdpa(case: EngineCase, layer: Layer, kernel: SDPBackend) -> Step:
    if case.latent:
        raise UnavailableError("has no latent attention")
    k, v = (cache.transpose(1, 2) for cache in _visible(case, layer))
    attend = partial(F.scaled_dot_product_attention, layer.q[:, :, None], k, v, enable_gqa=True)
    return Step(lambda: [attend()], lambda results: [results[0][:, :, 0]], partial(sdpa_kernel, kernel))


def _visible(case: EngineCase, layer: Layer) -> tuple[Tensor, Tensor]:
    """K and V cut to what every query sees."""
    (_, queries, keys), *others = case.requests
    if queries > 1 or others:
        raise UnavailableError("is called only with one query a sequence, over caches of one length")
    first = max(keys - (case.window or keys), 0)
    k, v = layer.contiguous
    return k[:, first:keys], v[:, first:keys]


def _packed(results: Sequence[Tensor]) -> list[Tensor]:
    return [results[0].flatten(0, -3)]


PEERS: dict[str, EngineContender] = {"fa3": fa3, "cudnn": partial(sdpa, kernel=SDPBackend.CUDNN_ATTENTION)}
