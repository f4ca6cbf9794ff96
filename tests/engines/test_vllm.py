"""The real vLLM engine on the CPU, against transformers. Run it with `make test-vllm`.

The tests also check that the engine still makes the calls in vllm_calls/. RECORD=1 writes those anew.
"""

from support.vllm_cpu import engine  # isort: skip

import copy
import itertools
import json
import os

import pytest
import torch
import transformers
from vllm import EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from support import vllm_calls
from support.spies import forward_problems
from support.vllm_recorder import record

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 64
# Large weights make each token depend on all the earlier ones, and on every option.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64, "initializer_range": 0.15, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
LLAMA = transformers.LlamaConfig(**GROUPED)
DEEPSEEK = transformers.DeepseekV3Config(
    **SIZES, num_key_value_heads=4, q_lora_rank=32, first_k_dense_replace=2, num_nextn_predict_layers=0
)
LATENT = {"attention_backend": "UNDIVIDED_MLA", "attention_config": {"mla_prefill_backend": "UNDIVIDED"}}
CUT = {"enable_chunked_prefill": True, "max_num_batched_tokens": 40, "enable_prefix_caching": True}
WHOLE = {"enable_chunked_prefill": False, "enable_prefix_caching": False}


@pytest.fixture
def calls(monkeypatch):
    return record(monkeypatch)


@pytest.fixture
def tiny(tmp_path):
    """Saves a random model for the engine, and returns it."""

    def build(config, kind=transformers.AutoModelForCausalLM):
        torch.manual_seed(0)
        model = kind.from_config(copy.deepcopy(config), attn_implementation="eager").eval()
        for name, parameter in model.named_parameters():
            if name.endswith("sinks"):
                parameter.detach().normal_(2, 2)
        model.save_pretrained(tmp_path)
        return model

    return build


def assert_recorded(name, calls):
    path, text = vllm_calls.FOLDER / f"{name}.jsonl", vllm_calls.text_of(calls)
    if os.environ.get("RECORD") == "1":
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text("utf-8"), "the engine's calls have changed; run RECORD=1 make test-vllm"


def of_the_last_layer(calls):
    return [call for call in calls if call["name"] == calls[-1]["name"]]


def random_prompts(lengths=(5, 50, 1, 60, 70), shared=50):
    """The last begins as the second does."""
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]
    prompts[-1][:shared] = prompts[1][:shared]
    return prompts


def generate(llm, prompts, new_tokens=3, **options):
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **options)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def generate_logprobs(folder, prompts, **options):
    with engine(folder, skip_tokenizer_init=True, max_logprobs=VOCABULARY, **options) as llm:
        return generate(llm, prompts, logprobs=VOCABULARY)


def logprobs_of(result):
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in result.outputs[0].logprobs])


@torch.no_grad()
def assert_same_logprobs(model, results, tolerance=2e-4):
    for result in results:
        tokens = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]])
        expected = model(tokens, use_cache=False).logits[0, len(result.prompt_token_ids) - 1 :].log_softmax(-1)
        torch.testing.assert_close(logprobs_of(result), expected, atol=tolerance, rtol=0)


def assert_cut_mixed_and_shared(calls, results):
    """The run had a step with both a later chunk of a prompt and a decode, and a prefix hit."""

    def is_mixed(step):
        counts = [stop - start for start, stop in itertools.pairwise(step["query_start_loc"]["values"])]
        rows = list(zip(counts, step["seq_lens"]["values"], strict=True))
        return any(1 < new < length for new, length in rows) and any(new == 1 < length for new, length in rows)

    assert any(is_mixed(call["step"]) for call in calls)
    assert any(result.num_cached_tokens for result in results)


