"""Tiny models whose indexers choose each query's keys, against "eager". Each chooses fewer than there are."""

import pytest
import torch

from support.spies import forward_problems

transformers = pytest.importorskip("transformers")

from support.tiny_models import TEXT, assert_same, config_of, pair  # noqa: E402

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.filterwarnings("ignore:.*attention_mask as a tensor")]
IDS = (torch.arange(40) * 37 % 90 + 3).view(2, 20)
REAL = torch.arange(20) >= torch.tensor([[0], [4]])

EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 1}
INDEXER = {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 8}
LATENT = {
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_group": 1,
    "topk_group": 1,
}
LATENT |= EXPERTS | INDEXER | {"mlp_layer_types": ["dense"] * 2}
MODELS = {
    "deepseek_v32": LATENT | {"q_lora_rank": 16},
    "glm_moe_dsa": LATENT | {"q_lora_rank": 16},
    "mistral_large4_text": LATENT,
    "glm5_next_text": LATENT
    | {"q_lora_rank": 16, "qk_rope_head_dim": 0, "index_kpool": 2, "layer_types": ["indexed_attention"] * 2},
    "deepseek_v4": EXPERTS
    | INDEXER
    | {"index_topk": 2, "num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5, "sliding_window": 4}
    | {"q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "hc_mult": 2, "mlp_layer_types": ["moe"] * 2}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "qwen4_text": {"head_dim": 16, "hc_lowrank": 8, "layer_types": ["indexed_attention"] * 2}
    | {"indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 4, "indexer_compress_ratio": 2},
    "minimax_m3_vl_text": {"index_block_size": 2, "index_topk_blocks": 2, "index_n_heads": 2, "index_head_dim": 16}
    | {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32}
    | {"head_dim": 16, "rotary_dim": 8},
}


def models_of(name):
    config = config_of(name, **TEXT | MODELS[name])
    base = transformers.MODEL_MAPPING[type(config)]
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return pair(config, build=transformers.AutoModelForCausalLM.from_config)
    return pair(config, build=base._from_config)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name, padded, monkeypatch):
    ran, results, real = forward_problems(monkeypatch), [], REAL if padded else torch.ones_like(REAL)
    for model in models_of(name):
        out = model(IDS, attention_mask=REAL.long() if padded else None)[0][real]
        out.sin().mean().backward()
        results.append((out, {key: x.grad for key, x in model.named_parameters() if x.grad is not None}))
    assert_same(*results)
    assert len(ran) == 2


@torch.no_grad()
def cached_step(model):
    cache = model(IDS[:, :-1], attention_mask=REAL[:, :-1].long(), use_cache=True).past_key_values
    return model(IDS[:, -1:], attention_mask=REAL.long(), past_key_values=cache)[0]


@pytest.mark.parametrize("name", MODELS)
def test_generation(name):
    ours, eager = models_of(name)
    if not hasattr(ours, "generate"):  # it does only beside a vision tower
        assert_same(cached_step(ours), cached_step(eager))
        return
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "output_logits": True}
    results = (
        x.generate(IDS, attention_mask=REAL.long(), return_dict_in_generate=True, **options) for x in (ours, eager)
    )
    assert_same(*((x.sequences, x.logits) for x in results))
