"""Makes the models that have an indexer hand over its whole choice, and build no dense mask of it.

That mask would be additive under our name. Only here is it certain, without a read from the device, that it holds
nothing but the choice.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from undivided.compat.transformers._selection import Selection

_BUILDER = "build_attention_mask_from_topk"
_ITS_ARGUMENTS = ["topk_indices", "query_states", "kv_length"]  # after a config, or as a method after its layer


@functools.cache
def keep_lists(kind: Any) -> None:
    """Does nothing unless this class of module, or its file, has the function that builds the mask."""
    for owner in (kind, sys.modules.get(kind.__module__, kind)):
        build = vars(owner).get(_BUILDER)
        if build is None or hasattr(build, "keeps_lists"):
            continue
        if list(inspect.signature(build).parameters)[1:] == _ITS_ARGUMENTS:
            setattr(owner, _BUILDER, _lazily(build))


def _lazily(build: Callable[..., Any]) -> Callable[..., Any]:
    def build_lazily(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        if getattr(config, "config", config)._attn_implementation == "undivided":
            return Selection(topk_indices, kv_length, query_states.dtype)
        return build(config, topk_indices, query_states, kv_length)

    vars(build_lazily)["keeps_lists"] = True
    return build_lazily


def keep_padding(module: Any) -> None:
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