@pytest.mark.model
def test_a_pretrained_model_gives_the_greedy_tokens_of_transformers(calls):
    story = (
        "In the winter of 1911, five men set out across the ice with little more than a tent, a stove and a map that "
        "showed nothing at all. They had walked for sixty days, and their food was nearly gone, when "
    )
    texts = ["The capital of France is", story + "the youngest of them", "Attention is", story + "a storm"]
    prompts = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(texts).input_ids
    with engine(PRETRAINED, **CUT) as llm:
        results = generate(llm, prompts, 24)
    assert_cut_mixed_and_shared(calls, results)

    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False, eos_token_id=None)
        assert list(result.outputs[0].token_ids) == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_order_of_the_caches_strides(layout, tiny, tmp_path, calls, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model = tiny(LLAMA)
    results = generate_logprobs(tmp_path, random_prompts(), **CUT)
    assert_same_logprobs(model, results)
    assert_cut_mixed_and_shared(calls, results)
    strides = dict(zip("BHNC", calls[-1]["kv_cache"]["stride"], strict=True))
    assert "".join(sorted(strides, key=strides.get, reverse=True)) == layout.replace("L", "")
    assert_recorded(f"layout_{layout}", of_the_last_layer(calls))


FEATURES = {
    "window_and_softcap": transformers.Gemma2Config(
        **GROUPED,
        sliding_window=20,
        layer_types=["full_attention", "sliding_attention"],
        attn_logit_softcapping=2.0,
        query_pre_attn_scalar=20,
    ),
    "alibi": transformers.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4, initializer_range=0.15
    ),
    "sinks": transformers.GraniteSWAConfig(
        **GROUPED, sliding_window=20, layer_types=["full_attention", "sliding_attention"], attention_multiplier=0.1
    ),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_options_of_a_decoder(feature, tiny, tmp_path, calls, monkeypatch):
    monkeypatch.setattr("transformers.models.bloom.modeling_bloom.BloomGelu", torch.nn.GELU)  # vLLM's is exact
    model = tiny(FEATURES[feature])
    results = generate_logprobs(tmp_path, random_prompts(), **CUT)
    assert_same_logprobs(model, results)
    assert_cut_mixed_and_shared(calls, results)
    assert_recorded(feature, of_the_last_layer(calls))


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_an_fp8_cache_with_the_checkpoints_factors(strategy, tiny, tmp_path, calls):
    """The reference rounds K and V as the cache does. The factors are so small that many values saturate."""
    model = tiny(LLAMA).half()
    factors = {"k": torch.tensor([2**-8, 2**-7]), "v": torch.tensor([2**-6, 2**-9]), "q": torch.ones(4)}
    factors = {name: x[:1] if strategy == "tensor" else x.view(-1, 1, 1) for name, x in factors.items()}
    for layer, (name, factor) in itertools.product(model.model.layers, factors.items()):
        layer.self_attn.register_buffer(f"{name}_scale", factor.clone())
    model.save_pretrained(tmp_path)
    scheme = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True, "dynamic": False}
    quantization = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config = json.loads((tmp_path / "config.json").read_text("utf-8"))
    config["quantization_config"] = quantization | {"kv_cache_scheme": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")

    def rounded(x, factor):
        return (x / factor).clamp(-448, 448).to(torch.float8_e4m3fn).float() * factor

    def attend(module, q, k, v, mask, scaling, **_):
        k, v = rounded(k, factors["k"]), rounded(v, factors["v"])
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("rounded", attend)
    model.float().set_attn_implementation("rounded")
    results = generate_logprobs(tmp_path, random_prompts(), dtype="float16", kv_cache_dtype="fp8", **CUT)
    assert_same_logprobs(model, results, tolerance=0.3)  # float16 rounds some values to FP8's next one
    model.set_attn_implementation("eager")
    with pytest.raises(AssertionError):
        assert_same_logprobs(model, results, tolerance=1.5)
    assert_recorded(f"fp8_{strategy}", of_the_last_layer(calls))


ENCODERS = {
    "encoder": transformers.BertConfig(**SIZES),
    "encoder_window": transformers.ModernBertConfig(**SIZES, local_attention=16, cls_token_id=1, sep_token_id=2),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder(name, tiny, tmp_path, calls):
    model, prompts = tiny(ENCODERS[name], transformers.AutoModel), random_prompts()
    pooling = {"runner": "pooling", "pooler_config": {"task": "token_embed", "use_activation": False}}
    transformers.BertTokenizer().save_pretrained(tmp_path)  # pooling insists on one
    with engine(tmp_path, **pooling) as llm:
        results = llm.encode([{"prompt_token_ids": prompt} for prompt in prompts], pooling_task="token_embed")
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0]
        torch.testing.assert_close(result.outputs.data, expected, atol=1e-4, rtol=0)
    assert_recorded(name, of_the_last_layer(calls))


@pytest.mark.model
def test_cross_attention(calls):
    name, rate = "openai/whisper-tiny", 16000
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    sounds = [torch.sin(torch.arange(rate) * pitch).numpy() for pitch in (0.05, 0.4)]
    with engine(name, num_gpu_blocks_override=400, max_num_batched_tokens=4096) as llm:
        requests = [{"prompt": prompt, "multi_modal_data": {"audio": (sound, rate)}} for sound in sounds]
        results = llm.generate(requests, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0))
    assert any(call["options"]["attn_type"] == "encoder_decoder" for call in calls)
    for sound, result in zip(sounds, results, strict=True):
        features = processor(sound, sampling_rate=rate, return_tensors="pt").input_features
        new = list(result.outputs[0].token_ids)
        logits = model(features, decoder_input_ids=torch.tensor([result.prompt_token_ids + new[:-1]])).logits
        expected = logits[0, -len(new) :].log_softmax(-1)[range(len(new)), new]
        found = [row[token].logprob for row, token in zip(result.outputs[0].logprobs, new, strict=True)]
        torch.testing.assert_close(torch.tensor(found), expected, atol=2e-3, rtol=0)


