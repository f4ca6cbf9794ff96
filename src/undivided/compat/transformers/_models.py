"""Looks at each of transformers' modules as it is built, for what the attention function alone would not reach."""

import functools
import sys
import warnings
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from undivided.compat.transformers import _attention_classes, _compressors, _indexers, _towers
from undivided.compat.transformers._support import THEIRS  # the caches would keep anybody else's classes alive


@functools.cache
def watch() -> None:
    imported: list[Any] = nn.Module.__subclasses__()
    for kind in imported:  # a model may have been built already
        if kind.__module__.startswith(THEIRS):
            _adapt(kind)
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _adapt(kind: Any) -> None:
    _towers.pack_windows(kind)
    _indexers.keep_lists(kind)
    _compressors.mark_masks(kind)


def _on_new_child(module: Any, _name: str, _child: object) -> None:
    kind: Any = type(module)
    # A forward that slices its list of layers comes this far for each of them.
    if not kind.__module__.startswith(THEIRS) or (home := sys.modules.get(kind.__module__)) is None:
        return
    _adapt(kind)
    _attention_classes.add_ours(home)  # in time, as a model's embeddings precede its layers
    if getattr(vars(module).get("config"), "_attn_implementation", None) != "undivided":
        return
    if not isinstance(module, PreTrainedModel):
        _indexers.keep_padding(module)
    elif not module._can_set_attn_implementation() and not _attention_classes.has_ours(home):
        warnings.warn(
            f"{module.config.model_type or kind.__name__} has attention code of its own, which "
            'attn_implementation="undivided" cannot replace',
            stacklevel=1,
        )
