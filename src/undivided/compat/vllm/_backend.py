"""The three classes of the back end UNDIVIDED."""

from typing import Any

import torch
from vllm import envs
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder

from undivided.compat.vllm._layer import ENCODERS, Layer
from undivided.compat.vllm._step import Step, describe
from undivided.compat.vllm._support import Support

_WIDEST_HEAD = 576


class UndividedImpl(Layer, AttentionImpl):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.deterministic = envs.VLLM_BATCH_INVARIANT or None


class UndividedBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    # The kernels read every length on the device, so a graph serves any batch that fits, and nothing needs an update.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        cuts = vllm_config.scheduler_config.enable_chunked_prefill or vllm_config.cache_config.enable_prefix_caching
        if envs.VLLM_BATCH_INVARIANT and cuts:
            raise ValueError(
                "with VLLM_BATCH_INVARIANT, UNDIVIDED needs --no-enable-chunked-prefill and "
                "--no-enable-prefix-caching: its rounding depends on where a prompt is cut, "
                "and under those two that depends on other requests"
            )

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        return describe(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing that is derived from the runner's tensors."""


class UndividedBackend(Support, AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return "UNDIVIDED"

    @staticmethod
    def get_impl_cls() -> type[UndividedImpl]:
        return UndividedImpl

    @staticmethod
    def get_builder_cls() -> type[UndividedBuilder]:
        return UndividedBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _WIDEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder_decoder", *ENCODERS)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
