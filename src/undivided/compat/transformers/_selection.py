"""The keys that an indexer chooses for each query, as in DeepSeek's sparse attention. Like "sdpa", we mask the rest."""

import inspect
from typing import Any

import torch
from torch import Tensor

from undivided.core import index_lists


def of_keys(indices: Tensor, seq_k: int, bias: Tensor | None, q: Tensor) -> Tensor:
    """The bias, with -inf at the other keys. `indices` is (batch, Sq, n) or (batch, heads, Sq, n)."""
    return _hiding(index_lists.named(indices, seq_k), bias, q)


def of_blocks(indices: Tensor, size: int, seq_k: int, bias: Tensor | None, q: Tensor) -> Tensor:
    return _hiding(index_lists.named(indices, -(-seq_k // size)).repeat_interleave(size, dim=-1)[..., :seq_k], bias, q)


def _hiding(chosen: Tensor, bias: Tensor | None, q: Tensor) -> Tensor:
    if chosen.ndim == 3:
        chosen = chosen[:, None]
    elif chosen.shape[1] != 1:  # a choice for each KV head
        chosen = chosen.repeat_interleave(q.shape[1] // chosen.shape[1], dim=1)
    return torch.where(chosen, q.new_zeros(()) if bias is None else bias, -torch.inf)


def adapt_indexer(module: Any) -> None:
    """MiniMax-M3's indexer applies the padding only under "eager" and "sdpa", and under any other name it is lost."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code and ("eager", "sdpa") in code.co_consts and "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        module.config = _AsEager(module.config)


class _AsEager:
    """A config, in which our name reads as "eager"."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # copying and pickling ask an empty object
            raise AttributeError(name)
        value = getattr(self._config, name)
        return "eager" if name == "_attn_implementation" and value == "undivided" else value
