"""`generate_batch` refuses our name, but reaches us as FlashAttention. That changes a process, so it gets a new one."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import undivided as ud
import undivided.compat

if __name__ == "__main__":
    undivided.compat.install()  # first, since transformers 5.17 lists the installed packages as it is imported
transformers = pytest.importorskip("transformers")

PROMPTS = [list(range(3, 14)), [7], [9, 8, 7, 6]]


def build(name, device="cpu"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name).to(device).eval()


def generate_batch(model):
    greedy = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8)
    results = model.generate_batch(PROMPTS, greedy, continuous_batching_config=batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def test_transformers_takes_no_name_of_ours():
    """If this fails, it has gained a hook, and docs/serving.md is out of date."""
    from undivided.compat.transformers import register

    register()
    with pytest.raises(ValueError, match="undivided is not supported for continuous batching"):
        generate_batch(build("undivided"))
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    functions["undivided_flash"] = functions["undivided"]
    try:
        with pytest.raises(ValueError, match="Could not find the currently requested flash attention"):
            build("undivided_flash")
    finally:
        del functions["undivided_flash"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_runs_on_the_adapters_of_flash_attention(device):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-B", __file__, device], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def order_its_streams():
    """transformers 5.17 may clear its first batch's inputs after it has copied them: see docs/serving.md."""
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingAsyncIOs

    reset = ContinuousBatchingAsyncIOs.reset
    ContinuousBatchingAsyncIOs.reset = lambda self: (reset(self), torch.cuda.synchronize())


def main(device):
    order_its_streams()
    # transformers wants a GPU for FlashAttention, and remembers that it found one.
    with mock.patch("transformers.utils.import_utils.is_torch_cuda_available", return_value=True):
        models = [build(f"flash_attention_{version}", device).half() for version in (2, 3)]
    eager, rows = build("eager", device), [torch.tensor([prompt], device=device) for prompt in PROMPTS]
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    expected = [eager.generate(row, **options)[0, row.numel() :].tolist() for row in rows]
    for model in models:
        with mock.patch.object(ud, "attention_varlen", wraps=ud.attention_varlen) as spy:
            generated = generate_batch(model)
        assert generated == expected, (model.config._attn_implementation, generated, expected)
        assert spy.called


if __name__ == "__main__":
    main(sys.argv[1])
