"""Tiny models whose indexers choose each query's keys, against "eager". Each chooses fewer than there are."""

import sys

import pytest
import torch

from support.spies import forward_problems

transformers = pytest.importorskip("transformers")

from support.tiny_models import TEXT, assert_same, config_of, pair  # noqa: E402
from undivided.compat.transformers import _gathering  # noqa: E402

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.filterwarnings("ignore:.*attention_mask as a tensor")]
IDS = (torch.arange(40) * 37 % 90 + 3).view(2, 20)
REAL = torch.arange(20) >= torch.tensor([[0], [4]])
PADDINGS = {"none": torch.ones_like(REAL), "left": REAL, "right and a hole": REAL.flip(1) & (torch.arange(20) != 6)}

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
    | {"q_lora_rank": 16, "qk_rope_head_dim": 0, "index_kpool": 2, "layer_types": ["full_attention"] * 2},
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
    | {"head_dim": 16, "rotary_dim": 8, "num_attention_heads": 4},
}
WAYS = [(name, way) for name in MODELS for way in ("masked", "gathered") if (name, way) != ("deepseek_v4", "gathered")]
# Earlier indexers got a mask of pairs, and could choose keys that it hides.
COUNTS_TOKENS = hasattr(transformers.masking_utils, "create_compression_mask")


def models_of(name):
    config = config_of(name, **TEXT | MODELS[name])
    base = transformers.MODEL_MAPPING[type(config)]
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return pair(config, build=transformers.AutoModelForCausalLM.from_config)
    return pair(config, build=base._from_config)


@pytest.fixture
def problems(name, way, monkeypatch):
    """Takes that way whatever the sizes, and checks that every layer did."""
    monkeypatch.setattr(_gathering, "wins_on_cpu", lambda _: way == "gathered")
    ran = forward_problems(monkeypatch)
    yield ran
    for problem in ran:
        assert (problem.indices is not None, problem.mask is not None) == (way == "gathered", way == "masked")
        assert problem.bias is None


@pytest.fixture(autouse=True)
def zeros_for_queries_that_see_nothing(name, monkeypatch):
    """The earlier indexer of MiniMax-M3 scores padding too, so the mean of V that "eager" leaves there would count."""
    if COUNTS_TOKENS or not name.startswith("minimax"):
        return
    home = sys.modules[transformers.MiniMaxM3VLTextModel.__module__]
    eager = home.eager_attention_forward

    def attend(module, q, k, v, mask, **options):
        return eager(module, q, k, v, mask, **options)[0] * (mask == 0).any(-1).mT[..., None], None

    monkeypatch.setattr(home, "eager_attention_forward", attend)


def output_and_gradients(model, ids, real, **inputs):
    out = model(ids, **inputs)[0][real]
    out.sin().mean().backward()
    return out, {key: x.grad for key, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("name", "way"), WAYS)
def test_outputs_and_gradients(name, padding, problems):
    real, mask = PADDINGS[padding], None if padding == "none" else PADDINGS[padding].long()
    assert_same(*(output_and_gradients(model, IDS, real, attention_mask=mask) for model in models_of(name)))
    assert len(problems) == 2


@torch.no_grad()
def cached_step(model):
    cache = model(IDS[:, :-1], attention_mask=REAL[:, :-1].long(), use_cache=True).past_key_values
    return model(IDS[:, -1:], attention_mask=REAL.long(), past_key_values=cache)[0]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("name", "way"), WAYS)
def test_generation(name, cache, problems):
    ours, eager = models_of(name)
    if cache == "static" and not (hasattr(ours, "generate") and ours._can_compile_fullgraph):
        pytest.skip("it does not generate with a static cache")
    if not hasattr(ours, "generate"):  # it does only beside a vision tower
        assert_same(cached_step(ours), cached_step(eager))
        return
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "output_logits": True}
    options |= {"cache_implementation": "static"} if cache == "static" else {}
    results = (
        x.generate(IDS, attention_mask=REAL.long(), return_dict_in_generate=True, **options) for x in (ours, eager)
    )
    assert_same(*((x.sequences, x.logits) for x in results))
    assert len(problems) == 8


@pytest.mark.parametrize(("name", "way"), [x for x in WAYS if x[0] in ("deepseek_v32", "qwen4_text", "deepseek_v4")])
@torch.no_grad()
def test_packed_documents(name, problems):
    ours, eager = models_of(name)
    offsets = torch.tensor([0, 11, 20], dtype=torch.int32)
    positions = torch.cat([torch.arange(11), torch.arange(9)])[None]
    packed = ours(IDS[:1], position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False)[0]
    if name == "deepseek_v4":  # whose compressed keys know no documents
        assert_same(packed, eager(IDS[:1], position_ids=positions, use_cache=False)[0])
    else:
        assert_same(packed, torch.cat([eager(IDS[:1, :11])[0], eager(IDS[:1, 11:])[0]], dim=1))
    assert len(problems) == 2


@pytest.mark.parametrize("name", ["deepseek_v32", "glm5_next_text", "deepseek_v4"])
@torch.no_grad()
def test_a_loaded_model_switches_to_our_name_and_back(name, monkeypatch):
    ran, model = forward_problems(monkeypatch), models_of(name)[1]
    expected = model(IDS)[0]
    for implementation in ("undivided", "eager"):
        model.set_attn_implementation(implementation)
        assert_same(model(IDS)[0], expected)
    assert [problem.bias for problem in ran] == [None, None]


@pytest.mark.skipif(not COUNTS_TOKENS, reason="this transformers makes the mask dense, which breaks the graph")
@pytest.mark.parametrize(("name", "way"), [("minimax_m3_vl_text", "masked"), ("deepseek_v32", "gathered")])
@torch.no_grad()
def test_one_compiled_graph(name, problems):
    ours, eager = models_of(name)
    inputs = {"attention_mask": REAL.long(), "use_cache": False}
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_same(compiled(IDS, **inputs)[0][REAL], eager(IDS, **inputs)[0][REAL])
    assert problems
