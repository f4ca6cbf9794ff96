"""Undivided as an attention implementation of Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from undivided.compat.transformers._attention import attend
from undivided.compat.transformers._planning import plan_mask

__all__ = ["register"]


def register() -> None:
    """Lets transformers take `attn_implementation="undivided"`. Models that name another one are not affected."""
    AttentionInterface.register("undivided", attend)
    AttentionMaskInterface.register("undivided", plan_mask)
