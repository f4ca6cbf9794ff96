"""The calls of a latent layer: over its cache with the projections absorbed, and over the projected keys of prompts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided.core.fp8 import FP8


@dataclass
class Decodes:
    """The requests at the front of a batch, which have few queries. As in a `Step`, no tensor may be a copy."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int


class Absorbed:
    """The part of vLLM's `MLACommonImpl` that is left to a back end. That class sets the attributes."""

    scale: float
    kv_lora_rank: int

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        """The cache is (pages, page size, channels). q may come as its latent channels and its rotated ones."""
        decodes, keys = attn_metadata.decode, kv_c_and_k_pe_cache.unsqueeze(2)
        out = ud.attention_varlen(
            torch.cat(q, dim=-1) if isinstance(q, tuple) else q,
            keys,
            keys[..., : self.kv_lora_rank],
            decodes.query_start_loc,
            kv_lengths=decodes.seq_lens,
            block_table=decodes.block_table,
            max_seqlen_q=decodes.max_query_len,
            causal=attn_metadata.causal,
            scale=self.scale,
            descale=(None, layer._k_scale, layer._k_scale) if keys.dtype is FP8 else None,
        )
        return out, None


class Projected:
    """The calls of vLLM's `MLAPrefillBackend`, which sets the attributes. vLLM merges their results."""

    scale: float
    _prefill_metadata: Any
    deterministic: bool | None = None

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise NotImplementedError("UNDIVIDED does not quantize its output, got output_scale")
        prompts = self._prefill_metadata
        return ud.attention_varlen(
            q,
            k,
            v,
            prompts.query_start_loc,
            max_seqlen_q=int(prompts.max_query_len),
            causal=True,
            scale=self.scale,
            out=out,
            return_lse=return_softmax_lse,
            deterministic=self.deterministic,
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """k and v are some of the keys from earlier steps, all of which every query sees."""
        return ud.attention_varlen(
            q,
            k,
            v,
            chunk.query_start_loc,
            chunk.cu_seq_lens,
            max_seqlen_q=chunk.max_query_len,
            max_seqlen_k=chunk.max_seq_len,
            scale=self.scale,
            out=out,
            return_lse=True,
            deterministic=self.deterministic,
        )
