"""The architectures whose indexers choose each query's keys, and their rows.

What a model's settings leave out is transformers' default, as its widths, head sizes and top-k are. Each has one layer:
a second one's indexer would choose other keys after the first one's rounding, and no check could pass.
"""

from typing import Any

from undivided.cli.bench.models import batches
from undivided.cli.bench.models.cases import Model, ModelCase

_ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 2048, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TINY = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "index_head_dim": 16, "index_n_heads": 2}
_TINY_LATENT = {
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 16),
    "qk_rope_head_dim": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "index_topk": 4,
}


def _model(name: str, architecture: str, tiny: dict[str, Any], peer: str = "sdpa", **settings: Any) -> Model:
    draw = batches.text_to_continue
    return Model(name, "transformers", architecture, draw, _ONE_LAYER | settings, peer, peer, _TINY | tiny)


DEEPSEEK_V32 = _model("DeepSeek V3.2", "DeepseekV32ForCausalLM", _TINY_LATENT, mlp_layer_types=["dense"])
GLM_5 = _model("GLM-5", "GlmMoeDsaForCausalLM", _TINY_LATENT, mlp_layer_types=["dense"])
GLM_5_NEXT = _model(
    "glm5_next",
    "Glm5NextTextModel",
    _TINY_LATENT | {"qk_rope_head_dim": 0, "index_kpool": 2},
    layer_types=["full_attention"],  # which its config takes for the sparse kind
    mlp_layer_types=["dense"],
)
MINIMAX_M3 = _model(
    "MiniMax-M3",
    "MiniMaxM3VLForCausalLM",
    {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8}
    | {"dense_intermediate_size": 96, "index_block_size": 4, "index_topk_blocks": 2},
    layer_types=["minimax_m3_sparse"],
    mlp_layer_types=["dense"],
    attn_implementation="undivided",  # it needs our name when it is built
)
DEEPSEEK_V4 = _model(
    "DeepSeek V4",
    "DeepseekV4ForCausalLM",
    {"head_dim": 16, "partial_rotary_factor": 0.5, "sliding_window": 8, "index_topk": 4}
    | {"q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "moe_intermediate_size": 16},
    peer="eager",  # it has no sdpa
    layer_types=["compressed_sparse_attention"],
    mlp_layer_types=["moe"],
    n_routed_experts=2,
    num_experts_per_tok=2,  # all, so that rounding cannot change the choice
)

ROWS = [
    ModelCase(DEEPSEEK_V32, "train", 1, 8192),
    ModelCase(DEEPSEEK_V32, "decode", 4, 16384),
    ModelCase(GLM_5, "train", 1, 8192),
    ModelCase(GLM_5, "decode", 4, 16384),
    ModelCase(GLM_5_NEXT, "infer", 1, 8192),
    ModelCase(GLM_5_NEXT, "decode", 4, 16384),
    ModelCase(MINIMAX_M3, "train", 1, 5632),  # sdpa gets a mask for each head, which this keeps below 2^31 entries
    ModelCase(MINIMAX_M3, "decode", 4, 16384),
    ModelCase(DEEPSEEK_V4, "decode", 4, 16384),
    ModelCase(DEEPSEEK_V4, "infer", 1, 8192),
]
