"""Continue several prompts at once with a pretrained model whose keys and values lie in a paged cache.

transformers runs the model (GPT-2 or a Llama) on the tokens of all sequences packed end to end, and calls Undivided for
attention. The first step takes the whole prompts, and each later one the newest token of every unfinished sequence.
"""

import argparse
import itertools
import math
from dataclasses import dataclass, field

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import undivided as ud

PROMPTS = (
    "Attention is",
    "The lighthouse keeper climbed the stairs, and",
    "In the winter of 1911, five men set out across the ice with little more than a tent, a stove and a map that",
)


@dataclass
class Sequence:
    tokens: list[int]
    cached: int = 0  # how many of the tokens are in the cache
    pages: list[int] = field(default_factory=list)


class PagedCache:
    """Every layer has a pool of pages for K and one for V. A sequence has the same page numbers in all of them."""

    def __init__(self, pages: int, page_size: int, device: torch.device) -> None:
        self.pages, self.page_size, self.device = pages, page_size, device
        self.free = list(range(pages))
        self.pools: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def plan(self, batch: list[Sequence]) -> None:
        """Find room for the tokens that are not cached yet, and describe the step once for all layers."""
        slots = []
        for sequence in batch:
            for position in range(sequence.cached, len(sequence.tokens)):
                if position % self.page_size == 0:
                    sequence.pages.append(self.free.pop())
                slots.append(sequence.pages[-1] * self.page_size + position % self.page_size)
        counts = [len(sequence.tokens) - sequence.cached for sequence in batch]
        width = max(len(sequence.pages) for sequence in batch)
        self.slots = self._integers(slots)
        self.offsets = self._integers([0, *itertools.accumulate(counts)])
        self.layout = {
            "kv_lengths": self._integers([len(sequence.tokens) for sequence in batch]),
            "block_table": self._integers([s.pages + [-1] * (width - len(s.pages)) for s in batch]),
            "max_seqlen_q": max(counts),
        }

    def _integers(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """q, k and v are (tokens, heads, dim)."""
        if layer not in self.pools:
            self.pools[layer] = tuple(x.new_empty(self.pages, self.page_size, *x.shape[1:]) for x in (k, v))
        k_cache, v_cache = self.pools[layer]
        ud.write_cache(k_cache, v_cache, self.slots, k, v)
        return ud.attention_varlen(q, k_cache, v_cache, self.offsets, **self.layout, causal=True, scale=scale)


def paged_attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, paged: PagedCache, **_: object
) -> tuple[Tensor, None]:
    """transformers passes (1, heads, tokens, dim), and expects (1, tokens, heads, dim) and the weights, if any."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return paged.attend(layer, q, k, v, scaling)[None], None


AttentionInterface.register("undivided-paged", paged_attention)


@torch.inference_mode()
def generate(model: PreTrainedModel, prompts: list[list[int]], new_tokens: int, page_size: int) -> list[list[int]]:
    """Each prompt's greedy continuation, up to and including an end-of-text token."""
    model.set_attn_implementation("undivided-paged")
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    pages = sum(math.ceil((len(prompt) + new_tokens) / page_size) for prompt in prompts)
    cache = PagedCache(pages, page_size, model.device)
    batch = sequences = [Sequence(list(prompt)) for prompt in prompts]
    for _ in range(new_tokens):
        cache.plan(batch)
        fresh = [(s.tokens[position], position) for s in batch for position in range(s.cached, len(s.tokens))]
        tokens, positions = torch.tensor([fresh], device=model.device).unbind(2)
        last = cache.offsets[1:] - 1
        logits = model(tokens, position_ids=positions, logits_to_keep=last, use_cache=False, paged=cache).logits
        for sequence, token in zip(batch, logits[0].argmax(-1).tolist(), strict=True):
            sequence.cached = len(sequence.tokens)
            sequence.tokens.append(token)
            if token in ends:
                cache.free += sequence.pages
        batch = [sequence for sequence in batch if sequence.tokens[-1] not in ends]
        if not batch:
            break
    return [sequence.tokens[len(prompt) :] for sequence, prompt in zip(sequences, prompts, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", default=PROMPTS)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    args = parser.parse_args()
    if min(args.new_tokens, args.page_size) < 1:
        parser.error("--new-tokens and --page-size must be at least 1")

    try:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    if model.config.model_type not in ("gpt2", "llama"):  # others may need a window, a softcap or sinks passed on
        parser.error(f"--model must be of type gpt2 or llama, got {model.config.model_type}")
    prompts = tokenizer(list(args.prompts)).input_ids
    context = model.config.max_position_embeddings
    if not all(0 < len(prompt) <= context - args.new_tokens for prompt in prompts):
        parser.error(f"a prompt must not be empty, and with --new-tokens must fit the model's {context} positions")

    console = Console(soft_wrap=True)
    for prompt, tokens in zip(args.prompts, generate(model, prompts, args.new_tokens, args.page_size), strict=True):
        console.rule()
        console.print(Text.assemble((prompt, "bold"), tokenizer.decode(tokens, skip_special_tokens=True)))


if __name__ == "__main__":
    main()
