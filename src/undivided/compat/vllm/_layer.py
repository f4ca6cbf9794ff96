"""The calls of one attention layer. The methods and their arguments are those of vLLM's `AttentionImpl`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import undivided as ud
from undivided.compat.vllm._step import Step
from undivided.core.fp8 import FP8

FP8_CACHES = ("fp8", "fp8_e4m3")
CACHE_DTYPES = ("auto", "float16", "bfloat16", *FP8_CACHES)  # vLLM sees to it that the first three are the model's own
ENCODERS = ("encoder", "encoder_only")  # the types of layer that have no cache


class Layer:
    """vLLM pads q, k, v and the output to the size of a graph. Rows past the last request need no slicing off."""

    deterministic: bool | None = None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: Sequence[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if kv_cache_dtype not in CACHE_DTYPES:
            raise ValueError(f"UNDIVIDED takes a kv_cache_dtype of {', '.join(CACHE_DTYPES)}, got {kv_cache_dtype}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads or num_heads, kv_cache_dtype
        # vLLM builds a model with its device as the default, and fills the sinks in later.
        self._slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self._sinks = sinks
        self._softcap = logits_soft_cap or None
        # It counts the query's own key, and reaches as far to the right unless the step is causal.
        self._window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self._is_encoder = attn_type in ENCODERS
        self._writes = not self._is_encoder and kv_sharing_target_layer_name is None
        self._is_fp8 = kv_cache_dtype in FP8_CACHES
        # Weak, because vLLM frees the cache that it measures its graphs with before it allocates the real one.
        self._views = WeakIdKeyDictionary()

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._writes:
            return
        if (tokens := slot_mapping.shape[0]) < key.shape[0]:
            key, value = key[:tokens], value[:tokens]
        ud.write_cache(*self._pages(kv_cache), slot_mapping, key, value, descale=self._descale(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("UNDIVIDED does not quantize its output, got output_scale or output_block_scale")
        if (step := attn_metadata) is None:  # vLLM is measuring the model's memory
            return output.zero_()
        if self._is_encoder:
            lengths, table, causal, descale = None, None, False, None
        else:
            key, value = self._pages(kv_cache)
            lengths, table, causal, descale = step.seq_lens, step.block_table, step.causal, self._descale(layer)
        return ud.attention_varlen(
            query,
            key,
            value,
            step.query_start_loc,
            kv_lengths=lengths,
            block_table=table,
            max_seqlen_q=step.max_query_len,
            causal=causal,
            window=self._window,
            scale=self.scale,
            softcap=self._softcap,
            alibi_slopes=self._slopes,
            sinks=self._sinks,
            descale=descale,
            out=output,
            deterministic=self.deterministic,
        )

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """K and V from (pages, kv heads, page size, K's and V's channels), in any order of strides."""
        views = self._views.get(kv_cache)
        if views is None:
            rows = kv_cache.detach().transpose(1, 2)  # a view of the tensor itself would keep it alive
            rows = rows.view(FP8) if self._is_fp8 else rows
            views = self._views[kv_cache] = rows[..., : self.head_size], rows[..., self.head_size :]
        return views

    def _descale(self, layer: Any) -> tuple[None, Tensor, Tensor] | None:
        """One factor, or one for each KV head. They are read in each call, as loading weights may replace them."""
        return (None, layer._k_scale, layer._v_scale) if self._is_fp8 else None
