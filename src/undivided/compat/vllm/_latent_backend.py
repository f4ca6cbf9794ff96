"""The classes of the back end UNDIVIDED_MLA, and of the back end UNDIVIDED for a latent model's prompts.

vLLM's own code writes the cache, applies the projections and splits a batch between the two.
"""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from undivided.compat.vllm._latent import Absorbed, Decodes, Projected
from undivided.compat.vllm._support import Support

# vLLM's calls for prompts have no way to pass these on.
_REFUSED = ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks")


class UndividedMLAImpl(Absorbed, MLACommonImpl):  # type: ignore[misc]
    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        if given := [name for name in _REFUSED if options.get(name) is not None]:
            raise NotImplementedError(f"UNDIVIDED_MLA takes no {' or '.join(given)}; choose another attention back end")
        super().__init__(**options)
        self.supports_quant_query_input = False


class UndividedMLABuilder(MLACommonMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM plans the prompts on the host
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    supports_draft_decode_metadata_update = True
    # At DeepSeek's sizes, up to some 170 queries take fewer operations over the cache than projecting its keys does.
    reorder_batch_threshold = 128

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **_: Any,
    ) -> Decodes:
        return Decodes(query_start_loc_device, seq_lens_device, block_table_tensor, int(max_query_len))

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """`Decodes` holds nothing that is derived from the runner's tensors."""


class UndividedMLABackend(Support, MLACommonBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "UNDIVIDED_MLA"

    @staticmethod
    def get_impl_cls() -> type[UndividedMLAImpl]:
        return UndividedMLAImpl

    @staticmethod
    def get_builder_cls() -> type[UndividedMLABuilder]:
        return UndividedMLABuilder


class UndividedPrefillBackend(Projected, MLAPrefillBackend):  # type: ignore[misc]
    supported_dtypes = Support.supported_dtypes

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.deterministic = envs.VLLM_BATCH_INVARIANT or None

    @staticmethod
    def get_name() -> str:
        return "UNDIVIDED"

    def supports_out(self) -> bool:
        return True
