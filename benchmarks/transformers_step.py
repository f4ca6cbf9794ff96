"""Time a Llama training step on packed documents through transformers, with "undivided" and with "sdpa".

The model has random weights and the widths of a Llama 3, but only a few layers and a vocabulary of 32,000, so that the
output layer does not dominate. A step is the forward and backward pass in bfloat16, without an optimiser. Document
lengths are log-normal, and the last one is cut to fill the row. Both implementations get the same tokens and position
ids, from which transformers builds a dense mask for "sdpa". The "unpacked" row is for scale only: it takes all tokens
for one document, so it needs no mask and computes something else.
"""

import argparse
import math
import random
import statistics
import time
from contextlib import nullcontext

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import undivided.compat.transformers

TARGET = 1.2
WIDTHS = {  # hidden size, MLP size, heads, KV heads
    "8b": (4096, 14336, 32, 8),
    "1b": (2048, 8192, 32, 8),
    "tiny": (64, 128, 4, 2),
}
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def document_lengths(tokens: int, median: int, seed: int) -> list[int]:
    draw, lengths = random.Random(seed), []
    while (room := tokens - sum(lengths)) > 0:
        lengths.append(min(math.ceil(draw.lognormvariate(math.log(median), 1.0)), room))
    return lengths


def step(model: PreTrainedModel, batch: dict[str, Tensor]) -> tuple[float, float]:
    """The loss and the milliseconds. Reading the loss last waits for the device."""
    model.zero_grad()
    start = time.perf_counter()
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.item(), 1000 * (time.perf_counter() - start)


def sdpa_kernels(model: PreTrainedModel, batch: dict[str, Tensor]) -> str:
    with torch.autograd.profiler.profile() as profile:
        model(**batch, use_cache=False)
    prefix = "aten::_scaled_dot_product_"
    return ", ".join({event.name.removeprefix(prefix) for event in profile.function_events if prefix in event.name})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", choices=WIDTHS, default="8b")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--median", type=int, default=1024, help="the median length of a document")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    gpu = args.device.type == "cuda"

    undivided.compat.transformers.register()
    torch.manual_seed(args.seed)
    hidden, mlp, heads, kv_heads = WIDTHS[args.widths]
    config = LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=args.layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=args.tokens,
    )
    lengths = document_lengths(args.tokens, args.median, args.seed)
    with args.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(args.vocabulary, (1, args.tokens))
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}

    machine = torch.cuda.get_device_name(args.device) if gpu else args.device
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{args.layers} layers of width {hidden}, MLP {mlp}, {heads}/{kv_heads} heads, vocabulary {args.vocabulary}")
    print(f"{args.tokens} tokens in {len(lengths)} documents: {', '.join(map(str, lengths))}")
    runs = {
        "undivided": ("undivided", batch),
        "sdpa": ("sdpa", batch),
        "sdpa, unpacked": ("sdpa", batch | {"position_ids": torch.arange(args.tokens).to(positions)[None]}),
    }
    medians = {}
    for label, (name, inputs) in runs.items():
        model.set_attn_implementation(name)
        with sdpa_kernel(CUDNN_FIRST, set_priority=True) if name == "sdpa" else nullcontext():
            for _ in range(2):  # these compile and tune
                step(model, inputs)
            if gpu:
                torch.cuda.reset_peak_memory_stats(args.device)
            losses, times = zip(*[step(model, inputs) for _ in range(args.steps)], strict=True)
            peak = f"{torch.cuda.max_memory_allocated(args.device) / 2**30:.2f} GiB" if gpu else "not measured"
            norm = torch.nn.utils.get_total_norm([p.grad.float() for p in model.parameters()])
            kernels = f" ({sdpa_kernels(model, inputs)})" if name == "sdpa" else ""
        medians[label] = statistics.median(times)
        print(
            f"{label:>14}: {medians[label]:.1f} ms ({min(times):.1f} to {max(times):.1f}), peak memory {peak}, "
            f"loss {losses[-1]:.4f}, gradient norm {norm:.4f}{kernels}"
        )
    print(f"undivided is {medians['sdpa'] / medians['undivided']:.2f} times as fast as sdpa (target: {TARGET})")


if __name__ == "__main__":
    main()
