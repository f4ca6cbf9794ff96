"""A config as a kernel sees it."""

import torch
import triton.language as tl

from undivided.backends.triton.configs import Config

_OF_KIND = ("dim", "dim_v", "intervals", "bits", "masked", "paged", "scaled", "softcap", "alibi", "dropout", "fp8")
_OF_PASS = ("by_keys", "dx", "dv", "bias_pairs", "bias_rows", "all_partial")


class Constants:
    """Its text is a part of Triton's cache key."""

    def __init__(self, config: Config) -> None:
        kind = config.kind
        values = {name: getattr(kind, name) for name in _OF_KIND} | {name: getattr(config, name) for name in _OF_PASS}
        values["rows"], values["block"] = config.tiles[:2]
        values["width"], values["width_v"] = kind.widths
        values["bias"] = kind.bias is not None
        values["fp32"] = kind.dtype is torch.float32
        values["converts_fp8"] = kind.capability >= (8, 9)
        self._text = "_".join(f"{name}{int(x)}" for name, x in values.items() if x)
        vars(self).update({name: tl.constexpr(x) for name, x in values.items()})

    def __repr__(self) -> str:
        return self._text
