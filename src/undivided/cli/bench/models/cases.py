"""One row of a model suite: an architecture, a task and a size."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

Batch = dict[str, Tensor]  # the keywords of a model's call

TINY_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "depth"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("hidden_size", "out_hidden_size", "d_model", "embed_dim"), 64),
    **dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("head_dim", "d_kv"), 32),
    **dict.fromkeys(("sliding_window", "local_attention"), 16),
    "num_key_value_heads": 1,
    "depths": (2, 2, 2, 2),
    "fullatt_block_indexes": [1],
    "max_source_positions": 50,
    "vocab_size": 256,
}


@dataclass(frozen=True)
class Model:
    name: str
    home: str  # "timm", or the module of transformers that has the class
    architecture: str  # timm's name for it, or that of the class
    draw: Callable[["ModelCase"], Batch]
    settings: Mapping[str, Any]
    reference: str = "sdpa"  # the attention implementation that ours is checked against
    peer: str = "sdpa"  # and the one that it is timed against
    tiny_settings: Mapping[str, Any] = field(default_factory=dict)  # those that `TINY_SETTINGS` lacks or gets wrong

    @property
    def from_timm(self) -> bool:
        return self.home == "timm"


@dataclass(frozen=True)
class ModelCase:
    model: Model
    task: Literal["train", "infer", "generate", "decode"]  # the last is one token after a cache of `seq`
    batch: int
    seq: int  # tokens, or pixels along a side of an image
    layout: Literal["", "right-padded", "left-padded", "packed"] = ""
    dtype: str = "bfloat16"
    new_tokens: int = 32  # when generating

    def __str__(self) -> str:
        dtype = self.dtype if self.dtype != "bfloat16" else ""
        peer = f"against {self.model.peer}" if self.model.peer != "sdpa" else ""
        words = self.model.name, self.task, f"{self.batch}x{self.seq}", self.layout, dtype, peer
        return " ".join(word for word in words if word)

    def shrunk(self) -> "ModelCase":
        """The same path through the model's code, at a size for a CPU."""
        settings = {name: TINY_SETTINGS.get(name, value) for name, value in self.model.settings.items()}
        model = replace(self.model, settings={**settings, **self.model.tiny_settings})
        return replace(self, model=model, batch=min(self.batch, 2), seq=min(self.seq, 64), new_tokens=3)