def test_a_latent_model(tiny, tmp_path, calls):
    """Only chunks of over 128 tokens are run with projected keys."""
    model, prompts = tiny(DEEPSEEK), random_prompts((5, 330, 1, 220), shared=50)
    sizes = {"max_num_batched_tokens": 160, "max_model_len": 352, "num_gpu_blocks_override": 48}
    results = generate_logprobs(tmp_path, prompts, **LATENT, **CUT | sizes)
    assert_same_logprobs(model, results, tolerance=1e-3)
    assert results[-1].num_cached_tokens == 48
    assert {call["method"] for call in calls} == {"forward_mqa", "run_prefill_new_tokens", "run_prefill_context_chunk"}
    assert_recorded("latent", of_the_last_layer([call for call in calls if "name" in call]))
    prompts = {json.dumps(call): call for call in calls if "name" not in call}  # all layers make the same
    assert_recorded("latent_prompts", prompts.values())


def test_batch_invariance_asks_for_deterministic_calls(tiny, tmp_path, monkeypatch):
    """vLLM makes its other layers invariant only on a GPU, so the bits are compared in the replay."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    for step in ("override_envs_for_invariance", "enable_batch_invariant_mode"):
        monkeypatch.setattr(f"vllm.model_executor.determinism.batch_invariant.{step}", lambda: None)
    model, problems = tiny(LLAMA), forward_problems(monkeypatch)
    assert_same_logprobs(model, generate_logprobs(tmp_path, random_prompts(), **WHOLE))
    assert {problem.options.deterministic for problem in problems} == {True}
    with pytest.raises(ValueError, match="needs --no-enable-chunked-prefill"):
        generate_logprobs(tmp_path, random_prompts(), **CUT)


def test_an_engine_in_spawned_processes(tiny, tmp_path, monkeypatch):
    """As under `vllm serve`. They get the configuration, with our name in it, before they load their plugins."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    model = tiny(DEEPSEEK)
    assert_same_logprobs(model, generate_logprobs(tmp_path, random_prompts(), **LATENT), tolerance=1e-3)


@pytest.mark.parametrize(
    ("config", "flags", "names"),
    [
        (LLAMA, "--attention-backend UNDIVIDED", ("UNDIVIDED", None)),
        (
            DEEPSEEK,
            "--attention-backend UNDIVIDED_MLA --attention-config.mla_prefill_backend UNDIVIDED",
            ("UNDIVIDED_MLA", "UNDIVIDED"),
        ),
    ],
    ids=["plain", "latent"],
)
def test_the_flags_of_the_docs(config, flags, names, tiny, tmp_path):
    tiny(config)
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", str(tmp_path), *flags.split()])
    chosen = EngineArgs.from_cli_args(parsed).create_engine_config().attention_config
    assert tuple(x and x.get_class().get_name() for x in (chosen.backend, chosen.mla_prefill_backend)) == names


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (LLAMA, {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        (LLAMA, {"kv_cache_dtype": "fp8"}, "an FP8 cache needs a model in float16 or bfloat16"),
        (LLAMA, {"block_size": 8}, "block_size not supported"),
        (LLAMA, {"attention_backend": "UNDIVIDED_MLA"}, "non-MLA not supported"),
        (DEEPSEEK, {}, "'MLA not supported"),
    ],
    ids=["e5m2", "fp8_under_float32", "small_pages", "not_latent", "latent"],
)
def test_vllm_refuses_what_is_not_declared(config, options, reason, tiny, tmp_path):
    tiny(config)
    with pytest.raises(ValueError, match=reason):
        generate_logprobs(tmp_path, random_prompts(), **options)
