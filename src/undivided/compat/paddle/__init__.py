"""Paddle's FlashMask, and its packed attention with a mask and a bias, on torch tensors."""

from undivided.compat.paddle._flashmask import flashmask_attention
from undivided.compat.paddle._packed import flash_attn_with_bias_and_mask

__all__ = ["flash_attn_with_bias_and_mask", "flashmask_attention"]
