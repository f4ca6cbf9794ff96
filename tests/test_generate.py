"""examples/generate.py against the `generate` of transformers, which takes each prompt alone."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="needs the examples extra, and Python 3.11 or later")

SCRIPT = str(Path(__file__).parents[1] / "examples" / "generate.py")
MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(SCRIPT)


def greedy(model, prompts, new_tokens):
    rows = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    options = {"max_new_tokens": new_tokens, "do_sample": False}
    return [
        model.generate(row, attention_mask=torch.ones_like(row), **options)[0, row.numel() :].tolist() for row in rows
    ]


@pytest.mark.model
def test_gpt2_gives_the_greedy_tokens_of_transformers(example):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = transformers.AutoTokenizer.from_pretrained(MODEL)(list(example["PROMPTS"])).input_ids
    expected = greedy(model, prompts, 20)
    assert example["generate"](model, prompts, 20, page_size=16) == expected


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sequences_that_end_early_leave_the_others_alone(example, page_size, device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    # Large weights make the next token depend on all of the earlier ones.
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    model.generation_config.eos_token_id = [1, 2]
    prompts = [torch.randint(32, (length,)).tolist() for length in (1, 9, 4, 6)]
    expected = greedy(model, prompts, 16)
    assert len({len(tokens) for tokens in expected}) > 1
    assert example["generate"](model, prompts, 16, page_size) == expected


@pytest.mark.model
def test_the_command_line(example, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--model", MODEL, "--device", "cpu", *arguments])
        example["main"]()

    run("--new-tokens", "2", "The President of the United")
    assert "The President of the United States" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        run("--new-tokens", "1024", "Too long")
    assert "must fit the model's 1024 positions" in capsys.readouterr().err
