"""examples/generate.py against the `generate` of transformers, which takes each prompt alone."""

import re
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
    assert example["Engine"](model, pages=8, page_size=16, batch=2, step_tokens=16).generate(prompts, 20) == expected


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    # Large weights make the next token depend on all of the earlier ones.
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("pages", "page_size", "batch", "step_tokens"),
    [(99, 1, 8, 64), (99, 4, 2, 4), (12, 4, 4, 5), (7, 4, 4, 1)],
    ids=["all_at_once", "few_rows", "few_pages", "one_token"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sequences_that_come_and_go_leave_the_others_alone(example, pages, page_size, batch, step_tokens, device):
    model = tiny_llama().to(device)
    model.generation_config.eos_token_id = [1, 2]
    prompts = [torch.randint(32, (length,)).tolist() for length in (1, 9, 4, 6)]
    expected = greedy(model, prompts, 16)
    assert len({len(tokens) for tokens in expected}) > 1

    engine, steps = example["Engine"](model, pages, page_size, batch, step_tokens), []
    run = engine.run
    engine.run = lambda work: steps.append([len(positions) for _, positions in work]) or run(work)
    assert engine.generate(prompts, 16) == expected
    assert all(len(counts) <= batch and sum(counts) <= step_tokens for counts in steps)
    assert step_tokens in (1, 64) or any(min(counts) == 1 < max(counts) for counts in steps)
    assert sorted(engine.free) == list(range(pages))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_step_that_is_captured_reads_nothing_on_the_host(example, kind):
    """A tensor on the meta device has no values to read."""
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2)
    model = tiny_llama() if kind == "llama" else transformers.GPT2LMHeadModel(config).eval()
    assert example["Engine"](model.to("meta"), pages=8, page_size=16, batch=3, step_tokens=16).decoded.shape == (3,)


@pytest.mark.model
def test_the_command_line(example, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--model", MODEL, "--device", "cpu", *arguments])
        example["main"]()

    run("--new-tokens", "2", "The President of the United")
    printed = capsys.readouterr().out
    assert "The President of the United States" in printed
    assert re.search(r"2 new tokens in [\d.]+ s: [\d.]+ tokens per second", printed)
    with pytest.raises(SystemExit, match="2"):
        run("--new-tokens", "1024", "Too long")
    assert "must fit in 1024 positions" in capsys.readouterr().err
