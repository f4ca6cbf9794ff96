"""What the biases over a batch of packed blocks share. Query block n sees only key block n."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided.compat.xformers.ops.fmha._lengths import Packed
from undivided.compat.xformers.ops.fmha._whole import AttentionBias, Band, Device, additive


@dataclass
class Blocks(AttentionBias):
    q_seqinfo: Packed
    k_seqinfo: Packed

    def materialize(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        sizes = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if tuple(shape[-2:]) != sizes:
            raise ValueError(f"shape must end with the blocks' queries and keys, {sizes}, got {tuple(shape)}")
        visible = torch.zeros(sizes, dtype=torch.bool, device="cpu")
        for (top, bottom), (left, right) in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            visible[top:bottom, left:right] = self._band().visible(bottom - top, right - left)
        return additive(visible, dtype, device).expand(shape)

    def to(self, device: Device) -> Any:
        queries = self.q_seqinfo.to(device)
        keys = queries if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return dataclasses.replace(self, q_seqinfo=queries, k_seqinfo=keys)

    def _band(self) -> Band:
        return Band()

    def _varlen(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """q and the results keep their batch axis of 1. k and v are as `undivided.attention_varlen` takes them."""
        queries, (causal, window) = self.q_seqinfo, self._band()
        result = ud.attention_varlen(
            q.squeeze(0),
            k,
            v,
            queries.seqstart,
            max_seqlen_q=queries.max_seqlen,
            causal=causal,
            window=window,
            **options,
        )
        return (result[0][None], result[1][None]) if options["return_lse"] else result[None]
