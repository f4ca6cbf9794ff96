"""A small serving engine: continuous batching over a paged cache, with a CUDA graph for the steps that only decode.

transformers runs the model (GPT-2 or a Llama) on the tokens of all sequences packed end to end, and calls Undivided for
attention. A prompt joins the batch once there is room for it, is read in chunks beside the others' decoding, and gives
its pages back when it ends.
"""

import argparse
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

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


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    limit: int  # the most tokens that it may reach
    cached: int = 0  # how many of the tokens are in the cache
    pages: list[int] = field(default_factory=list)


class Step(NamedTuple):
    """What one forward needs to know. All layers share it."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    offsets: Tensor
    kv_lengths: Tensor
    block_table: Tensor


Work = list[tuple[Sequence, range]]  # the positions that a step computes for each sequence


def paged_attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, attend: Callable, **_: object
) -> tuple[Tensor, None]:
    """transformers passes (1, heads, tokens, dim), and expects (1, tokens, heads, dim) and the weights, if any."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return attend(layer, q, k, v, scaling)[None], None


AttentionInterface.register("undivided-paged", paged_attention)


class Engine:
    """A step takes up to `step_tokens` tokens of up to `batch` sequences."""

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel, pages: int, page_size: int, batch: int, step_tokens: int) -> None:
        model.set_attn_implementation("undivided-paged")
        self.model, self.pages, self.page_size = model, pages, page_size
        self.batch, self.step_tokens = min(batch, step_tokens), step_tokens
        self.width = min(pages, math.ceil(model.config.max_position_embeddings / page_size))
        self.free = list(range(pages))
        # Every layer has a pool of pages for K and one for V. A sequence has the same page numbers in all of them.
        self.pools: dict[nn.Module, tuple[Tensor, ...]] = {}

        # A graph's shapes and addresses are fixed, so decoding refills one step, padded to a full batch.
        self.decoding = Step(*(x.to(model.device) for x in self.describe([], self.batch)))
        self.decoded = self.forward(self.decoding, 1)  # writes nothing, but makes the pools and compiles the kernels
        self.graph = torch.cuda.CUDAGraph() if model.device.type == "cuda" else None
        if self.graph is not None:
            with torch.cuda.graph(self.graph):
                self.decoded = self.forward(self.decoding, 1)

    def describe(self, work: Work, padding: int = 0) -> Step:
        """On the host. Each row of padding is a sequence without tokens, and a token without a sequence or a slot."""
        size, zeros = self.page_size, [0] * padding
        new = [(sequence, position) for sequence, positions in work for position in positions]
        rows = [sequence.pages for sequence, _ in work] + [[]] * padding
        lists = (
            [sequence.tokens[position] for sequence, position in new] + zeros,
            [position for _, position in new] + zeros,
            [sequence.pages[position // size] * size + position % size for sequence, position in new] + [-1] * padding,
            [0, *itertools.accumulate([len(positions) for _, positions in work] + zeros)],
            [positions.stop for _, positions in work] + zeros,
            [row + [-1] * (self.width - len(row)) for row in rows],
        )
        return Step(*(torch.tensor(values, dtype=torch.int32) for values in lists))

    def forward(self, step: Step, most_queries: int) -> Tensor:
        """The likeliest token after each sequence's last. Nothing here reads a tensor on the host."""

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            if layer not in self.pools:
                self.pools[layer] = tuple(x.new_empty(self.pages, self.page_size, *x.shape[1:]) for x in (k, v))
            ud.write_cache(*self.pools[layer], step.slots, k, v)
            layout = {"kv_lengths": step.kv_lengths, "block_table": step.block_table, "max_seqlen_q": most_queries}
            return ud.attention_varlen(q, *self.pools[layer], step.offsets, **layout, causal=True, scale=scale)

        inputs = {"input_ids": step.tokens[None], "position_ids": step.positions[None]}
        logits = self.model(**inputs, logits_to_keep=step.offsets[1:] - 1, use_cache=False, attend=attend).logits
        return logits[0].argmax(-1)

    def run(self, work: Work) -> list[int]:
        most_queries = max(len(positions) for _, positions in work)
        if most_queries > 1:
            return self.forward(Step(*(x.to(self.model.device) for x in self.describe(work))), most_queries).tolist()
        for buffer, values in zip(self.decoding, self.describe(work, self.batch - len(work)), strict=True):
            buffer.copy_(values)
        if self.graph is None:
            self.decoded = self.forward(self.decoding, 1)
        else:
            self.graph.replay()
        return self.decoded[: len(work)].tolist()

    def schedule(self, running: list[Sequence], waiting: deque[Sequence]) -> Work:
        """Oldest first, so those that decode come before any prompt. A new one gets all the pages that it may need."""
        while waiting and len(running) < self.batch and self.pages_for(waiting[0]) <= len(self.free):
            running.append(sequence := waiting.popleft())
            sequence.pages = [self.free.pop() for _ in range(self.pages_for(sequence))]
        work, budget = [], self.step_tokens
        for sequence in running:
            if positions := range(sequence.cached, len(sequence.tokens))[:budget]:
                work.append((sequence, positions))
                budget -= len(positions)
        return work

    def pages_for(self, sequence: Sequence) -> int:
        return math.ceil(sequence.limit / self.page_size)

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Each prompt's greedy continuation, up to and including an end-of-text token."""
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        sequences = [Sequence(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
        room = min(self.model.config.max_position_embeddings, self.pages * self.page_size)
        if not all(sequence.tokens and sequence.limit <= room for sequence in sequences):
            raise ValueError(f"a prompt must not be empty, and with its new tokens must fit in {room} positions")

        running, waiting = [], deque(sequences)
        while work := self.schedule(running, waiting):
            for (sequence, positions), token in zip(work, self.run(work), strict=True):
                sequence.cached = positions.stop
                if sequence.cached < len(sequence.tokens):  # more of its prompt is to come
                    continue
                sequence.tokens.append(token)
                if token in ends or len(sequence.tokens) == sequence.limit:
                    self.free += sequence.pages
                    running.remove(sequence)
        return [sequence.tokens[len(prompt) :] for sequence, prompt in zip(sequences, prompts, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", default=PROMPTS)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--pages", type=int, default=256, help="in the cache, which all sequences share")
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--batch", type=int, default=8, help="the most sequences in a step")
    parser.add_argument("--step-tokens", type=int, default=256, help="the most tokens in a step")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    args = parser.parse_args()
    if min(args.new_tokens, args.pages, args.page_size, args.batch, args.step_tokens) < 1:
        parser.error("--new-tokens, --pages, --page-size, --batch and --step-tokens must be at least 1")

    try:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    if model.config.model_type not in ("gpt2", "llama"):  # others may need a window, a softcap or sinks passed on
        parser.error(f"--model must be of type gpt2 or llama, got {model.config.model_type}")
    prompts = tokenizer(list(args.prompts)).input_ids
    engine = Engine(model, args.pages, args.page_size, args.batch, args.step_tokens)
    try:
        engine.generate(prompts, 1)  # so that compiling the prompts' kernels is not timed
        start = time.perf_counter()
        results = engine.generate(prompts, args.new_tokens)
    except ValueError as error:
        parser.error(str(error))
    seconds, count = time.perf_counter() - start, sum(map(len, results))

    console = Console(soft_wrap=True)
    for prompt, tokens in zip(args.prompts, results, strict=True):
        console.print(Text.assemble((prompt, "bold"), tokenizer.decode(tokens, skip_special_tokens=True)))
        console.rule()
    console.print(f"{count} new tokens in {seconds:.2f} s: {count / seconds:.1f} tokens per second")


if __name__ == "__main__":
    main()
