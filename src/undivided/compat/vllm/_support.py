"""What both back ends declare to vLLM, which refuses a model or a configuration that needs more."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import MultipleOf

from undivided.compat.vllm._layer import CACHE_DTYPES, FP8_CACHES


class Support:
    """Comes before vLLM's `AttentionBackend` among a class's bases."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(CACHE_DTYPES)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Others would work, but vLLM would then pick them for hybrid models, and TMA cannot load them."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8  # no kernel reads pages on older cards

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in FP8_CACHES and dtype is torch.float32:
            return "an FP8 cache needs a model in float16 or bfloat16"
        return None
