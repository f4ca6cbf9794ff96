"""Train a small GPT on the bytes of a text, with Undivided's attention or PyTorch's.

The same seed gives both the same weights and batches, so their losses and step times can be compared.
Under torchrun, the processes share out the tokens of each sequence, and the losses stay the same.
"""

import argparse
import os
import statistics
import sysconfig
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

import undivided as ud
import undivided.distributed

VOCABULARY = 256
WARMUP_STEPS = 3  # left out of the step time: they compile kernels and fill the allocator
DEFAULTS = {
    "cpu": {"seq": 128, "batch": 8, "layers": 2, "heads": 4, "head_size": 32},
    "cuda": {"seq": 2048, "batch": 4, "layers": 6, "heads": 6, "head_size": 128},
}


def undivided_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    attention = ud.distributed.attention if dist.is_initialized() else ud.attention
    return attention(q, k, v, causal=True)


def torch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


ATTENTIONS = {"undivided": undivided_attention, "torch": torch_attention}


def own_tokens(x: Tensor) -> Tensor:
    return ud.distributed.shard(x) if dist.is_initialized() else x


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        width = args.heads * args.head_size
        self.heads, self.attention = args.heads, ATTENTIONS[args.attention]
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)  # views, which run without a copy
        x = x + self.project(self.attention(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        width = args.heads * args.head_size
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(args.seq, width))
        self.blocks = nn.Sequential(*(Block(args) for _ in range(args.layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + own_tokens(self.positions[None])))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments() -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", choices=ATTENTIONS, default="undivided")
    parser.add_argument("--device", choices=DEFAULTS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--text", type=Path, help="default: the source of Python's standard library")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    for name, on_cpu in DEFAULTS["cpu"].items():
        default = f"default: {on_cpu} on a CPU, {DEFAULTS['cuda'][name]} on a GPU"
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, help=default)
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    args = parser.parse_args()
    args.ranks = int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if args.device == "cuda" and torch.cuda.device_count() < needed:
        parser.error(f"--device cuda needs a GPU for each of {needed} processes, found {torch.cuda.device_count()}")
    if args.ranks > 1 and args.attention != "undivided":
        parser.error(f"--attention must be undivided for {args.ranks} processes, got {args.attention}")
    if args.ranks > 1 and args.seq % (2 * args.ranks):
        parser.error(f"--seq must be a multiple of {2 * args.ranks} for {args.ranks} processes, got {args.seq}")

    files = [args.text] if args.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = b"".join(file.read_bytes() for file in files)
    except OSError as error:
        parser.error(f"cannot read the text: {error}")
    if len(text) <= args.seq:
        parser.error(f"the text must be longer than --seq, {args.seq} bytes, but has {len(text)}")
    return args, text


def main() -> None:
    args, text = parse_arguments()
    on_gpu, shared = args.device == "cuda", args.ranks > 1
    if shared:
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if on_gpu else "gloo")
    console = Console(highlight=False, soft_wrap=True, quiet=shared and dist.get_rank() > 0)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(args.device).unfold(0, args.seq + 1, 1)

    torch.manual_seed(args.seed)
    model: nn.Module = GPT(args).to(args.device)
    if shared:
        model = nn.parallel.DistributedDataParallel(model)  # averages the gradients of the ranks' mean losses
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=max(args.steps // 10, 1))
    size = sum(parameter.numel() for parameter in model.parameters())
    console.print(
        f"{size / 1e6:.1f}M parameters, {args.batch} x {args.seq} tokens a step, {args.attention} attention, "
        f"on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}"
        + (f", in {args.ranks} processes" if shared else "")
    )

    seconds = []
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True) as progress:
        for step in progress.track(range(1, args.steps + 1), description="Training"):
            start = time.perf_counter()
            batch = windows[torch.randint(len(windows), (args.batch,))].long()
            tokens, labels = own_tokens(batch[:, :-1]), own_tokens(batch[:, 1:])
            with torch.autocast(args.device, torch.bfloat16, enabled=on_gpu):
                loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if shared:
                dist.all_reduce(loss.detach())
            value = loss.item() / args.ranks  # waits for the GPU, so the time is that of the whole step
            seconds.append(time.perf_counter() - start)
            if step in (1, args.steps) or step % max(args.steps // 10, 1) == 0:
                console.print(f"step {step:5}  loss {value:.4f}")
    console.print(f"median step time {statistics.median(seconds[WARMUP_STEPS:] or seconds) * 1e3:.2f} ms")
    if shared:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
