"""A config as a kernel sees it."""

import torch
import triton.language as tl

from undivided.backends.triton.configs import Config
from undivided.backends.triton.functions import modules
from undivided.backends.triton.variants import TAIL_WIDTH

_OF_VARIANT = ("dim", "dim_v", "intervals", "bits", "masked", "paged", "scaled", "softcap", "alibi", "dropout", "fp8")
_OF_FORWARD = ("tree", "v_in_k", "chunk_width", "return_max")
_OF_FLOAT32 = ("bf16x6", "tf32")
_OF_PASS = ("by_keys", "dx", "dv", "bias_pairs", "bias_rows", "all_partial", "one_head", "learns")


class Constants:
    """Its text is a part of Triton's cache key."""

    def __init__(self, config: Config) -> None:
        variant = config.variant
        values = {name: getattr(variant, name) for name in _OF_VARIANT + _OF_FORWARD + _OF_FLOAT32}
        values |= {name: getattr(config, name) for name in _OF_PASS}
        values["rows"], values["block"] = config.tiles[:2]
        values["width"], values["width_v"] = variant.widths
        values["tail"], values["tail_v"], values["tail_width"] = *variant.tails, TAIL_WIDTH
        values["key_block"] = variant.key_block
        values["bias"] = variant.bias is not None
        values["fp32"] = variant.dtype is torch.float32
        values["wgmma"] = variant.capability == (9, 0) and config.tiles.rows >= 64
        values["converts_fp8"] = variant.capability >= (8, 9)
        values["score"] = variant.score is not None
        self._text = "_".join(f"{name}{int(x)}" for name, x in values.items() if x)
        if variant.score is not None:
            module = modules.of(variant.score, config.function == "backward", values["fp32"])
            self._text += f"_{module.digest}"
            values |= module.functions
        vars(self).update({name: tl.constexpr(x) for name, x in values.items()})

    def __repr__(self) -> str:
        return self._text
