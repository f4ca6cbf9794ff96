"""A long cache for a decoding step, which every step finds as it was."""

import copy
from typing import Any

import torch
from torch import Tensor

CHUNK = 256  # of a prompt. An indexer keeps a float32 score for each of its heads and each pair of tokens


@torch.no_grad()
def filled(model: Any, prompt: Tensor) -> Any:
    cache = None
    for chunk in prompt.split(CHUNK, dim=1):
        cache = model(input_ids=chunk, past_key_values=cache, use_cache=True).past_key_values
    return cache


def forked(cache: Any) -> Any:
    """It shares the tensors, which a dynamic cache replaces as it grows."""
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in fork.layers:
        vars(layer).update({name: x.copy() for name, x in vars(layer).items() if isinstance(x, dict)})
    return fork
