"""Undivided, with the call that an engine makes."""

from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided.cli.bench.engine.cases import EngineCase
from undivided.cli.bench.engine.layers import FP8, Layer, ancestors
from undivided.cli.bench.ours import forced_backend
from undivided.cli.bench.steps import Step

# Powers of two, which round nothing. They differ from 1 and from each other, or a kernel could mix them up and pass.
Q_DESCALE, K_DESCALE, V_DESCALE = 1 / 8, 1 / 2, 1 / 4


def attention(case: EngineCase, layer: Layer) -> Step:
    qkv, keywords = _arguments(case, layer)
    if case.page:
        return Step(lambda: [ud.attention_varlen(*qkv, **keywords)], list)
    return Step(lambda: [ud.attention(*qkv, **keywords)], lambda results: [results[0].flatten(0, 1)])


def backend(case: EngineCase, layer: Layer) -> str:
    """The name of the back end that `attention` runs."""
    if forced := forced_backend(case.backend, layer.device):
        return forced
    qkv, keywords = _arguments(case, layer)
    return str(ud.explain(*qkv, **keywords).backend)


def _arguments(case: EngineCase, layer: Layer) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
    q, k, v = layer.q, layer.k, layer.v
    keywords: dict[str, Any] = {"causal": case.causal, "backend": forced_backend(case.backend, layer.device)}
    if case.fp8:
        q, q_descale = _quantize(q, Q_DESCALE) if case.fp8 == "all" else (q, None)
        k, k_descale = _quantize(k, K_DESCALE)
        v, v_descale = (k[..., : case.dim_v], k_descale) if case.latent else _quantize(v, V_DESCALE)
        keywords["descale"] = q_descale, k_descale, v_descale
    if case.window:
        keywords["window"] = case.window - 1, 0
    if case.deterministic:
        keywords["deterministic"] = True
    if case.padding:
        keywords["mask"] = torch.arange(max(case.keys), device=layer.device) < layer.lengths.view(-1, 1, 1, 1)
    else:
        keywords["kv_lengths"] = layer.lengths
    if not case.page:
        return (q.unflatten(0, (len(k), -1)), k, v), keywords | {"bias": layer.bias}
    if case.tree:
        keywords["tree_mask"] = ancestors(max(case.queries), layer.device).repeat(len(case.keys), 1)
    bounds = {"max_seqlen_q": max(case.queries), "max_seqlen_k": max(case.keys)}
    return (q, k, v), keywords | bounds | {"cu_seqlens_q": layer.offsets, "block_table": layer.table}


def _quantize(tensor: Tensor, descale: float) -> tuple[Tensor, Tensor]:
    return (tensor / descale).to(FP8), torch.tensor(descale, device=tensor.device)
