"""One model of each kind that needs more than the attention and mask functions. `make sweep-models` tries them all."""

import copy
import pickle

import pytest
import torch

from support.spies import forward_problems

transformers = pytest.importorskip("transformers")

from support.tiny_models import SIZES, TEXT, assert_same, config_of, pair  # noqa: E402

pytestmark = pytest.mark.usefixtures("seeded")
IDS = (torch.arange(24) * 37 % 90 + 3).view(2, 12)
REAL = torch.arange(12) >= torch.tensor([[0], [3]])
PACKED = {"attention_mask": torch.ones_like(IDS), "position_ids": torch.arange(12)[None] % 7, "use_cache": False}


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    return forward_problems(monkeypatch)


def llama4():
    sizes = {"head_dim": 16, "intermediate_size_mlp": 32, "attention_chunk_size": 4}
    return config_of("llama4_text", **TEXT, **sizes, moe_layers=[], no_rope_layers=[1, 0])


@pytest.mark.parametrize("extra", [{}, {"attention_mask": None}, {"attention_mask": None, "use_cache": True}])
@pytest.mark.parametrize("name", ["llama4", "gpt_bigcode"])
def test_documents_stay_apart_where_the_layers_get_no_position_ids(name, extra):
    ours, eager = pair(llama4() if name == "llama4" else config_of(name, vocab_size=96, n_embd=32, n_layer=2, n_head=2))
    alone = torch.cat([eager(ids)[0] for ids in IDS.split(7, dim=1)], dim=1)
    assert_same(ours(IDS, **PACKED | extra)[0], alone)


def test_a_compiled_model_keeps_them_apart_too():
    ours, eager = pair(config_of("gpt_bigcode", vocab_size=96, n_embd=32, n_layer=1, n_head=2))
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_same(compiled(IDS, **PACKED)[0][:, 7:], eager(IDS[:, 7:])[0])


def test_a_mask_that_becomes_a_bias(ran):
    ours, eager = pair(config_of("doge", **TEXT))
    with pytest.warns(UserWarning, match="doge computes with its attention_mask as a tensor") as caught:
        assert_same(ours(IDS, attention_mask=REAL)[0][REAL], eager(IDS, attention_mask=REAL)[0][REAL])
    assert sum("undivided" in str(x.message) for x in caught) == 1
    assert len(ran) == 2
    with pytest.warns(UserWarning, match="dense"):
        assert_same(ours(IDS, **PACKED)[0][:, 7:], eager(IDS[:, 7:], attention_mask=torch.ones(2, 5))[0])


def test_masks_that_are_joined_stay_boolean(ran):
    text = TEXT | {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    config = config_of("t5gemma2_decoder", **text, dropout_rate=0.0)
    from transformers.models.t5gemma2.modeling_t5gemma2 import T5Gemma2Decoder

    ours, eager = pair(config, build=T5Gemma2Decoder._from_config)
    inputs = {"input_ids": IDS[:, :6], "encoder_hidden_states": torch.randn(2, 12, 32), "encoder_attention_mask": REAL}
    with pytest.warns(UserWarning, match="builds a dense one"):
        assert_same(ours(**inputs, use_cache=False)[0], eager(**inputs, use_cache=False)[0])
    assert [(problem.mask.shape, problem.bias) for problem in ran] == [((2, 1, 6, 18), None)] * 2


def test_an_indexer_keeps_the_padding(ran):
    index = {"index_block_size": 2, "index_topk_blocks": 2, "index_n_heads": 2, "index_head_dim": 16}
    layers = {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32}
    ours, eager = pair(config_of("minimax_m3_vl_text", **TEXT, **index, **layers, head_dim=16, rotary_dim=8))
    assert_same(*(model(IDS, attention_mask=REAL)[0][REAL] for model in (copy.deepcopy(ours), eager)))
    assert [problem.mask[REAL.logical_not()[:, None, None].expand_as(problem.mask)].any() for problem in ran] == [
        False,
        False,
    ]


def test_a_class_that_is_looked_up_by_name(ran):
    sizes = {"image_size": 32, "patch_size": 8, "window_size": 2, "mlp_dim": 32, "output_channels": 8}
    ours, eager = pair(config_of("sam_vision_model", **SIZES, **sizes, global_attn_indexes=[1]))
    pixels = torch.randn(2, 3, 32, 32, requires_grad=True)
    results = [model(pixels)[0] for model in (ours, eager)]
    assert_same(*[(out, torch.autograd.grad(out.sin().sum(), pixels)) for out in results])
    assert [problem.bias is not None for problem in ran] == [True, True]
    layer = ours.vision_encoder.layers[0].attn
    assert type(pickle.loads(pickle.dumps(layer))) is type(layer)


def test_is_causal_does_not_count_in_a_model_that_has_only_eager():
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention

    configs = [config_of("bridgetower_text_model", **SIZES, attn_implementation=x) for x in ("undivided", "eager")]
    ours, eager = (BridgeTowerSelfAttention(config, is_causal=True).eval() for config in configs)
    eager.load_state_dict(ours.state_dict())
    image = torch.randn(2, 9, 32)
    assert_same(ours(image)[0], eager(image)[0])


def own_code(model_type, **fields):
    with pytest.warns(UserWarning, match=f"{model_type} has attention code of its own"):
        return transformers.AutoModel.from_config(config_of(model_type, **fields), attn_implementation="undivided")


def test_models_with_attention_code_of_their_own_say_so(ran):
    assert own_code("deberta-v2", **SIZES, vocab_size=96)(IDS)[0].shape == (2, 12, 32)
    assert not ran
    with pytest.raises(TypeError, match="attention_mask as a dense tensor, in attention code of its own"):
        own_code("bloom", vocab_size=96, hidden_size=8, n_layer=1, n_head=2)(IDS)
    with pytest.raises(ValueError, match=r'attention code of its own.*load it with "eager"'):
        own_code("gpt_neo", vocab_size=96, hidden_size=8, num_layers=1, num_heads=2, attention_types=[[["global"], 1]])
